"""Which of the queued jobs have a lease request open.

The agents decide whose turn it is, but a hundred thousand requests would slow them down. So jobs
that ask for the same thing, in the same account, stand in a *line*, by priority and then by
arrival, and only those at its front ask. Whichever the scheduler would choose next is among those.
"""

import itertools
from collections.abc import Hashable

from shoal._core.control.submissions.states import SubmittedJob
from shoal._core.control.submissions.table import set_member

FRONT_SIZE = 64


class Line:
    """Queued jobs that differ in nothing that decides whether there is room for them."""

    def __init__(self) -> None:
        self.jobs: list[SubmittedJob] = []  # By rank.
        self.run_count = 0

    @property
    def front(self) -> list[SubmittedJob]:
        return self.jobs[:FRONT_SIZE]


class Lines:
    """All the lines that are not empty."""

    def __init__(self) -> None:
        self.all: dict[Hashable, Line] = {}
        self.run_counts: dict[SubmittedJob, int] = {}  # How many runs each job could begin now.
        self.at_front: dict[SubmittedJob, None] = {}

    def line_of(self, job: SubmittedJob) -> Line:
        return self.all[_line_key(job)]

    def is_behind_equal(self, job: SubmittedJob) -> bool:
        """Whether a job ahead of it waits for one lease just like its own."""
        if job not in self.at_front or job.runs is not None:
            return False
        ahead = itertools.takewhile(lambda other: other is not job, self.line_of(job).jobs)
        return any(
            other.runs is None
            and other.spec.environment == job.spec.environment
            and (not job.spec.quota or other.whole is job.whole)  # Or each has a quota to itself.
            for other in ahead
        )

    def set_run_count(self, job: SubmittedJob, count: int) -> SubmittedJob | None:
        """A job with no runs leaves its line. Returns any other that joins or leaves the front."""
        before = self.run_counts.get(job, 0)
        if count == before:
            return None
        key = _line_key(job)
        line = self.all.get(key) or self.all.setdefault(key, Line())
        line.run_count += count - before
        if count:
            self.run_counts[job] = count
        else:
            del self.run_counts[job]
        position = set_member(line.jobs, job, count > 0)
        if not line.jobs:
            del self.all[key]
        if position is None or position >= FRONT_SIZE:
            return None
        self._set_at_front(job, count > 0)
        boundary = FRONT_SIZE if count else FRONT_SIZE - 1
        if boundary >= len(line.jobs):
            return None
        self._set_at_front(line.jobs[boundary], not count)
        return line.jobs[boundary]

    def check(self) -> None:
        assert set(self.at_front) == {job for line in self.all.values() for job in line.front}
        for line in self.all.values():
            assert line.run_count == sum(self.run_counts[job] for job in line.jobs)

    def _set_at_front(self, job: SubmittedJob, is_at_front: bool) -> None:
        if is_at_front:
            self.at_front[job] = None
        else:
            del self.at_front[job]


def _line_key(job: SubmittedJob) -> Hashable:
    spec = job.spec
    return (
        spec.account,
        spec.quota,
        spec.shape,
        spec.selector,
        spec.nodes,
        spec.time_limit_s,  # A short job may be backfilled where a long one may not.
        spec.parent_jobs,
    )
