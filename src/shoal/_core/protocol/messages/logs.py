"""What workers print: its way from a worker through its agent to the head, and to a reader."""

import enum

from shoal._core.ids import NO_ACTOR, NO_TASK, ActorId, TaskId
from shoal._core.protocol.messages.base import Message, Part, Question


class Printed(Message, tag=149):
    """A worker's output, for its agent: whole lines, unless the program has flushed less."""

    text: str
    is_stderr: bool
    label: str
    pid: int
    task: TaskId


class KeepLastLines(Message, tag=180):
    """From a worker: a task that has printed has failed, so later output must not push that out."""

    task: TaskId


class GapCause(enum.Flag):
    """Why lines were dropped. Gaps that meet become one, with all their causes."""

    WORKER_BOUND = 1
    CLUSTER_BOUND = 2
    TOO_FAST = 4  # They were printed faster than the head takes them.
    HEAD_AWAY = 8  # The head took nothing for a while.
    HEAD_LOST = 16  # The head had them, and has no record of what became of them.


class LogChunk(Part):
    """Consecutive lines of one worker's output, or a gap where they were."""

    first_line: int  # A worker's lines are numbered from 0.
    lines: int
    began_at: float
    ended_at: float
    tasks: list[TaskId] | None  # Those that printed the lines. None if they are many.
    data: bytes = b""  # See `_core/logs/chunks.py`.
    gap: GapCause | None = None
    is_protected: bool = False  # It has a failure's last lines.
    serial: int = 0  # The head numbers all chunks as they arrive.

    @property
    def end_line(self) -> int:
        return self.first_line + self.lines


class LogSource(Part):
    """The worker whose log it is."""

    worker: str  # Its name.
    node_id: str
    pid: int
    actor_id: ActorId = NO_ACTOR
    actor_name: str = ""
    actor_line: int = 0  # The lines before this one are those of tasks that it ran earlier.
    unfinished: LogChunk | None = None  # Lines that may still change, such as a progress bar.


class WorkerOutput(Part):
    """Some chunks of one worker's log."""

    source: LogSource
    chunks: list[LogChunk]
    failed_tasks: list[TaskId] = []  # Their last lines may be in chunks that were sent earlier.


class AddLogs(Question[None], tag=181):
    """From an agent, which sends the next batch only when this one has been saved."""

    serial: int
    outputs: list[WorkerOutput]
    complete_until: float  # With this batch, the head has all that the node printed before then.
    has_more: bool


class CloseLogs(Message, tag=182):
    """From an agent that is leaving: the head has all that its node has printed."""


class NodeLogState(enum.Enum):
    """Whether the head has, or will get, all of a node's output."""

    OPEN = enum.auto()
    CLOSED = enum.auto()
    UNHEARD = enum.auto()  # It was open when the control service last ran, and has not come back.
    LOST = enum.auto()  # The node ended without closing its logs.
    NOT_KEPT = enum.auto()  # It ran a release that kept logs only on the node.


class NodeLogs(Part):
    """How much of one node's output the head has had."""

    state: NodeLogState
    complete_until: float = 0.0
    ended_at: float = 0.0  # Of a node that is not open: when it was last known to be alive.
    last_batch: int = 0
    forgotten_until: float = 0.0  # Logs that ended before then may be gone, without a gap.


class LogQuery(Part):
    """Which output to return. A field that is left empty matches everything."""

    node_id: str = ""
    worker: str = ""  # Its name.
    pid: int = 0
    job_ids: list[str] = []
    actor_id: ActorId = NO_ACTOR
    task: TaskId = NO_TASK
    text: str = ""  # In lower case.
    until: float = 0.0


class LogPage(Part):
    """The chunks that may hold what a query asks for, out of as many as one answer looks at."""

    outputs: list[WorkerOutput]
    cursor: int  # The serial number of the last chunk that was looked at.
    is_last: bool
    earlier_until: float  # No chunk before the cursor has a line from after this time.
    newest: int  # The serial number of the newest chunk.
    unfinished: list[LogSource]
    incomplete_nodes: dict[str, NodeLogs]  # By node key.
    is_disk_full: bool


class ReadLogs(Question[LogPage], tag=183):
    """Asks for the chunks after a cursor, or for those before it. None is the log's far end."""

    query: LogQuery
    cursor: int | None
    is_backwards: bool


class ListLogSources(Question[list[LogSource]], tag=184):
    """Asks for the workers that have a log, the oldest first."""

    query: LogQuery
