"""Keeps a large transfer from filling the buffers of a tunnel, such as that of `ssh -L`.

A tunnel takes megabytes at once, and all its connections wait behind them. On a slow link,
heartbeats and handshakes would then time out. So the receiver confirms what has arrived, and the
sender has only as much on its way as was confirmed in the last second.
"""

import socket
import time
from collections import deque

_STEP_BYTES = 2**14  # The receiver sends one byte for each so many.
_FEWEST_STEPS = 2
_MOST_STEPS = 2**12
_QUEUE_S = 1.0


class PacedSender:
    """Sends replies on a blocking socket, each to a `PacedReceiver` of its own."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._unconfirmed_bytes = 0
        self._confirmations: deque[tuple[float, int]] = deque()  # When, and how many steps.
        self._recent_steps = 0

    def sendall(self, data: bytes | memoryview) -> None:
        while data:
            room = self._window_bytes() - self._unconfirmed_bytes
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

    def _window_bytes(self) -> int:
        oldest = time.monotonic() - _QUEUE_S
        while self._confirmations and self._confirmations[0][0] < oldest:
            self._recent_steps -= self._confirmations.popleft()[1]
        return min(max(self._recent_steps, _FEWEST_STEPS), _MOST_STEPS) * _STEP_BYTES

    def _read_confirmations(self) -> None:
        steps = len(self._sock.recv(self._unconfirmed_bytes // _STEP_BYTES))
        if not steps:
            raise ConnectionError("the connection was closed")
        self._unconfirmed_bytes -= steps * _STEP_BYTES
        self._confirmations.append((time.monotonic(), steps))
        self._recent_steps += steps


class PacedReceiver:
    """Receives one reply of a `PacedSender`."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._unconfirmed_bytes = 0

    def recv_into(self, buffer: memoryview, most: int) -> int:
        count = self._sock.recv_into(buffer, most)
        steps, self._unconfirmed_bytes = divmod(self._unconfirmed_bytes + count, _STEP_BYTES)
        if steps:
            self._sock.sendall(bytes(steps))
        return count
