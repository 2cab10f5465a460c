"""What a streaming generator gets back from each `yield`."""

from collections.abc import Iterator
from types import GeneratorType
from typing import Any

import msgspec


class StreamingGeneratorStats(msgspec.Struct, gc=False):
    """The value of a `yield` expression: how long it took to pickle and store what was yielded."""

    object_creation_dur_s: float


def resume(items: Iterator[Any], stats: StreamingGeneratorStats | None) -> Any:
    """Like `next`, but it sends the statistics in if there is a `yield` to receive them.

    There is none in the middle of `yield from [1, 2]`, where sending a value would raise.
    """
    innermost: object = items
    while type(innermost) is GeneratorType:
        innermost = innermost.gi_yieldfrom
    return items.send(stats) if innermost is None else next(items)  # type: ignore[attr-defined]
