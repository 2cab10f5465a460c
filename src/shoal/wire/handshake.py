"""Both ends of a TCP connection prove the cluster's token before anything else is read.

    server: SHOAL <versions> <nonce>
    client: SHOAL <versions> <nonce> <purpose> <proof>
    server: OK <proof>            or: REFUSED <kind> <why>

A proof is an HMAC, under the token, of a role and both nonces. The client goes first, so a
stranger learns nothing that would help to guess the token.
"""

import hmac
import os
import socket
import sys
import time

from shoal.exceptions import AuthenticationError
from shoal.wire.messages import PROTOCOL_VERSION

PATIENCE_S = 10.0
_LONGEST_LINE = 400

# Pickled code runs only on the minor version of Python that made it.
VERSIONS = f"protocol={PROTOCOL_VERSION},python={sys.version_info[0]}.{sys.version_info[1]}"


def greet(sock: socket.socket, token: bytes, purpose: str) -> None:
    """The client's side. Raises a `ConnectionError` that says what is wrong."""
    deadline = time.monotonic() + PATIENCE_S
    words = _read_line(sock, deadline).split()
    if words[:1] == ["REFUSED"]:
        raise ConnectionError(" ".join(words[2:]))
    if len(words) != 3 or words[0] != "SHOAL":
        raise ConnectionError("what listens there is not a Shoal cluster")
    if words[1] != VERSIONS:
        raise ConnectionError(_mismatch(words[1], VERSIONS))
    theirs, ours = words[2], os.urandom(16).hex()
    proof = _proof(token, "client", theirs, ours, purpose)
    sock.sendall(f"SHOAL {VERSIONS} {ours} {purpose} {proof}\n".encode())
    status, _, rest = _read_line(sock, deadline).partition(" ")
    if status != "OK":
        kind, _, why = rest.partition(" ")
        raise (AuthenticationError if kind == "token" else ConnectionError)(why)
    if not hmac.compare_digest(rest.encode(), _proof(token, "server", theirs, ours).encode()):
        raise AuthenticationError("the other side could not prove the cluster's token")


def admit(sock: socket.socket, token: bytes) -> str:
    """The server's side. Returns the client's purpose, or refuses it and raises."""
    ours = os.urandom(16).hex()
    sock.sendall(f"SHOAL {VERSIONS} {ours}\n".encode())
    try:
        words = _read_line(sock, time.monotonic() + PATIENCE_S).split()
    except ConnectionError:
        words = []
    if len(words) != 5 or words[0] != "SHOAL":
        raise refuse(sock, "garbage", "this is a Shoal cluster, and that was not its handshake")
    _, versions, theirs, purpose, proof = words
    if versions != VERSIONS:
        raise refuse(sock, "version", _mismatch(VERSIONS, versions))
    expected = _proof(token, "client", ours, theirs, purpose)
    if not hmac.compare_digest(proof.encode(), expected.encode()):
        raise refuse(sock, "token", "the cluster refused the token")
    sock.sendall(f"OK {_proof(token, 'server', ours, theirs)}\n".encode())
    return purpose


def refuse(sock: socket.socket, kind: str, why: str) -> ConnectionError:
    try:
        sock.sendall(f"REFUSED {kind} {why}\n".encode())
        # Closing with unread input would reset the connection, and the refusal with it.
        sock.shutdown(socket.SHUT_WR)
        sock.settimeout(0.2)
        for _ in range(16):
            if not sock.recv(2**16):
                break
    except OSError:
        pass
    return ConnectionError(why)


def _mismatch(cluster: str, client: str) -> str:
    return (
        f"version mismatch: the cluster has {cluster[:60]} and this side has {client[:60]}; "
        "use the same Shoal and the same minor version of Python on every machine"
    )


def _proof(token: bytes, *parts: str) -> str:
    return hmac.digest(token, " ".join(parts).encode(), "sha256").hex()


def _read_line(sock: socket.socket, deadline: float) -> str:
    """Byte by byte, because what follows the line belongs to someone else."""
    line = bytearray()
    while len(line) < _LONGEST_LINE:
        sock.settimeout(max(0.001, deadline - time.monotonic()))
        byte = sock.recv(1)
        if byte == b"\n":
            return line.decode("ascii", "replace")
        if not byte:
            raise ConnectionError("the other side hung up during the handshake")
        line += byte
    raise ConnectionError("what listens there is not a Shoal cluster")
