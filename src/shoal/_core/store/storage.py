"""What the catalog needs from the machine under it. A node and the simulator each provide it."""

import zlib
from collections.abc import Callable
from typing import Protocol

from shoal._core.protocol.messages import BlobLocation, Block, PinFailure

_BEYOND_ANY_ARENA = 2**50

WhenPulled = Callable[[PinFailure | None], None]
"""Is given None if the blob has arrived."""


WhenWritten = Callable[[bool], None]
"""Is told whether the whole file was written."""


class Storage(Protocol):
    """The arena's memory, the files that blobs overflow to, and transfers from other nodes."""

    def overflow_path(self, key: bytes) -> str:
        """A new file for a blob that does not fit in the arena."""

    def write_file(self, source: Block, size: int, file: Block, then: WhenWritten) -> None:
        """Starts to copy a block of the arena to a file, and returns at once."""

    def remove_file(self, path: str) -> None: ...

    def discard_pages(self, start: int, end: int) -> None:
        """Gives a range of the arena's memory back to the system."""

    def is_locked(self, offset: int, size: int) -> bool:
        """Whether any process holds a lock on this range of the arena's file."""

    def pull(self, location: BlobLocation, block: Block, then: WhenPulled) -> None:
        """Starts to copy a blob from another node into the block, and returns at once."""


def presence_byte(address: str) -> int:
    """The byte of the arena's file that a process locks for as long as it relies on its pins."""
    return _BEYOND_ANY_ARENA + zlib.crc32(address.encode())
