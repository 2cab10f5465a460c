"""The logs of many workers, within bounds. Dropped chunks leave gaps.

A worker that prints too much loses its own oldest lines. When all the logs together are too large,
`LogBudget` chooses one: a large log is cut down to its end, and a small one is dropped. The chunks
with a failure's last lines are protected: they count towards neither bound, but have their own.
"""

import bisect
from operator import attrgetter
from typing import Protocol

from shoal._core.ids import NO_TASK, TaskId, job_of_hex
from shoal._core.logs.budget import SMALL_LOG_BYTES, LogBudget, LogPool
from shoal._core.logs.chunks import gap_for, join_chunks, may_hold_task, size_of
from shoal._core.protocol.messages import GapCause, LogChunk

BYTES_PER_WORKER = 8 * 2**20
PROTECTED_BYTES = 32 * 2**20
_JOINED_AT_ONCE = 32
_SMALL_CHUNK_BYTES = 2**10
_MOST_CHUNKS_SEARCHED = 512  # For the last lines of a task.


class TableEvents(Protocol):
    """What the holder of a table is told and asked."""

    def chunks_replaced(self, worker: str, old: list[LogChunk], new: LogChunk) -> None:
        """`new` is in the table now, in place of `old`, which may be empty."""

    def gap_cause(self, is_over_own_bound: bool) -> GapCause:
        """Why lines are being dropped."""


class _Log:
    __slots__ = ("chunks", "size", "small_run", "cut_line")

    def __init__(self) -> None:
        self.chunks: list[LogChunk] = []
        self.size = 0  # Of the chunks that are neither gaps nor protected.
        self.small_run = 0  # How many small chunks have been added in a row.
        self.cut_line = 0  # Before this line there are only gaps and protected chunks.

    def index_of(self, line: int) -> int:
        """Of the first chunk that begins at this line or later."""
        return bisect.bisect_left(self.chunks, line, key=attrgetter("first_line"))


class LogTable:
    """Each worker's chunks, in the order of their lines."""

    def __init__(self, events: TableEvents, share_of_budget: float = 1.0) -> None:
        self.emptied: dict[str, None] = {}  # The workers with nothing but a gap, oldest first.
        self._events = events
        self._logs: dict[str, _Log] = {}
        self._budget = LogBudget(share_of_budget)
        self._protected = LogPool(int(PROTECTED_BYTES * share_of_budget))

    def __contains__(self, worker: str) -> bool:
        return worker in self._logs

    def workers(self) -> list[str]:
        return list(self._logs)

    def chunks_of(self, worker: str) -> list[LogChunk]:
        return self._logs[worker].chunks if worker in self._logs else []

    def restore(self, worker: str, chunk: LogChunk) -> None:
        """Puts back a chunk that the table has had. Nothing is dropped, and nobody is told."""
        log = self._logs.get(worker) or self._logs.setdefault(worker, _Log())
        log.chunks.append(chunk)
        self._count(worker, chunk, +1)
        self._update_budget(worker)

    def add(self, worker: str, chunk: LogChunk) -> None:
        self.restore(worker, chunk)
        self._events.chunks_replaced(worker, [], chunk)
        log = self._logs[worker]
        if chunk.gap is not None:
            self._drop(worker, len(log.chunks) - 1, chunk.gap)
        self._join_small_chunks(worker)
        if log.size > BYTES_PER_WORKER:
            self._cut(worker, BYTES_PER_WORKER, self._events.gap_cause(is_over_own_bound=True))
        self._keep_to_budget()

    def protect(self, worker: str, task: TaskId) -> bool:
        """Protects the last lines of a task or, for `NO_TASK`, those of the worker.

        Returns whether that was all: otherwise chunks that have been taken may hold some of them.
        """
        chunks = self.chunks_of(worker)

        def has_its_lines(index: int) -> bool:
            chunk = chunks[index]
            return chunk.gap is None and (task == NO_TASK or may_hold_task(chunk, task))

        searched = range(len(chunks))[-_MOST_CHUNKS_SEARCHED:]
        last = next(filter(has_its_lines, reversed(searched)), None)
        if last is None:
            return False
        # The last chunk may have only a line of it, so the one before is taken too.
        for index in filter(has_its_lines, range(max(0, last - 1), last + 1)):
            if not (chunk := chunks[index]).is_protected:
                self._count(worker, chunk, -1)
                chunk.is_protected = True
                self._count(worker, chunk, +1)
                self._events.chunks_replaced(worker, [chunk], chunk)
        self._logs[worker].small_run = 0
        self._update_budget(worker)
        self._keep_to_budget()
        return last > 0

    def take_oldest(self, worker: str) -> LogChunk:
        """Removes a chunk without leaving a gap. The worker moves to the end of `workers()`."""
        log = self._logs[worker] = self._logs.pop(worker)
        chunk = log.chunks.pop(0)
        log.small_run = min(log.small_run, len(log.chunks))
        self._count(worker, chunk, -1)
        self._update_budget(worker)
        if not log.chunks:
            del self._logs[worker]
        return chunk

    def check(self) -> None:
        for log in self._logs.values():
            counted = [each for each in log.chunks if each.gap is None and not each.is_protected]
            assert log.chunks and log.size == sum(map(size_of, counted)) <= BYTES_PER_WORKER
            for before, after in zip(log.chunks, log.chunks[1:], strict=False):
                assert before.end_line == after.first_line
                assert before.gap is None or after.gap is None

    def _join_small_chunks(self, worker: str) -> None:
        """Otherwise a worker that prints a line now and then would use its bound on overhead."""
        log = self._logs[worker]
        last = log.chunks[-1]
        is_small = 0 < len(last.data) < _SMALL_CHUNK_BYTES and not last.is_protected
        log.small_run = log.small_run + 1 if is_small else 0
        # The newest is left alone: a reader that follows the log has had all but that one.
        if log.small_run > _JOINED_AT_ONCE:
            start = len(log.chunks) - 1 - _JOINED_AT_ONCE
            self._replace(worker, start, start + _JOINED_AT_ONCE, join_chunks(log.chunks[start:-1]))
            log.small_run = 1

    def _keep_to_budget(self) -> None:
        while worker := self._budget.next_to_drop():
            size = SMALL_LOG_BYTES // 2 if self._logs[worker].size > SMALL_LOG_BYTES else 0
            self._cut(worker, size, self._events.gap_cause(is_over_own_bound=False))
        while key := self._protected.next_to_drop():
            worker, _, line = key.partition("/")
            index = self._logs[worker].index_of(int(line))
            self._drop(worker, index, self._events.gap_cause(is_over_own_bound=False))

    def _cut(self, worker: str, size: int, cause: GapCause) -> None:
        log = self._logs[worker]
        index = log.index_of(log.cut_line)
        while log.size > size:
            if log.chunks[index].gap is None and not log.chunks[index].is_protected:
                index = self._drop(worker, index, cause)
            log.cut_line = log.chunks[index].end_line
            index += 1

    def _drop(self, worker: str, index: int, cause: GapCause) -> int:
        """Turns a chunk into a gap, together with the gaps beside it. Returns the gap's index."""
        log = self._logs[worker]
        chunks, start, end = log.chunks, index, index + 1
        if start > 0 and chunks[start - 1].gap is not None:
            start -= 1
        if end < len(chunks) and chunks[end].gap is not None:
            end += 1
        log.small_run = min(log.small_run, len(chunks) - end)
        self._replace(worker, start, end, gap_for(chunks[start:end], cause))
        return start

    def _replace(self, worker: str, start: int, end: int, new: LogChunk) -> None:
        chunks = self._logs[worker].chunks
        old = chunks[start:end]
        chunks[start:end] = [new]
        for chunk in old:
            self._count(worker, chunk, -1)
        self._count(worker, new, +1)
        self._update_budget(worker)
        self._events.chunks_replaced(worker, old, new)

    def _count(self, worker: str, chunk: LogChunk, sign: int) -> None:
        if chunk.is_protected:
            key = f"{worker}/{chunk.first_line}"
            if sign > 0:
                self._protected.add(key, job_of_hex(worker), size_of(chunk))
            else:
                self._protected.discard(key)
        elif chunk.gap is None:
            self._logs[worker].size += sign * size_of(chunk)

    def _update_budget(self, worker: str) -> None:
        log = self._logs[worker]
        self._budget.resize(worker, job_of_hex(worker), log.size)
        if len(log.chunks) == 1 and log.chunks[0].gap is not None:
            self.emptied[worker] = None
        else:
            self.emptied.pop(worker, None)
