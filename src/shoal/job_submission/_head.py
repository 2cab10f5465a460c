"""How the job client asks the control service, and waits for a head that is restarting."""

import logging
import os
import time

from shoal._core.protocol.messages import AskDurability, Question, Refusal, RefusalReason, ReplyT
from shoal._runtime.client.site_lookup import find_site
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.node_folder import HttpOptions, Site
from shoal._runtime.net.tokens import token_exists
from shoal.exceptions import AuthenticationError

TIMEOUT_S = 30.0
LONG_TIMEOUT_S = 900.0
"""For a caller that would otherwise not know what became of its job."""

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 1.0
_WARN_AFTER_S = 2.0

_log = logging.getLogger("shoal")


class JobError(RuntimeError, ValueError):
    """The cluster has refused a request about a job.

    Ray raises `RuntimeError` here, and other Python programs would expect a `ValueError`.
    """

    def __init__(self, message: str, reason: RefusalReason | None = None) -> None:
        super().__init__(message)
        self.reason = reason


def unless_refused(reply: ReplyT | Refusal) -> ReplyT:
    """The reply itself, or else its refusal raised as a `JobError`."""
    if isinstance(reply, Refusal):
        raise JobError(reply.message, reply.reason)
    return reply


class HeadConnection:
    """The way to one cluster's control service. Each question has a socket of its own."""

    def __init__(self, address: str | None, http: HttpOptions | None = None) -> None:
        self.site = site = find_site(address, http)
        self._is_durable: bool | None = None  # Whether the head can come back, once it has said.
        try:
            self._is_durable = ask_control(site, AskDurability())
        except OSError as error:
            if self._has_local_node() and not isinstance(error, AuthenticationError):
                return  # The address is right, so the head may be starting again.
            kind = type(error) if isinstance(error, AuthenticationError) else ConnectionError
            raise kind(f"Could not reach a cluster at {site.cluster_address}: {error}") from None

    def ask(self, question: Question[ReplyT], timeout_s: float = TIMEOUT_S) -> ReplyT:
        """Returns the reply. While the head may yet come back, it keeps trying for `timeout_s`."""
        began = time.monotonic()
        pause_s = _FIRST_PAUSE_S
        has_warned = False
        while True:
            try:
                if self._is_durable is None:
                    self._is_durable = ask_control(self._current_site(), AskDurability())
                return ask_control(self._current_site(), question)
            except OSError as error:
                if isinstance(error, AuthenticationError) and not self._has_lost_token():
                    raise
                waited_s, address = time.monotonic() - began, self.site.cluster_address
                if self._is_gone_for_good(error) or waited_s > timeout_s:
                    raise ConnectionError(f"Lost the cluster at {address}: {error}") from None
                if waited_s > _WARN_AFTER_S and not has_warned:
                    has_warned = True
                    text = "The head at %s does not answer. Waiting up to %g s for it."
                    _log.warning(text, address, timeout_s)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def await_head(self) -> None:
        """Waits, with the long timeout, for a head that has yet to answer this client at all."""
        if self._is_durable is None:
            self.ask(AskDurability(), LONG_TIMEOUT_S)

    def _is_gone_for_good(self, error: OSError) -> bool:
        is_refused = isinstance(error, ConnectionRefusedError | FileNotFoundError)
        if not (is_refused or self._has_lost_token()):
            return False  # It is only silent.
        may_return = self._has_local_node() if self._is_durable is None else self._is_durable
        return not may_return

    def _has_local_node(self) -> bool:
        """If so, the head may come back: otherwise that node would have ended too."""
        return self.site.networked and os.path.isdir(self.site.folder)

    def _has_lost_token(self) -> bool:
        """The token of a node on this machine is removed with the node's folder."""
        site = self.site
        return site.networked and site.http is None and not token_exists(site.token_file)

    def _current_site(self) -> Site:
        """A head that has been started again has a new folder, and its token is there."""
        if self._has_lost_token():
            self.site = find_site(self.site.control)
        return self.site
