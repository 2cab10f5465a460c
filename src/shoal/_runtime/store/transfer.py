"""Moves blobs between nodes, on connections and threads of their own.

The receiver sends its own address, with the parts of blobs that it wants. For each, the sender
answers with one byte, which says whether it has the blob, and then with the part, which is received
straight into the arena. Small blobs that are wanted together share a request, and a large one comes
in two halves at once. To and from a relayed node, the answer is paced.
"""

import contextlib
import queue
import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import msgspec

from shoal._core.protocol.addresses import host_port_of, is_relayed
from shoal._core.protocol.messages import BlobLocation, Block, PinFailure, PinFailureReason
from shoal._core.store.catalog import GONE, NO_ROOM, Catalog
from shoal._core.store.storage import WhenPulled
from shoal._runtime.limits import RETRY_S, shortage_in
from shoal._runtime.net.connection import clear_tls_error
from shoal._runtime.net.credentials import BULK
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.pacing import PacedReceiver, PacedSender
from shoal._runtime.net.shortages import warn_of_shortage
from shoal._runtime.net.tcp import TcpPort
from shoal._runtime.store.arena import Arena
from shoal.exceptions import OutOfDiskError

_REQUEST_SIZE = struct.Struct("<H")
_FOUND = b"+"
_MISSING = b"-"
_CHUNK_BYTES = 2**20
_REQUESTS_AT_ONCE = 4  # To one node.
_REQUEST_BYTES = 2**23  # A request is full at this much data, or at the count below.
_REQUEST_BLOBS = 64
_TIMEOUT_S = 15.0

_Source = socket.socket | PacedReceiver


class _Part(msgspec.Struct, array_like=True):
    key: bytes
    blob_size: int
    start: int
    end: int


class _Request(msgspec.Struct, array_like=True):
    receiver: str
    parts: list[_Part]
    is_paced: bool = False


class _Pull(NamedTuple):
    part: _Part
    block: Block  # For the whole blob.
    then: WhenPulled


class BlobSender:
    """Serves this node's blobs, in a thread for each connection. Only the loop uses the catalog."""

    def __init__(self, loop: EventLoop, arena: Arena, catalog: Catalog) -> None:
        self._loop = loop
        self._arena = arena
        self._catalog = catalog

    def on_bulk_connection(self, sock: socket.socket) -> None:
        """Sends blobs until the receiver hangs up."""
        paced = PacedSender(sock)
        with sock, contextlib.suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
            while True:
                sock.settimeout(None)
                (size,) = _REQUEST_SIZE.unpack(_receive(sock, _REQUEST_SIZE.size))
                sock.settimeout(_TIMEOUT_S)
                request = msgspec.msgpack.decode(_receive(sock, size), type=_Request)
                self._send(paced if request.is_paced else sock, request)
                paced.finish_reply()

    def _send(self, sock: socket.socket | PacedSender, request: _Request) -> None:
        answer: queue.SimpleQueue[list[tuple[Block, bytes] | None]] = queue.SimpleQueue()
        begin = partial(self._catalog.begin_sending, receiver=request.receiver)
        self._loop.post(lambda: answer.put([begin(part.key) for part in request.parts]))
        pinned = answer.get()
        try:
            for part, found in zip(request.parts, pinned, strict=True):
                if found is None:
                    sock.sendall(_MISSING)
                    continue
                data = self._arena.read(found[0], part.blob_size, None).data[part.start : part.end]
                sock.sendall(_FOUND)
                for start in range(0, len(data), _CHUNK_BYTES):
                    sock.sendall(data[start : start + _CHUNK_BYTES])
        finally:
            for _, pin in filter(None, pinned):
                self._loop.post(self._catalog.end_sending, pin)


class BlobPuller:
    """Fetches blobs from other nodes, in threads, and keeps its connections for the next."""

    def __init__(self, address: str, loop: EventLoop, port: TcpPort, arena: Arena) -> None:
        self._address = address
        self._loop = loop
        self._port = port
        self._arena = arena
        self._threads: dict[str, ThreadPoolExecutor] = {}  # By node, so none stalls another.
        self._idle_sockets: defaultdict[str, list[socket.socket]] = defaultdict(list)
        self._unsent: defaultdict[str, list[_Pull]] = defaultdict(list)  # By node.

    def pull(self, location: BlobLocation, block: Block, then: WhenPulled) -> None:
        if not self._unsent:  # After the other blobs of the message that is being handled.
            self._loop.clock.after(0, self._start_requests)
        size, bounds = location.size, [0, location.size]
        if size > 2 * _REQUEST_BYTES and not self._is_paced(location.agent):
            # One connection is limited by one core. More would hold up the node's other blobs.
            bounds, then = [0, size // 2, size], _after_both(then)
        self._unsent[location.agent] += [
            _Pull(_Part(location.key, size, start, end), block, then)
            for start, end in pairwise(bounds)
        ]

    def on_peer_lost(self, peer: str) -> None:
        if peer in self._threads:
            self._threads.pop(peer).shutdown(wait=False)
        for sock in self._idle_sockets.pop(peer, ()):
            sock.close()

    def _is_paced(self, agent: str) -> bool:
        return any(is_relayed(host_port_of(end)) for end in (agent, self._address))

    def _start_requests(self) -> None:
        while self._unsent:
            agent, pulls = self._unsent.popitem()
            if agent not in self._threads:
                self._threads[agent] = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "shoal-pull")
            for batch in _batches(pulls):
                self._submit(self._threads[agent], partial(self._pull, agent, batch))

    def _submit(self, threads: ThreadPoolExecutor, work: Callable[[], object]) -> None:
        try:
            threads.submit(work)
        except RuntimeError as error:
            if shortage_in(error):  # The work is queued, and only a later submit starts a thread.
                warn_of_shortage(self._loop, error, "Transfers")
                self._loop.clock.after(RETRY_S, self._submit, threads, lambda: None)

    def _pull(self, agent: str, pulls: list[_Pull]) -> None:
        problems: list[PinFailure | None] = []
        try:
            with self._connection(agent) as sock:
                parts, is_paced = [pull.part for pull in pulls], self._is_paced(agent)
                request = msgspec.msgpack.encode(_Request(self._address, parts, is_paced))
                sock.sendall(_REQUEST_SIZE.pack(len(request)) + request)
                source = PacedReceiver(sock) if is_paced else sock
                for pull in pulls:
                    problems.append(self._receive_part(source, pull.part, pull.block))
        except OutOfDiskError:
            problems.append(NO_ROOM)
        except Exception as error:
            detail = f"It could not be fetched from the node at {host_port_of(agent)}: "
            detail += str(error) or type(error).__name__
            problems.append(PinFailure(PinFailureReason.TRANSFER_FAILED, detail))
        for pull, problem in zip(pulls, problems, strict=False):
            self._loop.post(pull.then, problem)
        if rest := pulls[len(problems) :]:  # The trouble may have been with one blob alone.
            self._pull(agent, rest)

    @contextlib.contextmanager
    def _connection(self, agent: str) -> Iterator[socket.socket]:
        try:
            sock = self._idle_sockets[agent].pop()
        except IndexError:
            sock = self._port.connect(host_port_of(agent), BULK)
        try:
            sock.settimeout(_TIMEOUT_S)
            yield sock
        except BaseException:
            clear_tls_error(sock)
            sock.close()
            raise
        self._idle_sockets[agent].append(sock)

    def _receive_part(self, sock: _Source, part: _Part, block: Block) -> PinFailure | None:
        if _receive(sock, 1) != _FOUND:
            return GONE
        if block.path or block.fresh:
            self._receive_in_chunks(sock, part, block)
        else:
            target = Block(block.offset + part.start)
            _fill(sock, self._arena.writable(target, part.end - part.start))
        return None

    def _receive_in_chunks(self, sock: _Source, part: _Part, block: Block) -> None:
        """For new pages, one more copy costs less than a page fault for each."""
        buffer = memoryview(bytearray(min(part.end - part.start, _CHUNK_BYTES)))
        for start in range(part.start, part.end, _CHUNK_BYTES):
            chunk = buffer[: part.end - start]
            _fill(sock, chunk)
            if block.path:
                self._arena.write(block, part.blob_size, [(start, chunk)])
            else:
                self._arena.write(Block(block.offset + start, fresh=True), len(chunk), [(0, chunk)])


def _after_both(then: WhenPulled) -> WhenPulled:
    """Even if one half has failed, the block must be kept until the other has been written."""
    problems: list[PinFailure | None] = []

    def note(problem: PinFailure | None) -> None:
        problems.append(problem)
        if len(problems) == 2:
            then(problems[0] or problems[1])

    return note


def _batches(pulls: list[_Pull]) -> Iterator[list[_Pull]]:
    batch: list[_Pull] = []
    batch_size = 0
    for pull in pulls:
        size = pull.part.end - pull.part.start
        if batch and (batch_size + size > _REQUEST_BYTES or len(batch) == _REQUEST_BLOBS):
            yield batch
            batch, batch_size = [], 0
        batch.append(pull)
        batch_size += size
    yield batch


def _receive(sock: _Source, size: int) -> bytes:
    data = bytearray(size)
    _fill(sock, memoryview(data))
    return bytes(data)


def _fill(sock: _Source, target: memoryview) -> None:
    while target:
        count = sock.recv_into(target, min(len(target), _CHUNK_BYTES))
        if not count:
            raise ConnectionError("the connection was closed")
        target = target[count:]
