"""Puts a node on TCP: its address, its token and, on the head, the control service."""

import contextlib
import errno
import os
import socket

from msgspec.structs import replace

from shoal.control.nodes import Settings
from shoal.daemon.control import Supervisor
from shoal.exceptions import AuthenticationError
from shoal.node.config import NodeConfig
from shoal.wire.addresses import join_endpoint, split_endpoint
from shoal.wire.client import ask_control
from shoal.wire.folder import Site
from shoal.wire.messages import Identify
from shoal.wire.tcp import listen
from shoal.wire.tokens import read_token, write_token

_LOOPBACK = "127.0.0.1"


def join_cluster(config: NodeConfig, site: Site) -> Site:
    towards_head = _own_address_towards(config.head)
    ip = config.ip or towards_head
    if _is_loopback(ip) and not _is_loopback(towards_head):
        raise ValueError(
            f"Other nodes cannot reach {ip}. Leave out --node-ip-address, or give {towards_head}."
        )
    _listen(ip, 0, False).close()
    site = _with_token(config, site, ip, config.token_file)
    try:
        return replace(site, cluster_id=ask_control(site, Identify(0)))
    except OSError as error:
        kind = AuthenticationError if isinstance(error, AuthenticationError) else ConnectionError
        raise kind(f"Could not join the cluster at {site.control}: {error}") from None


def found_cluster(
    config: NodeConfig, site: Site, cleanup: contextlib.ExitStack
) -> tuple[Site, Supervisor]:
    ip, state_dir = config.ip or _LOOPBACK, config.state_dir or site.folder
    os.makedirs(state_dir, 0o700, exist_ok=True)
    token_file = config.token_file or os.path.join(state_dir, "token")
    if not os.path.exists(token_file):
        write_token(token_file)
    site = _with_token(config, site, ip, token_file)
    listener = _listen(ip, config.port or 0, config.any_port_will_do and not config.state_dir)
    site = replace(site, control=join_endpoint(ip, listener.getsockname()[1]))
    settings = Settings(site.node_id, config.node_timeout_s, bool(config.state_dir))
    supervisor = Supervisor(site, settings, os.path.join(state_dir, "control.db"), listener)
    cleanup.callback(supervisor.close)
    return replace(site, cluster_id=supervisor.wait_until_serving()), supervisor


def _with_token(config: NodeConfig, site: Site, ip: str, source: str) -> Site:
    token_file = os.path.join(site.folder, "token")
    if source != token_file:
        write_token(token_file, read_token(source))
    return replace(
        site, control=config.head, ip=ip, networked=True, token_file=token_file, tls=config.tls
    )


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


def _is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1"


def _own_address_towards(endpoint: str) -> str:
    """Connecting a datagram socket sends nothing, but has the kernel choose a route."""
    try:
        family, _, _, _, target = socket.getaddrinfo(*split_endpoint(endpoint))[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ConnectionError(f"Could not reach the cluster at {endpoint}: {error}") from None
