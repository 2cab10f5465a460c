"""Works out which cluster a script means by an address that was written for Ray.

Ray takes jobs and queries at its dashboard's port. Shoal also takes them at the head's own, which
serves where there is no dashboard.
"""

import time

import click

from shoal._core.protocol.addresses import join_host_port, split_host_port
from shoal._runtime.client.site_lookup import (
    address_for_tools,
    remote_dashboard_url,
    without_scheme,
)
from shoal._runtime.linux.routes import is_own_host
from shoal._runtime.net import discovery
from shoal._runtime.net.node_folder import dashboard_of
from shoal.exceptions import AuthenticationError

HEAD_PORT = 6379
DASHBOARD_PORT = 8265

_HEAD_TIMEOUT_S = 60.0
_PAUSE_S = 0.25


def dashboard_or_head(given: str | None) -> str:
    """For a command that only asks questions, which a dashboard can pass on."""
    address = _given_or_default(given)
    return remote_dashboard_url(address) or cluster_address(address)


def cluster_address(given: str | None) -> str:
    """The address of the head that is meant by --address, or else by the environment."""
    address = discovery.explicit_address(without_scheme(_given_or_default(given)))
    if address.startswith("/"):
        return address
    local_nodes = discovery.local_nodes()
    for node in local_nodes:
        if address in (node.site.control, dashboard_of(node.site)):
            return node.site.cluster_address
    host, port = split_host_port(address)
    return _head_on(host) if port == DASHBOARD_PORT else address


def _given_or_default(given: str | None) -> str:
    return given if given and given != "auto" else address_for_tools()


def _head_on(host: str) -> str:
    """The head on this host that a node here belongs to, or else the one at the usual port."""
    started = [node for node in discovery.local_nodes() if node.started_by == "start"]
    is_here = is_own_host(host)
    heads = set()
    for node in started:
        port = split_host_port(node.site.control)[1]
        if (is_here and node.is_head) or discovery.nodes_of(join_host_port(host, port), [node]):
            heads.add(node.site.control)
    if len(heads) > 1:
        choices = " or ".join(f"--address={head}" for head in sorted(heads))
        raise ValueError(f"{len(heads)} clusters have their head on {host}. Give {choices}.")
    return heads.pop() if heads else join_host_port(host, HEAD_PORT)


def wait_for_head(address: str) -> None:
    """Scripts start the head and the other nodes at the same time, and count on these to wait."""
    deadline = time.monotonic() + _HEAD_TIMEOUT_S
    has_told = False
    while not (head := discovery.explicit_address(address)).startswith("/"):
        try:
            discovery.check_listening(head)
            discovery.credentials_for(head)
            return
        except ConnectionError as error:
            # A head on this machine listens for a moment before its token can be found.
            lacks_token = isinstance(error, AuthenticationError)
            is_final = lacks_token and not is_own_host(split_host_port(head)[0])
            if is_final or time.monotonic() > deadline:
                raise
            if not has_told:
                click.echo(f"{error}\nWaiting up to {_HEAD_TIMEOUT_S:g} s for the head.", err=True)
                has_told = True
        time.sleep(_PAUSE_S)
