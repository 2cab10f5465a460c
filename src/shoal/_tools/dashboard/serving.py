"""Runs the servers for as long as the cluster lasts."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable

from shoal._api.lifecycle import existing_client, init, shutdown
from shoal._core.protocol.messages import AskDurability
from shoal._runtime.sidecar import token_file_for
from shoal._state.reader import connect
from shoal._tools.dashboard.guard import Guard
from shoal.exceptions import RayError
from shoal.job_submission._head import LONG_TIMEOUT_S, HeadConnection

_CHECK_S = 0.05  # So that the port is free for a head that is started right after a stop.
_TIMEOUT_S = 10.0
_REJOIN_ATTEMPTS = 10
_REJOIN_PAUSE_S = 0.3


def serve(
    dashboard: socket.socket | None,
    metrics: socket.socket | None,
    token_file: str,
    hosts: Iterable[str],
    parent_pid: int = 0,
) -> None:
    """For a process that is connected. Returns when the cluster or the parent has ended."""
    client = existing_client()
    ask = connect(None, _TIMEOUT_S)
    # Each server is imported only if it is wanted, since each needs optional packages.
    if metrics is not None:
        from shoal._tools.dashboard.exporter import serve_metrics

        _in_background(serve_metrics, metrics, Guard(metrics, token_file, hosts), ask)
    if dashboard is not None:
        from shoal._tools.dashboard.app import dashboard_server
        from shoal._tools.dashboard.sampler import Sampler

        sampler = Sampler(ask)
        _in_background(sampler.run)
        server = dashboard_server(Guard(dashboard, token_file, hosts), client.site, ask, sampler)
        _in_background(server.run, [dashboard.dup()])  # It closes its socket when it stops.
    while client.is_connected and parent_pid in (0, os.getppid()):
        time.sleep(_CHECK_S)
    if dashboard is not None:
        server.should_exit = True


def serve_through_restarts(dashboard: socket.socket, hosts: list[str]) -> None:
    """Like `serve`, but it connects again if the head is started again from its state folder."""
    head = HeadConnection(None)
    while True:
        serve(dashboard, None, token_file_for(existing_client().site), hosts)
        shutdown()
        if not _rejoin(head):
            return


def _rejoin(head: HeadConnection) -> bool:
    """Waits for as long as the nodes do. False if the cluster has ended for good."""
    for _ in range(_REJOIN_ATTEMPTS):
        try:
            if not head.ask(AskDurability(), LONG_TIMEOUT_S):
                return False
        except OSError:
            return False
        try:
            init(head.site.cluster_address, _is_listed=False)
            return True
        except (OSError, RayError):  # The head answers a moment before it takes programs.
            time.sleep(_REJOIN_PAUSE_S)
    return False


def _in_background(function: Callable[..., object], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()
