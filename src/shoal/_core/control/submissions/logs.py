"""What submitted jobs have printed: the end of each log, within a bound on them all.

A log is stored as rows of kind "job log", keyed by the job's id and the offset of the row's bytes.
"""

from collections import deque
from collections.abc import Callable

from shoal._core.control.records import Records
from shoal._core.logs.budget import LogBudget
from shoal._core.protocol.messages import LOG_BYTES_PER_JOB

_KIND = "job log"
_SMALL_PIECE = 2**14  # A piece below this size is added to, so that few rows are made.


class SubmissionLogs:
    """The logs by the id of their job. Each is a run of pieces, with their offsets."""

    def __init__(self, records: Records, array_of: Callable[[str], str]) -> None:
        """`array_of` gives the id of a run's array, and leaves any other id as it is."""
        self._records = records
        self._array_of = array_of
        self._logs: dict[str, deque[tuple[int, bytes]]] = {}
        self._sizes: dict[str, int] = {}  # Of the logs with content.
        self._budget = LogBudget()
        for key, data in records.restore(_KIND, bytes).items():
            job, _, offset = key.rpartition("/")
            self._logs.setdefault(job, deque()).append((int(offset), data))
            self._count(job, len(data))

    def end_of(self, job: str) -> int:
        offset, data = self._logs[job][-1] if job in self._logs else (0, b"")
        return offset + len(data)

    def read(self, job: str, offset: int) -> tuple[int, bytes]:
        """All that is kept from an offset on, and where that really begins."""
        wanted = []
        for start, data in reversed(self._logs.get(job, ())):
            wanted.append(data[max(0, offset - start) :])
            if start <= offset:
                break
        text = b"".join(reversed(wanted))
        return self.end_of(job) - len(text), text

    def write(self, job: str, data: bytes, dropped: int = 0) -> None:
        """Adds to a log. `dropped` is how many bytes before these its supervisor could not send."""
        offset = self.end_of(job) + dropped
        if dropped:
            self.erase(job)
        pieces = self._logs.setdefault(job, deque())
        self._count(job, len(data))
        if pieces and len(pieces[-1][1]) < _SMALL_PIECE:
            offset, earlier = pieces.pop()
            data = earlier + data
        self._append(job, offset, data)
        while self._sizes[job] - len(pieces[0][1]) >= LOG_BYTES_PER_JOB:
            self._drop_first(job)
        while dropped_log := self._budget.next_to_drop():
            self._empty(dropped_log)

    def write_line(self, job: str, line: str) -> None:
        """Adds a line of the cluster's own, once the job prints no more."""
        end = self.end_of(job)
        is_mid_line = self.read(job, end - 1)[1] not in (b"", b"\n")
        self.write(job, (f"\n{line}\n" if is_mid_line else f"{line}\n").encode())

    def erase(self, job: str) -> None:
        while self._logs.get(job):
            self._drop_first(job)
        self._logs.pop(job, None)
        self._sizes.pop(job, None)
        self._budget.discard(job)

    def _empty(self, job: str) -> None:
        """Drops a log's content. An empty piece stays, whose offset says how much there was."""
        end = self.end_of(job)
        self.erase(job)
        self._append(job, end, b"")

    def _append(self, job: str, offset: int, data: bytes) -> None:
        self._logs.setdefault(job, deque()).append((offset, data))
        self._records.save(_KIND, f"{job}/{offset}", data)

    def _drop_first(self, job: str) -> None:
        offset, data = self._logs[job].popleft()
        self._count(job, -len(data))
        self._records.erase(_KIND, f"{job}/{offset}")

    def _count(self, job: str, change: int) -> None:
        self._sizes[job] = self._sizes.get(job, 0) + change
        self._budget.resize(job, self._array_of(job), self._sizes[job])
