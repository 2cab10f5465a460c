"""Errors of user code, crashes and retries."""

import asyncio
import dataclasses
import json
import os
import pickle
import subprocess
import sys
import threading

import pytest
from stock import Gate, echo, fail, tally, visits
from support import eventually, is_running

import shoal as ray
from shoal.exceptions import RayError, RayTaskError, UserCodeException, WorkerCrashedError

pytestmark = pytest.mark.usefixtures("runtime")


def raised_by(ref):
    with pytest.raises(RayError) as caught:
        ray.get(ref)
    return caught.value


def test_an_error_keeps_its_type_and_traceback_and_reaches_dependents():
    @ray.remote
    def look_up():
        return {}["absent"]

    error = raised_by(echo.remote(look_up.remote()))
    assert isinstance(error, KeyError) and isinstance(error, RayTaskError)
    assert type(error.cause) is KeyError and error.args == (error.cause,)
    assert 'return {}["absent"]' in str(error) and "runner.py" not in str(error)


def test_an_error_is_not_wrapped_twice():
    error = raised_by(ray.remote(lambda: ray.get(fail.remote(KeyError("inner")))).remote())
    assert isinstance(error, KeyError) and type(error.cause) is KeyError
    assert "raise error" in str(error)


def test_a_task_error_pickles():
    error = pickle.loads(pickle.dumps(raised_by(fail.remote(KeyError("k")))))
    assert isinstance(error, KeyError) and error.cause.args == ("k",)


def test_the_traceback_shows_the_chain_of_causes():
    @ray.remote
    def convert():
        try:
            int("first")
        except ValueError as error:
            raise RuntimeError("second") from error

    text = str(raised_by(convert.remote()))
    assert "'first'" in text and "RuntimeError: second" in text


def test_get_of_a_list_raises_without_waiting_for_the_rest():
    gate = Gate.remote()
    with pytest.raises(KeyError):
        ray.get([gate.wait.remote(), fail.remote(KeyError())])
    gate.open.remote()


@pytest.mark.parametrize("holds_lock", [False, True])
def test_an_exception_whose_constructor_needs_arguments(holds_lock):
    class QuotaError(Exception):
        def __init__(self, used, *, limit):
            super().__init__(f"used {used} of {limit}")
            self.limit = limit
            self.lock = threading.Lock() if holds_lock else None

    @ray.remote
    def overspend():
        raise QuotaError(7, limit=5)

    error = raised_by(overspend.remote())
    assert isinstance(error, QuotaError) and error.limit == 5
    assert all(detail in str(error) for detail in ("QuotaError", "used 7 of 5", "overspend"))


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Empty(Exception):
    def __len__(self):
        return 0


class Picky(Exception):
    def __new__(cls, code, text):
        return super().__new__(cls, text)

    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("provoke", "kind", "attribute", "value"),
    [
        (lambda: open("/absent/file"), FileNotFoundError, "filename", "/absent/file"),
        (lambda: b"\xff".decode(), UnicodeDecodeError, "start", 0),
        (lambda: json.loads("[1,"), json.JSONDecodeError, "pos", 3),
        (lambda: compile("1 +", "x", "eval"), SyntaxError, "filename", "x"),
        (lambda: __import__("absent_module"), ModuleNotFoundError, "name", "absent_module"),
        (lambda: subprocess.check_call("false"), subprocess.CalledProcessError, "returncode", 1),
        (lambda: throw(StopIteration(4)), StopIteration, "value", 4),
        (lambda: throw(ExceptionGroup("g", [KeyError()])), ExceptionGroup, "message", "g"),
        (lambda: throw(Frozen(3)), Frozen, "code", 3),
        (lambda: throw(Picky(3, "text")), Picky, "code", 3),
        (lambda: throw(Unprintable()), Unprintable, "function_name", "<lambda>"),
        (lambda: throw(KeyError(threading.Lock())), KeyError, "function_name", "<lambda>"),
    ],
)
def test_awkward_exceptions_keep_their_type_and_fields(provoke, kind, attribute, value):
    error = raised_by(ray.remote(provoke).remote())
    assert isinstance(error, kind) and getattr(error, attribute) == value
    assert kind.__name__ in str(error)


def test_an_exception_that_is_falsy_is_still_raised():
    ref = fail.remote(Empty())
    assert isinstance(raised_by(ref), Empty)
    assert isinstance(ref.future().exception(), Empty)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), asyncio.CancelledError(), GeneratorExit()])
def test_a_base_exception_arrives_as_an_ordinary_error(error):
    assert type(raised_by(fail.remote(error)).cause) is type(error)


def test_an_exception_may_be_returned():
    error = raised_by(fail.remote(KeyError("k")))
    assert type(ray.get(echo.remote(KeyError("k")))) is KeyError
    assert isinstance(ray.get(ray.put([error]))[0], KeyError)


def test_an_exception_may_carry_a_reference():
    @ray.remote
    def explain():
        raise LookupError(ray.put("details"))

    assert ray.get(raised_by(explain.remote()).cause.args[0]) == "details"


def test_a_module_that_workers_cannot_import_is_named_first(tmp_path, monkeypatch):
    (tmp_path / "added_late.py").write_text("def answer():\n    return 42\n")
    monkeypatch.syspath_prepend(tmp_path)
    import added_late

    sys.path.remove(str(tmp_path))
    error = raised_by(ray.remote(lambda: added_late.answer()).remote())
    assert isinstance(error, ModuleNotFoundError) and "sys.path" in str(error)
    assert "No module named 'added_late'" in "".join(str(error).splitlines()[:2])
    error = raised_by(echo.remote(added_late.answer))
    assert isinstance(error, ModuleNotFoundError) and "sys.path" in str(error)


@ray.remote
def flaky(path, *outcomes):
    """Crashes or raises, as listed for each attempt, and then returns the attempt's number."""
    attempt = tally(path)
    if attempt > len(outcomes):
        return attempt
    outcome = outcomes[attempt - 1]
    if outcome == "crash":
        os._exit(1)
    raise outcome


def test_a_crash_is_retried_three_times(tmp_path):
    assert ray.get(flaky.remote(tmp_path / "a", *["crash"] * 3)) == 4
    assert isinstance(raised_by(flaky.remote(tmp_path / "b", *["crash"] * 9)), WorkerCrashedError)
    assert visits(tmp_path / "b") == 4


def test_an_exception_is_not_retried_unless_asked(tmp_path):
    assert isinstance(raised_by(flaky.remote(tmp_path / "a", KeyError())), KeyError)
    assert ray.get(flaky.options(retry_exceptions=True).remote(tmp_path / "b", KeyError())) == 2


def test_only_listed_exceptions_are_retried(tmp_path):
    choosy = flaky.options(retry_exceptions=[LookupError])
    assert isinstance(raised_by(choosy.remote(tmp_path / "a", KeyError(), OSError())), OSError)
    assert visits(tmp_path / "a") == 2


def test_a_users_exception_is_retried_though_a_library_wrapped_it(tmp_path):
    @ray.remote(retry_exceptions=[LookupError])
    def library():
        cause = KeyError() if tally(tmp_path / "a") == 1 else OSError()
        raise UserCodeException() from cause

    assert isinstance(raised_by(library.remote()), UserCodeException)
    assert visits(tmp_path / "a") == 2


@pytest.mark.parametrize(("kind", "is_shown"), [(UserCodeException, False), (OSError, True)])
def test_the_frames_of_ray_data_are_shown_only_for_its_own_errors(kind, is_shown):
    source = "try: users_function()\nexcept KeyError as error: raise kind() from error"

    def users_function():
        raise KeyError

    @ray.remote
    def library():
        code = compile(source, "/ray/data/_internal/map.py", "exec")
        exec(code, {"users_function": users_function, "kind": kind})

    text = str(raised_by(library.remote()))
    assert "in users_function" in text
    assert ("map.py" in text) is is_shown


def test_crashes_and_exceptions_share_one_budget(tmp_path):
    twice = flaky.options(max_retries=2, retry_exceptions=True)
    ref = twice.remote(tmp_path / "a", "crash", KeyError(), OSError())
    assert isinstance(raised_by(ref), OSError) and visits(tmp_path / "a") == 3


def test_retries_without_limit(tmp_path):
    endless = flaky.options(max_retries=-1, retry_exceptions=True)
    assert ray.get(endless.remote(tmp_path / "a", *[KeyError()] * 20)) == 21


def test_sys_exit_counts_as_a_crash():
    leave = ray.remote(max_retries=0)(lambda: sys.exit(0))
    assert isinstance(raised_by(leave.remote()), WorkerCrashedError)


def test_a_crash_fails_only_the_task_that_crashed(tmp_path):
    @ray.remote(max_retries=0)
    def run(i):
        with open(tmp_path / "log", "a") as file:
            file.write(f"{i}\n")
        if i == 1500:
            os._exit(1)
        return i

    refs = [run.remote(i) for i in range(2000)]
    assert isinstance(raised_by(refs.pop(1500)), WorkerCrashedError)
    assert ray.get(refs) == [i for i in range(2000) if i != 1500]
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(2000))


def test_max_calls_replaces_the_worker_at_no_cost_in_retries():
    pid = ray.remote(max_calls=2, max_retries=0)(lambda: os.getpid())
    pids = ray.get([pid.remote() for _ in range(12)])
    assert max(map(pids.count, pids)) == 2
    eventually(lambda: not any(is_running(p) for p in pids if pids.count(p) == 2))


def test_a_worker_past_its_max_calls_stays_while_its_objects_are_borrowed():
    make = ray.remote(max_calls=1)(lambda: (os.getpid(), ray.put("kept")))
    pid, ref = ray.get(make.remote())
    assert ray.get(echo.remote(ref)) == "kept"
    del ref
    eventually(lambda: not is_running(pid))


def test_an_errors_own_attributes_win_over_the_wrappers():
    class Unreachable(Exception):
        ip = property(lambda self: "its host")

        def __init__(self):
            self.pid = -7
            self.function_name = "f"
            self.cause = "fire"
            self.traceback_str = None

    @ray.remote
    def connect():
        raise Unreachable

    nested = ray.remote(lambda: ray.get(connect.remote()))
    for ref in connect.remote(), echo.remote(connect.remote()), nested.remote():
        error = raised_by(ref)
        assert isinstance(error, Unreachable) and isinstance(error, RayTaskError)
        assert (error.pid, error.ip, error.function_name) == (-7, "its host", "f")
        assert error.cause == "fire" and error.traceback_str is None
        assert "raise Unreachable" in str(error) and "pid=-7" not in str(error)
        copy = ray.get(echo.remote([error]))[0]
        assert copy.cause == "fire" and str(copy) == str(error)
