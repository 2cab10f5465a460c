"""A client's way to the control service. Each question has a connection of its own."""

import os
import time
from typing import Any

from shoal.api import discovery
from shoal.exceptions import AuthenticationError
from shoal.session import session as sessions
from shoal.wire.client import ask_control
from shoal.wire.folder import Site
from shoal.wire.messages import Identify, Question

_RESTART_PATIENCE_S = 30.0
_PAUSE_S = 0.05
_RAY_JOB_PORT = ":8265"


class JobError(RuntimeError, ValueError):
    """The cluster refuses. Ray raises the first of these, and Python programs expect the second."""


class Link:
    def __init__(self, address: str | None) -> None:
        self.packages: dict[object, str] = {}
        self.site = site = _find_site(address)
        try:
            ask_control(site, Identify(0))
        except OSError as error:
            kind = type(error) if isinstance(error, AuthenticationError) else ConnectionError
            raise kind(f"Could not reach a cluster at {site.cluster_address}: {error}") from None

    def ask(self, peer: str, question: Question) -> Any:
        """Asks again if the service restarts meanwhile. `peer` makes this usable as a session."""
        deadline = time.monotonic() + _RESTART_PATIENCE_S
        while True:
            site = self._current_site()
            try:
                answer = ask_control(site, question)
                break
            except AuthenticationError:
                raise
            except OSError as error:
                is_gone = isinstance(error, ConnectionRefusedError | FileNotFoundError)
                if is_gone or time.monotonic() > deadline:
                    address = site.cluster_address
                    raise ConnectionError(f"Lost the cluster at {address}: {error}") from None
            time.sleep(_PAUSE_S)
        if isinstance(answer, str):
            raise JobError(answer)
        return answer

    def _current_site(self) -> Site:
        """A head that has been started again has a new folder, and its token is there."""
        if self.site.networked and not os.path.exists(self.site.token_file):
            self.site = _find_site(self.site.control)
        return self.site


def _find_site(address: str | None) -> Site:
    if address in (None, "auto"):
        if sessions.current is not None:
            return sessions.current.site
        given = os.environ.get("RAY_API_SERVER_ADDRESS") or discovery.address_from_environment()
        address = given or "auto"
    if isinstance(address, str) and address.strip().startswith(("http://", "https://")):
        address = address.strip().partition("://")[2].rstrip("/")
    address = discovery.explicit_address(address)
    for note in discovery.nodes_of(address, discovery.local_nodes()):
        discovery.check_may_attach(note)
        return note.site
    if address.startswith("/"):
        raise ConnectionError(f"No runtime is running at {address}")
    try:
        token_file, tls = discovery.credentials_for(address)
    except ConnectionError as error:
        if address.endswith(_RAY_JOB_PORT):
            hint = "Shoal takes jobs at the head's own port, 6379 by default, not at a dashboard's."
            raise type(error)(f"{error} {hint}") from None
        raise
    return Site("", "", address, networked=True, token_file=token_file, tls=tls)
