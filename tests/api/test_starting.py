"""Starting and ending a runtime, and what it leaves alone."""

import gc
import logging
import os
import shutil
import signal
import stat
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from stock import Counter, Gate, echo
from support import eventually, run_python

import shoal as ray


@pytest.fixture(autouse=True)
def _shut_down():
    yield
    ray.shutdown()


def test_the_first_call_starts_a_runtime_from_whichever_thread():
    assert not ray.is_initialized()
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(ray.get(echo.remote(1)))) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [1, 1, 1] and ray.is_initialized()
    assert ray.get(Counter.remote().add.remote()) == 1


def test_definitions_survive_a_restart_but_references_and_handles_do_not(start):
    start()
    ref, counter = echo.remote(1), Counter.remote()
    array = ray.get(ray.put(np.arange(100_000)))
    ray.get([ref, counter.add.remote()])
    ray.shutdown()
    ray.shutdown()
    assert not ray.is_initialized()
    start()
    assert ray.get([echo.remote(2), Counter.remote().add.remote()]) == [2, 1]
    assert array[-1] == 99_999
    for stale in (lambda: ray.get(ref), lambda: echo.remote(ref), counter.add.remote):
        with pytest.raises(ValueError, match="shut"):
            stale()


def test_restarts_leak_no_descriptor_thread_process_or_folder(start):
    def cycle():
        start()
        assert ray.get(echo.remote(np.zeros(100_000))).size == 100_000
        assert echo.remote(1).future().result() == 1
        ray.shutdown()

    def count():
        gc.collect()
        me = psutil.Process()
        folders = os.listdir(os.environ["SHOAL_TMPDIR"])
        return me.num_fds(), threading.active_count(), len(me.children()), len(folders)

    cycle()
    before = count()
    for _ in range(4):
        cycle()
    eventually(lambda: all(now <= then for now, then in zip(count(), before, strict=True)))


def test_shutdown_ends_the_waits_of_other_threads(start):
    start()
    gate = Gate.remote()
    ref = gate.wait.remote()
    errors = []

    def wait():
        try:
            ray.get(ref)
        except (ray.exceptions.RayError, ValueError) as error:
            errors.append(error)

    threads = [threading.Thread(target=wait) for _ in range(3)]
    for thread in threads:
        thread.start()
    future = ref.future()
    ray.get(gate.count.remote())
    ray.shutdown()
    for thread in threads:
        thread.join()
    assert len(errors) == 3 and isinstance(future.exception(30), ray.exceptions.RayError)


def test_init_twice(start):
    with start() as context:
        with pytest.raises(RuntimeError, match="twice"):
            ray.init()
        assert ray.init(ignore_reinit_error=True)["node_id"] == context["node_id"]
    assert not ray.is_initialized()


def test_bad_arguments_start_nothing():
    with pytest.raises(RuntimeError, match="Did you mean 'num_cpus'"):
        ray.init(num_cpu=2)
    with pytest.raises(ValueError, match="num_cpus"):
        ray.init(num_cpus=-1)
    with pytest.raises(ConnectionError):
        ray.init("auto")
    assert not ray.is_initialized()


def test_the_arguments_that_libraries_pass(tmp_path):
    left_as_none = [
        "num_gpus",
        "resources",
        "object_store_memory",
        "runtime_env",
        "include_dashboard",
        "logging_level",
    ]
    context = ray.init(
        None,
        num_cpus=1,
        **dict.fromkeys(left_as_none),
        _memory=2**30,
        _temp_dir=str(tmp_path),
        _redis_password="unused",
        _system_config={},
        job_config=ray.job_config.JobConfig.from_json({"ray_namespace": "space"}),
    )
    resources = ray.cluster_resources()
    assert (resources["CPU"], resources["memory"]) == (1, 2**30)
    assert {"object_store_memory", f"node:{ray.util.get_node_ip_address()}"} < set(resources)
    assert {type(amount) for amount in resources.values()} == {float}
    assert ray.get_runtime_context().namespace == "space"
    assert Path(context["session_dir"]).parent == tmp_path


def test_workers_get_the_surroundings_as_they_were_during_init(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "red")
    monkeypatch.syspath_prepend(tmp_path)
    start()
    monkeypatch.chdir("/")
    monkeypatch.setenv("COLOUR", "blue")
    look = lambda _: (os.getcwd(), os.environ["COLOUR"], str(tmp_path) in sys.path)  # noqa: E731
    assert ray.get(Counter.remote().__ray_call__.remote(look)) == (str(tmp_path), "red", True)


def test_the_root_logger_and_signal_handlers_are_left_alone(start):
    def settings():
        root = logging.getLogger()
        return root.level, list(root.handlers), list(map(signal.getsignal, signal.valid_signals()))

    before = settings()
    start()
    ray.get(echo.remote(1))
    assert settings() == before


def test_prints_can_be_kept_from_the_driver(start, capfd):
    start(log_to_driver=False)
    ray.get(ray.remote(lambda: print("hidden", flush=True)).remote())
    ray.shutdown()
    assert capfd.readouterr() == ("", "")


def test_only_the_user_can_enter_the_folder_of_sockets(start):
    earlier = set(psutil.Process().children(True))  # Such as the helpers of `multiprocessing`.
    folder = Path(start()["session_dir"])
    ray.get(echo.remote(1))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    processes = set(psutil.Process().children(True)) - earlier
    sockets = [s for process in processes for s in process.net_connections("all")]
    assert all(s.family.name == "AF_UNIX" for s in sockets)
    assert {Path(s.laddr).parent for s in sockets if s.laddr} == {folder}


def test_the_cpu_count_respects_affinity():
    program = """
        import os, shoal
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        shoal.init("local")
        print(shoal.cluster_resources()["CPU"])
    """
    assert run_python(program).stdout == "1.0\n"


def test_a_large_store_is_not_allocated_up_front(start):
    size = int(shutil.disk_usage("/dev/shm").total * 0.6)
    start(object_store_memory=size)
    assert ray.get(ray.put(np.ones(100_000))).sum() == 100_000
    assert ray.cluster_resources()["object_store_memory"] == pytest.approx(size, rel=0.01)
    assert all(p.memory_info().rss < 2**27 for p in psutil.Process().children(True))


def test_a_default_actor_needs_a_cpu_to_be_placed(start):
    start(num_cpus=0)
    waiting = Counter.remote().add.remote()
    assert ray.get(Counter.options(num_cpus=0).remote().add.remote()) == 1
    assert ray.wait([waiting], timeout=0.2)[0] == []
