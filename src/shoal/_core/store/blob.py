"""The catalog's entry for one blob, and the questions that wait for it."""

from typing import Any

from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import BlobLocation, Block, CreateBlobs, PinBlobs, PinFailure

UNPLACED = Block(-1)
"""The block of a blob for which room is still being made."""


class Blob:
    """A large value on this node, from the making of its block to the release of that block."""

    __slots__ = (
        "key",
        "size",
        "owner",
        "block",
        "writer",
        "pin_count",
        "is_complete",
        "waiting",
        "copied_to",
        "source",
        "original",
        "failed_pulls",
        "is_adopted",
    )

    def __init__(self, key: bytes, size: int, owner: str, block: Block) -> None:
        self.key = key
        self.size = size
        self.owner = owner  # Who will free it. For a copy, the agent that has the original.
        self.block = block
        self.writer = ""  # The worker that wrote it, if that is not its owner.
        self.pin_count = 0
        self.is_complete = False  # Whether the writing or pulling of it has ended.
        self.waiting: list[tuple[PartialAnswer, int]] = []  # Each with this blob's position.
        self.copied_to: set[str] = set()  # Agents.
        self.source = ""  # On a relayed node, the agent from which the others pull it.
        self.original: BlobLocation | None = None  # Set if this is a copy.
        self.failed_pulls = 0
        self.is_adopted = False  # Whether this copy is to take its original's place.


class PartialAnswer:
    """The answer to a question about several blobs. It is sent once each has its result."""

    __slots__ = ("_outbox", "_peer", "_question", "_count", "_results")

    def __init__(
        self, outbox: Outbox, peer: str, question: CreateBlobs | PinBlobs, count: int
    ) -> None:
        self._outbox = outbox
        self._peer = peer
        self._question = question
        self._count = count
        self._results: dict[int, Block | PinFailure] = {}  # By position in the question.

    def add(self, index: int, result: Block | PinFailure) -> None:
        self._results[index] = result
        if len(self._results) == self._count:
            results: list[Any] = [self._results[position] for position in range(self._count)]
            self._outbox[self._peer].append(self._question.answer(results))
