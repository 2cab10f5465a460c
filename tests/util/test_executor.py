"""`util.Executor`, and the joblib back end that is built on it."""

import asyncio
import concurrent.futures
import os
import threading

import joblib
import numpy
import pytest
from joblib import Parallel, delayed
from support import eventually, run_python

import shoal
from shoal.util import Executor
from shoal.util.joblib import register_ray

pytestmark = pytest.mark.usefixtures("runtime")


def resources():
    return shoal.get_runtime_context().get_assigned_resources()


def test_it_is_a_standard_executor():
    with Executor() as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        futures = [executor.submit(pow, n, exp=2) for n in range(100)]
        done = concurrent.futures.as_completed(futures)
        assert sorted(future.result() for future in done) == [n * n for n in range(100)]
        assert executor.submit(dict, fn=shoal.put(1), self=2).result() == {"fn": 1, "self": 2}
        assert list(executor.submit(lambda: range(2)).result()) == [0, 1]
        for chunksize in (1, 3):
            assert list(executor.map(pow, range(5), [2] * 4, chunksize=chunksize)) == [0, 1, 4, 9]
        last = executor.submit(os.getpid)
    assert last.done() and last.result() != os.getpid()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_with_asyncio_and_options():
    async def main():
        with Executor(num_cpus=0.5, resources={"slot": 1}) as executor:
            return await asyncio.get_running_loop().run_in_executor(executor, resources)

    assert asyncio.run(main()) == {"CPU": 0.5, "slot": 1}


def test_errors_are_the_functions_own():
    with Executor(1, max_retries=0) as executor:
        error = executor.submit(lambda: {}["key"]).exception()
        assert (type(error), error.args) == (KeyError, ("key",))
        assert '{}["key"]' in str(error.__cause__)
        assert "lock" in str(executor.submit(id, threading.Lock()).exception())
        crash = executor.submit(os._exit, 1).exception()
        assert isinstance(crash, shoal.exceptions.WorkerCrashedError)
        assert executor.submit(int).result() == 0


def test_a_call_that_waits_can_be_cancelled_and_never_runs(gate, tmp_path):
    with Executor(1) as executor:
        running = executor.submit(gate.wait)
        waiting = executor.submit((tmp_path / "ran").touch)
        assert running.running() and not running.cancel() and waiting.cancel()
        with pytest.raises(TimeoutError):
            next(executor.map(int, [1], timeout=0.01))
        last = executor.submit((tmp_path / "ran").touch)
        executor.shutdown(wait=False, cancel_futures=True)
        assert concurrent.futures.wait([waiting, last], 30).done == {waiting, last}
        gate.open()
    assert last.cancelled() and running.result() is None and not (tmp_path / "ran").exists()


def test_terminate_workers_interrupts(gate):
    executor = Executor()
    future = executor.submit(gate.wait)
    gate.until_reached()
    executor.terminate_workers()
    assert isinstance(future.exception(), shoal.exceptions.TaskCancelledError)


def test_a_task_that_holds_every_cpu_can_use_one():
    @shoal.remote(num_cpus=2)
    def outer():
        with Executor() as executor:
            return list(executor.map(abs, [-1, -2]))

    assert shoal.get(outer.remote()) == [1, 2]


def test_the_end_of_a_program_waits_for_calls_unless_the_runtime_has_gone():
    program = """
        import time, shoal
        executor = shoal.util.Executor(1)
        futures = [executor.submit(time.sleep, 1000) for _ in range(2)]
        shoal.shutdown()
        executor.shutdown()
        print(type(futures[0].exception()).__name__, futures[1].cancelled(), shoal.is_initialized())
        executor = shoal.util.Executor(1)
        executor.submit(time.sleep, 0.1)
        executor.submit(str, "last").add_done_callback(lambda future: print(future.result()))
    """
    assert run_python(program).stdout == "RaySystemError True False\nlast\n"


def test_bad_arguments_are_refused():
    for mistake, words in [
        (lambda: Executor(0), "max_workers"),
        (lambda: Executor(num_cpu=1), "num_cpus"),
        (lambda: Executor(num_returns=2), "one result"),
        (lambda: Executor().submit(shoal.remote(lambda: 1)), "plain function"),
        (lambda: Executor().map(int, [], chunksize=0), "chunksize"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            mistake()


@pytest.fixture
def on_joblib():
    register_ray()
    with joblib.parallel_backend("ray"):
        yield


def test_joblib_runs_on_all_cpus(on_joblib):
    assert (joblib.effective_n_jobs(-1), joblib.effective_n_jobs(-2)) == (2, 1)
    assert Parallel()(delayed(pow)(n, exp=2) for n in range(500)) == [n * n for n in range(500)]
    with joblib.parallel_config("ray", n_jobs=2, ray_remote_args={"num_cpus": 0.5}):
        assert Parallel()([delayed(resources)()]) == [{"CPU": 0.5}]


@pytest.mark.parametrize("kind", ["generator", "generator_unordered"])
def test_joblib_yields_results_before_the_last_is_ready(on_joblib, gate, kind):
    calls = [delayed(int)(), delayed(gate.wait)("slow")]
    results = Parallel(return_as=kind)(calls if kind == "generator" else calls[::-1])
    assert next(results) == 0
    gate.open()
    assert list(results) == ["slow"]


def test_joblib_stops_its_calls_after_an_error_and_can_go_on(on_joblib, gate):
    with Parallel() as parallel:
        with pytest.raises(ZeroDivisionError):
            parallel([delayed(gate.wait)(), delayed(lambda: gate.until_reached() or 1 / 0)()])
        eventually(lambda: shoal.available_resources().get("CPU") == 2)
        assert parallel(delayed(abs)(n) for n in (-1, -2)) == [1, 2]


@pytest.mark.parametrize("count", [0, 10, 2**15, 2**18])
def test_joblibs_results_are_writable(on_joblib, count):
    array = numpy.zeros(count)
    made, passed = Parallel()([delayed(numpy.zeros)(count), delayed(numpy.asarray)(array)])
    made += 1
    passed += 2
    assert (made.sum(), passed.sum(), array.sum()) == (count, 2 * count, 0)


def test_joblibs_small_arguments_are_writable_copies(on_joblib):
    array = numpy.array([2, 1])
    Parallel()(delayed(numpy.ndarray.sort)(array) for _ in range(2))
    assert array.tolist() == [2, 1]


def test_joblib_stores_a_large_argument_once_for_each_call(on_joblib, monkeypatch):
    stored = []
    put = shoal.put
    monkeypatch.setattr(shoal, "put", lambda value: stored.append(value) or put(value))
    array = numpy.zeros(2**18)
    with Parallel() as parallel:
        for value in (1, 2):
            array[:] = value
            assert parallel(delayed(numpy.max)(array) for _ in range(10)) == [value] * 10
    assert len(stored) == 2
