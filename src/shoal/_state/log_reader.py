"""Reads what tasks, actors and workers have printed from the head, as rows.

A row is a piece of text, or a gap: then its `text` is empty, and `gap` says what is missing there.
"""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.ids import short_id
from shoal._core.logs.chunks import Piece, count_lines, pieces_of
from shoal._core.protocol.messages import (
    LogChunk,
    LogPage,
    LogSource,
    NodeLogState,
    QueryCluster,
    ReadLogs,
    StatePart,
    StateQuery,
)
from shoal._core.protocol.questions import Ask
from shoal._core.scheduling import phrases
from shoal._state.fields import worker_id
from shoal._state.log_gaps import GapFinder
from shoal._state.logs import LogFilter, log_query
from shoal._state.reader import Row, StateReader

FOLLOW_INTERVAL_S = 0.25


class Position(NamedTuple):
    """A place in the rows: a piece's time, and the number of a line in its worker's log."""

    time: float
    line: int


class LogReader:
    """Reads the output that a filter selects."""

    def __init__(self, ask: Ask, wanted: LogFilter) -> None:
        self.notices: list[str] = []  # What may be missing, and has no place among the rows.
        self.has_earlier = False  # Whether `last_lines` has left any out.
        self._ask = ask
        self._wanted = wanted
        cluster = StateReader(ask)
        self._query = log_query(cluster, wanted)
        self._gaps = GapFinder(cluster, self._query)
        self._cursor = 0  # All chunks up to this one have been read.
        self._next_lines: dict[str, int] = {}  # By worker.
        self._lost_nodes: set[str] = set()  # By key, those that have been considered.

    def read(self, tail: int = -1, follows: bool = False) -> Iterator[list[Row]]:
        """The last lines, or all, some at a time. If it follows, new ones come four times a second.

        A line that is not finished, such as a progress bar, is followed only once it is.
        """
        if tail >= 0:
            yield self.last_lines(tail, with_unfinished=not follows)
        else:
            self._wait_for_nodes()
            yield from self._read_on(with_unfinished=not follows, is_first=True)
        while follows:
            time.sleep(FOLLOW_INTERVAL_S)
            yield from self._read_on(with_unfinished=False, is_first=False)

    def take_notices(self) -> list[str]:
        notices, self.notices = self.notices, []
        return notices

    def last_lines(
        self, count: int, before: Position | None = None, with_unfinished: bool = True
    ) -> list[Row]:
        """In the order of time, with the gaps among and next to them."""
        if before is None:
            self._wait_for_nodes()
        query = replace(self._query, until=before.time if before else 0.0)
        first = page = self._ask(ReadLogs(query, None, is_backwards=True))
        self._cursor = first.newest
        rows = self._unfinished_rows(first) if with_unfinished else []
        gaps: list[tuple[LogSource, LogChunk]] = []
        while True:
            for source, chunk in _chunks_of(page):
                self._next_lines.setdefault(source.worker, chunk.end_line)
                if chunk.gap is None:
                    rows += _cut(self._text_rows(source, chunk, 0), before)
                else:
                    gaps.append((source, chunk))
            # Chunks are in the order of their arrival, which is not quite that of their times.
            certain = (row for row in reversed(rows) if row["time"] > page.earlier_until)
            if page.is_last or sum(count_lines(row["text"]) for row in certain) > count:
                break
            page = self._ask(ReadLogs(query, page.cursor, is_backwards=True))
        for source, chunk in gaps:
            rows += self._gap_rows(source, chunk, 0)
        rows += self._node_gap_rows(first, is_first=True)
        rows, self.has_earlier = _last_lines(_in_order(_cut(rows, before)), count)
        self._note_full_disk(first)
        return rows

    def _read_on(self, with_unfinished: bool, is_first: bool) -> Iterator[list[Row]]:
        """What is after the cursor. It stops at what was the end, however fast more comes."""
        end = None
        while True:
            page = self._ask(ReadLogs(self._query, self._cursor, is_backwards=False))
            end = page.newest if end is None else end
            is_last = page.is_last or page.cursor >= end
            rows = []
            # Text comes first, since it shows on which workers the gaps concern the reader.
            for source, chunk in sorted(_chunks_of(page), key=lambda each: bool(each[1].gap)):
                make_rows = self._text_rows if chunk.gap is None else self._gap_rows
                rows += make_rows(source, chunk, self._next_lines.get(source.worker, 0))
            for source, chunk in _chunks_of(page):
                self._next_lines[source.worker] = chunk.end_line
            if is_last and with_unfinished:
                rows += self._unfinished_rows(page)
            if is_last:
                rows += self._node_gap_rows(page, is_first)
            if is_last and is_first:
                self._note_full_disk(page)
            self._cursor = page.cursor
            yield _in_order(rows)
            if is_last:
                return

    def _wait_for_nodes(self) -> None:
        """Has the agents send what they hold, so that all that has been printed is read."""
        report = self._ask(QueryCluster(StateQuery(StatePart.LOGS, self._query.node_id)))
        behind = [node.node_id for node in report.nodes if node.has_unsent_logs]
        for node_ids, reason in (
            (report.silent_nodes, "did not answer"),
            (behind, "have not yet sent it all to the head"),
        ):
            if nodes := phrases.listing([short_id(node_id) for node_id in node_ids]):
                text = f"The latest output may be missing from nodes that {reason}: {nodes}."
                self.notices.append(text)

    def _note_full_disk(self, page: LogPage) -> None:
        if page.is_disk_full:
            text = "The head's disk is nearly full. New output waits on the nodes."
            self.notices.append(text)

    def _text_rows(self, source: LogSource, chunk: LogChunk, first_line: int) -> list[Row]:
        query, rows, line = self._query, [], chunk.first_line
        if query.actor_id:
            first_line = max(first_line, source.actor_line)
        for piece in pieces_of(chunk):
            if line >= first_line and query.task in (b"", piece.task):
                self._gaps.note_lines(source, chunk.began_at)
                if self._wanted.is_stderr in (None, piece.is_stderr):
                    rows += _matches(_text_row(source, piece, line), query.text)
            line += count_lines(piece.text)
        return rows

    def _unfinished_rows(self, page: LogPage) -> list[Row]:
        return [
            row
            for source in page.unfinished
            if source.unfinished is not None
            for row in self._text_rows(source, source.unfinished, 0)
        ]

    def _gap_rows(self, source: LogSource, gap: LogChunk, first_line: int) -> list[Row]:
        if self._query.actor_id:
            first_line = max(first_line, source.actor_line)
        first_line = max(first_line, gap.first_line)
        if first_line >= gap.end_line or not self._gaps.concerns(source, gap):
            return []
        text = self._gaps.describe(gap, gap.end_line - first_line)
        return [_gap_row(gap.ended_at, text) | _worker_fields(source) | {"line": first_line}]

    def _node_gap_rows(self, page: LogPage, is_first: bool) -> list[Row]:
        """Each node's once. While following, those that are about to return are left unnamed."""
        nodes = page.incomplete_nodes
        lost = {node_key for node_key, logs in nodes.items() if logs.state is NodeLogState.LOST}
        if not is_first:
            nodes = {node_key: nodes[node_key] for node_key in lost - self._lost_nodes}
        if nodes and not is_first:
            self._gaps.refresh(StateReader(self._ask))
        gaps = self._gaps.node_gaps(nodes)
        self._lost_nodes = lost
        return [_gap_row(gap.time, gap.text) | {"node_id": gap.node_id} for gap in gaps]


def as_text(row: Row) -> str:
    """The row's lines, each after the name of its source. A gap is in brackets."""
    source = f"{row['source']} pid={row['pid']}".lstrip()
    prefix = f"({source}) " if row["pid"] else ""
    text = f"[{row['gap']}]" if row["gap"] else row["text"].removesuffix("\n")
    return "".join(f"{prefix}{line}\n" for line in text.split("\n"))


def _chunks_of(page: LogPage) -> Iterator[tuple[LogSource, LogChunk]]:
    return ((output.source, chunk) for output in page.outputs for chunk in output.chunks)


def _worker_fields(source: LogSource) -> Row:
    return {"pid": source.pid, "worker_id": worker_id(source.worker), "node_id": source.node_id}


def _text_row(source: LogSource, piece: Piece, line: int) -> Row:
    return {
        "time": piece.time,
        "stream": "stderr" if piece.is_stderr else "stdout",
        "text": piece.text,
        "source": piece.label,
        "task_id": piece.task.hex() or None,
        **_worker_fields(source),
        "line": line,
        "gap": None,
    }


def _gap_row(when: float, text: str) -> Row:
    unknown = dict.fromkeys(("stream", "task_id", "pid", "worker_id", "node_id"))
    return {"time": when, "text": "", "source": "", **unknown, "line": 0, "gap": text}


def _matches(row: Row, text: str) -> list[Row]:
    """The row's lines that have the text, or the whole row if its source's name has it."""
    if not text or text in row["source"].lower():
        return [row]
    if text not in row["text"].lower():
        return []
    lines = enumerate(_split(row["text"]), row["line"])
    return [row | {"text": line, "line": number} for number, line in lines if text in line.lower()]


def _split(text: str) -> list[str]:
    *lines, rest = text.split("\n")
    return [line + "\n" for line in lines] + ([rest] if rest else [])


def _in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row["time"], row["line"]))


def _cut(rows: list[Row], before: Position | None) -> list[Row]:
    if before is None:
        return rows
    kept = [row for row in rows if (row["time"], row["line"]) < before]
    for index, row in enumerate(kept):
        if row["time"] == before.time:
            kept[index] = row | {"text": "".join(_split(row["text"])[: before.line - row["line"]])}
    return kept


def _last_lines(rows: list[Row], count: int) -> tuple[list[Row], bool]:
    """Also returns whether any line was left out."""
    kept: list[Row] = []
    for row in reversed(rows):
        lines = 0 if row["gap"] else count_lines(row["text"])
        if lines > count:
            if count:
                text = "".join(_split(row["text"])[-count:])
                kept.append(row | {"text": text, "line": row["line"] + lines - count})
            return kept[::-1], True
        count -= lines
        kept.append(row)
    return kept[::-1], False
