"""A process's access to the blocks of its node's store, once it has asked for the arena."""

from collections.abc import Sequence

from shoal._core.protocol.messages import Block
from shoal._core.store.client import PinnedBlob
from shoal._core.store.storage import presence_byte
from shoal._runtime.serialization.layout import Buffer, StoredBytes
from shoal._runtime.store.arena import Arena
from shoal._runtime.store.arena_socket import receive_arena
from shoal._runtime.store.views import Views


class MappedStore:
    """The arena, with a `View` for each use of a block, so that none is reused too early."""

    def __init__(self, node_folder: str, address: str) -> None:
        fd = receive_arena(node_folder)
        self._arena = Arena(fd)
        self._views = Views(fd, presence_byte(address))

    def write(self, block: Block, size: int, parts: Sequence[tuple[int, Buffer]]) -> None:
        view = None if block.path else self._views.add(block.offset, size, None)
        self._arena.write(block, size, parts)
        del view  # It had to live until now.

    def read(self, blob: PinnedBlob) -> StoredBytes:
        """The blob stays pinned until the last buffer made from the result is gone."""
        block, size, pin = blob
        holder = pin if block.path else self._views.add(block.offset, size, pin)
        return self._arena.read(block, size, holder)

    def close(self) -> None:
        self._views.close()
