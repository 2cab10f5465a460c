"""The shell around the machines of one address: it turns their outbox into connections."""

import contextlib
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal.wire.addresses import CONTROL, endpoint_of, make_address, name_of, site_of
from shoal.wire.connection import READ_BYTES, Connection
from shoal.wire.folder import Site, connect_local, listen_local
from shoal.wire.framing import encode
from shoal.wire.loop import Loop
from shoal.wire.machine import Outbox, Router
from shoal.wire.messages import Hello, Message

if TYPE_CHECKING:
    from shoal.wire.tcp import Port

_log = logging.getLogger("shoal")
_ACCEPT_RETRY_S = 0.1


class Station:
    """Dials a peer when first written to. If two dial each other, each writes on only one."""

    def __init__(self, loop: Loop, site: Site, name: str, port: "Port | None" = None) -> None:
        self.outbox: Outbox = defaultdict(list)
        self.router = Router()
        self.site = site
        self.last_problem = ""
        self._loop = loop
        self._scratch = memoryview(bytearray(READ_BYTES))
        self._connections: set[Connection] = set()
        self._by_peer: dict[str, list[Connection]] = {}
        self._path = os.path.join(site.folder, name)
        self._listener = listen_local(site.folder, name)
        loop.watch(self._listener.fileno(), self._accept)
        if port is None and site.networked:
            from shoal.wire.tcp import Port

            port = Port(site)
        self.port = port
        if port is not None:
            port.serve(loop, self._adopt)
        endpoint = port.endpoint if port else ""
        self.address = CONTROL if name == CONTROL else make_address(name, site.key, endpoint)

    def flush(self) -> None:
        outbox, by_peer = self.outbox, self._by_peer
        while outbox:
            for peer in list(outbox):
                messages = outbox.pop(peer, None)
                if not messages:
                    continue
                connections = by_peer.get(peer)
                if connections:
                    connections[0].send(encode(messages))
                elif peer == self.address:
                    for message in messages:
                        self.router.handlers[type(message)](peer, message)
                else:
                    self._dial(peer, messages)

    def has_backlog(self) -> bool:
        return any(connection.unsent for connection in list(self._connections))

    def backlog(self, peer: str) -> int:
        """The bytes for a peer that its socket has not taken yet."""
        connections = self._by_peer.get(peer)
        return len(connections[0].unsent) if connections else 0

    def hang_up(self, peer: str) -> None:
        """Delivers what a peer has sent, then treats it as lost. Not for use inside a handler."""
        for connection in list(self._by_peer.get(peer, ())):
            connection.drain()
            connection.close()

    def hang_up_site(self, site: str) -> None:
        for peer in [peer for peer in self._by_peer if site_of(peer) == site]:
            self.hang_up(peer)

    def hang_up_named(self, name: str) -> None:
        """For a local process that has ended, whose connection may not even be accepted yet."""
        self._accept(0)
        for connection in [c for c in self._connections if not c.peer]:
            connection.drain()
        for peer in [peer for peer in self._by_peer if peer.startswith(name)]:
            self.hang_up(peer)

    def abandon(self) -> None:
        for connection in self._connections:
            connection.abandon()
        self._connections.clear()
        self._by_peer.clear()
        self._listener.close()
        if self.port is not None:
            self.port.close()

    def close(self) -> None:
        self.abandon()
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def _dial(self, peer: str, messages: list[Message]) -> None:
        connection = self._new_connection()
        self._name(connection, peer)
        endpoint = self.site.control if peer == CONTROL else endpoint_of(peer)
        if site_of(peer) == self.site.key or (peer == CONTROL and not endpoint):
            try:
                connection.attach(connect_local(self.site.folder, name_of(peer)))
            except (ConnectionError, FileNotFoundError):
                connection.close()
                return
        elif self.port is not None and endpoint:
            self.port.dial(endpoint, connection.attach, self._failure_handler(connection))
        else:
            connection.close()
            return
        connection.send(encode([Hello(self.address, peer), *messages]))

    def _failure_handler(self, connection: Connection) -> Callable[[OSError], None]:
        def fail(error: OSError) -> None:
            self.last_problem = str(error)
            connection.close()

        return fail

    def _accept(self, _: int) -> None:
        while True:
            try:
                sock = self._listener.accept()[0]
            except BlockingIOError:
                return
            except OSError as error:  # Out of descriptors: without a pause the loop would spin.
                _log.warning("Cannot accept a connection: %s", error)
                fd = self._listener.fileno()
                self._loop.epoll.modify(fd, 0)
                self._loop.clock.after(_ACCEPT_RETRY_S, self._loop.want_writable, fd, False)
                return
            self._adopt(sock)

    def _adopt(self, sock: socket.socket) -> None:
        connection = self._new_connection()
        connection.attach(sock)
        connection.drain()

    def _new_connection(self) -> Connection:
        connection = Connection(self._loop, self._scratch, self._deliver, self._on_closed)
        self._connections.add(connection)
        return connection

    def _name(self, connection: Connection, peer: str) -> None:
        connection.peer = peer
        self._by_peer.setdefault(peer, []).append(connection)

    def _deliver(self, connection: Connection, messages: list[Message]) -> None:
        if not connection.peer:
            hello = messages.pop(0)
            # A port may have passed from a process that ended to this one.
            if not isinstance(hello, Hello) or hello.receiver != self.address or not hello.sender:
                connection.close()
                return
            self._name(connection, hello.sender)
        peer, handlers = connection.peer, self.router.handlers
        for message in messages:
            handler = handlers.get(type(message))
            if handler is None:
                connection.close(f"{type(message).__name__} does not belong here")
                return
            handler(peer, message)

    def _on_closed(self, connection: Connection, problem: str) -> None:
        self._connections.discard(connection)
        peer = connection.peer
        if problem:
            _log.warning("Dropped the connection of %s: %s", peer or "a stranger", problem)
        connections = self._by_peer.get(peer)
        if connections is None:
            return
        connections.remove(connection)
        if connections:
            self.hang_up(peer)
        else:
            del self._by_peer[peer]
            self.outbox.pop(peer, None)
            self.router.lose(peer)
