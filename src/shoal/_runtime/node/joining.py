"""Creates a cluster that listens on TCP, or joins one: a node's address, token and first call."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from shoal._core.control.settings import ControlSettings
from shoal._core.protocol.addresses import (
    AGENT,
    host_port_of,
    is_loopback,
    join_host_port,
    split_host_port,
)
from shoal._core.protocol.messages import CheckReachable, GetClusterId, ReachabilityResult
from shoal._runtime.files.tmpfiles import keep_folder
from shoal._runtime.linux.routes import own_address_towards
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.credentials import Credentials
from shoal._runtime.net.discovery import CLIENT_PORT
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site, add_alias_ports
from shoal._runtime.net.ports import listen, listen_in_range
from shoal._runtime.net.relay.guest import CallListener
from shoal._runtime.net.relay.requests import is_forwarded
from shoal._runtime.net.tokens import read_token, token_exists, write_token
from shoal._runtime.node.config import NodeConfig
from shoal._runtime.node.head.control_supervisor import ControlSetup, ControlSupervisor
from shoal.exceptions import AuthenticationError

_LOOPBACK = "127.0.0.1"
_FIREWALL_ADVICE = (
    "Each of Shoal's processes listens on a port of its own, so it must allow more than the head's "
    "port: all TCP between the cluster's machines, or the range that each node is given with "
    "--min-worker-port and --max-worker-port."
)
_DIRECT_TRIAL_S = 1.0


def join_cluster(config: NodeConfig, site: Site) -> Site:
    """Checks this node's address and token with the head. Returns the site with both."""
    towards_head = _own_address_towards(config.head)
    ip = config.ip or towards_head
    if is_loopback(ip) and not is_loopback(towards_head):
        raise ValueError(
            f"Other nodes cannot reach {ip}. Leave out --node-ip-address, or give {towards_head}."
        )
    _listen(ip, 0).close()
    site = _with_token(config, site, ip, config.token_file)
    try:
        site = replace(site, cluster_id=ask_control(site, GetClusterId()))
        if site.is_guest and (config.insists_on_relay or not _can_connect_directly(site)):
            site = replace(site, ip=_LOOPBACK, is_relayed=True)
            CallListener(site).start()
        return site
    except OSError as error:
        kind = AuthenticationError if isinstance(error, AuthenticationError) else ConnectionError
        raise kind(f"Could not join the cluster at {site.control}: {error}") from None


def _can_connect_directly(site: Site) -> bool:
    """Whether a driver's node and the cluster can connect to each other without the relay."""
    if is_forwarded(Credentials(site.token_file, site.tls), site.control):
        return False
    loop = EventLoop()
    endpoint = Endpoint(loop, site, AGENT)

    def turn() -> None:
        endpoint.flush()
        loop.dispatch(loop.epoll.poll(loop.idle_s()))

    try:
        check_reachable(endpoint, loop, turn, _DIRECT_TRIAL_S)
    except ConnectionError:
        return False
    finally:
        endpoint.close()
        loop.close()
    return True


def agent_listener(config: NodeConfig, site: Site) -> socket.socket:
    if config.agent_port is None:
        return listen_in_range(site.ip, site.ports)
    return _listen(site.ip, config.agent_port, "--node-manager-port")


def check_reachable(
    endpoint: Endpoint, loop: EventLoop, turn: Callable[[], None], timeout_s: float | None = None
) -> None:
    """Raises unless the cluster can connect to this node, and it to the head's own node."""
    site = endpoint.site
    answer = Future[ReachabilityResult]()

    def ask() -> None:  # In a thread, because the loop must accept the cluster's probes.
        try:
            question = CheckReachable(endpoint.address, timeout_s)
            loop.post(answer.set_result, ask_control(site, question))
        except OSError as error:
            loop.post(answer.set_exception, error)

    threading.Thread(target=ask, name="shoal-join", daemon=True).start()
    refusal = f"Could not join the cluster at {site.control}"
    while not answer.done():
        turn()
    if problem := answer.exception():
        raise ConnectionError(f"{refusal}: {problem}")
    result = answer.result()
    if result.failed:
        callers = " and ".join(split_host_port(host_port_of(agent))[0] for agent in result.failed)
        ip, port = split_host_port(host_port_of(endpoint.address))
        raise ConnectionError(
            f"{refusal}: {callers} cannot connect to this node, at port {port} of {ip}. The likely "
            f"cause is a firewall on this machine or on the way to it. {_FIREWALL_ADVICE} If "
            "this machine has several addresses, choose another with --node-ip-address."
        )
    if result.head:
        reached = Future[bool]()
        endpoint.channels.probes.start(result.head, result.timeout_s, reached.set_result)
        while not reached.done():
            turn()
        if not reached.result():
            ip, port = split_host_port(host_port_of(result.head))
            raise ConnectionError(
                f"{refusal}: this node cannot connect to the head's agent, at port {port} of {ip}. "
                f"The likely cause is a firewall on either machine. {_FIREWALL_ADVICE}"
            )


def create_cluster(
    config: NodeConfig,
    site: Site,
    loop: EventLoop,
    stop_head: Callable[[], None],
    cleanup: contextlib.ExitStack,
) -> Site:
    """Starts the control service of a new cluster. Returns the site of its head."""
    ip = config.ip or _LOOPBACK
    state_dir = config.state_dir or site.folder
    os.makedirs(state_dir, 0o700, exist_ok=True)
    cleanup.callback(os.close, keep_folder(state_dir))
    token_file = config.token_file or os.path.join(state_dir, "token")
    if not token_exists(token_file):
        write_token(token_file)
    site = _with_token(config, site, ip, token_file)
    listeners = _head_listeners(config, ip)
    site = replace(site, control=join_host_port(ip, listeners[0].getsockname()[1]))
    add_alias_ports(site, [listener.getsockname()[1] for listener in listeners[1:]])
    settings = ControlSettings(site.node_id, config.node_timeout_s, bool(config.state_dir))
    setup = ControlSetup(site, settings, os.path.join(state_dir, "control.db"))
    supervisor = ControlSupervisor(setup, listeners, loop, give_up=stop_head)
    cleanup.callback(supervisor.close)
    return replace(site, cluster_id=supervisor.wait_until_serving())


def _head_listeners(config: NodeConfig, ip: str) -> list[socket.socket]:
    """The first is at the cluster's address."""
    listeners = [_listen(ip, config.port or 0, "--port", config.any_port_will_do)]
    if config.client_port is not None:
        listeners.append(_listen(ip, config.client_port, "--ray-client-server-port"))
    elif config.tries_client_port and config.agent_port != CLIENT_PORT:
        with contextlib.suppress(OSError):
            listeners.append(listen(ip, CLIENT_PORT))
    if not is_loopback(ip):  # `ssh -L` and `kubectl port-forward` connect to the loopback address.
        for listener in listeners[:]:
            with contextlib.suppress(OSError):
                listeners.append(listen(_LOOPBACK, listener.getsockname()[1]))
    return listeners


def _with_token(config: NodeConfig, site: Site, ip: str, source: str) -> Site:
    token_file = os.path.join(site.folder, "token")
    if source != token_file:
        write_token(token_file, config.token or read_token(source))
        config.token_file, config.token = token_file, b""  # The config may be passed on.
    return replace(
        site, control=config.head, ip=ip, networked=True, token_file=token_file, tls=config.tls
    )


def _listen(ip: str, port: int, flag: str = "", any_port_will_do: bool = False) -> socket.socket:
    try:
        return listen(ip, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and any_port_will_do:
            return _listen(ip, 0)
        if error.errno == errno.EADDRINUSE:
            raise ValueError(
                f"Port {port} of {ip} is in use. Choose another with {flag}."
            ) from None
        raise ValueError(f"Cannot listen on {ip}: {error}. Is it this machine's?") from None


def _own_address_towards(host_port: str) -> str:
    try:
        return own_address_towards(*split_host_port(host_port))
    except OSError as error:
        raise ConnectionError(f"Could not reach the cluster at {host_port}: {error}") from None
