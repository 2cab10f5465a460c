"""To and from the object store."""

from shoal.wire.messages.base import (
    Message,
    Part,
    Question,
)
from shoal.wire.messages.values import (
    Stored,
)


class Create(Question):
    """Answered with a `Block`. The writer holds a pin, under the blob's key, until it seals."""

    key: bytes
    size: int
    owner: str


class Block(Part):
    offset: int  # In the arena, unless there is a path.
    path: str = ""
    fresh: bool = False  # Its pages have not been touched yet.


class Seal(Message):
    key: bytes


class Pin(Question):
    """Answered, once all are on this node, with a `Block` or a reason of loss for each."""

    pins: list[tuple[bytes, Stored]]


class Unpin(Message):
    pin: bytes


class Free(Message):
    key: bytes


class Shelter(Message):
    """A node that is leaving asks another to take a blob over."""

    stored: Stored


class Orphaned(Message):
    """Tells an owner of blobs that a worker wrote for it, and may have died without delivering."""

    worker: str
    keys: list[bytes]


class Relocated(Message):
    """Tells an owner that the sender has taken its blob over."""

    stored: Stored
