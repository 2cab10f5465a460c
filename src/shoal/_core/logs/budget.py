"""Chooses which log to drop when too much is held, so that noise costs the noisy.

Small and large logs have separate budgets. Within each, a job that holds more than a quarter gives
up its own logs first. Otherwise the log that has been quiet for longest goes.
"""

from collections import Counter, OrderedDict

SMALL_LOG_BYTES = 256 * 2**10
SMALL_LOGS_IN_ALL = 64 * 2**20
LARGE_LOGS_IN_ALL = 192 * 2**20


class LogPool:
    """Logs that share a budget. The one that was written last comes last."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._total = 0
        self._logs: OrderedDict[str, tuple[str, int]] = OrderedDict()  # Its job and its size.
        self._logs_of_job: dict[str, OrderedDict[str, None]] = {}
        self._held_by_job: Counter[str] = Counter()
        self._greedy_jobs: dict[str, None] = {}

    def add(self, log: str, job: str, size: int) -> None:
        self._logs[log] = (job, size)
        self._logs_of_job.setdefault(job, OrderedDict())[log] = None
        self._count(job, size)

    def discard(self, log: str) -> None:
        if log in self._logs:
            job, size = self._logs.pop(log)
            del self._logs_of_job[job][log]
            self._count(job, -size)
            if not self._logs_of_job[job]:
                del self._logs_of_job[job], self._held_by_job[job]

    def next_to_drop(self) -> str | None:
        if self._total <= self._budget:
            return None
        if self._greedy_jobs:
            job = max(self._greedy_jobs, key=self._held_by_job.__getitem__)
            return next(iter(self._logs_of_job[job]))
        return next(iter(self._logs))

    def _count(self, job: str, change: int) -> None:
        self._total += change
        self._held_by_job[job] += change
        if self._held_by_job[job] > self._budget // 4:
            self._greedy_jobs[job] = None
        else:
            self._greedy_jobs.pop(job, None)


class LogBudget:
    """Is told each log's size. A job has a log for each of its workers, or of its runs."""

    def __init__(self, share: float = 1.0) -> None:
        """`share` scales the budgets, which are those of the head."""
        self._small = LogPool(int(SMALL_LOGS_IN_ALL * share))
        self._large = LogPool(int(LARGE_LOGS_IN_ALL * share))

    def resize(self, log: str, job: str, size: int) -> None:
        self.discard(log)
        if size:
            (self._small if size <= SMALL_LOG_BYTES else self._large).add(log, job, size)

    def discard(self, log: str) -> None:
        self._small.discard(log)
        self._large.discard(log)

    def next_to_drop(self) -> str | None:
        """None when all fit."""
        return self._large.next_to_drop() or self._small.next_to_drop()
