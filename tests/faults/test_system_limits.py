"""Running out of descriptors, processes or threads holds up new work, and ends none that runs."""

import contextlib
import errno
import gc
import os
import resource
import threading

import psutil
import pytest
from support import eventually, run_python

import shoal
import shoal._runtime.store.arena  # Importing takes a descriptor.
import shoal.util.state
from shoal._core.protocol.tickets import AgentGate, WorkerGate
from shoal._runtime.linux.portable import memfd_create
from shoal._runtime.linux.shared_word import shared_word
from shoal._runtime.node.workers.processes import _Process
from shoal.exceptions import GetTimeoutError

# While a file of that name exists, the runtime's own processes cannot fork, or start a thread.
REFUSALS = """
import errno, os, threading

def refusing(action, name, error):
    def act(*arguments):
        if os.path.exists(os.path.join(os.path.dirname(__file__), name)):
            raise error
        return action(*arguments)
    return act

os.fork = refusing(os.fork, "fork", OSError(errno.EAGAIN, "Resource temporarily unavailable"))
threading.Thread.start = refusing(
    threading.Thread.start, "thread", RuntimeError("can't start new thread")
)
"""


@pytest.fixture
def actor_class():
    @shoal.remote
    class Small:
        def pid(self):
            return os.getpid()

        def size(self, data):
            return len(data)

    return Small


@pytest.fixture
def refusals(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(REFUSALS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


@pytest.fixture
def said(capfd, caplog, monkeypatch):
    """said(text): whether this process or one that it started has given such a warning."""
    monkeypatch.setattr("shoal._runtime.net.shortages._next_warning", float("-inf"))
    # `readouterr` empties the file, and could lose what is written at that moment.
    return lambda text: text in os.pread(2, 2**20, 0).decode() + caplog.text


@contextlib.contextmanager
def without_descriptors(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def agent_of(worker_pid):
    return psutil.Process(worker_pid).parent().ppid()


def test_more_actors_and_tasks_than_there_are_descriptors_for():
    done = run_python("""
        import resource, time, shoal
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        shoal.init("local", num_cpus=30)
        nap = shoal.remote(lambda: time.sleep(0.05))
        print(len(shoal.get([nap.remote() for _ in range(40)])))

        @shoal.remote
        class Small:
            def ping(self):
                return "alive"

        first = Small.remote()
        shoal.get(first.ping.remote())
        crowd = {(actor := Small.remote()).ping.remote(): actor for _ in range(30)}
        while crowd:  # Each that ends makes way for another.
            (ready,), _ = shoal.wait(list(crowd))
            shoal.get(ready)
            shoal.kill(crowd.pop(ready))
        print(shoal.get(first.ping.remote()))
    """)
    assert done.stdout.split() == ["40", "alive"]
    assert done.stderr.count("ulimit -n is 100") == 1 and "Traceback" not in done.stderr


def test_a_lease_that_outlasts_its_worker_touches_no_closed_descriptor():
    process = _Process("worker", None, None, threads=1)
    process.gate_fd = memfd_create("gate")
    gate = AgentGate(process.add_to_gate)
    assert WorkerGate(shared_word(process.gate_fd)).claim(ticket := gate.first_ticket)
    process.close_gate()
    assert (gate.peek(), gate.cut(), gate.peek()) == (ticket, ticket, 0)


def test_an_agent_without_descriptors_keeps_its_workers_and_recovers(said, start, actor_class):
    start()
    first = actor_class.remote()
    pid = shoal.get(first.pid.remote())
    with without_descriptors(agent_of(pid)):
        second = actor_class.remote()
        stored = shoal.remote(lambda: bytes(10**6)).options(runtime_env={"env_vars": {"A": "1"}})
        calls = [second.pid.remote(), stored.remote()]
        eventually(lambda: said("Work is waiting for a worker") and said("ulimit -n is 3"))
        assert not shoal.wait(calls, timeout=0.6)[0]  # The memory watch looks in this time.
        assert shoal.get(first.pid.remote()) == pid
    assert len(shoal.get(calls)[1]) == 10**6


@pytest.mark.parametrize("call", ["fork", "thread"])
def test_workers_start_once_there_are_processes_again(said, refusals, start, actor_class, call):
    start()
    first = actor_class.remote()
    pid = shoal.get(first.pid.remote())
    (refusals / call).touch()
    crowd = [actor_class.remote() for _ in range(8)]
    calls = [actor.pid.remote() for actor in crowd]
    eventually(lambda: said("the limit on processes and threads"))
    assert shoal.get(first.pid.remote()) == pid
    (refusals / call).unlink()
    assert len(set(shoal.get(calls))) == 8 and not said("Traceback")


def test_calls_to_a_threaded_actor_wait_for_a_thread(said, refusals, start, actor_class):
    start()
    actor = actor_class.options(max_concurrency=4).remote()
    eventually(lambda: any(row.state == "ALIVE" for row in shoal.util.state.list_actors()))
    (refusals / "thread").touch()
    calls = [actor.size.remote("x" * n) for n in range(6)]
    eventually(lambda: said("the limit on processes and threads"))
    (refusals / "thread").unlink()
    assert shoal.get(calls) == list(range(6))


@contextlib.contextmanager
def every_descriptor_taken():
    gc.collect()  # Or an earlier test's garbage could free a descriptor meanwhile.
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        yield taken
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in taken:
            os.close(fd)


def test_a_driver_without_descriptors_waits_and_says_why(said, start, actor_class):
    start()
    first = actor_class.remote()
    pid = shoal.get(first.pid.remote())
    with every_descriptor_taken():
        second = actor_class.remote()
        call = second.size.remote("abc")
        eventually(lambda: said("the limit on open files"))
        with pytest.raises(GetTimeoutError):
            shoal.get(call, timeout=0.1)
        assert shoal.get(first.pid.remote()) == pid
    assert shoal.get(call) == 3


@pytest.mark.parametrize("free", [0, 1])
def test_a_driver_that_cannot_open_the_store_is_told_the_limit(start, free):
    start()

    shoal.put(None)
    with every_descriptor_taken() as taken:
        for _ in range(free):
            os.close(taken.pop())
        with pytest.raises(OSError, match="ulimit -n") as caught:
            shoal.put(bytes(10**6))
    assert caught.value.errno == errno.EMFILE
    assert len(shoal.get(shoal.put(bytes(10**6)))) == 10**6


def test_a_driver_without_threads_keeps_its_runtime(start, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    start()
    task = shoal.remote(lambda: 7)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        future = task.remote().future()
        assert shoal.get(task.remote()) == 7
    assert future.result(30) == 7


def test_a_cluster_outlasts_a_control_service_without_descriptors(boot, actor_class):
    boot({"num_cpus": 1}, {"num_cpus": 1, "resources": {"far": 1}})
    far = actor_class.options(num_cpus=0, resources={"far": 0.1})
    first = far.remote()
    pid = shoal.get(first.pid.remote())
    family = psutil.Process().children(recursive=True)
    (control,) = [process for process in family if "shoal-control" in process.cmdline()]
    with without_descriptors(control.pid):
        second = far.remote()
        calls = [second.size.remote("abc"), shoal.remote(lambda: len(shoal.nodes())).remote()]
        assert not shoal.wait(calls[1:], timeout=0.5)[0]
        assert shoal.get(first.pid.remote()) == pid
    assert shoal.get(calls) == [3, 2] and control.is_running()
