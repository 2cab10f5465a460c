"""Answers the liveness and readiness probes of a KubeRay pod, and the scrapes of a worker's.

They carry no token, so the answer tells nothing but whether the node is well.
"""

import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from shoal._core.protocol.messages import GetClusterId
from shoal._runtime.net.client import ask_control, ping_agent
from shoal._runtime.net.discovery import local_nodes

_PATHS = ("/api/healthz", "/api/local_raylet_healthz")
_WORKER_METRICS = b"""\
# HELP shoal_node_up Whether this node is in its cluster. The head serves its other metrics.
# TYPE shoal_node_up gauge
shoal_node_up %d
"""
_ANSWER_TIMEOUT_S = 1.5  # The operator's probes wait for 2 s.


def serve_probes(listener: socket.socket, node_pid: int) -> None:
    """Serves in other threads, for as long as this process lives."""

    def answer() -> tuple[int, bytes]:
        return (200, b"success") if _is_well(node_pid) else (503, b"unavailable")

    _serve(listener, _PATHS, answer)


def serve_worker_metrics(listener: socket.socket, node_pid: int) -> None:
    """The head serves the other metrics of all nodes. Here they would be counted twice."""

    def answer() -> tuple[int, bytes]:
        return 200, _WORKER_METRICS % _is_well(node_pid)

    _serve(listener, ("/", "/metrics"), answer)


def _serve(
    listener: socket.socket, paths: tuple[str, ...], answer: Callable[[], tuple[int, bytes]]
) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path.partition("?")[0] in paths:
                self._answer(*answer())
            else:
                self._answer(404, b"not found")

        def send_error(self, code: int, *_: str | None) -> None:
            self._answer(code, b"")

        def _answer(self, status: int, body: bytes) -> None:
            self.send_response_only(status)
            self.send_header("Content-Type", "text/plain")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer(listener.getsockname()[:2], Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, name="shoal-probes", daemon=True).start()


def _is_well(node_pid: int) -> bool:
    """Whether the node has joined, and its agent answers. On a head, the control service too."""
    node = next((each for each in local_nodes() if each.pid == node_pid), None)
    if node is None:
        return False
    try:
        ping_agent(node, _ANSWER_TIMEOUT_S)
        if node.is_head:
            ask_control(node.site, GetClusterId(), _ANSWER_TIMEOUT_S)
    except OSError:
        return False
    return True
