"""Between a caller and a worker: tasks and actor calls, and what becomes of them.

The field `task` is always the caller's number for the task, and `function` its number for a
function. A call is answered by `TaskDone`, or by one of the messages that stand in place of that.
"""

from msgspec import Struct

from shoal._core.protocol.messages.base import Message, Part
from shoal._core.protocol.messages.values import BlobLocation, WireInputs, WireValue
from shoal._core.scheduling.accelerators import DeviceIds
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import Devices

# Special values of `num_returns`.
STREAMING = -1
DYNAMIC = -2

ALL_ITEMS = 2**62
"""As the count of `ItemsConsumed`: the generator need not wait for its reader any more."""


class ExpectedImports(Struct, frozen=True, array_like=True):
    """The heavy packages that a function or an actor class will need in its worker."""

    name: str = ""  # Of the function or class. An agent learns what else is imported under it.
    modules: tuple[str, ...] = ()
    likely: tuple[str, ...] = ()  # Worth importing in the background, but not worth waiting for.
    starts_cold: bool = False  # Its code may change what such packages see when imported.
    may_wait: bool = True  # For a fork server to import them. Not if other work would wait too.


NO_IMPORTS = ExpectedImports()


class CallOptions(Struct, array_like=True, frozen=True):
    """The options of a call that its worker needs to know. A call with none sends None."""

    num_returns: int = 1  # A count, or STREAMING.
    name: str = ""
    retry_on: bytes | bool = False  # Every exception, none, or a pickled tuple of classes.
    backpressure: int = 0  # How many items a generator may be ahead of its reader. 0 for any.
    concurrency_group: str = ""
    timeout_s: float = 0.0
    actor_backpressure: int = 0  # Like `backpressure`, for all generators of an actor together.
    objects_per_yield: int = 1  # Above 1, each `yield` gives a tuple of so many items.


class Assignment(Part):
    """What a lease gives to the work that runs under it."""

    request: Request
    devices: Devices
    accelerators: DeviceIds = ()


class BeginLease(Message, tag=15):
    """Tells a worker what the sender's next tasks run under."""

    assignment: Assignment


class DefineFunction(Message, tag=16):
    """Gives a worker a pickled function, before the first task that calls it."""

    function: int
    name: str
    code: WireValue
    max_calls: int


class ForgetFunctions(Message, tag=17):
    """Has a worker drop functions that the sender has defined."""

    functions: list[int]


class RunTask(Message, tag=18):
    """Queues a task at a worker, which runs it only if it can claim the ticket."""

    ticket: int
    task: int
    function: int
    arguments: WireValue
    inputs: WireInputs | None = None
    call_options: CallOptions | None = None


class RunActorCall(Message, tag=19):
    """Calls a method of the actor that the worker holds."""

    task: int
    method: str
    arguments: WireValue
    inputs: WireInputs | None = None
    call_options: CallOptions | None = None


class BeginWithin(Message, tag=20):
    """Follows a call that has a `schedule_timeout_s`, with the time that it has left."""

    task: int
    seconds: float


class CallExpired(Message, tag=21):
    """In place of `TaskDone`: the call has not begun in time, and never will."""

    task: int
    running: list[str]  # The names of the calls that the actor was busy with.


class ActorExiting(Message, tag=22):
    """In place of `TaskDone`: the call has called `exit_actor`. The death is its answer."""

    task: int


class TaskDone(Message, tag=23):
    """The results of a task or an actor call. They may be errors."""

    task: int
    values: list[WireValue]
    began: float  # Unix time, or 0 if it was cancelled before it began.
    took_s: float
    retriable: bool = False  # It raised an exception that `retry_exceptions` covers.


class InputLost(Message, tag=24):
    """In place of `TaskDone`: the task did not run, because an argument is not where it was."""

    task: int
    lost: BlobLocation
    # To keep them in order, the actor drops the caller's later calls until `ResumeCalls`.
    drops_later: bool = False


class TaskPreempted(Message, tag=25):
    """In place of `TaskDone`: the task was stopped for more urgent work, and is to run again."""

    task: int


class TaskNeedsColdWorker(Message, tag=203):
    """In place of `TaskDone`: it imported a package that was preloaded under other conditions."""

    task: int
    has_begun: bool  # If not, it was still being unpickled, and running it again costs no retry.
    error: bytes  # Pickled. It fails with this if it has no retry left.


class LastResult(Message, tag=190):
    """Comes before the result of a worker's last task: it will begin no other."""


class ResumeCalls(Message, tag=26):
    """After an `InputLost` that dropped later calls: those that follow this are to be run."""


class ItemYielded(Message, tag=27):
    """One item of a generator. The first has the index 0."""

    task: int
    index: int
    value: WireValue


class ItemsConsumed(Message, tag=28):
    """Tells a generator how many of its items the program has taken."""

    task: int
    count: int


class CancelTask(Message, tag=29):
    """Has a worker drop or interrupt a call and, if `recursive`, the tasks that it submitted."""

    task: int
    recursive: bool


class Output(Message, tag=30):
    """Whole lines that a worker printed, for its job's driver."""

    text: str
    is_stderr: bool
    label: str
