"""Reads the log of a job, of one rank of a gang, or of all the runs of an array."""

from collections.abc import Iterator
from typing import NamedTuple

from shoal._core.protocol.messages import (
    DescribeSubmission,
    ListSubmissions,
    LogPiece,
    ReadSubmissionLog,
    SubmissionFilter,
    SubmissionReport,
)
from shoal._state.submission_logs import describe_dropped
from shoal._support.output_patterns import rank_label
from shoal._support.value_checks import check_integer
from shoal.job_submission._head import (
    LONG_TIMEOUT_S,
    TIMEOUT_S,
    HeadConnection,
    JobError,
    unless_refused,
)

_POLL_S = 1.0
_RUNS_PER_PAGE = 250


class Printed(NamedTuple):
    """The next part of a log, which may be empty, and the job's state."""

    data: bytes
    report: SubmissionReport


class LogReader:
    """If it follows, it yields at least once a second until the job has ended."""

    def __init__(self, head: HeadConnection, job_id: str, follows: bool) -> None:
        self._head = head
        self._job_id = job_id
        self._follows = follows
        self._timeout_s = LONG_TIMEOUT_S if follows else TIMEOUT_S

    def read(self, rank: int | None = None) -> Iterator[Printed]:
        first = self._read_piece(self._job_id, 0)
        spec = first.report.spec
        if rank is not None and check_integer("rank", rank, 0) >= spec.nodes:
            ranks = f"has the ranks 0 to {spec.nodes - 1}" if spec.nodes else "is not a gang"
            raise JobError(f"The job {self._job_id!r} {ranks}.")
        for data, report in self._read_runs(first.report) if spec.array else self._read_own(first):
            is_whole = rank is None or spec.nodes == 1
            yield Printed(data if is_whole else _lines_of_rank(data, rank or 0), report)

    def _read_own(self, piece: LogPiece) -> Iterator[Printed]:
        offset = 0
        while True:
            yield Printed(_with_gap(piece, offset), piece.report)
            if piece.report.progress.outcome is not None or not self._follows:
                return
            offset = piece.offset + len(piece.data)
            piece = self._read_piece(self._job_id, offset, _POLL_S)

    def _read_runs(self, array: SubmissionReport) -> Iterator[Printed]:
        """In the order of their indices, each under a heading. Silent runs cost no question."""
        start, offset, line_end = 0, 0, b""
        wanted = SubmissionFilter(array=self._job_id, has_log=not self._follows)
        while runs := self._list_runs(wanted, start):
            for run in runs:
                if run.log_bytes > offset:
                    name = run.spec.submission_id
                    heading = b"" if offset else line_end + f"==> {name} <==\n".encode()
                    piece = self._read_piece(name, offset)
                    data = _with_gap(piece, offset)
                    yield Printed(heading + data, array)
                    offset = piece.offset + len(piece.data)
                    line_end = b"" if data.endswith(b"\n") else b"\n"
                if self._follows and run.progress.outcome is None:
                    array = self._describe(_POLL_S)
                    yield Printed(b"", array)
                    break
                start, offset = run.number + 1, 0
        yield Printed(b"", array := self._describe(0.0))
        while self._follows and array.progress.outcome is None:
            yield Printed(b"", array := self._describe(_POLL_S))

    def _list_runs(self, wanted: SubmissionFilter, start: int) -> list[SubmissionReport]:
        return self._head.ask(ListSubmissions(wanted, start, _RUNS_PER_PAGE), self._timeout_s)

    def _describe(self, wait_s: float) -> SubmissionReport:
        question = DescribeSubmission(self._job_id, wait_s)
        return unless_refused(self._head.ask(question, self._timeout_s))

    def _read_piece(self, name: str, offset: int, wait_s: float = 0.0) -> LogPiece:
        question = ReadSubmissionLog(name, offset, wait_s)
        return unless_refused(self._head.ask(question, self._timeout_s))


def _with_gap(piece: LogPiece, wanted_offset: int) -> bytes:
    dropped = piece.offset - wanted_offset
    note = f"[{describe_dropped(dropped)}]\n" if dropped > 0 else ""
    return note.encode() + piece.data


def _lines_of_rank(data: bytes, rank: int) -> bytes:
    """Lines of no rank stay: they are headings, or the cluster's remarks."""
    label = rank_label(rank)
    any_label = label.partition(b" ")[0] + b" "
    lines = [line + b"\n" for line in data.removesuffix(b"\n").split(b"\n")] if data else []
    wanted = (line for line in lines if line.startswith(label) or not line.startswith(any_label))
    return b"".join(line.removeprefix(label) for line in wanted)
