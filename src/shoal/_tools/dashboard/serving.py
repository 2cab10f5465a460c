"""Runs the servers for as long as the cluster lasts."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable

from shoal._api.lifecycle import existing_client
from shoal._state.reader import connect
from shoal._tools.dashboard.guard import Guard

_CHECK_S = 0.05  # So that the port is free for a head that is started right after a stop.
_TIMEOUT_S = 10.0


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
        from shoal._tools.dashboard.app import serve_dashboard
        from shoal._tools.dashboard.sampler import Sampler

        sampler = Sampler(ask)
        _in_background(sampler.run)
        guard = Guard(dashboard, token_file, hosts)
        _in_background(serve_dashboard, dashboard, guard, client.site, ask, sampler)
    while client.is_connected and parent_pid in (0, os.getppid()):
        time.sleep(_CHECK_S)


def _in_background(function: Callable[..., object], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()
