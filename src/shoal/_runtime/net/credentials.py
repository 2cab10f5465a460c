"""Connections on which both sides have proved the token, with TLS if the cluster has it."""

import contextlib
import socket
from typing import TYPE_CHECKING

from shoal._core.protocol.addresses import split_host_port
from shoal._runtime.net import handshake
from shoal._runtime.net.node_folder import Tls
from shoal._runtime.net.tokens import read_token

if TYPE_CHECKING:
    import ssl  # It is slow to import, and needed only with TLS.

# What a connection is for: messages, the transfer of blobs, or a request to the head's relay.
FRAMES = "frames"
PACED_FRAMES = "paced-frames"  # Messages between the cluster and a relayed node, or a tool.
BULK = "bulk"
RELAY = "relay"

_TLS_RECORD = b"\x16"
_TLS_TIMEOUT_S = 2.0


class Credentials:
    """The cluster's token and TLS certificates, and connections that are made with them."""

    def __init__(self, token_file: str, tls: Tls | None) -> None:
        self._token = read_token(token_file)
        self._client_tls = _tls_context(tls, server=False) if tls else None
        self._server_tls = _tls_context(tls, server=True) if tls else None

    def connect(self, host_port: str, purpose: str = FRAMES) -> socket.socket:
        """Connects and completes the handshake. This blocks."""
        sock = socket.create_connection(split_host_port(host_port), handshake.TIMEOUT_S)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._client_tls is not None:
                sock = self._client_tls.wrap_socket(sock)
            handshake.greet(sock, self._token, purpose)
        except BaseException as error:
            sock.close()
            if type(error).__module__ == "ssl":
                raise ConnectionError(_tls_problem(error)) from None
            raise
        return sock

    def admit(self, sock: socket.socket) -> tuple[socket.socket, str]:
        """The server's side of `connect`. Returns the socket to use, and what it is for."""
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._server_tls is not None:
                _expect_tls(sock)
                sock.settimeout(handshake.TIMEOUT_S)
                sock = self._server_tls.wrap_socket(sock, True, do_handshake_on_connect=False)
                try:
                    sock.do_handshake()
                except OSError:
                    handshake.let_last_bytes_arrive(sock)
                    raise
            sock.settimeout(handshake.TIMEOUT_S)
            return sock, handshake.admit(sock, self._token)
        except BaseException:
            sock.close()
            raise


def _expect_tls(sock: socket.socket) -> None:
    """A client without TLS waits in silence for the challenge: tell it why none comes."""
    sock.settimeout(_TLS_TIMEOUT_S)
    with contextlib.suppress(TimeoutError):
        if sock.recv(1, socket.MSG_PEEK) == _TLS_RECORD:
            return
    raise handshake.refuse(
        sock, "tls", "the cluster requires TLS: set SHOAL_TLS_CERT, SHOAL_TLS_KEY and SHOAL_TLS_CA"
    )


def _tls_problem(error: BaseException) -> str:
    reason = getattr(error, "reason", None) or ""
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "this side has TLS and the cluster does not: unset the SHOAL_TLS_ variables"
    if reason == "CERTIFICATE_VERIFY_FAILED":
        return f"the cluster's TLS certificate is not accepted by SHOAL_TLS_CA: {error}"
    if "ALERT" in reason:
        return f"the cluster refused the TLS certificate in SHOAL_TLS_CERT: {error}"
    return f"the TLS handshake failed: {error}"


def _tls_context(tls: Tls, server: bool) -> "ssl.SSLContext":
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # Nodes come and go: the authority's signature admits them.
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0
    try:
        context.load_verify_locations(tls.authority)
        context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as error:
        files = f"{tls.certificate}, {tls.key} and {tls.authority}"
        raise ValueError(f"Cannot load the TLS files {files}: {error}") from None
    return context
