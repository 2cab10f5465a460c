"""A task or an actor call, as its owner holds it. `task_manager.py` takes it through its life."""

import copy
from collections.abc import Callable
from typing import Protocol, cast

from msgspec.structs import replace

from shoal._core.ids import NO_TASK, ActorId, TaskId
from shoal._core.owner.records import ObjectRecord, ReleaseMessage, Value
from shoal._core.owner.references import InputRecords
from shoal._core.owner.streams import Stream
from shoal._core.protocol.messages import NO_IMPORTS, CallOptions, ExpectedImports, TaskKind
from shoal._core.scheduling.request import Request


class Function:
    """A pickled function. Workers know it by its number once it has been defined for them."""

    __slots__ = ("number", "name", "code", "max_calls", "imports", "is_quick", "release_message")

    def __init__(
        self,
        number: int,
        name: str,
        code: Value,
        max_calls: int,
        imports: ExpectedImports = NO_IMPORTS,
    ) -> None:
        self.number = number
        self.name = name
        self.code = code
        self.max_calls = max_calls
        self.imports = imports
        self.is_quick = False  # Whether its last call was.
        # For a function that keeps much alive: has workers forget it once the program has.
        self.release_message: ReleaseMessage | None = None


class TaskSpec:
    """What all calls of one function or method, under one set of options, have in common."""

    __slots__ = (
        "name",
        "call_options",
        "max_retries",
        "is_recorded",
        "is_internal",
        "kind",
        "schedule_timeout_s",
        "is_dynamic",
        "labels",
        "function",
        "request",
        "method",
    )

    function: Function  # Set only for a task.
    request: Request  # Set only for a task.
    method: str  # Set only for an actor call.

    def __init__(
        self, name: str, call_options: CallOptions | None, max_retries: int, is_recorded: bool
    ) -> None:
        self.name = name
        self.call_options = call_options  # None if all have their defaults.
        self.max_retries = max_retries  # -1 for no limit.
        self.is_recorded = is_recorded  # Whether its attempts go into the history.
        self.is_internal = False  # It is a method of an internal actor.
        self.kind: TaskKind | None = None  # Made when it is first needed.
        self.schedule_timeout_s = 0.0
        self.is_dynamic = False  # For `num_returns="dynamic"`.
        self.labels: dict[str, str] = {}  # By these, Ray Data knows its tasks among the reruns.

    def starting_cold(self) -> "TaskSpec":
        """A copy for a task that must have a worker without preloaded packages."""
        spec = copy.copy(self)
        spec.request = replace(self.request, starts_cold=True)
        return spec

    def make_kind(self) -> TaskKind:
        """How the history describes these calls."""
        if hasattr(self, "function"):
            self.kind = TaskKind(self.name, self.function.name, self.request)
        else:
            self.kind = TaskKind(self.name, self.method, None, self.is_internal)
        return self.kind


class Parent(Protocol):
    """The call that a worker was running when it submitted a task."""

    @property
    def task_id(self) -> TaskId: ...


class Route(Protocol):
    """What gets a task to a worker: `Leases` for a task, an `ActorConnection` for an actor call."""

    actor_id: ActorId

    def enqueue(self, task: "Task") -> None:
        """Takes a task whose inputs are ready, for its first attempt or a later one."""

    def withdraw(self, task: "Task") -> None:
        """Hears that a task has ended without an answer from a worker."""


class WorkerConnection(Protocol):
    """What a task has been sent over: a `HeldLease` or an `ActorConnection`."""

    worker: str
    in_flight: "dict[int, Task]"
    is_ordered: bool  # Whether the worker runs them one at a time, in order.
    busy_since: float  # The Unix time of its last answer, or of a later task that found it idle.

    @property
    def runs_on(self) -> str:
        """The agent of the worker's node."""

    def on_answered(self, task: "Task", took_s: float) -> None:
        """The worker has finished the task."""

    def on_handed_back(self, task: "Task", drops_later: bool) -> None:
        """The worker has not run it to its end, and may have dropped the calls behind it too."""

    def interrupt(self, task: "Task", force: bool) -> None:
        """Does what it takes to cancel the task, apart from telling the worker."""


class Reclaimable(Protocol):
    """A task's deposit with the agent. See `deposits.py`."""

    is_reclaiming: bool

    def reclaim_then(self, action: Callable[[], None]) -> None:
        """Calls back once the task is with its owner again, or has been sent to a worker."""


class Task:
    """One call of a remote function or of an actor's method, over all its attempts."""

    __slots__ = (
        "number",
        "spec",
        "route",
        "arguments",
        "inputs",
        "returns",
        "parent",
        "stream",
        "missing_inputs",
        "attempts",
        "sent_to",
        "ticket",
        "cancelled",
        "cancels_children",
        "ended",
        "keeps_alive",
        "is_rerun",
        "deposit",
    )

    def __init__(
        self,
        number: int,
        spec: TaskSpec,
        route: Route,
        arguments: Value,
        inputs: InputRecords | None,
        returns: list[ObjectRecord],
        parent: Parent | None,
    ) -> None:
        self.number = number
        self.spec = spec
        self.route = route
        self.arguments = arguments
        self.inputs = inputs
        self.returns = returns  # For a generator, the one record that marks its end.
        self.parent = parent
        self.stream: Stream | None = None  # For a generator.
        self.missing_inputs = 0  # How many of its inputs have no value yet.
        self.attempts = 0  # How many have failed.
        self.sent_to: WorkerConnection | None = None
        self.ticket = 0  # That of its latest attempt. An actor call has none.
        self.cancelled = False
        self.cancels_children = False
        self.ended = False
        self.keeps_alive: ObjectRecord | None = None  # What keeps the actor of a call alive.
        self.is_rerun = False  # It is run to make a lost result again.
        self.deposit: Reclaimable | None = None

    @property
    def parent_id(self) -> TaskId:
        return self.parent.task_id if self.parent else NO_TASK

    @property
    def may_retry(self) -> bool:
        limit = self.spec.max_retries
        return not self.cancelled and (limit < 0 or self.attempts < limit)

    @property
    def waits_for_reader(self) -> bool:
        """Whether it is a generator under back-pressure."""
        options = self.spec.call_options
        return options is not None and bool(options.backpressure or options.actor_backpressure)

    @property
    def worker(self) -> str:
        """The worker that it has been sent to, or nothing."""
        return self.sent_to.worker if self.sent_to else ""

    @property
    def is_first_in_flight(self) -> bool:
        """Whether it has been sent, and no earlier task over that connection is unanswered."""
        return self.sent_to is not None and next(iter(self.sent_to.in_flight), None) == self.number


def pending_task_of(record: ObjectRecord) -> Task | None:
    """The task of this process that is making an object, until that has a value."""
    return cast("Task | None", record.task)
