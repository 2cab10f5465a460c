"""A client's way to the control service. Each question has a connection of its own."""

import os
import time
from typing import Any

from shoal.api.sites import find_site
from shoal.exceptions import AuthenticationError
from shoal.wire.client import ask_control
from shoal.wire.folder import Site
from shoal.wire.messages import Identify, Question

_RESTART_PATIENCE_S = 30.0
_PAUSE_S = 0.05


class JobError(RuntimeError, ValueError):
    """The cluster refuses. Ray raises the first of these, and Python programs expect the second."""


class Link:
    def __init__(self, address: str | None) -> None:
        self.packages: dict[object, str] = {}
        self.site = site = find_site(address)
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
            self.site = find_site(self.site.control)
        return self.site
