"""Reads what a submitted job's command has printed, as a terminal would show it."""

from shoal._core.logs.screen import as_shown
from shoal._core.protocol.messages import ReadSubmissionLog, Refusal
from shoal._core.protocol.questions import Ask
from shoal._state.reader import Row


def describe_dropped(size: int) -> str:
    return f"{size:,} bytes of this log were not kept"


class SubmissionLog:
    """All that is kept of one log. With `text`, only the lines that have it are returned."""

    def __init__(self, ask: Ask, submission_id: str, text: str = "") -> None:
        piece = ask(ReadSubmissionLog(submission_id, 0, 0.0))
        if isinstance(piece, Refusal):
            raise ValueError(piece.message)
        self._data = piece.data
        self._dropped = piece.offset
        self._text = text.lower()

    def as_text(self) -> str:
        gap = f"[{describe_dropped(self._dropped)}]\n" if self._dropped else ""
        return gap + as_shown(self._data.decode(errors="replace"))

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
        return rows, self._dropped + start if start else None
