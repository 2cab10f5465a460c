"""What Python does at the end of a program, for a worker, which ends with `os._exit`.

The interpreter's own shutdown is slow, waits for ever on a thread, can be begun only by the main
thread, and may close a file before the buffer in front of it. So its steps are taken here.
"""

import atexit
import contextlib
import gc
import io
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from shoal._runtime.linux.libc import flush_c_streams
from shoal._support.referents import reachable_from

_JOIN_GRACE_S = 2.0
_NOT_FINALIZED = ("shoal", "asyncio")  # The first is in use; the second would only warn.
_SEARCH_DEPTH = 4  # How many references away an object may keep what it wraps.
_kept: list[object] = []  # Until the process ends.


class CallThread(threading.Thread):
    """Runs an actor's calls. It is no daemon, since the threads that they start would inherit that.

    The process does not wait for it.
    """

    def __init__(self, target: Callable[..., object], args: tuple[object, ...]) -> None:
        super().__init__(target=target, args=args, daemon=False)


@contextlib.contextmanager
def errors_printed() -> Iterator[None]:
    """One hook's failure must not keep the others from running."""
    try:
        yield
    except SystemExit:
        pass
    except BaseException:
        traceback.print_exc()


def drop(holder: list[object]) -> None:
    """Lets go of the only item, so that its `__del__` runs now if nothing else needs it."""
    item = holder.pop()
    unshared = object()  # To compare with, since Python's versions count differently.
    is_shared = sys.getrefcount(item) > sys.getrefcount(unshared)
    del item
    if is_shared:  # Perhaps only by a cycle.
        files = _live(_is_file)  # The collector would close them in any order.
        gc.collect()
        _kept.append(files)


def join_threads() -> None:
    """Gives the threads that are not daemons, and so thread pools, a short time to finish."""
    if not _running_threads():
        return
    deadline = time.monotonic() + _JOIN_GRACE_S
    # These tell the pools of `concurrent.futures` to stop when their queues are empty.
    for hook in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        threading.Thread(target=hook, daemon=True).start()
    while (threads := _running_threads()) and time.monotonic() < deadline:
        threads[0].join(deadline - time.monotonic())
    for thread in threads:
        _report_still_running(f"the thread {thread.name}")


def run_atexit_hooks() -> None:
    """The hook of `multiprocessing` runs last, and is kept from waiting for ever on a child."""
    util = sys.modules.get("multiprocessing.util")
    if util is not None:
        atexit.unregister(util._exit_function)
    atexit._run_exitfuncs()
    if util is None:
        return
    util._run_finalizers(0)  # These stop its pools and managers.
    deadline = time.monotonic() + _JOIN_GRACE_S
    for child in util.process.active_children():
        if not child.daemon:
            child.join(max(0.0, deadline - time.monotonic()))
            if child.is_alive():
                _report_still_running(f"the process {child.name}")
                child.kill()
    with errors_printed():
        util._exit_function()


def finalize_objects() -> None:
    """Calls `__del__` of the objects that are still alive, and then closes the files."""
    gc.disable()
    objects = _live(lambda kind: _is_file(kind) or _has_finalizer(kind))
    _kept.append(objects)  # None is freed, so none is finalized twice.
    objects = _outermost_first([each for each in objects if not gc.is_finalized(each)])
    for each in objects:
        if not _is_file(type(each)):
            with errors_printed():
                type(each).__del__(each)
    for each in objects:
        if _is_file(type(each)) and _needs_closing(each):
            with errors_printed():
                each.close()
    flush_c_streams()


def _report_still_running(subject: str) -> None:
    print(
        f"This worker is exiting, and {subject} is still running after {_JOIN_GRACE_S:g} s. "
        "Join it in an exit hook to give it longer, or make it a daemon.",
        file=sys.stderr,
    )


def _running_threads() -> list[threading.Thread]:
    own = threading.main_thread(), threading.current_thread()
    others = [t for t in threading.enumerate() if t not in own and not isinstance(t, CallThread)]
    return [t for t in others if t.is_alive() and not t.daemon]


def _live(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The objects of the wanted types. Those inherited from the fork server are left out."""
    objects = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return [each for each in objects if type(each) in kinds] if kinds else []


def _is_file(kind: type) -> bool:
    return issubclass(kind, io.IOBase.__base__)  # type: ignore[arg-type]


def _has_finalizer(kind: type) -> bool:
    for base in kind.__mro__:
        if "__del__" in vars(base):
            package = str(base.__module__).partition(".")[0]
            return type(vars(base)["__del__"]) is FunctionType and package not in _NOT_FINALIZED
    return False


def _needs_closing(file: Any) -> bool:
    """Only a writable file does. Closing one that a thread is reading would wait for that."""
    try:
        if isinstance(file, io.BytesIO | io.StringIO) or file.closed or not file.writable():
            return False
        with contextlib.suppress(OSError, AttributeError):  # It need not have a descriptor.
            if file.fileno() in (1, 2):
                file.flush()
                return False
    except Exception:  # It was detached, or never fully made.
        return False
    return True


def _outermost_first(objects: list[Any]) -> list[Any]:
    """An object may write to those that it holds while it closes, so it comes before them."""
    unvisited = {id(each): each for each in objects}
    order = []
    stack: list[tuple[Any, bool]] = [(each, False) for each in objects]
    while stack:
        each, is_expanded = stack.pop()
        if is_expanded:
            order.append(each)
        elif unvisited.pop(id(each), None) is not None:
            stack.append((each, True))
            reachable = reachable_from(each, _SEARCH_DEPTH)
            stack += [(held, False) for held in reachable if id(held) in unvisited]
    return order[::-1]
