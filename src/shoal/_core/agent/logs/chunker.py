"""Gathers what one worker prints into chunks, with its progress bars as a terminal shows them."""

from collections.abc import Callable

from msgspec.structs import replace

from shoal._core.logs.chunks import CHUNK_BYTES, Piece, make_chunk
from shoal._core.logs.screen import Screen, is_plain
from shoal._core.protocol.messages import ActorInfo, LogChunk, LogSource

_PIECE_OVERHEAD_BYTES = 48


class Chunker:
    """Passes each chunk to `closed` when it is full, or when `close_chunk` is called."""

    def __init__(self, source: LogSource, closed: Callable[[LogChunk], None]) -> None:
        self.source = source
        self._closed = closed
        self._next_line = 0  # Of the open chunk.
        self._pieces: list[Piece] = []
        self._size = 0
        # By `is_stderr`: the lines that are not finished, and the last piece that drew on them.
        self._screens: dict[bool, tuple[Screen, Piece]] = {}

    @property
    def has_unfinished_lines(self) -> bool:
        return bool(self._screens)

    def became_actor(self, actor: ActorInfo) -> None:
        self.finish_lines()
        self.close_chunk()
        self.source = replace(
            self.source, actor_id=actor.actor_id, actor_name=actor.name, actor_line=self._next_line
        )

    def write(self, piece: Piece) -> None:
        text = piece.text
        if piece.is_stderr not in self._screens and text.endswith("\n") and is_plain(text):
            self._append(piece)
            return
        screen, last = self._screens.pop(piece.is_stderr, (Screen(), piece))
        # An actor's bar may be redrawn by one call after another. Any other line is one task's.
        if last.task != piece.task and not (self.source.actor_id and not is_plain(text)):
            self._append(last._replace(text=screen.finish()))
        self._append(piece._replace(text=screen.write(text)))
        if not screen.is_empty:
            self._screens[piece.is_stderr] = screen, piece._replace(text="")

    def settle(self) -> None:
        for is_stderr, (screen, last) in list(self._screens.items()):
            self._append(last._replace(text=screen.settle()))
            if screen.is_empty:
                del self._screens[is_stderr]

    def finish_lines(self) -> None:
        for screen, last in self._screens.values():
            self._append(last._replace(text=screen.finish()))
        self._screens.clear()

    def close_chunk(self) -> None:
        if self._pieces:
            chunk = make_chunk(self._next_line, self._pieces)
            self._next_line = chunk.end_line
            self._pieces, self._size = [], 0
            self._closed(chunk)

    def unfinished(self) -> LogChunk | None:
        shown = [last._replace(text=screen.unfinished()) for screen, last in self._screens.values()]
        pieces = [piece for piece in shown if piece.text]
        return make_chunk(self._next_line, pieces) if pieces else None

    def _append(self, piece: Piece) -> None:
        if len(piece.text) > CHUNK_BYTES:
            self._append_in_parts(piece)
        elif piece.text:
            self._pieces.append(piece)
            self._size += len(piece.text) + _PIECE_OVERHEAD_BYTES
            if self._size >= CHUNK_BYTES:
                self.close_chunk()

    def _append_in_parts(self, piece: Piece) -> None:
        text, start = piece.text, 0
        while start < len(text):
            end = text.rfind("\n", start, start + CHUNK_BYTES) + 1 or start + CHUNK_BYTES
            self._append(piece._replace(text=text[start:end]))
            start = end
