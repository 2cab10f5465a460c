"""Turns a stream that redraws its lines, as progress bars do, into what a terminal would show.

Carriage returns, backspaces and the escape codes that move the cursor or erase a line are carried
out. Colours stay in the text.
"""

import re

_MOVE = r"\r(?!\n)|\x08+|\x1b\[\d{0,4}[ABGK]|\x1b\[\?25[hl]"
_MOVES = re.compile(_MOVE)
_TOKENS = re.compile(f"(\r?\n|{_MOVE})")
_MOST_ROWS = 64
_LONGEST_ROW = 2**15


def is_plain(text: str) -> bool:
    """Whether the text only adds to what is shown."""
    return not (("\r" in text or "\x1b" in text or "\x08" in text) and _MOVES.search(text))


def as_shown(text: str) -> str:
    """What a terminal shows after the whole of this text."""
    screen = Screen()
    return screen.write(text) + screen.unfinished()


class Screen:
    """The lines that may yet be redrawn. Its methods return those that are finished."""

    def __init__(self) -> None:
        self._rows = [""]
        self._row = 0
        self._column = 0
        self._is_redrawn = False  # Whether the cursor has been moved in these rows.
        self._is_row_redrawn = False  # The same, since the last newline.
        self._highest_row = 0  # That the cursor has been in since `settle`.
        self._is_changed = False  # Since `settle`.

    @property
    def is_empty(self) -> bool:
        return self._rows == [""]

    @property
    def is_redrawn(self) -> bool:
        return self._is_redrawn

    def write(self, text: str) -> str:
        self._is_changed = True
        if not self._is_redrawn and is_plain(text):
            lines, newline, rest = (self._rows[0] + text).rpartition("\n")
            self._rows[0], self._column = rest, len(rest)
            finished = [lines + newline]
        else:
            finished = []
            for position, token in enumerate(_TOKENS.split(text)):
                if position % 2 == 0:
                    self._put(token)
                elif token.endswith("\n"):
                    finished.append(self._begin_line())
                else:
                    self._move(token)
        if len(self._rows[self._row]) > _LONGEST_ROW:
            finished.append(self.finish())
        return "".join(finished)

    def unfinished(self) -> str:
        if not self._is_redrawn:
            return self._rows[0]
        shown = "\n".join(row.rstrip(" ") for row in self._rows).rstrip("\n")
        return shown + "\n" if shown else ""

    def settle(self) -> str:
        """Finishes what has been left alone since the last call, unless it is a bar in progress."""
        was_changed, self._is_changed = self._is_changed, False
        finished = self._finish_rows(self._highest_row)
        self._highest_row = self._row
        if not (was_changed or self._is_redrawn):
            finished += self.finish()
        return finished

    def finish(self) -> str:
        finished = self.unfinished()
        self._rows = [""]
        self._row = self._column = self._highest_row = 0
        self._is_redrawn = self._is_row_redrawn = False
        return finished

    def _put(self, text: str) -> None:
        if not text:
            return
        row, column = self._rows[self._row], self._column
        # Colour codes take no room, so what a shorter line leaves of a coloured one is not known.
        rest = "" if "\x1b" in row or "\x1b" in text else row[column + len(text) :]
        self._rows[self._row] = row[:column].ljust(column) + text + rest
        self._column += len(text)

    def _begin_line(self) -> str:
        """A nested bar goes down a line and comes back, so only ordinary text ends the drawing."""
        ends_drawing = not self._is_redrawn or (self._column > 0 and not self._is_row_redrawn)
        self._row += 1
        self._column = 0
        self._is_row_redrawn = False
        if self._row < len(self._rows):
            return ""
        self._rows.append("")
        return self._finish_rows(self._row if ends_drawing else len(self._rows) - _MOST_ROWS)

    def _move(self, code: str) -> None:
        self._is_redrawn = self._is_row_redrawn = True
        if code == "\r":
            self._column = 0
        elif code[0] == "\x08":
            self._column = max(0, self._column - len(code))
        elif code[-1] == "K":
            row, column = self._rows[self._row], self._column
            after_start = " " * column + row[column:]
            self._rows[self._row] = {"1": after_start, "2": ""}.get(code[2:-1], row[:column])
        elif code[-1] in "ABG":
            count = max(1, int(code[2:-1] or 1))
            if code[-1] == "G":
                self._column = count - 1
            else:
                row_number = self._row + (count if code[-1] == "B" else -count)
                self._row = max(0, min(row_number, len(self._rows) - 1))
                self._highest_row = min(self._highest_row, self._row)

    def _finish_rows(self, count: int) -> str:
        if count <= 0:
            return ""
        if self._is_redrawn:
            self._rows = [row.rstrip(" ") for row in self._rows]
        rows, self._rows = self._rows[:count], self._rows[count:]
        self._row -= count
        self._highest_row = max(0, self._highest_row - count)
        if self.is_empty:
            self._is_redrawn = self._is_row_redrawn
        return "\n".join(rows) + "\n"
