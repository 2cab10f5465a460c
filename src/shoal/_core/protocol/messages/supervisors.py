"""Between the control service and supervisors, the workers that run the commands of submitted jobs.

A supervisor sends one report at a time, and learns of runs only from the answers.
"""

import enum

from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.protocol.messages.calls import Assignment
from shoal._core.protocol.messages.submissions import (
    RunAssignment,
    SubmissionOutcome,
    SubmissionSpec,
)

PAUSE_UNHEARD_AFTER_S = 10.0
"""A command that may be retried runs at most this long after its last answered report."""


class Supervise(Message, tag=115):
    """Tells a worker that it has been leased for a job's command."""

    lease: int
    ticket: int  # The first.
    assignment: Assignment
    spec: SubmissionSpec


class SupervisorState(enum.IntEnum):
    """What a supervisor is doing under one lease."""

    WANTS_RUNS = 0  # It has no run, and has claimed a ticket for more.
    BUSY = 1
    DONE = 2


class RunOutput(Part):
    """What a run has printed since the last report."""

    index: int | None
    dropped: int  # How many bytes before `data` could not be sent in time.
    data: bytes


class EndedRun(Part):
    """A run whose processes have all ended."""

    index: int | None
    outcome: SubmissionOutcome
    began_ago_s: float
    ended_ago_s: float


class SupervisorReport(Question[list[RunAssignment] | None], tag=116):
    """A supervisor's news. The reply has the runs that it wants, or is None if it is unwanted."""

    lease: int
    serial: int  # Tells a report that comes twice, after a restart, from the next.
    state: SupervisorState
    ticket: int  # The last that it has claimed.
    most_runs: int = 1  # How many it would take at once.
    port: int = 0  # From a member of a gang: one that is free on its node.
    is_reusable: bool = True  # False once some process has outlived SIGKILL.
    output: list[RunOutput] = []
    ended: list[EndedRun] = []
    returned: list[int | None] = []  # The indexes of runs that it gives back, and never began.


class StopRun(Message, tag=117):
    """Has a supervisor end a run's processes, or give the run back if it has yet to begin."""

    lease: int
    index: int | None


class AwaitDrain(Question[float], tag=120):
    """A supervisor asks its agent. Answered with the seconds left, when there is a new deadline."""


class LendCpus(Message, tag=118):
    """To an agent: the commands of these jobs hold CPUs for which their own work waits."""

    jobs: tuple[str, ...]
