"""Measures for how long a cluster has had no program and no job. Detached actors do not count."""

from collections.abc import Sequence

from shoal._core.protocol.messages import JobRecord


class IdleTimer:
    """It is given a look at the cluster every few seconds."""

    def __init__(self) -> None:
        self._idle_since: float | None = None
        self._last_ended_at = 0.0

    def idle_s(self, now: float, jobs: Sequence[JobRecord], has_submissions: bool) -> float:
        """`has_submissions` says whether any is queued or running."""
        last_ended_at = max((job.ended_at for job in jobs), default=0.0)
        if has_submissions or any(job.is_running for job in jobs):
            self._idle_since = None
            return 0.0
        # A program may have come and gone since the last look.
        if self._idle_since is None or last_ended_at != self._last_ended_at:
            self._idle_since, self._last_ended_at = now, last_ended_at
        return now - self._idle_since
