"""Starts the process that serves the dashboard and the metrics.

Its ports are opened here and passed to it. So a port that is taken is reported at once, and nobody
has to wait for the process to load. It is a child of the program that called `init`, or, after
`shoal start`, of the head's agent.
"""

import contextlib
import errno
import hmac
import os
import socket
import subprocess
import sys

import msgspec

from shoal._core.protocol.addresses import join_host_port
from shoal._runtime.logs import logger
from shoal._runtime.net.node_folder import DASHBOARD_FILE, Site
from shoal._runtime.net.tokens import given_token_file, read_token, write_token
from shoal._runtime.node.config import NodeConfig, SidecarPorts
from shoal._support.extras import require
from shoal._support.location import IMPORT_FOLDER

DEFAULT_PORT = 8265
_PORTS_TRIED = 50


class SidecarSetup(msgspec.Struct):
    """What the process is told on its command line."""

    folder: str  # Of the node that it connects to.
    token_file: str
    parent_pid: int  # It ends when that process does.
    dashboard_fd: int | None = None
    metrics_fd: int | None = None
    hosts: list[str] = []  # Names by which it may be reached.


def require_dashboard() -> None:
    require("dashboard", "prometheus_client", "starlette", "uvicorn")


def listen(host: str, port: int | None, what: str) -> socket.socket:
    """Without a port, it takes the first free one from 8265 on. `what` is for error messages."""
    if port is not None and (type(port) is not int or not 0 <= port < 65536):
        raise ValueError(f"The port of {what} is a number from 0 to 65535, not {port!r}")
    if not isinstance(host, str):
        raise TypeError(f"The host of {what} is a string, such as '127.0.0.1', not {host!r}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports = [*range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED), 0] if port is None else [port]
    while True:
        tried = ports.pop(0)
        try:
            return socket.create_server((host, tried), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not ports:
                where = join_host_port(host, tried)
                why = str(error.strerror).partition(" (")[0]
                raise OSError(f"Cannot serve {what} at {where}: {why}.") from None


def host_port_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return join_host_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def token_file_for(site: Site) -> str:
    """A runtime that `init` started has no token, so this makes one for it."""
    if given := site.token_file or given_token_file():
        return given
    path = os.path.join(site.folder, "token")
    with contextlib.suppress(FileExistsError):
        write_token(path)
    return path


def viewing_key(token_file: str) -> str:
    """What links carry in place of the token. It opens the dashboard, but cannot run code."""
    return hmac.new(read_token(token_file), b"dashboard", "sha256").hexdigest()[:32]


def link_to(host_port: str, site: Site) -> str:
    return f"http://{host_port}/?token={viewing_key(token_file_for(site))}"


class Sidecar:
    """Open the ports that are wanted, then call `start` or `hand_to`."""

    def __init__(self) -> None:
        self.dashboard: socket.socket | None = None
        self.metrics: socket.socket | None = None
        self._hosts: list[str] = []
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def taking_over(cls, ports: SidecarPorts, listeners: list[socket.socket]) -> "Sidecar":
        """For the node that has been sent what `hand_to` gave."""
        sidecar = cls()
        sidecar.dashboard = listeners[0] if ports.has_dashboard else None
        sidecar.metrics = listeners[-1] if ports.has_metrics else None
        sidecar._hosts = ports.hosts
        return sidecar

    @property
    def _listeners(self) -> list[socket.socket]:
        return [listener for listener in (self.dashboard, self.metrics) if listener]

    @property
    def has_ports(self) -> bool:
        return bool(self._listeners)

    @property
    def dashboard_url(self) -> str | None:
        return host_port_of(self.dashboard) if self.dashboard else None

    def open_dashboard(self, host: str | None, port: int | None) -> None:
        try:
            require_dashboard()
        except ModuleNotFoundError as error:  # Many Ray programs ask for one, and need none.
            logger.warning("Going on without the dashboard. %s", error)
            return
        self.dashboard = listen("127.0.0.1" if host is None else host, port, "the dashboard")
        self._hosts = [host] if host else []

    def open_metrics(self, host: str, port: int) -> None:
        try:
            require("metrics", "prometheus_client")
        except ModuleNotFoundError as error:  # The program itself does not need them.
            logger.warning("Going on without the metrics. %s", error)
            return
        self.metrics = listen(host, port, "the metrics")

    def hand_to(self, config: NodeConfig) -> list[socket.socket]:
        """Has a head start the process. Returns the sockets that must be sent to it."""
        if self.has_ports:
            config.sidecar = SidecarPorts(bool(self.dashboard), bool(self.metrics), self._hosts)
        return self._listeners

    def start(self, site: Site, lasts_as_the_node: bool) -> None:
        """If it `lasts_as_the_node`, its address is saved in the node's folder for others."""
        if not self.has_ports:
            return
        setup = SidecarSetup(
            folder=site.folder,
            token_file=token_file_for(site),
            dashboard_fd=self.dashboard.fileno() if self.dashboard else None,
            metrics_fd=self.metrics.fileno() if self.metrics else None,
            hosts=self._hosts,
            parent_pid=os.getpid(),
        )
        read_token(setup.token_file)  # So that a bad file is reported here.
        with open(os.path.join(site.folder, "node.log"), "ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shoal._tools.dashboard", msgspec.json.encode(setup)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                pass_fds=[listener.fileno() for listener in self._listeners],
                start_new_session=True,
            )
        if self.dashboard is not None and lasts_as_the_node:
            with open(os.path.join(site.folder, DASHBOARD_FILE), "w") as file:
                file.write(host_port_of(self.dashboard))

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        for listener in self._listeners:
            listener.close()
        if self._process is not None:
            self._process.kill()
            self._process.wait()


def _import_path() -> list[str]:
    """Where Shoal is, even if only this process's sys.path has it."""
    inherited = os.environ.get("PYTHONPATH")
    return [inherited, IMPORT_FOLDER] if inherited else [IMPORT_FOLDER]
