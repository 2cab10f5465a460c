"""A process's TCP port. Connecting, TLS and the handshake block, so each runs in a short thread."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from shoal._core.protocol.addresses import is_relayed, join_host_port, relayed_host
from shoal._runtime.limits import shortage_in
from shoal._runtime.net import handshake
from shoal._runtime.net.connection import Connection
from shoal._runtime.net.credentials import FRAMES, PACED_FRAMES, Credentials
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.pacing import ConfirmingConnection, PacedConnection
from shoal._runtime.net.ports import listen_in_range
from shoal._runtime.net.relay.requests import dial_through
from shoal._runtime.net.shortages import warn_of_shortage

_log = logging.getLogger("shoal")
_MOST_HANDSHAKES = 256
_CROWDED_TIMEOUT_S = 2.0
_PAUSE_S = 0.02


class TcpPort:
    """One process's listening sockets, and its way to connect to others.

    After its handshake, a connection for messages goes to `adopt`, in the event loop, with the
    class that is to carry it. Any other goes to `serve_other` with its purpose, in the thread of
    its handshake.
    """

    def __init__(
        self,
        loop: EventLoop,
        site: Site,
        listeners: Sequence[socket.socket],
        adopt: Callable[[socket.socket, type[Connection]], None],
        serve_other: Callable[[socket.socket, str], None],
    ) -> None:
        self._credentials = Credentials(site.token_file, site.tls)
        self._loop = loop
        self._adopt = adopt
        self._serve_other = serve_other
        self._site = site
        self._listeners = listeners or [listen_in_range(site.ip, site.ports)]
        host = relayed_host(site.key) if site.is_relayed else site.ip
        self.host_port = join_host_port(host, self._listeners[0].getsockname()[1])
        self._handshakes: dict[socket.socket, float] = {}  # When each began, oldest first.
        self._lock = threading.Lock()
        self._mismatches: set[str] = set()  # The hosts that have been warned of.
        for listener in self._listeners:
            listener.setblocking(False)
            self._watch(listener)

    def connect(self, host_port: str, purpose: str) -> socket.socket:
        """Connects to a process of another node, through the head if need be. This blocks.

        `ConnectionRefusedError` means that the process has ended.
        """
        site = self._site
        if host_port != site.control and (site.is_relayed or is_relayed(host_port)):
            return dial_through(self._credentials, site.control, host_port, purpose, self.host_port)
        try:
            return self._credentials.connect(host_port, purpose)
        except ConnectionRefusedError as error:
            if site.is_relayed:  # It may be only a port forward that has ended.
                raise ConnectionError(str(error)) from None
            raise

    def connection_class_for(self, host_port: str) -> type[Connection]:
        """What is to carry the connection that `dial` makes."""
        return self._connection_class(self._purpose_towards(host_port))

    def dial(
        self,
        host_port: str,
        connected: Callable[[socket.socket], None],
        failed: Callable[[OSError], None],
    ) -> None:
        def run() -> None:
            try:
                sock = self.connect(host_port, self._purpose_towards(host_port))
                self._loop.post(connected, sock)
            except OSError as error:
                self._loop.post(failed, error)

        try:
            threading.Thread(target=run, name="shoal-dial", daemon=True).start()
        except RuntimeError as error:
            self._loop.post(failed, OSError(shortage_in(error), str(error)))

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()

    def _purpose_towards(self, host_port: str) -> str:
        """Two relayed nodes do not pace, as each one's confirmations would wait for the other's."""
        return PACED_FRAMES if self._site.is_relayed != is_relayed(host_port) else FRAMES

    def _connection_class(self, purpose: str) -> type[Connection]:
        if purpose == FRAMES:
            return Connection
        return PacedConnection if self._site.is_relayed else ConfirmingConnection

    def _accept(self, listener: socket.socket, _: int) -> None:
        if not self._make_room():
            self._pause(listener)
            return
        try:
            sock, origin = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Out of descriptors.
            warn_of_shortage(self._loop, error)
            self._pause(listener)
            return
        try:
            self._begin_handshake(sock, origin[0])
        except (OSError, RuntimeError) as error:  # Or of threads. The peer will dial again.
            sock.close()
            warn_of_shortage(self._loop, error)
            self._pause(listener)

    def _begin_handshake(self, sock: socket.socket, origin: str) -> None:
        spare = sock.dup()  # To cut the handshake short with, as TLS takes `sock` over.
        with self._lock:
            try:
                threading.Thread(
                    target=self._admit, args=(sock, spare, origin), name="shoal-admit", daemon=True
                ).start()
            except RuntimeError:
                spare.close()
                raise
            self._handshakes[spare] = time.monotonic()

    def _make_room(self) -> bool:
        """Returns whether another handshake may begin, perhaps after ending the oldest.

        Otherwise strangers who connect and say nothing could keep the cluster's members out.
        """
        with self._lock:
            if len(self._handshakes) < _MOST_HANDSHAKES:
                return True
            oldest, began = next(iter(self._handshakes.items()))
            if time.monotonic() < began + _CROWDED_TIMEOUT_S:
                return False
            del self._handshakes[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
            return True

    def _pause(self, listener: socket.socket) -> None:
        """Stops accepting for a moment. New connections wait in the kernel's backlog."""
        self._loop.unwatch(listener.fileno())
        self._loop.clock.after(_PAUSE_S, self._watch, listener)

    def _watch(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.watch(listener.fileno(), partial(self._accept, listener))

    def _admit(self, sock: socket.socket, spare: socket.socket, origin: str) -> None:
        try:
            sock, purpose = self._credentials.admit(sock)
        except OSError as error:
            if isinstance(error, handshake.VersionMismatchError) and origin not in self._mismatches:
                self._mismatches.add(origin)
                _log.warning("Refused %s for a version mismatch: %s", origin, error)
            else:
                _log.info("Refused a connection from %s: %s", origin, error)
            return
        finally:
            with self._lock:
                self._handshakes.pop(spare, None)
                spare.close()
        if purpose in (FRAMES, PACED_FRAMES):
            self._loop.post(self._adopt, sock, self._connection_class(purpose))
        else:
            self._serve_other(sock, purpose)
