"""Moves blobs between nodes, on connections and threads of their own.

The receiver sends a blob's key and its own address. The sender answers with one byte, which says
whether it has the blob, and then with the blob, which is received straight into the arena.
"""

import contextlib
import os
import queue
import socket
import struct
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from shoal._core.protocol.addresses import host_port_of
from shoal._core.protocol.messages import BlobLocation, Block, PinFailure, PinFailureReason
from shoal._core.store.catalog import GONE, NO_ROOM, Catalog
from shoal._core.store.storage import WhenPulled
from shoal._runtime.limits import RETRY_S, shortage_in
from shoal._runtime.net.connection import clear_tls_error
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.shortages import warn_of_shortage
from shoal._runtime.net.tcp import BULK, TcpPort
from shoal._runtime.store.arena import Arena
from shoal.exceptions import OutOfDiskError

_REQUEST = struct.Struct("<QHH")  # The sizes of the blob, its key and the receiver's address.
_FOUND = b"+"
_MISSING = b"-"
_CHUNK_BYTES = 2**22
_PULLS_AT_ONCE = 4  # From one node.
_TIMEOUT_S = 15.0


class BlobSender:
    """Serves this node's blobs, in a thread for each connection. Only the loop uses the catalog."""

    def __init__(self, loop: EventLoop, arena: Arena, catalog: Catalog) -> None:
        self._loop = loop
        self._arena = arena
        self._catalog = catalog

    def on_bulk_connection(self, sock: socket.socket) -> None:
        """Sends blobs until the receiver hangs up."""
        with sock, contextlib.suppress(OSError, UnicodeDecodeError):
            while True:
                sock.settimeout(None)
                size, key_size, address_size = _REQUEST.unpack(_receive(sock, _REQUEST.size))
                sock.settimeout(_TIMEOUT_S)
                key = _receive(sock, key_size)
                self._send(sock, key, size, _receive(sock, address_size).decode())

    def _send(self, sock: socket.socket, key: bytes, size: int, receiver: str) -> None:
        pin = os.urandom(8)
        found: queue.SimpleQueue[Block | None] = queue.SimpleQueue()
        self._loop.post(lambda: found.put(self._catalog.begin_sending(key, receiver, pin)))
        block = found.get()
        if block is None:
            sock.sendall(_MISSING)
            return
        try:
            view = self._arena.read(block, size, None).data
            sock.sendall(_FOUND)
            for start in range(0, size, _CHUNK_BYTES):
                sock.sendall(view[start : start + _CHUNK_BYTES])
        finally:
            self._loop.post(self._catalog.end_sending, pin)


class BlobPuller:
    """Fetches blobs from other nodes, in threads, and keeps its connections for the next."""

    def __init__(self, address: str, loop: EventLoop, port: TcpPort, arena: Arena) -> None:
        self._address = address
        self._loop = loop
        self._credentials = port.credentials
        self._arena = arena
        self._threads: dict[str, ThreadPoolExecutor] = {}  # By node, so none stalls another.
        self._idle_sockets: defaultdict[str, list[socket.socket]] = defaultdict(list)

    def pull(self, location: BlobLocation, block: Block, then: WhenPulled) -> None:
        if location.agent not in self._threads:
            self._threads[location.agent] = ThreadPoolExecutor(_PULLS_AT_ONCE, "shoal-pull")
        self._submit(self._threads[location.agent], partial(self._pull, location, block, then))

    def on_peer_lost(self, peer: str) -> None:
        if peer in self._threads:
            self._threads.pop(peer).shutdown(wait=False)
        for sock in self._idle_sockets.pop(peer, ()):
            sock.close()

    def _submit(self, threads: ThreadPoolExecutor, work: Callable[[], object]) -> None:
        try:
            threads.submit(work)
        except RuntimeError as error:
            if shortage_in(error):  # The work is queued, and only a later submit starts a thread.
                warn_of_shortage(self._loop, error, "Transfers")
                self._loop.clock.after(RETRY_S, self._submit, threads, lambda: None)

    def _pull(self, location: BlobLocation, block: Block, then: WhenPulled) -> None:
        try:
            problem = None if self._fetch(location, block) else GONE
        except OutOfDiskError:
            problem = NO_ROOM
        except Exception as error:
            detail = f"It could not be fetched from the node at {host_port_of(location.agent)}: "
            detail += str(error) or type(error).__name__
            problem = PinFailure(PinFailureReason.TRANSFER_FAILED, detail)
        self._loop.post(then, problem)

    def _fetch(self, location: BlobLocation, block: Block) -> bool:
        """Returns whether the other node had the blob."""
        try:
            sock = self._idle_sockets[location.agent].pop()
        except IndexError:
            sock = self._credentials.connect(host_port_of(location.agent), BULK)
        try:
            sock.settimeout(_TIMEOUT_S)
            address = self._address.encode()
            header = _REQUEST.pack(location.size, len(location.key), len(address))
            sock.sendall(header + location.key + address)
            exists = _receive(sock, 1) == _FOUND
            if exists and block.path:
                self._receive_file(sock, location.size, block)
            elif exists:
                _fill(sock, self._arena.writable(block, location.size))
        except BaseException:
            clear_tls_error(sock)
            sock.close()
            raise
        self._idle_sockets[location.agent].append(sock)
        return exists

    def _receive_file(self, sock: socket.socket, size: int, block: Block) -> None:
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        for start in range(0, size, _CHUNK_BYTES):
            chunk = buffer[: size - start]
            _fill(sock, chunk)
            self._arena.write(block, size, [(start, chunk)])


def _receive(sock: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    _fill(sock, memoryview(data))
    return bytes(data)


def _fill(sock: socket.socket, target: memoryview) -> None:
    while target:
        count = sock.recv_into(target, min(len(target), _CHUNK_BYTES))
        if not count:
            raise ConnectionError("the connection was closed")
        target = target[count:]
