"""The states of a submitted job.

A job is HELD until the jobs that it comes after have succeeded. It is then QUEUED, and waits for a
lease like a task. It is RUNNING from when a supervisor is given its command. That is saved before
the supervisor hears of it, so no command starts twice. When the command has ended, the job waits
for the files that it wrote, and then it has ENDED.

A run of an array is a job of its own, and the array's state sums up those of its runs.

The state itself is not saved: it follows from the job's `SubmissionProgress`, which is.
"""

import enum
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator

from msgspec.structs import replace

from shoal._core.protocol.messages import (
    ArraySpec,
    SubmissionProgress,
    SubmissionSpec,
    SubmissionStatus,
    run_name,
)

RERUN_MARK = "+"

_MOST_DIGITS = 20


class SubmissionState(enum.Enum):
    """Where a submitted job is in its life. Users see the coarser `JobStatus`."""

    HELD = enum.auto()
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()  # A user has stopped it, and some of it may still run.
    ABORTING = enum.auto()  # A part of it has failed, and the rest may still run.
    SAVING_FILES = enum.auto()
    ENDED = enum.auto()

    @property
    def is_pending(self) -> bool:
        """Whether the job waits to begin."""
        return self in (SubmissionState.HELD, SubmissionState.QUEUED)

    @property
    def is_over(self) -> bool:
        """Whether its command has ended for good."""
        return self in (SubmissionState.SAVING_FILES, SubmissionState.ENDED)


_HELD, _QUEUED, _RUNNING, _STOPPING, _ABORTING, _SAVING_FILES, _ENDED = SubmissionState

TRANSITIONS = {
    # An array ends without beginning if each of its runs is stopped.
    _HELD: {_HELD, _QUEUED, _STOPPING, _ABORTING, _ENDED},
    _QUEUED: {_RUNNING, _STOPPING, _ABORTING, _SAVING_FILES, _ENDED},
    # A supervisor may give a run back that it has not begun.
    _RUNNING: {_QUEUED, _STOPPING, _ABORTING, _SAVING_FILES, _ENDED},
    _STOPPING: {_ABORTING, _SAVING_FILES, _ENDED},
    _ABORTING: {_ABORTING, _QUEUED, _SAVING_FILES, _ENDED},  # It is queued for a retry.
    _SAVING_FILES: {_ENDED},
    _ENDED: {_HELD, _QUEUED},  # It is run again.
}


def state_of(progress: SubmissionProgress) -> SubmissionState:
    if progress.outcome is not None:
        return _ENDED
    if progress.pending_outcome is not None:
        return _SAVING_FILES
    if progress.failure is not None:
        return _ABORTING
    if progress.is_stopping:
        return _STOPPING
    if progress.began_at is not None:
        return _RUNNING
    return _HELD if progress.awaited else _QUEUED


class SubmittedJob:
    """All that the control service knows of a job, an array, or a run of an array."""

    __slots__ = ("id", "spec", "progress", "state", "rank", "runs", "array", "index")

    def __init__(
        self,
        spec: SubmissionSpec,
        progress: SubmissionProgress,
        arrival: int,
        array: "SubmittedJob | None" = None,
        index: int | None = None,
    ) -> None:
        self.id = spec.submission_id
        self.spec = spec
        self.progress = progress
        self.state = state_of(progress)
        self.rank = (-(spec.priority or 0), arrival, index or 0)  # The smallest goes first.
        self.runs = ArrayRuns(spec.array) if spec.array else None
        self.array = array  # The one of which it is a run.
        self.index = index

    @property
    def arrival(self) -> int:
        return self.rank[1]

    @property
    def key(self) -> str:
        """Names it to agents. It changes with a rerun, which so gets new copies of its folder."""
        reruns = self.progress.reruns
        return f"{self.spec.key}{RERUN_MARK}{reruns}" if reruns else self.spec.key

    @property
    def whole(self) -> "SubmittedJob":
        """What was submitted: its array, or else the job itself."""
        return self.array or self

    @property
    def status(self) -> SubmissionStatus:
        if self.progress.outcome is not None:
            return self.progress.outcome.status
        return SubmissionStatus.PENDING if self.state.is_pending else SubmissionStatus.RUNNING

    @property
    def is_cut_short(self) -> bool:
        """Whether nothing more of it may begin."""
        return not self.state.is_pending and self.state is not _RUNNING

    def new_run(self, index: int, progress: SubmissionProgress) -> "SubmittedJob":
        """A run of this array, which is in no table yet."""
        name, key = run_name(self.id, index), f"{self.spec.key}-{index}"
        spec = replace(self.spec, submission_id=name, key=key, array=None, after=[])
        return SubmittedJob(spec, progress, self.arrival, self, index)


class ArrayRuns:
    """The runs of an array. Each gets a record only when needed, so a large array is cheap."""

    def __init__(self, spec: ArraySpec) -> None:
        self.size = spec.size
        self.by_index: dict[int, SubmittedJob] = {}  # Those that have a record.
        self.queued: OrderedDict[int, SubmittedJob] = OrderedDict()
        self.active: dict[int, SubmittedJob] = {}  # They have begun, and have yet to end.
        self.ended: Counter[SubmissionStatus] = Counter()
        self._throttle = spec.throttle or self.size
        self._ranges = [range(*each) for each in spec.ranges]
        self._unrecorded = (index for index in self.indexes() if index not in self.by_index)

    def index_named(self, array_id: str, name: str) -> int | None:
        """The index of the run that has this name, if the array has such a run."""
        digits = name.rpartition("_")[2]
        if not (digits.isdecimal() and len(digits) < _MOST_DIGITS):
            return None
        index = int(digits)
        is_run = name == run_name(array_id, index) and any(index in each for each in self._ranges)
        return index if is_run else None

    def indexes(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._ranges)

    def next_unrecorded(self) -> int:
        return next(self._unrecorded)

    @property
    def unrecorded_count(self) -> int:
        return self.size - len(self.by_index)

    @property
    def waiting_count(self) -> int:
        return self.unrecorded_count + len(self.queued)

    @property
    def startable_count(self) -> int:
        """How many of the waiting runs the throttle would let begin."""
        return max(0, min(self.waiting_count, self._throttle - len(self.active)))
