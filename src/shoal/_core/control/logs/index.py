"""Finds the chunks that a query asks for, in the order of their arrival, a page at a time."""

import bisect
from collections.abc import Mapping
from operator import attrgetter
from typing import NamedTuple

from shoal._core.ids import job_of_hex
from shoal._core.logs.chunks import may_hold_task, size_of
from shoal._core.protocol.messages import LogChunk, LogQuery, LogSource, ReadLogs, WorkerOutput

# So that no answer keeps the control service busy for more than a few milliseconds.
_MOST_CHUNKS_SEEN = 10_000
_MOST_BYTES_SEARCHED = 4 * 2**20
_PAGE_BYTES = 2**20
_BACKWARD_PAGE_BYTES = 2**17  # Who reads backwards wants only the last lines.


class _Entry(NamedTuple):
    serial: int
    worker: str
    latest: float  # The time of the latest line in this chunk or in any before it.


class Found(NamedTuple):
    """The fields of a `LogPage` that depend on its chunks."""

    outputs: list[WorkerOutput]
    cursor: int
    is_last: bool
    earlier_until: float


def is_wanted(source: LogSource, query: LogQuery) -> bool:
    return (
        query.node_id in ("", source.node_id)
        and query.worker in ("", source.worker)
        and query.pid in (0, source.pid)
        and query.actor_id in (b"", source.actor_id)
        and (not query.job_ids or job_of_hex(source.worker) in query.job_ids)
    )


class ChunkIndex:
    """All workers' chunks by serial number. `sources` is by worker."""

    def __init__(self, sources: Mapping[str, LogSource]) -> None:
        self._sources = sources
        self._chunks: dict[int, LogChunk] = {}
        self._entries: list[_Entry] = []  # Those of removed chunks stay until they are many.

    def put(self, worker: str, chunk: LogChunk) -> None:
        """Adds the newest chunk, or replaces the one that has this serial number."""
        if chunk.serial not in self._chunks:
            latest = self._entries[-1].latest if self._entries else 0.0
            self._entries.append(_Entry(chunk.serial, worker, max(latest, chunk.ended_at)))
        self._chunks[chunk.serial] = chunk

    def remove(self, serial: int) -> None:
        del self._chunks[serial]
        if len(self._entries) > 2 * len(self._chunks):
            self._entries = [entry for entry in self._entries if entry.serial in self._chunks]

    def find(self, question: ReadLogs) -> Found:
        query, cursor = question.query, question.cursor or 0
        positions = self._positions(question)
        # `bytes.lower` knows only ASCII. Other text is left to the reader to look for.
        text = query.text.encode() if query.text.isascii() else b""
        room = _BACKWARD_PAGE_BYTES if question.is_backwards else _PAGE_BYTES
        outputs: dict[str, WorkerOutput] = {}
        seen, searched, latest = 0, 0, 0.0
        for position in positions[:_MOST_CHUNKS_SEEN]:
            seen += 1
            cursor, worker, latest = self._entries[position]
            chunk = self._chunks.get(cursor)
            if chunk is None or not is_wanted(source := self._sources[worker], query):
                continue
            searched += len(chunk.data)
            if _may_match(chunk, query, text):
                outputs.setdefault(worker, WorkerOutput(source, [])).chunks.append(chunk)
                room -= size_of(chunk)
            if room <= 0 or searched >= _MOST_BYTES_SEARCHED:
                break
        return Found(list(outputs.values()), cursor, seen == len(positions), latest)

    def _positions(self, question: ReadLogs) -> range:
        entries, cursor, serial = self._entries, question.cursor, attrgetter("serial")
        if not question.is_backwards:
            return range(bisect.bisect_right(entries, cursor or 0, key=serial), len(entries))
        end = len(entries) if cursor is None else bisect.bisect_left(entries, cursor, key=serial)
        return range(end - 1, -1, -1)


def _may_match(chunk: LogChunk, query: LogQuery, text: bytes) -> bool:
    if query.until and chunk.began_at > query.until:
        return False
    if query.task and not may_hold_task(chunk, query.task):
        return False
    return not text or chunk.gap is not None or text in chunk.data.lower()
