"""Messages for looking inside a live process: its stacks, and a debugger at its breakpoints.

A tool asks the control service, which passes each question on (`control/debugging.py`).
"""

import enum

from shoal._core.ids import NO_ACTOR, NO_TASK, ActorId, TaskId
from shoal._core.protocol.messages.base import Message, Part, Question

LONGEST_PROFILE_S = 60.0
MOST_PROFILES_AT_ONCE = 4


class Frame(Part):
    """A place in the code. It never holds the value of a variable."""

    path: str
    line: int
    function: str
    source: str = ""  # Empty if the file is not on the process's node.


class Stack(Part):
    """Where a thread or a suspended coroutine is."""

    frames: list[Frame]  # The outermost first.
    thread: str = ""  # Its name, if that is known.
    is_awaiting: bool = False  # A coroutine, which no thread is running.
    task: TaskId = NO_TASK  # The call that it runs, if that is known.
    title: str = ""  # Of that call.
    seconds: float = 0.0  # In a profile: for how long it was here.
    count: int = 1  # Of the coroutines of no call that are at this place.
    subprocess: str = ""  # Its id and its program's name, if the thread is a subprocess's.


class SampleOutcome(enum.IntEnum):
    """How the stacks of a process were got, or why there are none."""

    ANSWERED = 0
    DUMPED = 1  # It did not answer, so they were read from its memory, once.
    SILENT = 2  # It did not answer, and its memory cannot be read.
    STOPPED = 3  # By SIGSTOP, or by a native debugger.
    ENDED = 4
    NODE_SILENT = 5
    TOO_MANY_PROFILES = 6


class ProcessStacks(Part):
    """The stacks of one driver or worker."""

    process: str  # Its address.
    outcome: SampleOutcome
    stacks: list[Stack] = []
    subprocess_stacks: list[Stack] = []  # Of the processes that a worker has started.


class SampleStacks(Question[list[ProcessStacks]], tag=460):
    """To the control service, and from there to the agents of these processes."""

    processes: list[str]
    duration_s: float = 0.0  # With 0, one sample is taken.


class SampleProcess(Question[ProcessStacks], tag=461):
    """From an agent to a process of its node."""

    until: float  # By the machine's monotonic clock, so that a late profile ends at once.


class ReadSource(Question[list[str]], tag=462):
    """Asks a driver for the lines of a script or a notebook's cell. None come if it has none."""

    driver: str
    path: str


class Pause(Part):
    """A thread of a worker that waits at a breakpoint."""

    worker: str
    session: int  # Its number in that worker. It stays the same while the thread is stepped.
    pid: int
    title: str  # Of the call.
    frame: Frame
    since: float
    task: TaskId = NO_TASK
    actor_id: ActorId = NO_ACTOR
    error: str = ""  # After an exception: the name of its class.


class PausesChanged(Message, tag=463):
    """From a worker to its agent: all its threads that are paused now."""

    pauses: list[Pause]


class BreakpointReached(Message, tag=464):
    """Has a driver tell its user how to attach."""

    pause: Pause


class DebugAction(enum.IntEnum):
    """What a debugger wants of a session."""

    ATTACH = 0  # It takes over from any other debugger.
    INPUT = 1
    WAIT = 2
    INTERRUPT = 3  # Has the running code stop at its next line.
    DETACH = 4


class DebugStatus(enum.IntEnum):
    """What a session is doing, as a debugger sees it."""

    RUNNING = 0  # A command, or the program. Ask again.
    PROMPTING = 1
    CONTINUED = 2  # This and all below end the session.
    ABORTED = 3  # By `quit`.
    CANCELLED = 4
    TAKEN_OVER = 5
    WORKER_ENDED = 6


class DebugOutput(Part):
    """What pdb has written. Positions count the characters since the session began."""

    status: DebugStatus
    text: str = ""
    end: int = 0  # The position after the text.
    is_silent: bool = False  # The worker did not answer.


class DebugCommand(Question[DebugOutput], tag=465):
    """Answered at pdb's next prompt, or after a short while. So a debugger needs no connection."""

    worker: str
    session: int
    debugger: str  # A random name.
    action: DebugAction
    received: int = 0  # The `end` of the last output.
    line: str = ""
