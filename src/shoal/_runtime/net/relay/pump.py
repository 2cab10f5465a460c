"""Copies bytes between two connections, in both directions.

It reads only when it has passed on what it read before. So it holds two buffers at most, and a slow
reader slows only its own sender.
"""

import mmap
import select
import socket

from shoal._runtime.net.connection import READ_BYTES, detect_silence, would_block
from shoal._runtime.net.handshake import let_last_bytes_arrive
from shoal._runtime.net.relay.link import Link

_GREETING_BYTES = 512  # These go out of turn, since a probe has a time limit.
_TURN_WAIT_S = 0.05  # After this long, the other direction is served again.


class _Direction:
    """The bytes that go from one socket to the other."""

    def __init__(self, source: socket.socket, target: socket.socket, link: Link | None) -> None:
        """`link` paces what goes to the target."""
        self.source = source
        self.target = target
        self.has_ended = False
        self._buffer = memoryview(mmap.mmap(-1, READ_BYTES))  # Only the pages that are used count.
        self.unsent = self._buffer[:0]
        self.position: int | None = None  # Of `unsent` in the link, while it waits for its turn.
        self._link = link
        self._read_bytes = 0

    def advance(self) -> bool:
        """Reads and writes what it can without waiting. Returns whether that was anything."""
        if not self.unsent:
            most = self._link.piece_bytes() if self._link else READ_BYTES
            try:
                self.unsent = self._buffer[: self.source.recv_into(self._buffer, most)]
            except OSError as error:
                if would_block(error):
                    return False
            if not self.unsent:
                self.has_ended = True
                return False
            self._read_bytes += len(self.unsent)
            if self._link and self._read_bytes > _GREETING_BYTES:
                self.position = self._link.reserve(len(self.unsent))
        if not self.wait_for_turn(0):
            return False
        count = len(self.unsent)
        has_written = self._write()
        self.release(count)
        return has_written

    def wait_for_turn(self, timeout_s: float) -> bool:
        if self._link is None or self.position is None:
            return True
        return self._link.wait_for_turn(self.position, timeout_s)

    def release(self, count: int) -> None:
        """Also what the target has not taken, or a frozen process would hold up its whole node."""
        if self._link and self.position is not None:
            self.position = None
            self._link.release(count)

    def _write(self) -> bool:
        try:
            self.unsent = self.unsent[self.target.send(self.unsent) :]
        except OSError as error:
            if would_block(error):
                return False
            self.unsent = self._buffer[:0]  # The other direction ends it, after its last bytes.
        return True


def pump(
    one: socket.socket,
    other: socket.socket,
    link_to_one: Link | None = None,
    link_to_other: Link | None = None,
) -> None:
    """Returns when either side has hung up, and all that it sent has been passed on."""
    for sock in one, other:
        sock.setblocking(False)
        detect_silence(sock)
    directions = _Direction(one, other, link_to_other), _Direction(other, one, link_to_one)
    try:
        while True:
            has_advanced = False
            for direction in directions:
                has_advanced |= direction.advance()
                if direction.has_ended:
                    let_last_bytes_arrive(direction.target)
                    return
            if not has_advanced:
                _wait(directions)
    finally:
        for direction in directions:
            direction.release(len(direction.unsent))


def _wait(directions: tuple[_Direction, _Direction]) -> None:
    wanted: dict[socket.socket, int] = {}
    for direction in directions:
        if direction.position is not None:
            direction.wait_for_turn(_TURN_WAIT_S)
            return
        if direction.unsent:
            wanted[direction.target] = wanted.get(direction.target, 0) | select.POLLOUT
        else:
            wanted[direction.source] = wanted.get(direction.source, 0) | select.POLLIN
    poller = select.poll()
    for sock, events in wanted.items():
        poller.register(sock, events)
    poller.poll()
