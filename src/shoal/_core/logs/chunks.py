"""Makes, reads and joins the chunks of a log. Only a reader needs to decode a large one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shoal._core.ids import TaskId
from shoal._core.protocol.messages import GapCause, LogChunk

CHUNK_BYTES = 2**15  # A chunk is closed when it has this much.
_OVERHEAD_BYTES = 512  # What a chunk takes in memory and on disk besides its data.
_MOST_TASKS_NAMED = 8


class Piece(NamedTuple):
    """Text that was printed at once. It is stored like this: see `control_2.LogChunk`."""

    time: float
    is_stderr: bool
    label: str
    task: TaskId
    text: str


_decoder = msgspec.msgpack.Decoder(list[Piece])


def count_lines(text: str) -> int:
    """A last line without a newline counts too."""
    return text.count("\n") + (not text.endswith("\n"))


def make_chunk(first_line: int, pieces: list[Piece]) -> LogChunk:
    times, _, _, tasks, texts = zip(*pieces, strict=True)
    return LogChunk(
        first_line=first_line,
        lines=sum(map(count_lines, texts)),
        began_at=min(times),
        ended_at=max(times),
        tasks=_if_few(tasks),
        data=msgspec.msgpack.encode(pieces),
    )


def pieces_of(chunk: LogChunk) -> list[Piece]:
    return _decoder.decode(chunk.data)


def size_of(chunk: LogChunk) -> int:
    return len(chunk.data) + _OVERHEAD_BYTES


def may_hold_task(chunk: LogChunk, task: TaskId) -> bool:
    """It is certain unless the chunk is a gap that does not name its tasks."""
    if chunk.tasks is not None:
        return task in chunk.tasks
    return chunk.gap is not None or bytes(task) in chunk.data


def join_chunks(chunks: Sequence[LogChunk]) -> LogChunk:
    """It takes the last one's serial number, so a reader who has had only some gets the rest."""
    pieces = [piece for chunk in chunks for piece in pieces_of(chunk)]
    return replace(make_chunk(chunks[0].first_line, pieces), serial=chunks[-1].serial)


def gap_for(chunks: Sequence[LogChunk], cause: GapCause) -> LogChunk:
    """The gap that stands for consecutive chunks, of which some may be gaps already."""
    tasks: list[TaskId] | None = []
    for chunk in chunks:
        cause |= chunk.gap or cause
        tasks = None if tasks is None or chunk.tasks is None else _if_few(tasks + chunk.tasks)
    return LogChunk(
        first_line=chunks[0].first_line,
        lines=chunks[-1].end_line - chunks[0].first_line,
        began_at=chunks[0].began_at,
        ended_at=chunks[-1].ended_at,
        tasks=tasks,
        gap=cause,
        serial=chunks[-1].serial,
    )


def _if_few(tasks: Iterable[TaskId]) -> list[TaskId] | None:
    distinct = list(dict.fromkeys(tasks))
    return distinct if len(distinct) <= _MOST_TASKS_NAMED else None
