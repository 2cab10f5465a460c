"""Downloads the archive that a runtime environment names by its URL."""

import base64
import http.client
import math
import time
import urllib.parse
import urllib.request

from shoal._runtime.node.runtime_envs.environment import BuildFailed

_CHUNK_BYTES = 2**20


def download(url: str, path: str, timeout_s: float) -> None:
    """Writes the file at `path`. A negative timeout means none."""
    socket_timeout_s = None if timeout_s < 0 else timeout_s
    deadline = time.monotonic() + (socket_timeout_s or math.inf)
    try:
        with (
            urllib.request.urlopen(_request_for(url), timeout=socket_timeout_s) as response,
            open(path, "wb") as file,
        ):
            while chunk := response.read1(_CHUNK_BYTES):
                file.write(chunk)
                if time.monotonic() > deadline:
                    raise TimeoutError
    except TimeoutError:
        raise BuildFailed(
            f"Downloading {without_secrets(url)} took over {timeout_s} s. "
            "Raise config.setup_timeout_seconds."
        ) from None
    except (OSError, http.client.HTTPException) as error:
        raise BuildFailed(f"Could not download {without_secrets(url)}: {error}") from None


def without_secrets(url: str) -> str:
    """The URL without its password, and without its query, which may hold a signature."""
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _request_for(url: str) -> urllib.request.Request:
    """A user and password in the URL go to its own host, and not to one that it redirects to."""
    parts = urllib.parse.urlsplit(url)
    request = urllib.request.Request(
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    )
    if parts.username is not None:
        credentials = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(credentials).decode()}"
        )
    return request
