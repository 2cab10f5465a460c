"""Reads what a submitted job's command has printed, as a terminal would show it."""

from shoal._core.logs.screen import as_shown
from shoal._core.protocol.messages import (
    ReadSubmissionLog,
    Refusal,
    SubmissionError,
    SubmissionReport,
)
from shoal._core.protocol.questions import Ask
from shoal._state.reader import Row


def describe_dropped(size: int) -> str:
    return f"{size:,} bytes of this log were not kept"


def describe_lost_end(report: SubmissionReport) -> str:
    """Says why the end of the job's log may be missing, if it may."""
    outcome = report.progress.outcome
    if outcome is None or outcome.error_type is not SubmissionError.SUPERVISOR_DIED:
        return ""
    lost = "node" if outcome.is_node_lost else "supervisor"
    return f"The job's {lost} died. What it printed last may be missing."


class SubmissionLog:
    """All that is kept of one log. With `text`, only the lines that have it are returned."""

    def __init__(self, ask: Ask, submission_id: str, text: str = "") -> None:
        piece = ask(ReadSubmissionLog(submission_id, 0, 0.0))
        if isinstance(piece, Refusal):
            raise ValueError(piece.message)
        self._data = piece.data
        self._dropped = piece.offset
        self._lost_end = describe_lost_end(piece.report)
        self._text = text.lower()

    def as_text(self) -> str:
        gap = f"[{describe_dropped(self._dropped)}]\n" if self._dropped else ""
        text = gap + as_shown(self._data.decode(errors="replace"))
        return f"{text}\n[{self._lost_end}]\n" if self._lost_end else text

    def last_lines(self, count: int, before: int | None) -> tuple[list[Row], int | None]:
        """Rows like a `LogReader`'s, and the offset at which they begin if there is more before."""
        data = self._data if before is None else self._data[: max(0, before - self._dropped)]
        start = len(data)
        lines: list[str] = []
        while start and len(lines) < count:
            end, start = start, data.rfind(b"\n", 0, start - 1) + 1
            line = data[start:end].decode(errors="replace")
            if self._text in line.lower() and self._text in as_shown(line).lower():
                lines.append(line)
        rows: list[Row] = [{"text": as_shown("".join(reversed(lines)))}] if lines else []
        if self._dropped and not start:
            rows.insert(0, {"text": "", "gap": f"{describe_dropped(self._dropped)}."})
        if self._lost_end and before is None:
            rows.append({"text": "", "gap": self._lost_end})
        return rows, self._dropped + start if start else None
