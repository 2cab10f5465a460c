"""Finds a running cluster, and the token and certificates that it takes."""

import contextlib
import os
import socket
import sys

from shoal._core.protocol.addresses import join_host_port, split_host_port
from shoal._core.protocol.messages import PROTOCOL_VERSION
from shoal._runtime.linux.routes import is_own_host
from shoal._runtime.net.node_folder import (
    NodeFile,
    Tls,
    alias_ports_of,
    network_identity,
    read_node_file,
    running_nodes,
)
from shoal._runtime.net.tokens import (
    TOKEN_FILE_VARIABLE,
    given_token_file,
    rays_token_file,
    read_token,
)
from shoal._support import variables
from shoal.exceptions import AuthenticationError

CLIENT_PORT = 10001

_CLIENT_SCHEME = "ray://"
_TLS_VARIABLES = ("SHOAL_TLS_CERT", "SHOAL_TLS_KEY", "SHOAL_TLS_CA")
_RAY_TLS_VARIABLES = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")


def address_from_environment() -> str | None:
    return os.environ.get("SHOAL_ADDRESS") or os.environ.get("RAY_ADDRESS") or None


def local_nodes(also_rejoining: bool = False) -> list[NodeFile]:
    """This user's nodes on this host, oldest first, without those that only connect a driver."""
    here = network_identity()
    nodes = running_nodes(also_rejoining=also_rejoining)
    return [node for node in nodes if node.network == here and node.started_by != "driver"]


def newest_cluster(only_started: bool = False) -> str | None:
    """The address of the latest `shoal start` or, failing that, of any other runtime."""
    nodes = local_nodes()
    started = [node for node in nodes if node.started_by == "start"]
    candidates = started if started or only_started else nodes
    return candidates[-1].site.cluster_address if candidates else None


def is_client_address(address: str) -> bool:
    """Whether it asks that all traffic go through this one port."""
    return address.strip().startswith(_CLIENT_SCHEME)


def explicit_address(address: object) -> str:
    """Turns "auto", or an address as a user wrote it, into the form that nodes record."""
    if not isinstance(address, str):
        raise TypeError(f"address must be a string, such as '127.0.0.1:6379', not {address!r}")
    address = address.strip()
    if address == "auto":
        if found := newest_cluster():
            return found
        if rejoining := local_nodes(also_rejoining=True):
            site = rejoining[0].site
            raise ConnectionError(
                f"This machine's node has lost the cluster at {site.control}, and is trying "
                f"to join it anew. Its folder is {site.folder}, where node.log says why."
            )
        raise ConnectionError(
            "Could not find any running Ray instance on this machine. Start one with "
            "`shoal start --head`, or give its address."
        )
    if address.startswith("/"):
        return address
    if is_client_address(address):
        address = address.removeprefix(_CLIENT_SCHEME).rstrip("/")
        if address.endswith("]") or ":" not in address:
            address += f":{CLIENT_PORT}"
    elif "://" in address:
        raise ValueError(
            f"{address!r} is not the address of a cluster. Give the head's own host and port, as "
            "in 'HOST:6379' or 'ray://HOST:6379'."
        )
    host, port = split_host_port(address)
    return _resolve_alias("127.0.0.1" if host == "localhost" else host, port)


def _resolve_alias(host: str, port: int) -> str:
    """Ray's head listens on all of a machine's addresses, and takes jobs at a second port.

    Scripts count on both, so a head from `ray start` is also found under those addresses.
    """
    address = join_host_port(host, port)
    nodes = local_nodes()
    heads = [node for node in nodes if port in alias_ports_of(node.site)]
    if heads and not nodes_of(address, nodes) and is_own_host(host):
        return heads[0].site.control
    return address


def nodes_of(address: str, nodes: list[NodeFile]) -> list[NodeFile]:
    """Those of the nodes that belong to the cluster at this address, the head first."""
    if address.startswith("/"):
        node = read_node_file(address)
        return [node] if node else []
    found = [node for node in nodes if node.site.control == address]
    if not found and nodes:
        wanted = _resolve(address)
        found = [
            node for node in nodes if node.site.control and wanted & _resolve(node.site.control)
        ]
    return sorted(found, key=lambda node: not node.is_head)


def credentials_for(address: str) -> tuple[str, Tls | None]:
    """The token file and TLS files for a cluster: the environment's, a local node's, or Ray's."""
    tls = tls_from_environment()
    if token_file := given_token_file():
        return token_file, tls
    if nodes := nodes_of(address, running_nodes()):
        return nodes[0].site.token_file, tls or nodes[0].site.tls
    # No token was given. If the address is wrong too, that is the more useful thing to report.
    check_listening(address)
    if (token_file := rays_token_file()) and _is_accepted(address, token_file, tls):
        return token_file, tls
    raise AuthenticationError(
        f"This machine has no token for the cluster at {address}. Copy the token file that "
        f"`shoal start --head` named, and set {TOKEN_FILE_VARIABLE} to the copy's path."
    )


def _is_accepted(address: str, token_file: str, tls: Tls | None) -> bool:
    """Ray makes its token file unasked, so the file may have nothing to do with this cluster."""
    from shoal._runtime.net.credentials import Credentials  # A local runtime does without it.

    try:
        Credentials(token_file, tls).connect(address).close()
    except AuthenticationError:
        return False
    return True


def check_listening(address: str) -> None:
    try:
        socket.create_connection(split_host_port(address), timeout=10).close()
    except OSError as error:
        raise ConnectionError(f"Could not reach a cluster at {address}: {error}") from None


def tls_from_environment() -> Tls | None:
    if any(map(os.environ.get, _TLS_VARIABLES)):
        names = _TLS_VARIABLES
    elif variables.flag("RAY_USE_TLS", False):
        names = _RAY_TLS_VARIABLES
    else:
        return None
    paths = [os.environ.get(name, "") for name in names]
    if not all(paths):
        missing = names[paths.index("")]
        raise ValueError(f"TLS needs all of {', '.join(names)}, and {missing} is not set")
    return Tls(*map(os.path.abspath, paths))


def check_may_attach(node: NodeFile) -> None:
    """Checks versions and the token, since a local node is reached without a handshake."""
    python = sys.version_info
    if node.protocol != PROTOCOL_VERSION or node.python != python[:2]:
        raise ConnectionError(
            f"Version mismatch: the cluster has protocol {node.protocol} on Python "
            f"{node.python[0]}.{node.python[1]}, and this program has protocol {PROTOCOL_VERSION} "
            f"on Python {python.major}.{python.minor}"
        )
    if node.site.networked and (token_file := given_token_file()):
        if read_token(token_file) != read_token(node.site.token_file):
            raise AuthenticationError(
                f"The token in {token_file}, which the environment names, is not that of the "
                f"cluster at {node.site.control}"
            )


def _resolve(host_port: str) -> set[tuple[object, ...]]:
    with contextlib.suppress(OSError, UnicodeError):
        return {found[4][:2] for found in socket.getaddrinfo(*split_host_port(host_port))}
    return set()
