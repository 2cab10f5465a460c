"""How many attempts have ended in each way, by function: in the whole cluster, and in each job."""

from collections import Counter
from collections.abc import Container

from msgspec.structs import replace

from shoal._core.control.records import Records, SavedTaskTotals
from shoal._core.protocol.messages import OTHER_NAMES, CountKey, TaskCounts, TaskOutcome

MOST_NAMES = 1000
MOST_NAMES_PER_JOB = 200
MOST_JOBS = 1000

_CLUSTER = ""  # In place of a job's id.


class _Totals:
    """Counts under a limited number of names. Further names are counted together."""

    def __init__(self, most_names: int) -> None:
        self.counts: Counter[CountKey] = Counter()
        self._names: set[str] = set()
        self._most_names = most_names

    def add(self, counts: TaskCounts) -> None:
        for key, count in counts:
            if key.name in self._names or len(self._names) < self._most_names:
                self._names.add(key.name)
                self.counts[key] += count
            else:
                self.counts[replace(key, name=OTHER_NAMES)] += count


class TotalsTable:
    """The totals since the cluster's first start, whatever the history has dropped."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._cluster = _Totals(MOST_NAMES)
        self._by_job: dict[str, _Totals] = {}  # The one that changed last is last.
        self._unsaved: set[str] = set()
        for job_id, saved in records.restore("task totals", SavedTaskTotals).items():
            self._of(job_id).add(saved.counts)

    def add(self, job_id: str, counts: TaskCounts) -> None:
        if counts:
            for key in _CLUSTER, job_id:
                self._of(key).add(counts)
                self._unsaved.add(key)

    def of_cluster(self) -> TaskCounts:
        return list(self._cluster.counts.items())

    def by_job(self) -> dict[str, TaskCounts]:
        return {job_id: list(totals.counts.items()) for job_id, totals in self._by_job.items()}

    def by_outcome(self) -> Counter[TaskOutcome]:
        counts: Counter[TaskOutcome] = Counter()
        for key, count in self._cluster.counts.items():
            counts[key.outcome] += count
        return counts

    def save(self, running_jobs: Container[str]) -> None:
        """Saves what has changed, and forgets the ended jobs that are too many."""
        for job_id in sorted(self._unsaved):
            totals = self._by_job[job_id] if job_id else self._cluster
            self._records.save("task totals", job_id, SavedTaskTotals(list(totals.counts.items())))
        self._unsaved.clear()
        if (excess := len(self._by_job) - MOST_JOBS) > 0:
            for job_id in [each for each in self._by_job if each not in running_jobs][:excess]:
                del self._by_job[job_id]
                self._records.erase("task totals", job_id)

    def _of(self, job_id: str) -> _Totals:
        if job_id == _CLUSTER:
            return self._cluster
        totals = self._by_job.pop(job_id, None) or _Totals(MOST_NAMES_PER_JOB)
        self._by_job[job_id] = totals
        return totals
