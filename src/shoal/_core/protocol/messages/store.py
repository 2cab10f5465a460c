"""Messages about blobs: the large values in the object store."""

import enum

from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.protocol.messages.values import BlobLocation


class Block(Part, tag=0):
    """Where a blob lies on this node."""

    offset: int  # In the arena, unless there is a path.
    path: str = ""
    fresh: bool = False  # Its pages have not been touched yet.


class CreateBlobs(Question[list[Block]], tag=58):
    """Asks for blocks to write in. The writer has a pin on each, named by its key, until sealed."""

    sizes: dict[bytes, int]  # By key.
    owner: str


class SealBlob(Message, tag=59):
    """The writer has filled the block, so the blob may be read."""

    key: bytes


class PinFailureReason(enum.IntEnum):
    """Why a blob could not be brought to this node."""

    GONE = 0  # Its node has died, or no longer has it.
    NO_ROOM = 1  # Neither this node's store nor its disk has room for it.
    TRANSFER_FAILED = 2


class PinFailure(Part, tag=1):
    """Stands in place of the `Block` of a blob that could not be pinned."""

    reason: PinFailureReason
    detail: str = ""  # For the user to read.


class PinBlobs(Question[list[Block | PinFailure]], tag=60):
    """Pins blobs for reading. Answered once each is on this node, or cannot be brought here."""

    pins: list[tuple[bytes, BlobLocation]]  # Each with a unique name, for `UnpinBlob`.


class PrefetchBlobs(Message, tag=244):
    """Names blobs that will soon be read on the receiver's node. It may pull them, or not."""

    blobs: list[BlobLocation]


class ChooseSource(Question[str], tag=341):
    """Asks a relayed node which agent is to pull a blob from it, on behalf of all that want it."""

    key: bytes
    failed: str = ""  # An agent that it chose before, and that could not provide the blob.


class UnpinBlob(Message, tag=61):
    """The sender no longer reads a blob. For a writer's pin, it gives the blob up."""

    pin: bytes


class FreeBlob(Message, tag=62):
    """The owner no longer needs a blob. Its agent passes this on to the nodes with copies."""

    key: bytes


class AdoptBlob(Message, tag=63):
    """A node that is leaving asks another to take a blob over."""

    stored: BlobLocation


class OrphanedBlobs(Message, tag=64):
    """Tells an owner of blobs that a worker wrote for it, and may have died without delivering."""

    worker: str
    keys: list[bytes]


class BlobRelocated(Message, tag=65):
    """Tells an owner that the sender has taken its blob over."""

    stored: BlobLocation


class BlobPresence(Part):
    """Says that a node has a complete blob."""

    key: bytes
    is_on_disk: bool
    copied_to: list[str]  # The agents that have pulled it from there. They may have evicted it.


class FindBlobs(Question[list[BlobPresence]], tag=242):
    """Asks an agent which of these blobs it has."""

    keys: list[bytes]


class StoreUsage(Part):
    """How full one node's store is, and what has overflowed to its disk since it started."""

    capacity: int
    used: int
    blob_count: int
    overflowed_bytes: int
    overflowed_count: int
    overflow_writing_s: float


class DescribeStore(Question[StoreUsage], tag=243):
    """Asks an agent how full its store is."""
