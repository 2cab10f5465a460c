"""Puts a node on TCP: its address, its token and, on the head, the control service's process."""

import contextlib
import errno
import os
import signal
import socket
import traceback
from typing import NoReturn

from msgspec.structs import replace

from shoal.control.service import Control
from shoal.exceptions import AuthenticationError
from shoal.node.config import NodeConfig
from shoal.wire.addresses import CONTROL, join_endpoint, split_endpoint
from shoal.wire.client import ask_control
from shoal.wire.folder import Site
from shoal.wire.loop import Loop
from shoal.wire.messages import Identify
from shoal.wire.station import Station
from shoal.wire.tcp import Port, listen
from shoal.wire.tokens import read_token, write_token
from shoal.worker.template import end_with_parent

_LOOPBACK = "127.0.0.1"


def join_network(
    config: NodeConfig, site: Site, cleanup: contextlib.ExitStack, private: list[socket.socket]
) -> Site:
    token_file = os.path.join(site.folder, "token")
    if config.head or os.path.exists(config.token_file):
        write_token(token_file, read_token(config.token_file))
    else:
        write_token(token_file)
        if config.token_file:  # A head that is given a file which is not there yet fills it in.
            write_token(config.token_file, read_token(token_file))
    ip = config.ip or (_own_address_towards(config.head) if config.head else _LOOPBACK)
    site = replace(
        site, control=config.head, ip=ip, networked=True, token_file=token_file, tls=config.tls
    )
    with _listen(ip, config.port or 0, config.any_port_will_do) as listener:
        if config.head:
            return replace(site, cluster_id=_ask_cluster_id(site))
        site = replace(site, control=join_endpoint(ip, listener.getsockname()[1]))
        port, parent = Port(site, listener), os.getpid()
        pid = os.fork()
        if pid == 0:
            for sock in private:
                sock.close()
            _run_control(site, port, parent)
    cleanup.callback(os.waitpid, pid, 0)
    cleanup.callback(os.kill, pid, signal.SIGKILL)
    return site


def _listen(ip: str, port: int, any_port_will_do: bool) -> socket.socket:
    try:
        return listen(ip, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and any_port_will_do:
            return _listen(ip, 0, False)
        if error.errno == errno.EADDRINUSE:
            raise ValueError(
                f"Port {port} of {ip} is in use. Choose another with --port."
            ) from None
        raise ValueError(f"Cannot listen on {ip}: {error}. Is it this machine's?") from None


def _ask_cluster_id(site: Site) -> str:
    try:
        return str(ask_control(site, Identify(0)))
    except OSError as error:
        kind = AuthenticationError if isinstance(error, AuthenticationError) else ConnectionError
        raise kind(f"Could not join the cluster at {site.control}: {error}") from None


def _own_address_towards(endpoint: str) -> str:
    """Connecting a datagram socket sends nothing, but has the kernel choose a route."""
    try:
        family, _, _, _, target = socket.getaddrinfo(*split_endpoint(endpoint))[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ConnectionError(f"Could not reach the cluster at {endpoint}: {error}") from None


def _run_control(site: Site, port: Port, parent: int) -> NoReturn:
    try:
        end_with_parent(parent)
        loop = Loop()
        station = Station(loop, site, CONTROL, port)
        Control(site.cluster_id, station.outbox, loop.clock).join(station.router)
        while True:
            loop.dispatch(loop.epoll.poll(loop.idle_s()))
            station.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
