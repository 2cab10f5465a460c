"""Makes, lists and removes the workers' pods."""

import logging
import time
from collections.abc import Callable, Mapping

from shoal._core.autoscaler.instances import Instance, Phase
from shoal._core.scheduling.node_type import NodeType
from shoal._runtime.providers.base import Provider, ProviderError
from shoal._runtime.providers.kubernetes import labels
from shoal._runtime.providers.kubernetes.api import Api, ApiError, Object, path_of
from shoal._runtime.providers.kubernetes.manifests import Manifests
from shoal._runtime.providers.kubernetes.templates import has_gpus

_log = logging.getLogger("shoal")
_WATCH_PAUSE_S = 2.0
_MERGE = "application/merge-patch+json"
# A container that waits for one of these reasons has failed at least once, or never could start.
_STUCK = (
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
    "CrashLoopBackOff",
)


class PodProvider(Provider):
    """Each instance is a pod with the cluster's labels."""

    poll_s = 5.0  # Only in case the watch is down.

    def __init__(self, api: Api, manifests: Manifests, reads_machines: bool) -> None:
        self._api = api
        self._manifests = manifests
        self._reads_machines = reads_machines
        self._path = path_of("v1", "Pod", manifests.namespace)
        self._selector = labels.selector_for(manifests.cluster)
        self._machines: dict[str, dict[str, str]] = {}  # Their labels, by name.

    def launch(self, name: str, node_type: NodeType) -> None:
        try:
            self._api.call("POST", self._path, self._manifests.worker(name, node_type))
        except ApiError as error:
            if error.reason != "AlreadyExists":  # An attempt that seemed to fail has made it.
                raise

    def instances(self) -> list[Instance]:
        pods, _ = self._api.list(self._path, self._selector)
        names = {pod["spec"].get("nodeName") for pod in pods if self._reads_machines} - {None}
        self._machines = {name: self._machines.get(name) or self._machine(name) for name in names}
        return [self._instance(pod) for pod in pods]

    def terminate(self, name: str) -> None:
        self._api.delete(f"{self._path}/{name}")

    def relabel(self, name: str, changes: Mapping[str, str | None]) -> None:
        allowed = {key: value for key, value in changes.items() if not labels.is_bookkeeping(key)}
        self._api.call("PATCH", f"{self._path}/{name}", {"metadata": {"labels": allowed}}, _MERGE)

    def watch(self, changed: Callable[[], None]) -> None:
        """Events only prompt a listing, so one that is missed costs time and nothing else."""
        version = ""
        while True:
            try:
                if not version:
                    page = self._api.call("GET", self._path, labelSelector=self._selector, limit=1)
                    version = page["metadata"]["resourceVersion"]
                    changed()
                for event in self._api.watch(self._path, self._selector, version):
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        changed()
            except ProviderError:  # Also if the version has expired.
                version = ""
            time.sleep(_WATCH_PAUSE_S)

    def _machine(self, name: str) -> dict[str, str]:
        try:
            machine = self._api.call("GET", path_of("v1", "Node", None, name))
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            _log.warning("Cannot read the labels of machine %s. %s", name, error)
            machine = {"metadata": {}}
        return {"kubernetes.io/hostname": name, **machine["metadata"].get("labels", {})}

    def _instance(self, pod: Object) -> Instance:
        metadata, spec = pod["metadata"], pod["spec"]
        machine = self._machines.get(spec.get("nodeName"), {})
        own = labels.from_machine(machine, has_gpus(spec["containers"][0]))
        type_name = metadata.get("annotations", {}).get(labels.TYPE_ANNOTATION, "")
        phase, detail = state_of(pod)
        if "nodeName" not in spec:  # Its node waits for labels, and these would lack its machine's.
            return Instance(metadata["name"], type_name, phase, detail)
        own = labels.combine(own, labels.from_pod(metadata["labels"]))
        return Instance(metadata["name"], type_name, phase, detail, own)


def state_of(pod: Object) -> tuple[Phase, str]:
    """The pod's phase as an instance, and what Kubernetes says of it."""
    status = pod.get("status", {})
    main = pod["spec"]["containers"][0]["name"]
    if "deletionTimestamp" in pod["metadata"]:
        return Phase.ENDING, "Its pod is being deleted."
    if status.get("phase") == "Failed" and "reason" in status:  # Evicted, or refused by a kubelet.
        return Phase.ENDED, _reason_text(status)
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    if any(each["name"] == main and "running" in each.get("state", {}) for each in containers):
        return Phase.RUNNING, ""  # Even if a sidecar, such as a log shipper, keeps crashing.
    detail = ""
    for container in containers:
        state = container.get("state", {})
        waiting = state.get("waiting")
        ended = state.get("terminated")
        if ended and container["name"] == main:  # A sidecar may keep the pod running.
            return Phase.ENDED, _reason_text(ended)
        if waiting and waiting.get("reason") in _STUCK:
            crash = container.get("lastState", {}).get("terminated", {})
            return Phase.ENDED, _reason_text(waiting) + (
                f" ({_reason_text(crash)})" if crash else ""
            )
        detail = detail or _reason_text(waiting or {})
    if status.get("phase") in ("Failed", "Succeeded"):
        return Phase.ENDED, f"Its pod has {status['phase'].lower()}."
    if status.get("phase") == "Running":
        return Phase.RUNNING, ""
    unplaced = [c for c in status.get("conditions", []) if c["type"] == "PodScheduled"]
    return Phase.PENDING, detail or "".join(map(_reason_text, unplaced))


def _reason_text(state: Object) -> str:
    words = [state.get("reason"), *state.get("message", "").strip().splitlines()[-1:]]
    return ": ".join(filter(None, words))[:500]
