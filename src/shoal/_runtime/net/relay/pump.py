"""Copies bytes between two connections, in both directions.

It reads only when it has passed on what it read before. So it holds two buffers at most, and a slow
reader slows only its own sender.
"""

import mmap
import select
import socket

from shoal._runtime.net.connection import READ_BYTES, detect_silence, would_block
from shoal._runtime.net.handshake import let_last_bytes_arrive


class _Direction:
    """The bytes that go from one socket to the other."""

    def __init__(self, source: socket.socket, target: socket.socket) -> None:
        self.source = source
        self.target = target
        self.has_ended = False
        self._buffer = memoryview(mmap.mmap(-1, READ_BYTES))  # Only the pages that are used count.
        self.unsent = self._buffer[:0]

    def advance(self) -> bool:
        """Reads and writes what it can without waiting. Returns whether that was anything."""
        if not self.unsent:
            try:
                self.unsent = self._buffer[: self.source.recv_into(self._buffer)]
            except OSError as error:
                if would_block(error):
                    return False
            if not self.unsent:
                self.has_ended = True
                return False
        try:
            self.unsent = self.unsent[self.target.send(self.unsent) :]
        except OSError as error:
            if would_block(error):
                return False
            self.unsent = self._buffer[:0]  # The other direction ends it, after its last bytes.
        return True


def pump(one: socket.socket, other: socket.socket) -> None:
    """Returns when either side has hung up, and all that it sent has been passed on."""
    for sock in one, other:
        sock.setblocking(False)
        detect_silence(sock)
    directions = _Direction(one, other), _Direction(other, one)
    while True:
        has_advanced = False
        for direction in directions:
            has_advanced |= direction.advance()
            if direction.has_ended:
                let_last_bytes_arrive(direction.target)
                return
        if not has_advanced:
            _wait(directions)


def _wait(directions: tuple[_Direction, _Direction]) -> None:
    wanted: dict[socket.socket, int] = {}
    for direction in directions:
        if direction.unsent:
            wanted[direction.target] = wanted.get(direction.target, 0) | select.POLLOUT
        else:
            wanted[direction.source] = wanted.get(direction.source, 0) | select.POLLIN
    poller = select.poll()
    for sock, events in wanted.items():
        poller.register(sock, events)
    poller.poll()
