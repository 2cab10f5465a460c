"""Drivers that have only the head's port, behind a port forward that comes and goes."""

import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest
from faulting import control_service
from forwarding import Forward, SlowForward
from stock import echo
from support import PATIENCE_S, eventually, run_python

import shoal as ray
from shoal.cluster_utils import Cluster
from shoal.exceptions import RaySystemError

MIB = 2**20
OWN_THREADS = 2  # Of the control service: its main thread, and the one that renews its lock.


@pytest.fixture(scope="module")
def nodes():
    cluster = Cluster()
    head = cluster.add_node(num_cpus=1, node_timeout_s=2, object_store_memory=512 * MIB)
    cluster.add_node(num_cpus=2, resources={"far": 10}, object_store_memory=512 * MIB)
    yield cluster, head
    cluster.shutdown()


@pytest.fixture
def forward(nodes, monkeypatch):
    cluster, head = nodes
    monkeypatch.setenv("SHOAL_TOKEN_FILE", os.path.join(head.get_session_dir_path(), "token"))
    forward = Forward(cluster.address)
    yield forward
    ray.shutdown()
    forward.cut()


@ray.remote(resources={"far": 1}, num_cpus=0)
class Log:
    def __init__(self):
        self.entries = []

    def add(self, entry):
        self.entries.append(entry)
        return entry

    def read(self):
        return self.entries

    def pid(self):
        return os.getpid()


@ray.remote(resources={"far": 1})
def total(refs):
    return int(ray.get(refs[0]).sum())


@pytest.mark.parametrize("scheme", ["ray://", ""])
def test_the_whole_api_works_through_one_port(forward, nodes, scheme, tmp_path, capsys):
    (tmp_path / "greeting.py").write_text("WORD = 'hello'")
    ray.init(scheme + forward.address, runtime_env={"working_dir": str(tmp_path)})

    @ray.remote(resources={"far": 1})
    def speak():
        print(__import__("greeting").WORD)
        yield np.ones(MIB)
        yield [ray.put(7)]

    array, (nested,) = [ray.get(ref) for ref in speak.remote()]
    assert array.sum() == MIB and ray.get(nested) == 7
    assert "hello" in capsys.readouterr().out
    assert ray.get(total.remote([ray.put(np.ones(8 * MIB, np.uint8))])) == 8 * MIB
    stuck = echo.options(num_gpus=1).remote(1)
    eventually(lambda: ray.explain(stuck).reason == "too_large")
    assert len(ray.nodes()) == 2
    assert ray.get_runtime_context().get_node_id() == nodes[1].node_id


def test_what_a_driver_puts_crosses_its_link_once(forward):
    ray.init(f"ray://{forward.address}")
    data = ray.put(np.ones(8 * MIB, np.uint8))
    on_head = total.options(resources={"node:__internal_head__": 0.01})
    assert ray.get([total.remote([data]), on_head.remote([data])]) == [8 * MIB] * 2
    assert 8 * MIB < forward.bytes_to_target < 9 * MIB


def test_small_results_of_many_workers_do_not_fill_a_slow_link(forward, nodes):
    slow = SlowForward(nodes[0].address, 10 * MIB)

    @ray.remote(resources={"far": 1}, num_cpus=0)
    class Maker:
        def make(self, size):
            return bytes(size)

    try:
        ray.init(f"ray://{slow.address}")
        makers = [Maker.remote() for _ in range(6)]
        ray.get([maker.make.remote(0) for maker in makers])
        slow.flowing.clear()
        refs = [maker.make.remote(80_000) for maker in makers * 5]
        eventually(lambda: slow.queued_bytes > 30_000)
        assert ray.wait(refs, timeout=1)[0] == []
        assert slow.queued_bytes < 80_000
        slow.flowing.set()
        assert ray.get(refs, timeout=PATIENCE_S) == [bytes(80_000)] * 30
    finally:
        slow.flowing.set()
        ray.shutdown()
        slow.cut()


def test_a_connection_that_keeps_dropping_loses_and_repeats_nothing(forward):
    ray.init(f"ray://{forward.address}")
    log = Log.remote()
    stream = ray.remote(resources={"far": 1})(lambda: (yield from range(2000))).remote()
    refs, totals = [], []
    for cut in range(5):
        refs += [log.add.remote(number) for number in range(cut * 200, cut * 200 + 200)]
        totals.append(total.remote([ray.put(np.ones(4 * MIB, np.uint8))]))
        ray.wait(refs[-150:], timeout=PATIENCE_S)
        forward.cut()
        forward.start()
    assert ray.get(refs, timeout=PATIENCE_S) == list(range(1000))
    assert ray.get(log.read.remote()) == list(range(1000))
    assert ray.get(totals, timeout=PATIENCE_S) == [4 * MIB] * 5
    assert ray.get(list(stream)) == list(range(2000))


def test_it_outlasts_the_node_timeout_and_a_restart_of_the_control_service(forward, nodes):
    ray.init(f"ray://{forward.address}")
    log = Log.remote()
    ray.get(log.add.remote("before"))
    forward.cut()
    during = log.add.remote("during")
    control_service(nodes[1].pid).kill()
    assert ray.wait([during], timeout=3.5)[0] == []
    forward.start()
    assert ray.get(log.read.remote(), timeout=PATIENCE_S) == ["before", "during"]
    assert ray.get(total.remote([ray.put(np.ones(MIB))]), timeout=PATIENCE_S) == MIB


def test_after_the_grace_time_its_work_is_ended_and_it_is_told(forward, monkeypatch):
    monkeypatch.setenv("SHOAL_RECONNECT_GRACE_S", "2")
    ray.init(f"ray://{forward.address}")
    log = Log.remote()
    pid = ray.get(log.pid.remote())
    forward.cut()
    with pytest.raises(RaySystemError, match="longer than SHOAL_RECONNECT_GRACE_S"):
        ray.get(log.read.remote(), timeout=PATIENCE_S)
    eventually(lambda: not psutil.pid_exists(pid))


def test_a_frozen_driver_holds_up_nobody_and_costs_the_head_no_memory(forward, nodes):
    program = f"""
        import os, signal, shoal as ray
        ray.init("ray://{forward.address}")

        @ray.remote(resources={{"far": 1}})
        def flood():
            for number in range(1000):
                yield bytes(100_000)

        items = flood.remote()
        next(items)
        os.kill(os.getpid(), signal.SIGSTOP)
        print(sum(len(ray.get(item)) for item in items))
    """
    service = control_service(nodes[1].pid)
    before = service.memory_info().rss
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as frozen:
        try:
            eventually(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
            ray.init(f"ray://{forward.address}")
            assert [ray.get(echo.remote(number)) for number in range(200)] == list(range(200))
            assert service.memory_info().rss - before < 20 * MIB
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert frozen.communicate(timeout=PATIENCE_S)[0] == f"{999 * 100_000}\n"


def test_a_driver_is_told_where_output_that_it_was_too_slow_for_is_left_out(forward):
    program = f"""
        import os, signal, shoal as ray
        ray.init("ray://{forward.address}")

        @ray.remote(resources={{"far": 1}})
        def flood(driver):
            os.kill(driver, signal.SIGSTOP)
            for _ in range(4000):
                os.write(1, b"x" * 9999 + b"\\n")
            os.kill(driver, signal.SIGCONT)

        ray.get(flood.remote(os.getpid()))
    """
    done = run_python(program)
    assert done.stderr.count("is left out here") == 1
    assert 8 * MIB < len(done.stdout) < 17 * MIB


def test_the_relay_keeps_nothing_of_a_driver_that_has_left(forward, nodes):
    service = control_service(nodes[1].pid)
    ray.init(f"ray://{forward.address}")
    assert ray.get(total.remote([ray.put(np.ones(MIB))])) == MIB
    assert service.num_threads() > OWN_THREADS
    ray.shutdown()
    eventually(lambda: service.num_threads() == OWN_THREADS)


def test_a_wrong_token_is_refused(forward, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("not the cluster's token")
    monkeypatch.setenv("SHOAL_TOKEN_FILE", str(tmp_path / "token"))
    with pytest.raises(ray.exceptions.AuthenticationError, match="refused the token"):
        ray.init(f"ray://{forward.address}")
