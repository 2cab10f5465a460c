"""The real sockets of one address: it listens, connects, and feeds the reliable channels."""

import contextlib
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from shoal._core.protocol.addresses import CONTROL, host_port_of, make_address, name_of, node_key_of
from shoal._core.protocol.channels import ReliableChannels
from shoal._core.protocol.machine import NetworkEvent, Outbox
from shoal._runtime.limits import RETRY_S, shortage_in
from shoal._runtime.net.acceptor import Acceptor
from shoal._runtime.net.connection import READ_BYTES, Connection, detect_silence
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site, connect_local, listen_local
from shoal._runtime.net.shortages import warn_of_shortage

if TYPE_CHECKING:  # A cluster of one machine starts sooner without the code for TCP.
    from shoal._runtime.net.tcp import TcpPort


class Endpoint:
    """One address on the network: a Unix socket, a TCP port if the cluster has any, and an outbox.

    It is the `Transport` of its `channels`, which `incarnation` and `before_sending` are passed to.
    Without `listeners`, it listens on any free port that the node may use.
    """

    def __init__(
        self,
        loop: EventLoop,
        site: Site,
        name: str,
        listeners: Sequence[socket.socket] = (),
        incarnation: int = 1,
        before_sending: Callable[[], None] | None = None,
    ) -> None:
        self.outbox: Outbox = defaultdict(list)
        self.site = site
        self.last_problem = ""
        self._loop = loop
        self._scratch = memoryview(bytearray(READ_BYTES))
        self._connections: set[Connection] = set()
        self._refused: set[Connection] = set()
        self._path = os.path.join(site.folder, name)
        self.port: TcpPort | None = None
        if site.networked:
            from shoal._runtime.net import tcp

            self.port = tcp.TcpPort(loop, site, listeners, self._adopt, self._serve_other)
        host_port = self.port.host_port if self.port else ""
        self.address = CONTROL if name == CONTROL else make_address(name, site.key, host_port)
        self.channels = ReliableChannels(
            self.address, self.outbox, loop.clock, self, incarnation, before_sending
        )
        self.router = self.channels.router
        self.flush = self.channels.flush
        with contextlib.suppress(FileNotFoundError):  # An earlier control service's.
            os.unlink(self._path)
        self._acceptor = Acceptor(loop, listen_local(site.folder, name), self._adopt)

    def is_local(self, peer: str) -> bool:
        if CONTROL in (peer, self.address):
            return not self.site.networked
        return node_key_of(peer) == self.site.key

    def dial(self, peer: str) -> Connection | None:
        if peer != CONTROL and not node_key_of(peer):
            return None  # A caller that has only asked one question listens nowhere.
        host_port = self.site.control if peer == CONTROL else host_port_of(peer)
        if self.is_local(peer):
            try:
                sock = connect_local(self.site.folder, name_of(peer))
            except (ConnectionError, FileNotFoundError):
                return None
            except OSError as error:
                connection = self._new_connection()
                self._connect_later(connection, peer, error)
                return connection
            connection = self._new_connection()
            connection.attach(sock)
        elif self.port is not None and host_port:
            connection = self._new_connection(self.port.connection_class_for(host_port))
            failed = partial(self._fail, connection, peer)
            self.port.dial(host_port, partial(_attach, connection), failed)
        else:
            return None
        return connection

    def has_backlog(self) -> bool:
        """Whether anything would be lost if this process ended now."""
        is_writing = any(connection.unsent for connection in list(self._connections))
        return is_writing or self.channels.has_unacknowledged()

    def backlog(self, peer: str) -> int:
        """The bytes for a peer that no socket has taken yet."""
        channel = self.channels.by_peer.get(peer)
        if channel is None:
            return 0
        pipes: list[Connection] = channel.pipes[:1]  # type: ignore[assignment]
        return len(pipes[0].unsent) if pipes else channel.log_bytes

    def bytes_kept_for(self, peer: str) -> int:
        """Like `backlog`, but with what is on its way and would have to be sent again."""
        channel = self.channels.by_peer.get(peer)
        return max(self.backlog(peer), channel.log_bytes if channel else 0)

    def accept_waiting(self) -> None:
        self._acceptor.accept_all()
        for connection in [c for c in self._connections if not self.channels.knows(c)]:
            connection.drain()

    def hang_up_named(self, name: str) -> None:
        """Loses a local process that has ended, whose connection may not even be accepted yet."""
        self.accept_waiting()
        for peer in [peer for peer in self.channels.by_peer if peer.startswith(name)]:
            self.channels.hang_up(peer)

    def abandon(self) -> None:
        """Closes every descriptor and tells nobody, as a forked child must."""
        self._acceptor.close()
        if self.port is not None:
            self.port.close()
        for connection in self._connections:
            connection.abandon()
        self._connections.clear()
        self.channels.by_peer.clear()

    def close(self) -> None:
        self.abandon()
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def _fail(self, connection: Connection, peer: str, error: OSError) -> None:
        """A TCP connection could not be made."""
        from shoal._runtime.net.handshake import VersionMismatchError

        self.last_problem = str(error)
        if shortage_in(error):
            warn_of_shortage(self._loop, error)
        if isinstance(error, VersionMismatchError) and error.theirs is not None:
            self.router.announce(NetworkEvent.PEER_INCOMPATIBLE, peer, error.theirs)
        if isinstance(error, ConnectionRefusedError) and connection.is_open:
            self._refused.add(connection)
        connection.close()

    def _connect_later(self, connection: Connection, peer: str, error: OSError) -> None:
        """Running out of descriptors says nothing about the peer, so its messages wait."""
        if not shortage_in(error):
            raise error
        warn_of_shortage(self._loop, error)
        self._loop.clock.after(RETRY_S, self._connect_again, connection, peer)

    def _connect_again(self, connection: Connection, peer: str) -> None:
        if not connection.is_open:
            return
        try:
            connection.attach(connect_local(self.site.folder, name_of(peer)))
        except (ConnectionError, FileNotFoundError):
            connection.close()
        except OSError as error:
            self._connect_later(connection, peer, error)

    def _adopt(self, sock: socket.socket, kind: type[Connection] = Connection) -> None:
        connection = self._new_connection(kind)
        _attach(connection, sock)
        connection.drain()

    def _serve_other(self, sock: socket.socket, purpose: str) -> None:
        from shoal._runtime.net.credentials import BULK

        event = NetworkEvent.BULK_CONNECTION if purpose == BULK else NetworkEvent.RELAY_CONNECTION
        if not self.router.announce(event, sock):
            sock.close()

    def _new_connection(self, kind: type[Connection] = Connection) -> Connection:
        connection = kind(self._loop, self._scratch, self.channels.on_messages, self._closed)
        self._connections.add(connection)
        return connection

    def _closed(self, connection: Connection, problem: str) -> None:
        was_refused = connection in self._refused
        self._refused.discard(connection)
        self._connections.discard(connection)
        self.channels.on_closed(connection, problem, was_refused)


def _attach(connection: Connection, sock: socket.socket) -> None:
    if sock.family != socket.AF_UNIX:
        detect_silence(sock, connection.is_read_slowly)
    connection.attach(sock)
