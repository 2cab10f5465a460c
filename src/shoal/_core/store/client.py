"""A process's side of the store protocol, shared by real processes and the simulator.

To write blobs, a process asks its agent for blocks (`begin_write`), fills them, and seals them
(`finish_write`). To read blobs, it asks its agent to pin them (`begin_read`), and the agent first
pulls any that are on other nodes. The caller sends these questions and waits for the answers, and
moves the bytes. Each write or read holds the message that undoes it, which is sent when the object
becomes garbage. So an exception at any point, even Ctrl-C, leaves nothing pinned.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from shoal._core.ids import make_blob_key
from shoal._core.owner.owner import Owner
from shoal._core.owner.records import ObjectRecord, PackedValue, ReleaseMessage, Value
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    BlobLocation,
    Block,
    CreateBlobs,
    FreeBlob,
    PinBlobs,
    PinFailure,
    PinFailureReason,
    SealBlob,
    UnpinBlob,
)
from shoal._core.protocol.questions import PendingReply
from shoal.exceptions import ObjectFetchTimedOutError, OutOfDiskError

WhenPrefetched = Callable[[BlobLocation | None], None]
"""Is given None if the blob is now on this node, or its location if it has been lost."""


class PendingWrite(NamedTuple):
    """Blobs that are being written. If this is dropped before it is finished, so are they."""

    question: CreateBlobs
    aborts: list[ReleaseMessage]


class PinnedBlob(NamedTuple):
    """A blob on this node. Its block is not reused for as long as `pin` is kept."""

    block: Block
    size: int
    pin: ReleaseMessage


class ReadResult(NamedTuple):
    """What came of a read, by the positions that the caller gave the blobs."""

    pinned: dict[int, PinnedBlob]
    lost: dict[int, BlobLocation]


class PendingRead(NamedTuple):
    """Blobs that the agent is to pin."""

    question: PinBlobs
    blobs: Mapping[int, BlobLocation]
    pins: list[ReleaseMessage]
    needs_transfer: bool

    def finish(self, reply: Sequence[Block | PinFailure]) -> ReadResult:
        """Raises if a blob exists but could not be brought here."""
        result = ReadResult({}, {})
        for (position, blob), block, pin in zip(self.blobs.items(), reply, self.pins, strict=True):
            if isinstance(block, Block):
                result.pinned[position] = PinnedBlob(block, blob.size, pin)
            elif block.reason is PinFailureReason.GONE:
                result.lost[position] = blob
            elif block.reason is PinFailureReason.NO_ROOM:
                raise OutOfDiskError(
                    f"Neither this node's store nor its disk has room for {blob.size} bytes."
                )
            else:
                raise ObjectFetchTimedOutError(blob.key.hex(), detail=block.detail)
        return result


class StoreClient:
    """Writes and reads blobs through the agent of this process's node.

    Only `finish_write` and `prefetch` use the outbox. Any thread may call the rest, without a lock.
    """

    def __init__(self, agent: str, outbox: Outbox, owner: Owner) -> None:
        self._agent = agent
        self._outbox = outbox
        self._questions = owner.questions
        self._references = owner.references
        self._release_queue = owner.release_queue

    def begin_write(self, sizes: list[int], owner: str) -> PendingWrite:
        """`owner` is the process that will free the blobs: for a task's results, its caller."""
        by_key = {self._new_key(): size for size in sizes}
        aborts = [
            ReleaseMessage(self._release_queue, self._agent, UnpinBlob(key)) for key in by_key
        ]
        return PendingWrite(CreateBlobs(by_key, owner), aborts)

    def finish_write(
        self, write: PendingWrite, contained: list[list[ObjectRecord]]
    ) -> list[PackedValue]:
        """Seals the blobs. Each is freed when the value returned for it becomes garbage."""
        values = []
        blobs = zip(write.question.sizes.items(), write.aborts, contained, strict=True)
        for (key, size), abort, records in blobs:
            value = PackedValue(BlobLocation(key, size, self._agent, write.question.owner), records)
            abort.cancel()
            value.release_message = ReleaseMessage(self._release_queue, self._agent, FreeBlob(key))
            self._outbox[self._agent].append(SealBlob(key))
            values.append(value)
        return values

    def begin_read(self, blobs: Mapping[int, BlobLocation]) -> PendingRead:
        wanted = [(self._new_key(), blob) for blob in blobs.values()]
        return PendingRead(
            question=PinBlobs(wanted),
            blobs=blobs,
            pins=[
                ReleaseMessage(self._release_queue, self._agent, UnpinBlob(pin))
                for pin, _ in wanted
            ],
            needs_transfer=any(blob.agent != self._agent for blob in blobs.values()),
        )

    def is_here(self, value: Value) -> bool:
        """Whether the value can be read without waiting for a transfer."""
        if isinstance(value, bytes) or isinstance(value.data, bytes):
            return True
        return value.data.agent == self._agent or value.is_fetched is True

    def prefetch(self, value: PackedValue, then: WhenPrefetched | None = None) -> None:
        """Has the agent bring a value from another node, without keeping it pinned."""
        assert isinstance(value.data, BlobLocation)
        if value.is_fetched is None:
            value.is_fetched = False
        elif then is None:  # It has been asked for already.
            return
        pin = self._new_key()
        arrived = partial(self._on_prefetched, value, value.data, pin, then)
        self._questions.ask(self._agent, PinBlobs([(pin, value.data)]), arrived)

    def _on_prefetched(
        self,
        value: PackedValue,
        blob: BlobLocation,
        pin: bytes,
        then: WhenPrefetched | None,
        pending_reply: PendingReply[list[Block | PinFailure]],
    ) -> None:
        value.is_fetched = True
        self._outbox[self._agent].append(UnpinBlob(pin))
        if then is not None:
            is_lost = pending_reply.reply_or_none() == [PinFailure(PinFailureReason.GONE)]
            then(blob if is_lost else None)

    def _new_key(self) -> bytes:
        return make_blob_key(self._references.origin.process_id, self._references.next_number())
