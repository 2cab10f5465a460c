"""A relayed node's side of the relay: it opens the connections that others want to make to it."""

import contextlib
import logging
import socket
import threading
import time

from shoal._core.protocol.addresses import join_host_port, relayed_host, split_host_port
from shoal._runtime.net import handshake
from shoal._runtime.net.credentials import Credentials
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.relay.requests import (
    SILENCE_S,
    open_request,
    read_words,
    send_line,
    serve_dial,
)
from shoal.exceptions import AuthenticationError

_log = logging.getLogger("shoal")
_PAUSE_S = 0.25
_QUIET_OUTAGE_S = 2.0  # A longer one is mentioned to the user.


class CallListener:
    """Keeps a `LISTEN` connection to the head, in a thread, for as long as the process lives."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._credentials = Credentials(site.token_file, site.tls)
        self._heard_at = time.monotonic()
        self._has_warned = False

    def start(self) -> None:
        threading.Thread(target=self._run, name="shoal-relay", daemon=True).start()

    def _run(self) -> None:
        head, host = self._site.control, relayed_host(self._site.key)
        while True:
            try:
                with open_request(self._credentials, head, "LISTEN", host) as sock:
                    self._take_calls(sock)
            except (OSError, RuntimeError) as error:  # The latter if no thread can be started.
                if not self._has_warned and time.monotonic() > self._heard_at + _QUIET_OUTAGE_S:
                    self._has_warned = True
                    _log.warning("The cluster at %s %s. Trying again.", head, _describe(error))
            time.sleep(_PAUSE_S)

    def _take_calls(self, sock: socket.socket) -> None:
        while True:
            words = read_words(sock, SILENCE_S)
            self._heard_at = time.monotonic()
            if self._has_warned:
                self._has_warned = False
                _log.warning("The cluster at %s can be reached again.", self._site.control)
            if words:
                threading.Thread(target=self._answer, args=(words[-1],), daemon=True).start()
            else:
                send_line(sock)

    def _answer(self, number: str) -> None:
        site = self._site
        with (
            contextlib.suppress(OSError, ValueError),
            open_request(self._credentials, site.control, "ANSWER", number) as sock,
        ):
            _, target, purpose = read_words(sock, handshake.TIMEOUT_S)
            own_process = join_host_port(site.ip, split_host_port(target)[1])
            serve_dial(self._credentials, sock, own_process, purpose)


def _describe(error: Exception) -> str:
    """A handshake also times out behind a large transfer, so that is no sign of another server."""
    if isinstance(error, AuthenticationError | handshake.VersionMismatchError | RuntimeError):
        return f"cannot be joined again ({error})"
    return "does not answer: the connection is down or overloaded"
