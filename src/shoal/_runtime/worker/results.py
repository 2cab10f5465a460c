"""Turns what a call returned, yielded or raised into values for its caller.

These steps are the same on a thread and in an event loop.
"""

import pickle
import sys
import time
import traceback
from collections.abc import Iterable
from types import CoroutineType, GeneratorType
from typing import Any

from shoal._core.owner.records import PackedValue, Value
from shoal._core.protocol.messages import FailureKind
from shoal._core.worker.invocations import Invocation
from shoal._core.worker.machine import WorkerMachine
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.environments.description import own_variables
from shoal._runtime.serialization.inspection import pickling_error
from shoal._runtime.serialization.layout import Pickled
from shoal._runtime.serialization.pickling import dumps
from shoal._runtime.serialization.task_errors import pickle_task_error
from shoal._runtime.worker.breakpoints import Breakpoints
from shoal._runtime.worker.exiting import Exit
from shoal._runtime.worker.printing import Printing
from shoal._runtime.worker.yields import StreamingGeneratorStats
from shoal.exceptions import UserCodeException, cause_of

PICKLED_NONE = pickle.dumps(None, 5)
_BATCH_BYTES = 2**24  # Of pickles that are held at once, which may be copies of the results.

Outcome = tuple[list[Value], float, float, bool]
"""A call's values, when it began, how long it took, and whether it may be retried.

It is a plain tuple because every call makes one.
"""


class Results:
    """Packs the results of a worker's calls."""

    def __init__(
        self,
        shell: OwnerShell,
        worker: WorkerMachine,
        printing: Printing,
        exit: Exit,
        breakpoints: Breakpoints,
        environment: str,
    ) -> None:
        self._store = shell.values
        self._ip = shell.site.ip
        self._worker = worker
        self._title = worker.running.title
        self._printing = printing
        self._exit = exit
        self._breakpoints = breakpoints
        self._environment = environment

    def collect(self, call: Invocation, result: Any, values: list[Value]) -> None:
        """Packs what a call returned into `values`, which keeps what came before an error."""
        count = call.call_options.num_returns
        if count == 1 and type(result) is not GeneratorType:
            values.append(self._pack(call, result))
        elif count == 0:
            if type(result) is GeneratorType:
                for _ in result:
                    pass
            values.append(PICKLED_NONE)
        elif type(result) is GeneratorType:
            self._collect_yielded(call, result, values)
        else:
            self._collect_several(call, _exactly(count, result), values)

    def pack_yield(
        self, call: Invocation, yielded: object
    ) -> tuple[list[Value], StreamingGeneratorStats]:
        """Packs the items of one `yield` of a stream. What was printed before is sent first."""
        began = time.perf_counter()
        count = call.call_options.objects_per_yield
        if count == 1:
            values = [self._pack(call, yielded)]
        elif isinstance(yielded, tuple | list) and len(yielded) == count:
            values = [self._pack(call, item) for item in yielded]
        else:
            raise ValueError(
                f"{self._title(call)} has _num_objects_per_yield={count}, so it must yield tuples "
                f"or lists of {count} values, not {yielded!r:.200}"
            )
        stats = StreamingGeneratorStats(time.perf_counter() - began)
        if self._printing.unfinished:
            self._printing.finish_lines()
        return values, stats

    def pack_error(self, error: BaseException, name: str) -> PackedValue:
        """With post-mortem debugging on, this first waits for a debugger."""
        self._breakpoints.after_error(error)
        creation = self._worker.creation
        actor_id = creation.info.actor_id.hex() if creation else None
        variables = own_variables(self._environment)
        pickled, contained = pickle_task_error(error, name, self._ip, actor_id, variables)
        return PackedValue(pickled, contained, FailureKind.USER)

    def succeeded(self, call: Invocation, values: list[Value], began: float) -> Outcome:
        """The outcome of a call that raised nothing."""
        if self._exit.was_stopped:  # It has only caught the `SystemExit` that was to end it.
            self._exit.leave_for(SystemExit(0))
        if self._printing.unfinished:
            self._printing.finish_lines()
        if call.cancelled and not call.ticket:
            values = call.cancellation_results()
        return values, began, time.time() - began, False

    def failed(
        self, call: Invocation, error: BaseException, values: list[Value], began: float
    ) -> Outcome:
        """The outcome of a call that raised. Some errors end the process instead."""
        if self._exit.must_leave_for(error):
            self._exit.leave_for(error)
        self._printing.keep_last_lines(call.task_id)
        retriable = False
        if call.ends_actor or isinstance(error, SystemExit):
            call.ends_actor = True
            traceback.clear_frames(error.__traceback__)  # They hold the actor.
            values = []
        elif call.cancelled:
            values = call.cancellation_results()
        else:
            retriable = _is_retriable(error, call.call_options.retry_on)
            failure = self.pack_error(error, self._title(call))
            good = values[: call.result_count - 1]  # An error after the last value takes its place.
            values = good + [failure] * (call.result_count - len(good))
            if call.cancelled:  # While it waited for a debugger.
                values, retriable = call.cancellation_results(), False
        return values, began, time.time() - began, retriable

    def _pack(self, call: Invocation, value: object) -> Value:
        try:
            pickled = dumps(value)
        except Exception as error:
            raise self._pickling_error(call, error, value) from None
        if type(pickled) is bytes:
            return pickled
        return self._store.place(pickled, call.caller)  # type: ignore[arg-type]

    def _collect_several(self, call: Invocation, items: Iterable[Any], values: list[Value]) -> None:
        """Places them in batches, to spare each large one a round trip to the agent."""
        batch: list[bytes | Pickled] = []
        batch_size = 0
        for item in items:
            try:
                pickled = dumps(item)
            except Exception as error:
                values += self._store.place_all(batch, call.caller)
                raise self._pickling_error(call, error, item) from None
            batch.append(pickled)
            batch_size += len(pickled)
            if batch_size >= _BATCH_BYTES:
                values += self._store.place_all(batch, call.caller)
                batch, batch_size = [], 0
        values += self._store.place_all(batch, call.caller)

    def _pickling_error(self, call: Invocation, error: Exception, value: object) -> Exception:
        if type(value) is not CoroutineType:
            return pickling_error(error, value, f"the result of {self._title(call)}")
        value.close()
        return TypeError(
            f"{self._title(call)} returned a coroutine, which cannot be pickled. If a decorator "
            "wraps an async method, make its wrapper `async def` too: an actor is async only if "
            "one of its methods is, after decoration."
        )

    def _collect_yielded(self, call: Invocation, items: Any, values: list[Value]) -> None:
        count = call.call_options.num_returns
        for item in items:
            if len(values) == count:  # It may be endless, so it is not run to its end.
                print(
                    f"{self._title(call)} yielded more values than its num_returns={count}. It was "
                    "stopped there, and the rest are thrown away. Return a list, or raise "
                    "num_returns.",
                    file=sys.stderr,
                )
                items.close()
                return
            values.append(self._pack(call, item))
            del item  # Frees it before the generator makes the next.
        if len(values) < count:
            raise _wrong_count(len(values), count)


def _is_retriable(error: BaseException, retry_on: bytes | bool) -> bool:
    if isinstance(retry_on, bytes):
        cause = cause_of(error)
        if isinstance(cause, UserCodeException):  # Ray Data raises it from the user's error.
            cause = cause.__cause__ or cause
        return isinstance(cause, pickle.loads(retry_on))
    return retry_on and isinstance(error, Exception)


def _exactly(count: int, result: Any) -> Iterable[Any]:
    try:
        made = len(result)
    except TypeError:
        kind = type(result).__name__
        raise TypeError(f"Task returned one {kind}, but num_returns={count}.") from None
    if made != count:
        raise _wrong_count(made, count)
    return result  # type: ignore[no-any-return]


def _wrong_count(made: int, count: int) -> ValueError:
    return ValueError(f"Task returned {made} objects, but num_returns={count}.")
