"""The lines of the relay's protocol, and the two sides of `DIAL`."""

import contextlib
import socket
import time

from shoal._core.protocol.addresses import join_host_port
from shoal._runtime.net import handshake
from shoal._runtime.net.credentials import RELAY, Credentials
from shoal._runtime.net.relay.link import Link
from shoal._runtime.net.relay.pump import pump

PING_S = 1.0  # Each side of a `LISTEN` connection sends an empty line at least this often.
SILENCE_S = 8.0

_REPLY_S = 3 * handshake.TIMEOUT_S  # The relay connects onward, and a relayed node may do so too.
_LONGEST_REASON = 300


def send_line(sock: socket.socket, *words: object) -> None:
    sock.sendall(" ".join(map(str, words)).encode("ascii", "replace") + b"\n")


def read_words(sock: socket.socket, timeout_s: float) -> list[str]:
    return handshake.read_line(sock, time.monotonic() + timeout_s).split()


def open_request(credentials: Credentials, head: str, *words: object) -> socket.socket:
    """Connects to the relay, and sends a request."""
    try:
        sock = credentials.connect(head, RELAY)
    except ConnectionRefusedError as error:  # This says nothing about the process that is wanted.
        raise ConnectionError(f"{head}: {error}") from None
    try:
        send_line(sock, *words)
    except OSError:
        sock.close()
        raise
    return sock


def dial_through(
    credentials: Credentials, head: str, target: str, purpose: str, caller: str
) -> socket.socket:
    """Like `Credentials.connect`, by way of the relay. `caller` is this process's host:port."""
    sock = open_request(credentials, head, "DIAL", target, purpose, caller)
    try:
        status, *reason = read_words(sock, _REPLY_S) or ["FAILED"]
        if status != "OK":
            kind = ConnectionRefusedError if status == "REFUSED" else ConnectionError
            raise kind(f"by way of the head: {' '.join(reason)}")
    except OSError:
        sock.close()
        raise
    return sock


def serve_dial(
    credentials: Credentials,
    caller: socket.socket,
    target: str,
    purpose: str,
    link_to_caller: Link | None = None,
) -> None:
    """Connects to the target, tells the caller, and copies between the two until one hangs up."""
    try:
        onward = credentials.connect(target, purpose)
    except OSError as error:
        refuse_dial(caller, error)
        return
    with onward:
        send_line(caller, "OK")
        pump(caller, onward, link_to_caller)


def refuse_dial(caller: socket.socket, error: OSError) -> None:
    status = "REFUSED" if isinstance(error, ConnectionRefusedError) else "FAILED"
    with contextlib.suppress(OSError):
        send_line(caller, status, " ".join(str(error).split())[:_LONGEST_REASON])


def ends_of(sock: socket.socket, is_client: bool) -> list[str]:
    """The client's address and the server's, as this end of a connection sees them."""
    own, other = join_host_port(*sock.getsockname()[:2]), join_host_port(*sock.getpeername()[:2])
    return [own, other] if is_client else [other, own]


def is_forwarded(credentials: Credentials, head: str) -> bool:
    """Whether a port forward, a proxy or NAT lies between this machine and the head."""
    with open_request(credentials, head, "ENDS") as sock:
        return read_words(sock, _REPLY_S) != ends_of(sock, is_client=True)
