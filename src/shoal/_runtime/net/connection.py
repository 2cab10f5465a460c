"""A non-blocking socket that carries frames, driven by the event loop."""

import contextlib
import socket
import sys
from collections.abc import Callable

from shoal._core.protocol.addresses import is_loopback
from shoal._core.protocol.framing import BadFrame, FrameReader, encode_refusal
from shoal._core.protocol.messages import Message
from shoal._runtime.linux.portable import TCP_USER_TIMEOUT
from shoal._runtime.net.loop import WRITE, EventLoop

READ_BYTES = 2**18
_LINGER_S = 2.0
_SILENCE_S = 5
_TLS_WOULD_BLOCK = ("SSLWantReadError", "SSLWantWriteError")  # By name: ssl is slow to import.


def would_block(error: OSError) -> bool:
    return isinstance(error, BlockingIOError) or type(error).__name__ in _TLS_WOULD_BLOCK


def detect_silence(sock: socket.socket, is_read_slowly: bool = False) -> None:
    """Has a TCP connection break when its other side falls silent. Another then takes its place.

    Not on loopback, where nothing is lost. The kernel would also break a connection whose other
    side only reads slowly, as a tunnel over a slow link does, and its data would be sent anew.
    So one that `is_read_slowly` breaks only if it is idle.
    """
    with contextlib.suppress(OSError):
        if is_loopback(sock.getpeername()[0]):
            return
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        if is_read_slowly:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 2)
        else:
            sock.setsockopt(socket.IPPROTO_TCP, TCP_USER_TIMEOUT, (_SILENCE_S + 2) * 1000)


def clear_tls_error(sock: socket.socket) -> None:
    """To be called when a read or a write has failed.

    With a recent OpenSSL, such as conda-forge's, Python leaves the error in the thread's queue, and
    raises it again for the next healthy connection that has to wait. `wrap_bio` empties that queue.
    """
    ssl = sys.modules.get("ssl")
    if ssl is not None and isinstance(sock, ssl.SSLSocket):
        sock.context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), sock.server_side)


def _linger(loop: EventLoop, sock: socket.socket) -> None:
    """Closes a socket once the other side has, or after a while.

    Closing it with unread input would reset the connection, and lose what was last written.
    """

    def close() -> None:
        if sock.fileno() >= 0:
            loop.unwatch(sock.fileno())
            sock.close()

    def discard(_: int) -> None:
        try:
            if not sock.recv(READ_BYTES):
                close()
        except OSError as error:
            if not would_block(error):
                close()

    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
    loop.watch(sock.fileno(), discard)
    loop.clock.after(_LINGER_S, close)


class Connection:
    """One connection to a peer. It may be written to before its socket is attached.

    Writes never block: what the socket does not take at once waits in `unsent`. Messages that
    arrive go to `deliver`, and `closed` is called once, with what went wrong, if anything.
    """

    is_read_slowly = False

    def __init__(
        self,
        loop: EventLoop,
        scratch: memoryview,
        deliver: Callable[["Connection", list[Message]], None],
        closed: Callable[["Connection", str], None],
    ) -> None:
        self.unsent = bytearray()
        self.is_open = True
        self._socket: socket.socket | None = None
        self._loop = loop
        self._scratch = scratch
        self._reader = FrameReader()
        self._deliver = deliver
        self._closed = closed

    def attach(self, sock: socket.socket) -> None:
        """Gives the connection its socket, once that is connected."""
        if not self.is_open:
            sock.close()
            return
        sock.setblocking(False)
        self._socket = sock
        self._loop.watch(sock.fileno(), self._on_ready)
        if self.unsent:
            self._loop.want_writable(sock.fileno(), True)

    def send(self, data: bytes) -> None:
        sock = self._socket
        if self.unsent or sock is None:
            self.unsent += data
            return
        sent = self._write(sock, data)
        if sent < len(data):
            self.unsent += memoryview(data)[sent:]
            self._loop.want_writable(sock.fileno(), True)

    def drain(self) -> None:
        """Delivers all that has arrived."""
        while self._read():
            pass

    def close(self, problem: str = "") -> None:
        """Closes the connection. If there is a problem, the other side is told of it first."""
        if self.is_open:
            if self._socket is not None:
                self._loop.unwatch(self._socket.fileno())
                if problem and not self.unsent:
                    self._write(self._socket, encode_refusal(problem))
                    _linger(self._loop, self._socket)
                    self._socket = None
            self.abandon()
            self._closed(self, problem)

    def abandon(self) -> None:
        """Closes the descriptor and tells nobody, as a forked child must."""
        self.is_open = False
        self.unsent.clear()
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _on_ready(self, mask: int) -> None:
        sock = self._socket
        if mask & WRITE and self.unsent and sock is not None:
            with memoryview(self.unsent) as view:
                sent = self._write(sock, view)
            del self.unsent[:sent]
            if not self.unsent:
                self._loop.want_writable(sock.fileno(), False)
        if mask != WRITE:
            self._read()

    def _write(self, sock: socket.socket, data: bytes | memoryview) -> int:
        try:
            if type(sock) is socket.socket:
                return sock.send(data, socket.MSG_NOSIGNAL)
            return sock.send(data[:READ_BYTES])  # TLS reports no partial writes.
        except OSError as error:
            if would_block(error):
                return 0
            clear_tls_error(sock)
            return len(data)  # The reading side closes the connection, after its last messages.

    def _read(self) -> bool:
        """Reads once, and delivers. Returns whether there may be more to read."""
        sock = self._socket
        if sock is None:
            return False
        try:
            count = sock.recv_into(self._scratch)
        except OSError as error:
            if would_block(error):
                return False
            clear_tls_error(sock)
            count = 0
        if not count:
            self.close()
            return False
        try:
            messages = self._reader.feed(self._scratch[:count])
        except BadFrame as error:
            self.close(str(error))
            return False
        self._on_read(count, messages)
        return True

    def _on_read(self, byte_count: int, messages: list[Message]) -> None:
        if messages:
            self._deliver(self, messages)
