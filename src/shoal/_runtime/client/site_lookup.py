"""Finds the control service for a tool, such as the job client, that does not join the cluster."""

import json
import os
from collections.abc import Mapping
from typing import Any

from shoal._core.protocol.addresses import join_host_port, split_host_port
from shoal._runtime.client import current
from shoal._runtime.linux.routes import is_own_host
from shoal._runtime.net import discovery
from shoal._runtime.net.node_folder import HttpOptions, NodeFile, Site, dashboard_of
from shoal._runtime.net.tokens import given_token_file, rays_token_file, read_token

_HEAD_PORT, _DASHBOARD_PORT = ":6379", ":8265"
_SCHEMES = ("http://", "https://")


def find_site(address: str | None, http: HttpOptions | None = None) -> Site:
    """Takes what `init` takes, or a dashboard's URL. Given None, it prefers this process's own."""
    if address in (None, "auto"):
        if current.client is not None:
            return current.client.site
        address = address_for_tools()
    if isinstance(address, str):
        if url := remote_dashboard_url(address):
            token_file = _token_file_for(url)
            return Site(
                "", "", url, networked=True, token_file=token_file, http=http or http_options()
            )
        address = without_scheme(address)
    address = discovery.explicit_address(address)
    if found := _local_nodes_at(address):
        discovery.check_may_attach(found[0])
        return found[0].site
    if address.startswith("/"):
        raise ConnectionError(f"No runtime is running at {address}")
    token_file, tls = discovery.credentials_for(address)
    return Site(
        folder="", node_id="", control=address, networked=True, token_file=token_file, tls=tls
    )


def address_for_tools() -> str:
    given = os.environ.get("RAY_API_SERVER_ADDRESS") or discovery.address_from_environment()
    return given or "auto"


def without_scheme(address: str) -> str:
    """The host and port of an HTTP URL. Any other address is left as it is."""
    address = address.strip()
    return address.partition("://")[2].rstrip("/") if address.startswith(_SCHEMES) else address


def remote_dashboard_url(address: str) -> str | None:
    """The address as a URL, if the cluster is to be asked through the dashboard that is there.

    A head's own port may be written as a URL too, and a cluster on this machine is asked directly.
    """
    url = address.strip().rstrip("/")
    if "://" not in url and url.endswith(_DASHBOARD_PORT):
        url = f"http://{url}"
    if not url.startswith(_SCHEMES) or url.endswith(_HEAD_PORT):
        return None
    place = without_scheme(url)
    if "/" in place or not place.rpartition(":")[2].isdigit():
        return url  # Only a proxy is at such an address.
    if any(map(_has_the_given_token, _local_nodes_at(discovery.explicit_address(place)))):
        return None
    from shoal._runtime.net.dashboard_route import speaks_http  # Slow to import.

    return url if url.startswith("https://") or speaks_http(url) else None


def http_options(
    headers: Mapping[str, Any] | None = None,
    cookies: Mapping[str, Any] | None = None,
    verify: str | bool = True,
) -> HttpOptions:
    """Checks what a user wants sent to a dashboard. Errors show no value, which may be a secret."""
    if headers is None and (text := os.environ.get("RAY_JOB_HEADERS")):
        try:
            headers = json.loads(text)
        except ValueError as error:
            raise ValueError(f"RAY_JOB_HEADERS is not valid JSON: {error}") from None
    for name, given in ("headers", headers), ("cookies", cookies):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{name} must be a dict, not a {type(given).__name__}")
    if not isinstance(verify, str | bool):
        raise TypeError(f"verify must be True, False or a path, not {verify!r}")
    if isinstance(verify, str) and not os.path.exists(verify):
        raise FileNotFoundError(f"verify names {verify}, which does not exist")
    fields = {str(name).lower(): str(value) for name, value in (headers or {}).items()}
    if cookies:
        fields["cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
    for name, value in fields.items():
        if not value.isprintable():
            raise ValueError(f"The header {name!r} has a line break or a control character")
    return HttpOptions(tuple(fields.items()), verify)


def _local_nodes_at(address: str) -> list[NodeFile]:
    nodes = discovery.local_nodes()
    behind_dashboard = [node for node in nodes if dashboard_of(node.site) == address]
    return behind_dashboard or discovery.nodes_of(address, nodes)


def _has_the_given_token(node: NodeFile) -> bool:
    """If it has not, then the port that it is known by may be forwarded to another cluster."""
    given = node.site.networked and given_token_file()
    return not given or read_token(given) == read_token(node.site.token_file)


def _token_file_for(url: str) -> str:
    """The token is sent there, so that of a local node is used only where it is likely to fit."""
    from urllib.parse import urlsplit  # Slow to import.

    if given := given_token_file():
        return given
    host, nodes = urlsplit(url).hostname or "", discovery.local_nodes()
    for node in nodes:
        if node.site.networked and not is_own_host(host):
            head_port = split_host_port(node.site.control)[1]
            if discovery.nodes_of(join_host_port(host, head_port), [node]):
                return node.site.token_file
    # A job may know its own cluster by the name of a service, which leads to no node.
    own = (node.site for node in nodes if node.site.folder == os.environ.get("SHOAL_ADDRESS"))
    site = next(own, current.client.site if current.client else None)
    return rays_token_file() or (site.token_file if site else "")
