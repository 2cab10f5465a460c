"""Both ends of a TCP connection prove the cluster's token before anything else is read.

    server: SHOAL <versions> <nonce>
    client: SHOAL <versions> <nonce> <purpose> <proof>
    server: OK <proof>            or: REFUSED <kind> <why>

A proof is an HMAC, under the token, of a role and both nonces. The client goes first, so a
stranger learns nothing that would help to guess the token.

A client that has heard nothing for a second sends `SHOAL WAITING` and an empty line. A cluster
skips those. A web server, which would wait in silence for a request, answers them with an error.
"""

import contextlib
import hmac
import os
import re
import select
import socket
import sys
import time

from shoal._core.protocol.messages import PROTOCOL_VERSION, Versions
from shoal.exceptions import AuthenticationError

TIMEOUT_S = 10.0
_LINGER_S = 1.0
_LONGEST_LINE = 400
_BAD_TOKEN = "token"  # The one kind of refusal that the client tells from the others.
_SILENCE_MS = 1000
_WAITING = "SHOAL WAITING"
_NOT_SHOAL = (
    "what listens there is not a Shoal cluster. Give the head's own port, which is 6379 by "
    "default, and not its dashboard's"
)

# Pickled code runs only on the minor version of Python that made it.
VERSIONS = f"protocol={PROTOCOL_VERSION},python={sys.version_info[0]}.{sys.version_info[1]}"


class VersionMismatchError(ConnectionError):
    """The other side has another protocol, or another minor version of Python."""

    theirs: Versions | None = None  # If they could be read.


def greet(sock: socket.socket, token: bytes, purpose: str) -> None:
    """The client's side. Raises a `ConnectionError` that says what is wrong."""
    deadline = time.monotonic() + TIMEOUT_S
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    if not poller.poll(_SILENCE_MS):
        sock.sendall(f"{_WAITING}\n\n".encode())
    words = read_line(sock, deadline, (b"SHOAL ", b"REFUSED ")).split()
    if words[:1] == ["REFUSED"]:
        raise ConnectionError(" ".join(words[2:]))
    if len(words) != 3 or words[0] != "SHOAL":
        raise ConnectionError(_NOT_SHOAL)
    theirs, ours = words[2], os.urandom(16).hex()
    proof = _proof(token, "client", theirs, ours, purpose)
    greeting = f"SHOAL {VERSIONS} {ours} {purpose} {proof}\n".encode()
    if words[1] != VERSIONS:
        with contextlib.suppress(OSError):  # So that the other side can say why, too.
            sock.sendall(greeting)
        error = VersionMismatchError(describe_mismatch(words[1], VERSIONS))
        if found := re.match(r"protocol=(\d{1,9}),python=([\d.]{1,9})", words[1]):
            error.theirs = Versions(int(found[1]), found[2])
        raise error
    sock.sendall(greeting)
    status, _, rest = read_line(sock, deadline, (b"OK ", b"REFUSED ")).partition(" ")
    if status != "OK":
        kind, _, why = rest.partition(" ")
        if kind == _BAD_TOKEN:
            raise AuthenticationError(why)
        raise ConnectionError(why)
    if not hmac.compare_digest(rest.encode(), _proof(token, "server", theirs, ours).encode()):
        raise AuthenticationError("the other side could not prove the cluster's token")


def admit(sock: socket.socket, token: bytes) -> str:
    """The server's side. Returns the client's purpose, or refuses it and raises."""
    ours = os.urandom(16).hex()
    sock.sendall(f"SHOAL {VERSIONS} {ours}\n".encode())
    deadline = time.monotonic() + TIMEOUT_S
    try:
        line = read_line(sock, deadline, (b"SHOAL ",))
        if line == _WAITING:
            read_line(sock, deadline)
            line = read_line(sock, deadline, (b"SHOAL ",))
        words = line.split()
    except TimeoutError:
        raise refuse(sock, "silence", f"no handshake came within {TIMEOUT_S:g} s") from None
    except ConnectionError:
        words = []
    if len(words) != 5 or words[0] != "SHOAL":
        raise refuse(sock, "garbage", "this is a Shoal cluster, and that was not its handshake")
    _, versions, theirs, purpose, proof = words
    expected = _proof(token, "client", ours, theirs, purpose)
    has_token = hmac.compare_digest(proof.encode(), expected.encode())
    if versions != VERSIONS:
        error = refuse(sock, "version", describe_mismatch(VERSIONS, versions))
        if has_token:  # It is one of the cluster's own, so the mismatch is worth a warning.
            error = VersionMismatchError(f"it has {versions}, and this node has {VERSIONS}")
        raise error
    if not has_token:
        raise refuse(sock, _BAD_TOKEN, "the cluster refused the token")
    sock.sendall(f"OK {_proof(token, 'server', ours, theirs)}\n".encode())
    return purpose


def refuse(sock: socket.socket, kind: str, why: str) -> ConnectionError:
    """Tells the client why it is refused, and returns the error for the server to raise."""
    with contextlib.suppress(OSError):
        sock.sendall(f"REFUSED {kind} {why}\n".encode())
    let_last_bytes_arrive(sock)
    return ConnectionError(why)


def let_last_bytes_arrive(sock: socket.socket) -> None:
    """Reads on for a while: closing with unread input would reset the connection at once."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
        sock.settimeout(_LINGER_S)
        deadline = time.monotonic() + _LINGER_S
        while sock.recv(2**16) and time.monotonic() < deadline:
            pass


def describe_mismatch(cluster: str, client: str) -> str:
    return (
        f"version mismatch: the cluster has {cluster[:60]} and this side has {client[:60]}; "
        "use the same Shoal and the same minor version of Python on every machine"
    )


def _proof(token: bytes, *parts: str) -> str:
    return hmac.digest(token, " ".join(parts).encode(), "sha256").hex()


def read_line(sock: socket.socket, deadline: float, openings: tuple[bytes, ...] = (b"",)) -> str:
    """Reads byte by byte, so as not to take any of the frames that follow the line."""
    line = bytearray()
    while len(line) < _LONGEST_LINE:
        sock.settimeout(max(0.001, deadline - time.monotonic()))
        try:
            byte = sock.recv(1)
        except TimeoutError:
            raise TimeoutError(
                f"no answer came within {TIMEOUT_S:g} s: it is stuck, or not a Shoal cluster"
            ) from None
        if byte == b"\n":
            return line.decode("ascii", "replace")
        if not byte:
            raise ConnectionError("the other side hung up during the handshake")
        line += byte
        if not any(line[: len(opening)] == opening[: len(line)] for opening in openings):
            break
    raise ConnectionError(_NOT_SHOAL)
