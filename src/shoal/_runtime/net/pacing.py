"""Keeps a large transfer from filling the buffers of a tunnel, such as that of `ssh -L`.

A tunnel takes megabytes at once, and all its connections wait behind them. On a slow link,
heartbeats and handshakes would then time out. So the receiver confirms what has arrived, and the
sender has only as much on its way as was confirmed in the last second.

Blobs are paced in both directions, and messages from a relayed node to the cluster. The other way
the head paces them (`relay/link.py`), so that no worker waits for a driver's confirmation.
"""

import socket
import time
from collections import deque
from collections.abc import Callable

from shoal._core.protocol.framing import encode
from shoal._core.protocol.messages import BytesArrived, Message
from shoal._runtime.net.connection import Connection
from shoal._runtime.net.loop import EventLoop

_STEP_BYTES = 2**14  # The receiver confirms so many at a time.
_SMALLEST_WINDOW = 2 * _STEP_BYTES
_LARGEST_WINDOW = 2**26
_QUEUE_S = 1.0
_CONFIRMATION_DELAY_S = 0.005


class Window:
    """How many bytes may be on their way."""

    def __init__(self, queue_s: float = _QUEUE_S) -> None:
        self._queue_s = queue_s
        self._confirmations: deque[tuple[float, int]] = deque()  # When, and how many bytes.
        self._recent_bytes = 0

    def confirm(self, count: int) -> None:
        self._confirmations.append((time.monotonic(), count))
        self._recent_bytes += count

    def size(self) -> int:
        oldest = time.monotonic() - self._queue_s
        while self._confirmations and self._confirmations[0][0] < oldest:
            self._recent_bytes -= self._confirmations.popleft()[1]
        return min(max(self._recent_bytes, _SMALLEST_WINDOW), _LARGEST_WINDOW)


class PacedSender:
    """Sends replies on a blocking socket, each to a `PacedReceiver` of its own."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._unconfirmed_bytes = 0
        self._window = Window()

    def sendall(self, data: bytes | memoryview) -> None:
        while data:
            room = self._window.size() - self._unconfirmed_bytes
            if room > 0:
                piece, data = data[:room], data[room:]
                self._sock.sendall(piece)
                self._unconfirmed_bytes += len(piece)
            else:
                self._read_confirmations()

    def finish_reply(self) -> None:
        """Reads the last confirmations, so that the receiver's next bytes are its next request."""
        while self._unconfirmed_bytes >= _STEP_BYTES:
            self._read_confirmations()
        self._unconfirmed_bytes = 0

    def _read_confirmations(self) -> None:
        steps = len(self._sock.recv(self._unconfirmed_bytes // _STEP_BYTES))
        if not steps:
            raise ConnectionError("the connection was closed")
        self._unconfirmed_bytes -= steps * _STEP_BYTES
        self._window.confirm(steps * _STEP_BYTES)


class PacedReceiver:
    """Receives one reply of a `PacedSender`, and sends it one byte for each step."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._unconfirmed_bytes = 0

    def recv_into(self, buffer: memoryview, most: int) -> int:
        count = self._sock.recv_into(buffer, most)
        steps, self._unconfirmed_bytes = divmod(self._unconfirmed_bytes + count, _STEP_BYTES)
        if steps:
            self._sock.sendall(bytes(steps))
        return count


class PacedConnection(Connection):
    """A relayed node's end of a connection for messages."""

    def __init__(
        self,
        loop: EventLoop,
        scratch: memoryview,
        deliver: Callable[[Connection, list[Message]], None],
        closed: Callable[[Connection, str], None],
    ) -> None:
        super().__init__(loop, scratch, deliver, closed)
        self._window = Window()
        self._unconfirmed_bytes = 0
        # Only a write lowers it, since TLS must be offered again all that it could not take.
        self._room = self._window.size()

    def _write(self, sock: socket.socket, data: bytes | memoryview) -> int:
        if not self._room:
            return 0
        sent = super()._write(sock, data[: self._room])
        self._room -= sent
        self._unconfirmed_bytes += sent
        return sent

    def _on_ready(self, mask: int) -> None:
        super()._on_ready(mask)
        self._watch_for_room()

    def _on_read(self, byte_count: int, messages: list[Message]) -> None:
        others = []
        for message in messages:
            if type(message) is BytesArrived:
                self._window.confirm(message.count)
                self._unconfirmed_bytes -= message.count
                self._room = max(self._room, self._window.size() - self._unconfirmed_bytes)
                self._watch_for_room()
            else:
                others.append(message)
        super()._on_read(byte_count, others)

    def _watch_for_room(self) -> None:
        if self.unsent and self._socket is not None:
            self._loop.want_writable(self._socket.fileno(), self._room > 0)


class ConfirmingConnection(Connection):
    """The cluster's end of a `PacedConnection`.

    A confirmation waits a moment for a reply to travel with. Sent just before it, it would have
    Nagle's algorithm in the tunnel hold the reply back for 40 ms.
    """

    is_read_slowly = True  # The head takes only what the relayed node's link does.
    _unconfirmed_bytes = 0

    def send(self, data: bytes) -> None:
        steps, self._unconfirmed_bytes = divmod(self._unconfirmed_bytes, _STEP_BYTES)
        super().send(encode([BytesArrived(steps * _STEP_BYTES)]) + data if steps else data)

    def _on_read(self, byte_count: int, messages: list[Message]) -> None:
        if self._unconfirmed_bytes < _STEP_BYTES <= self._unconfirmed_bytes + byte_count:
            self._loop.clock.after(_CONFIRMATION_DELAY_S, self._confirm)
        self._unconfirmed_bytes += byte_count
        super()._on_read(byte_count, messages)

    def _confirm(self) -> None:
        if self.is_open and self._unconfirmed_bytes >= _STEP_BYTES:
            self.send(b"")
