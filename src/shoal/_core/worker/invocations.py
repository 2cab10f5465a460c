"""A call as its worker holds it, with the caller, function and concurrency group it belongs to."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from shoal._core.ids import TaskId, make_task_id
from shoal._core.owner.records import Value, failure_of, system_failure
from shoal._core.owner.references import InputValues
from shoal._core.protocol.addresses import process_id_of
from shoal._core.protocol.messages import (
    Assignment,
    BlobLocation,
    CallOptions,
    InterruptTask,
    TaskNeedsColdWorker,
)
from shoal._core.protocol.wrapped_errors import as_interruption
from shoal.exceptions import TaskCancelledError


class DefinedFunction:
    """A function that a caller has defined. Equal definitions share one, and so its globals."""

    __slots__ = ("name", "code", "max_calls", "function", "__weakref__")

    def __init__(self, name: str, code: Value, max_calls: int) -> None:
        self.name = name
        self.code = code
        self.max_calls = max_calls
        self.function: Callable[..., Any] | None = None  # Unpickled at its first call.


class Caller:
    """What a worker holds for one process that sends it calls."""

    __slots__ = ("functions", "assignment", "calls", "is_paused")

    def __init__(self) -> None:
        self.functions: dict[int, DefinedFunction] = {}  # By the caller's number for each.
        self.assignment: Assignment | None = None  # That of its latest lease.
        self.calls: dict[int, Invocation] = {}  # Those that have not been answered, by number.
        self.is_paused = False  # Its calls are dropped until it sends `ResumeCalls`.


class ConcurrencyGroup:
    """Calls of an actor that run off the main queue, so many at a time."""

    __slots__ = ("name", "free", "waiting")

    def __init__(self, name: str, limit: int) -> None:
        self.name = name
        self.free = limit  # How many more may begin.
        self.waiting: deque[Invocation] = deque()


class Invocation:
    """One attempt of a task or an actor call, from its arrival to its answer."""

    __slots__ = (
        "caller",
        "caller_state",
        "number",
        "ticket",
        "target",
        "arguments",
        "inputs",
        "call_options",
        "assignment",
        "concurrency_group",
        "started",
        "began",
        "cancelled",
        "consumed",
        "blocked",
        "lost_input",
        "stopped_by",
        "spoils_process",
        "ends_actor",
        "coroutine",
        "listener",
    )

    def __init__(
        self,
        caller: str,
        caller_state: Caller,
        number: int,
        ticket: int,
        target: DefinedFunction | str,
        arguments: Value,
        inputs: InputValues | None,
        call_options: CallOptions,
    ) -> None:
        self.caller = caller
        self.caller_state = caller_state
        self.number = number
        self.ticket = ticket  # 0 for an actor call.
        self.target = target  # A function, or the name of a method.
        self.arguments = arguments
        self.inputs = inputs
        self.call_options = call_options
        self.assignment = caller_state.assignment
        self.concurrency_group: ConcurrencyGroup | None = None  # None on the main thread.
        self.started = False
        self.began = 0.0  # Unix time.
        self.cancelled = False
        self.consumed = 0  # How many items of its stream the caller has taken.
        self.blocked = 0  # How many of its threads are waiting on other work.
        self.lost_input: BlobLocation | None = None  # An argument that is not where it was.
        # Its preemption, its time limit, or a stale import.
        self.stopped_by: InterruptTask | TaskNeedsColdWorker | None = None
        self.spoils_process = False  # It was interrupted where that may have left things half done.
        self.ends_actor = False  # It has called `exit_actor`, and so has no result.
        self.coroutine: weakref.ref[Any] | None = None  # Its asyncio task, in an async actor.
        self.listener: Callable[[], None] | None = None

    @property
    def task_id(self) -> TaskId:
        return make_task_id(self.number, process_id_of(self.caller))

    @property
    def name(self) -> str:
        return self.target if isinstance(self.target, str) else self.target.name

    @property
    def is_queued(self) -> bool:
        """Whether it has yet to begin, and has been neither answered nor sent again."""
        return not self.started and self.caller_state.calls.get(self.number) is self

    @property
    def result_count(self) -> int:
        """How many values its `TaskDone` carries."""
        return max(self.call_options.num_returns, 1)

    def listen(self, listener: Callable[[], None]) -> None:
        """Has a coroutine told whenever the call is cancelled, or its items are consumed."""
        self.listener = listener

    def note_consumed(self, count: int) -> None:
        self.consumed = max(self.consumed, count)
        if self.listener is not None:
            self.listener()

    def may_yield_after(self, yielded: int) -> bool:
        """Whether a generator with backpressure may go on, having yielded so many items."""
        return self.cancelled or yielded - self.consumed < self.call_options.backpressure

    def cancellation_results(self) -> list[Value]:
        error = TaskCancelledError(error_message=f"It was a call of {self.name}.")
        if self.started:
            return [system_failure(as_interruption(error, self.name))] * self.result_count
        return [failure_of(error)] * self.result_count
