"""Decides who may read, and who may run jobs: it checks a request's Host, Origin and token."""

import contextlib
import hmac
import ipaddress
import os
import socket
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from shoal._runtime.net.tokens import read_token
from shoal._runtime.sidecar import viewing_key

_HOSTS_VARIABLE = "SHOAL_DASHBOARD_HOSTS"
_TOKEN_HEADERS = ("authorization", "x-ray-authorization")
_RAY_COOKIE = "ray-authentication-token"
_PRIVATE_DOMAINS = ("svc", "local", "internal")  # Nobody can register a name in these.


class Guard:
    """The access checks of one listening socket."""

    def __init__(self, listener: socket.socket, token_file: str, hosts: Iterable[str]) -> None:
        ip, port = listener.getsockname()[:2]
        self.is_on_loopback = ipaddress.ip_address(ip).is_loopback
        self.key = viewing_key(token_file)
        self.cookie_name = f"shoal-{port}"  # Browsers keep cookies by host, not by port.
        self._token = read_token(token_file)
        given = os.environ.get(_HOSTS_VARIABLE, "").replace(",", " ").split()
        own = [] if self.is_on_loopback else _names_in_own_network()
        self._patterns = {name.lower() for name in ("localhost", *own, *hosts, *given)}

    def why_refused(self, headers: Mapping[str, str]) -> str | None:
        """Keeps out the pages of other sites, even one whose name resolves to this machine."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_ours(host):
            return (
                "This server does not go by the name in Host. To add a name, start it with "
                f"{_HOSTS_VARIABLE}=NAME, or with `shoal dashboard --allow-host`."
            )
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return "Requests from other origins are refused."
        return None

    def admits(self, headers: Mapping[str, str], *offered: str | None) -> bool:
        """Whether a bearer token, or one of the offered ones, is enough for reading."""
        tokens = [*filter(None, offered), *_bearer_tokens(headers)]
        return self.has_token(tokens) or _is_among(self.key.encode(), tokens)

    def offered_for_jobs(self, headers: Mapping[str, str], cookies: Mapping[str, str]) -> list[str]:
        """What a request gives as the token, in the places where Ray's clients put it."""
        return [*_bearer_tokens(headers), *filter(None, [cookies.get(_RAY_COOKIE)])]

    def has_token(self, offered: Iterable[str]) -> bool:
        """Whether one of these is the cluster's token itself."""
        return _is_among(self._token, offered)

    def _is_ours(self, host: str) -> bool:
        """Any port is accepted, because a tunnel may use another one."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if not name or "@" in host or "/" in host:
                return False
            if any(fnmatchcase(name, pattern) for pattern in self._patterns):
                return True
            if not self.is_on_loopback and "." not in name:
                return True  # Only the sender's own network can resolve such a name.
            return ipaddress.ip_address(name).is_loopback or not self.is_on_loopback
        except ValueError:
            return False


def _bearer_tokens(headers: Mapping[str, str]) -> list[str]:
    parts = [headers.get(name, "").partition(" ") for name in _TOKEN_HEADERS]
    return [token for scheme, _, token in parts if scheme.lower() == "bearer" and token]


def _is_among(secret: bytes, offered: Iterable[str]) -> bool:
    encoded = (each.strip().encode(errors="replace") for each in offered)
    return any(hmac.compare_digest(each, secret) for each in encoded)


def _names_in_own_network() -> list[str]:
    """Patterns for the names that this machine may have, and that no other site controls."""
    own_name = socket.gethostname()
    patterns = [own_name, *(f"*.{domain}" for domain in _PRIVATE_DOMAINS)]
    for domain in _search_domains():
        # In a pod, one of them holds the cluster's services.
        patterns.append(f"*.{domain}" if domain.startswith("svc.") else f"{own_name}.{domain}")
    if namespace := os.environ.get("RAY_CLUSTER_NAMESPACE"):
        patterns.append(f"*-head-svc.{namespace}")
    return patterns


def _search_domains() -> list[str]:
    with contextlib.suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
        lines = [line.split() for line in file]
        return [
            word.rstrip(".") for words in lines if words[:1] == ["search"] for word in words[1:]
        ]
    return []
