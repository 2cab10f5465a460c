"""The memory, files and transfers behind a node's catalog."""

import contextlib
import itertools
import os
from typing import TYPE_CHECKING

from shoal._core.protocol.messages import BlobLocation, Block, PinFailure, PinFailureReason
from shoal._core.store.catalog import Catalog
from shoal._core.store.storage import WhenPulled, WhenWritten
from shoal._runtime.limits import naming_limits
from shoal._runtime.linux.files import is_locked
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import make_folder, remove_folder
from shoal._runtime.store.arena import Arena, create_arena
from shoal._runtime.store.arena_socket import serve_arena
from shoal._runtime.store.disk_writer import DiskWriter

if TYPE_CHECKING:
    from shoal._runtime.store.transfer import BlobPuller


class NodeStorage:
    """The real `Storage`. A node without a port never imports the code of transfers, for speed."""

    def __init__(
        self, loop: EventLoop, endpoint: Endpoint, size: int, overflow_root: str | None
    ) -> None:
        self._loop = loop
        self._endpoint = endpoint
        with naming_limits(f"map an object store of {size} bytes"):
            self._fd = create_arena(size)
            self._arena = Arena(self._fd)
        self.overflow = make_folder(overflow_root) if overflow_root else endpoint.site.folder
        self._files = itertools.count()
        self._disk_writer = DiskWriter(loop, self._arena)
        serve_arena(loop, endpoint.site.folder, self._fd)
        self._puller: BlobPuller | None = None
        if endpoint.port is not None:
            from shoal._runtime.store import transfer

            self._puller = transfer.BlobPuller(endpoint.address, loop, endpoint.port, self._arena)
            endpoint.router.add(self._puller)

    def serve(self, catalog: Catalog) -> None:
        """Lets other nodes pull the catalog's blobs."""
        if self._endpoint.port is not None:
            from shoal._runtime.store import transfer

            self._endpoint.router.add(transfer.BlobSender(self._loop, self._arena, catalog))

    def overflow_path(self, key: bytes) -> str:
        return os.path.join(self.overflow, f"object-{next(self._files)}")

    def write_file(self, source: Block, size: int, file: Block, then: WhenWritten) -> None:
        self._disk_writer.write_file(source, size, file, then)

    def remove_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def discard_pages(self, start: int, end: int) -> None:
        self._arena.discard_pages(start, end)

    def is_locked(self, offset: int, size: int) -> bool:
        return is_locked(self._fd, offset, size)

    def pull(self, location: BlobLocation, block: Block, then: WhenPulled) -> None:
        if self._puller is not None:
            self._puller.pull(location, block, then)
        else:
            problem = PinFailure(PinFailureReason.TRANSFER_FAILED, "It belongs to another runtime.")
            self._loop.post(then, problem)

    def close(self) -> None:
        self._disk_writer.close()
        if self.overflow != self._endpoint.site.folder:  # Parts of that one may have to stay.
            remove_folder(self.overflow)
