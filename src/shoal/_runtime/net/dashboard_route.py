"""Asks the control service through the dashboard, for a tool that can reach only that port.

Each question is the body of one HTTP request, and its answer that of the response.
"""

import http.client
import os
import ssl
import urllib.error
import urllib.request
from functools import cache

from shoal._core.protocol.framing import FrameReader, encode
from shoal._core.protocol.messages import Answer, Message
from shoal._runtime.net.handshake import VERSIONS
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.tokens import TOKEN_FILE_VARIABLE, read_token
from shoal.exceptions import AuthenticationError

QUESTION_PATH = "/api/shoal/question"
HEALTH_PATH = "/api/gcs_healthz"
TOKEN_HEADER = "x-ray-authorization"  # It leaves Authorization to a proxy on the way.
VERSIONS_HEADER = "x-shoal-versions"

_PROBE_TIMEOUT_S = 10.0
_LONGEST_COMPLAINT = 500
_PIECE_BYTES = 2**18
_TUNNEL_BYTES = 2**24  # About the most that the buffers on the way take at once.
_SLOWEST_BYTES_PER_S = 2**14


def speaks_http(url: str) -> bool:
    """False if nothing listens there, or a head's own port does. It sends no token."""
    try:
        _opener(True).open(url + HEALTH_PATH, timeout=_PROBE_TIMEOUT_S).close()
    except TimeoutError:
        return True  # A head's own port would have spoken first.
    except (OSError, http.client.HTTPException):
        return False
    return True


def ask_dashboard(site: Site, question: Message, timeout_s: float) -> Answer:
    """Raises an `OSError` if the dashboard, or the control service behind it, cannot be reached."""
    assert site.http is not None
    headers = {"content-type": "application/octet-stream", VERSIONS_HEADER: VERSIONS}
    if site.token_file:
        headers[TOKEN_HEADER] = f"Bearer {read_token(site.token_file).decode()}"
    headers |= dict(site.http.headers)
    data = encode([question])
    headers["content-length"] = str(len(data))
    # Each piece has the timeout to itself. HTTP does not tell how much of an upload has arrived,
    # so the answer is also given the time that a slow tunnel needs to pass on what it holds.
    pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
    timeout_s += min(len(data), _TUNNEL_BYTES) // _SLOWEST_BYTES_PER_S
    request = urllib.request.Request(site.control + QUESTION_PATH, pieces, headers)
    try:
        with _opener(site.http.verify).open(request, timeout=timeout_s) as response:
            status, body = response.status, response.read()
            is_answer = status == 200 and VERSIONS_HEADER in response.headers
    except urllib.error.URLError as error:
        if isinstance(error.reason, ConnectionError):
            raise error.reason from None
        raise ConnectionError(error.reason) from None
    except http.client.HTTPException as error:
        raise ConnectionError(f"the response is broken: {error!r}") from None
    if not is_answer:
        raise _refusal(status, body.decode(errors="replace")[:_LONGEST_COMPLAINT])
    (answer,) = FrameReader().feed(body)
    assert isinstance(answer, Answer)
    return answer


def _refusal(status: int, text: str) -> ConnectionError:
    if status == 401:
        advice = f"Set {TOKEN_FILE_VARIABLE} to a copy of the cluster's token file."
        return AuthenticationError(f"{text} {advice}")
    if status == 403:
        return AuthenticationError(text)
    if status < 400 or status in (404, 405):
        return ConnectionError(f"what answers there is not Shoal's dashboard (HTTP {status})")
    return ConnectionError(f"{text} (HTTP {status})")


@cache
def _opener(verify: str | bool) -> urllib.request.OpenerDirector:
    """It follows no redirect, which would take the token elsewhere."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=_tls_context(verify)))
    return opener


def _tls_context(verify: str | bool) -> ssl.SSLContext | None:
    if verify is True:
        return None
    if verify is False:
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    if os.path.isdir(verify):
        return ssl.create_default_context(capath=verify)
    return ssl.create_default_context(cafile=verify)
