"""Messages about submitted jobs: between the control service and its clients and agents.

Clients name a job by its `submission_id`, which may be used again once the job is deleted. Agents
name it by its `key`. A run of an array has the id that `run_name` gives it, and can be asked about
like any job.
"""

import enum

from shoal._core.ids import short_id
from shoal._core.protocol.messages.base import Message, Part, Question, Refusal
from shoal._core.scheduling.labels import Selector
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import Shape

LOG_BYTES_PER_JOB = 8 * 2**20
"""Of a longer log, the end is kept."""

ARCHIVE_PIECE_BYTES = 2**21

MOST_RUNS_PER_ARRAY = 1_000_000


def run_name(submission_id: str, index: int | None) -> str:
    """The id of a run of an array. Without an index, it is the job's own."""
    return submission_id if index is None else f"{submission_id}_{index}"


class ArraySpec(Part):
    """The runs of an array."""

    ranges: list[tuple[int, int, int]]  # As for `range`: start, stop, step. No index comes twice.
    throttle: int = 0  # How many may run at once. 0 means any number.

    @property
    def size(self) -> int:
        return sum(len(range(*each)) for each in self.ranges)


class SubmissionSpec(Part):
    """A job as it was submitted."""

    submission_id: str
    key: str  # Random: tells a job that was sent twice from another with the same id.
    entrypoint: str  # The command, for people.
    command: list[bytes]  # A program and its arguments, or one line for the shell.
    folder: str = ""  # The submitter's.
    environment: str = ""
    shape: Shape = ()
    selector: Selector = ()
    metadata: dict[str, str] = {}
    priority: int | None = None
    weight: float | None = None
    quota: Shape = ()
    time_limit_s: float | None = None
    max_kept_bytes: int | None = None
    user: str = ""
    account: str = ""
    array: ArraySpec | None = None
    after: list[str] = []  # The jobs that must succeed first.
    retries: int = 0  # How often it is requeued when its node is lost or drained.
    nodes: int = 0  # The size of its gang. 0 for a job that is no gang.
    output: str = ""  # A pattern for the name of the file that gets its whole log.
    parent_jobs: tuple[str, ...] = ()  # Those within which it was submitted, the outermost first.


class RunAssignment(Part):
    """What a supervisor is told of one run of a job's command."""

    index: int | None = None  # In its array.
    attempt: int = 0  # How often it has begun before, with retries and reruns.
    rank: int | None = None  # In its gang.
    peers: list[str] = []  # The IP address of each rank's node.
    port: int = 0  # One that was free on the node of rank 0.


class SubmissionStatus(enum.StrEnum):
    """A job's state as clients see it. Each value is one of the public `JobStatus`."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"


class SubmissionError(enum.StrEnum):
    """Why a job has failed. Each value is one of the public `JobErrorType`."""

    ENVIRONMENT_FAILED = "RUNTIME_ENV_SETUP_FAILURE"
    COMMAND_NOT_STARTED = "JOB_ENTRYPOINT_COMMAND_START_ERROR"
    COMMAND_FAILED = "JOB_ENTRYPOINT_COMMAND_ERROR"
    TIME_LIMIT = "JOB_TIME_LIMIT_EXCEEDED"
    NODE_DRAINED = "JOB_NODE_DRAINED"
    OUT_OF_MEMORY = "JOB_OUT_OF_MEMORY"
    OUTPUT_FAILED = "JOB_OUTPUT_FAILED"
    SUPERVISOR_NOT_STARTED = "JOB_SUPERVISOR_ACTOR_START_FAILURE"
    SUPERVISOR_RAISED = "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE"
    SUPERVISOR_DIED = "JOB_SUPERVISOR_ACTOR_DIED"


class SubmissionOutcome(Part):
    """How a submitted job has ended."""

    status: SubmissionStatus
    message: str
    error_type: SubmissionError | None = None
    exit_code: int | None = None
    is_node_lost: bool = False


class FolderState(enum.IntEnum):
    """What has become of the files in one copy of a job's folder."""

    OPEN = 0  # The job may still write there.
    SENDING = 1
    KEPT = 2
    LOST = 3
    DROPPED = 4  # To make room for the files of later jobs.

    @property
    def is_awaited(self) -> bool:
        return self in (FolderState.OPEN, FolderState.SENDING)

    @property
    def takes_room(self) -> bool:
        return self in (FolderState.SENDING, FolderState.KEPT)


class OmittedFiles(Part):
    """Files that a job wrote, and that were not kept."""

    reason: str  # For people. It completes "Not kept, ...".
    count: int
    size: int
    examples: list[str]

    @property
    def names(self) -> str:
        named, more = ", ".join(self.examples), self.count - len(self.examples)
        return f"{named} and {more:,} more" if more > 0 else named


class SubmissionFolder(Part):
    """A job's copy of its folder on one node."""

    node_id: str
    upload: str  # The digest of what it is a copy of. Empty for a folder that began empty.
    is_main: bool = False  # Whether the command runs in it.
    state: FolderState = FolderState.OPEN
    size: int = 0  # Of the files that are kept, or that room is reserved for.
    file_count: int = 0
    omissions: list[OmittedFiles] = []
    problem: str = ""  # Why it is lost.
    was_in_use: bool = False  # Whether the job still had workers there when it was saved.
    unsent_path: str = ""  # Where the node leaves the files if it cannot send them.
    rerun: int = 0  # How often the job had been run again when the copy was made.

    @property
    def name(self) -> str:
        plain = f"{short_id(self.node_id)}-{self.upload[:12] or 'empty'}"
        return name_in_rerun(plain, self.rerun)


def name_in_rerun(folder_name: str, rerun: int) -> str:
    """Agents know a copy by its plain name, and only the control service counts reruns."""
    return f"{folder_name}-rerun-{rerun}" if rerun else folder_name


class SubmissionProgress(Part):
    """What has become of a job. Times are Unix times."""

    submitted_at: float
    node_id: str = ""
    node_ip: str = ""
    began_at: float | None = None
    ended_at: float | None = None
    is_stopping: bool = False
    outcome: SubmissionOutcome | None = None
    driver: tuple[str, int] | None = None  # The job id and pid of its first program to connect.
    folders: list[SubmissionFolder] = []
    # How its command has ended. This becomes the outcome when the job's files have come.
    pending_outcome: SubmissionOutcome | None = None
    attempts: int = 0  # How often its command has begun.
    retries_used: int = 0
    reruns: int = 0
    stopped_by: str = ""  # The user who stopped it.
    gang_node_ids: list[str] = []  # By rank.
    awaited: list[str] = []  # The jobs that it comes after, and that have yet to succeed.
    # How a part of it has failed, while other parts may still run.
    failure: SubmissionOutcome | None = None


class SubmissionReport(Part):
    """What a client is told of a submitted job."""

    spec: SubmissionSpec
    progress: SubmissionProgress
    status: SubmissionStatus
    message: str
    notice: str = ""  # What someone who follows its log should be told: why it waits, say.
    number: int = 0  # Its position in a list, for `ListSubmissions.start`.
    place: int | None = None  # While it is queued: from 1, by priority and then by arrival.
    estimated_start: float | None = None
    index: int | None = None  # Of a run of an array.
    run_counts: dict[SubmissionStatus, int] = {}  # Of an array.
    log_bytes: int = 0  # How much it has printed, kept or not.


class SubmissionFilter(Part):
    """Which jobs are meant. A field that is left empty matches all."""

    statuses: list[SubmissionStatus] = []
    user: str = ""
    account: str = ""
    array: str = ""  # Means the runs of this array. Otherwise an array counts as one job.
    has_log: bool = False  # Means only those that have printed something.


class LogPiece(Part):
    """A part of a job's log, and the job's state when it was read."""

    offset: int  # Later than was asked for, if the bytes before it have been dropped.
    data: bytes
    report: SubmissionReport


class AskDurability(Question[bool], tag=108):
    """Answered with whether the head can come back, with its jobs, after it has ended."""


class SubmitJob(Question[Refusal | None], tag=109):
    """Puts a job in the queue."""

    spec: SubmissionSpec


class DescribeSubmission(Question[SubmissionReport | Refusal], tag=110):
    """Asks for the state of one job. The answer waits for the job's end, for `wait_s` at most."""

    submission_id: str
    wait_s: float = 0.0


class ListSubmissions(Question[list[SubmissionReport]], tag=111):
    """Asks for the state of jobs, oldest first. Only the first few that wait say why."""

    wanted: SubmissionFilter | None = None
    start: int = 0  # For the next page, one more than the `number` of the last report.
    limit: int | None = None


class ReadSubmissionLog(Question[LogPiece | Refusal], tag=112):
    """Reads a log from an offset on. If there is nothing yet, it waits for `wait_s` at most."""

    submission_id: str
    offset: int
    wait_s: float = 0.0


class StopSubmission(Question[bool | Refusal], tag=113):
    """Begins to stop a job. The reply is whether the job had yet to end."""

    submission_id: str
    user: str = ""
    force: bool = False  # Needed for another user's job.


class StopMatchingSubmissions(Question[list[str] | Refusal], tag=300):
    """Begins to stop all matching jobs that have yet to end, or none. The reply has their ids."""

    wanted: SubmissionFilter
    user: str = ""
    force: bool = False


class RerunSubmission(Question[int | Refusal], tag=301):
    """Queues a job or a run again that has failed or was stopped or, of an array, each such run.

    What is named must have ended. The reply is the number of runs that were queued.
    """

    submission_id: str
    reruns: int  # As last reported, so that a question that is sent twice acts once.
    user: str = ""
    force: bool = False


class DeleteSubmission(Question[Refusal | None], tag=114):
    """Forgets a job that has ended, with its log and its files."""

    submission_id: str
    user: str = ""
    force: bool = False


class CommandRecord(Part):
    """A submitted job as `explain` and the autoscaler see it."""

    submission_id: str
    status: SubmissionStatus
    message: str
    is_held: bool  # It waits for other jobs to succeed.
    job_policy: JobPolicy
    request: Request  # For one run on one node.
    gang_size: int
    run_count: int  # How many of its runs could begin now, given the room.
    queues: list[int]  # Under which it asks for leases.
    group: str  # Its gang's placement group, if that has been asked for.
    job_count: int = 1  # It may stand for the like jobs behind it too, with their runs.


class DescribeCommands(Question[tuple[list[CommandRecord], list[CommandRecord]]], tag=302):
    """Asks for the jobs that wait, and for the jobs with these ids."""

    wanted: list[str]


class JoinSubmission(Message, tag=119):
    """A program of a submitted job has connected."""

    submission_id: str  # In an array, the run's.
    job_id: str
    pid: int


class AwaitSubmissionEnd(Question[None], tag=121):
    """An agent asks. Answered when the job's command has ended."""

    key: str


class OpenSubmissionFolder(Question[bool], tag=122):
    """An agent reports a new copy. The reply is whether what is written there is to be sent."""

    key: str
    folder: SubmissionFolder


class ArchiveReservation(Part):
    """The room that the head has set aside for the files of one copy of a job's folder."""

    granted_bytes: int
    job_limit_bytes: int
    is_head_full: bool  # Whether less was granted than the job's limit allows.


class ReserveArchive(Question[ArchiveReservation | None], tag=123):
    """Asks for room for a copy's files. The reply is None if they are no longer wanted."""

    key: str
    folder: str
    sizes: list[int]  # Of the files, smallest first.


class WriteArchive(Question[bool], tag=124):
    """Sends a piece of a copy's archive. The reply is whether it was stored."""

    key: str
    folder: str
    offset: int
    data: bytes


class CloseSubmissionFolder(Question[bool], tag=125):
    """An agent has sent all that it will of a copy. The reply is whether the files are kept."""

    key: str
    folder: str
    was_in_use: bool = False
    size: int = 0
    file_count: int = 0
    omissions: list[OmittedFiles] = []
    problem: str = ""  # Why nothing is kept.


class WrittenFiles(Part):
    """What a lone driver's workers wrote in one copy of its folder."""

    names: str  # For people.
    folder: str  # Where the node leaves them when the program has ended.


class DescribeWrittenFiles(Question[list[WrittenFiles]], tag=126):
    """A driver asks an agent what it has written in its copies there."""


class ReadArchive(Question[bytes | Refusal], tag=127):
    """Reads a piece of a copy's archive. The piece is empty at the end."""

    key: str
    folder: str
    offset: int
