"""Calls the Kubernetes API server through the official client, with objects as plain dicts.

The client is an optional package, so it is imported only where it is used.
"""

import json
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from shoal._runtime.providers.base import ProviderError
from shoal._support.extras import require

Object = dict[str, Any]

POD_IP_VARIABLE = "SHOAL_POD_IP"
PAGE_SIZE = 500

_TIMEOUT_S = 30
_WATCH_S = 300
_ATTEMPTS = 5
_LONGEST_PAUSE_S = 10


class ApiError(ProviderError):
    """The server refused. `status` is the HTTP status, and `reason` Kubernetes' own code."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


def path_of(api_version: str, kind: str, namespace: str | None, name: str = "") -> str:
    root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{scope}/{kind.lower()}s" + (f"/{name}" if name else "")


class Api:
    """A connection to the server that a kubeconfig names."""

    def __init__(self, kubeconfig: str, context: str, is_in_pod: bool = False) -> None:
        """The head's pod uses its service account. No address is ever guessed."""
        require("kubernetes", "kubernetes")
        from kubernetes import client, config, dynamic

        is_in_pod = is_in_pod or POD_IP_VARIABLE in os.environ
        if is_in_pod:  # The file's settings are for the machine where `shoal up` ran.
            kubeconfig = context = ""
        path = kubeconfig or os.environ.get("KUBECONFIG") or ("" if is_in_pod else "~/.kube/config")
        settings = client.Configuration(host="")
        try:
            if path:
                config.load_kube_config(path, context or None, settings, persist_config=False)
            else:
                config.load_incluster_config(settings)
        except Exception as error:  # It lets through whatever a malformed file causes.
            source = path or "the pod's service account"
            raise ProviderError(f"Cannot use {source} to reach Kubernetes: {error}") from None
        if not settings.host:
            raise ProviderError(f"{path} names no Kubernetes server.")
        settings.retries = 0
        self.host = settings.host
        self._client = dynamic.DynamicClient(client.ApiClient(settings), None, lambda *_: None)

    def call(
        self,
        method: str,
        path: str,
        body: Object | Sequence[Object] | None = None,
        content_type: str = "",
        **query: object,
    ) -> Object:
        """Tries again after a conflict or when the server is overloaded."""
        answer: Object = json.loads(self._read(self._open(method, path, body, content_type, query)))
        return answer

    def get(self, path: str) -> Object | None:
        try:
            return self.call("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def delete(self, path: str, **query: Any) -> bool:
        try:
            self.call("DELETE", path, **query)
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    def list(self, path: str, selector: str) -> tuple[list[Object], str]:
        """All pages of one snapshot, and its version."""
        items: list[Object] = []
        token: dict[str, Any] = {}
        expiries = 0
        while True:
            try:
                page = self.call("GET", path, labelSelector=selector, limit=PAGE_SIZE, **token)
            except ApiError as error:
                expiries += 1
                if error.status != 410 or expiries == _ATTEMPTS:
                    raise
                items, token = [], {}  # The snapshot has expired, so start over.
                continue
            items += page["items"] or []
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            token = {"continue": page["metadata"]["continue"]}

    def watch(self, path: str, selector: str, version: str) -> Iterator[Object]:
        """Yields events since a version, for some minutes. Raises ApiError 410 if it is too old."""
        from urllib3.exceptions import HTTPError

        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_S}
        query |= {"labelSelector": selector, "resourceVersion": version}
        response = self._open("GET", path, None, "", query, _WATCH_S + _TIMEOUT_S)
        try:
            for event in map(json.loads, response):
                if event["type"] == "ERROR":
                    raise _error(event["object"].get("code", 0), json.dumps(event["object"]))
                yield event
        except (HTTPError, json.JSONDecodeError) as error:
            raise ProviderError(f"A watch of {self.host} broke: {error}") from None
        finally:
            response.close()

    def _open(
        self,
        method: str,
        path: str,
        body: Object | Sequence[Object] | None,
        content_type: str,
        query: dict[str, object],
        timeout_s: int = _TIMEOUT_S,
    ) -> Any:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._client.request(
                    method,
                    path,
                    body,
                    query_params=list(query.items()),
                    content_type=content_type,
                    serialize=False,
                    _request_timeout=timeout_s,
                )
            except HTTPError as error:
                cause = getattr(error, "reason", error)
                raise ProviderError(f"Cannot reach Kubernetes at {self.host}: {cause}") from None
            except ApiException as error:
                refusal = _error(error.status or 0, error.body or error.reason or "")
                is_temporary = refusal.status in (429, 503, 504) or refusal.reason == "Conflict"
                if not is_temporary or attempt == _ATTEMPTS:
                    raise refusal from None
                asked = str((error.headers or {}).get("Retry-After", ""))
                pause_s = int(asked) if asked.isdecimal() else 0.05 * 2**attempt
                time.sleep(min(pause_s, _LONGEST_PAUSE_S))

    def _read(self, response: Any) -> bytes:
        from urllib3.exceptions import HTTPError

        try:
            return bytes(response.data)
        except HTTPError as error:
            raise ProviderError(f"An answer from {self.host} broke off: {error}") from None


def _error(status: int, body: str | bytes) -> ApiError:
    try:
        answer = json.loads(body)
        return ApiError(status, answer.get("reason", ""), f"Kubernetes says: {answer['message']}")
    except (ValueError, KeyError, AttributeError):
        return ApiError(status, "", f"Kubernetes answers {status}: {body[:300]!r}")
