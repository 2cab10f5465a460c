"""Launches and terminates nodes by patching a RayCluster. The operator does the rest."""

import os
from collections.abc import Callable
from functools import partial

from shoal._core.autoscaler.instances import Instance, Phase
from shoal._core.autoscaler.replicas import Pod, ReplicaGroup
from shoal._core.scheduling.node_type import NodeType
from shoal._runtime.providers.base import Provider, ProviderError
from shoal._runtime.providers.cluster_file import MAX_WORKERS
from shoal._runtime.providers.kuberay.spec import WorkerGroup, worker_groups
from shoal._runtime.providers.kubernetes.api import Api, ApiError, Object, path_of
from shoal._runtime.providers.kubernetes.pods import state_of

_GROUP_LABEL = "ray.io/group"
_REPLICA_LABEL = "ray.io/worker-group-replica-name"
_IDLE_FINALIZER = "ray.io/idle-termination-cleanup-finalizer"
_JSON_PATCH = "application/json-patch+json"
_TEST_FAILED = 422  # The status of a JSON patch whose `test` does not hold.
_ATTEMPTS = 5


class RayClusterProvider(Provider):
    """To scale, it needs only to get and patch the RayCluster, and to list pods."""

    idle_poll_s = 5.0  # It may not watch the RayCluster, so this is how it learns of edits.

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api = api
        self._path = path_of("ray.io/v1", "RayCluster", namespace, name)
        self._pods_path = path_of("v1", "Pod", namespace)
        self._selector = f"ray.io/cluster={name},ray.io/node-type=worker"
        self.cluster: Object = {}  # As last read.
        self._types: list[NodeType] = []
        self._groups: dict[str, ReplicaGroup] = {}

    def read(self) -> Object:
        cluster = self.cluster = self._api.call("GET", self._path)
        return cluster

    def node_types(self) -> list[NodeType]:
        return self._types

    def max_workers(self) -> int:
        return min(sum(each.max_workers for each in self._types), MAX_WORKERS)

    def instances(self) -> list[Instance]:
        specs = worker_groups(self.read())
        pods, _ = self._api.list(self._pods_path, self._selector)
        names = {pod["metadata"]["name"] for pod in pods}
        for group, spec in specs.items():
            if gone := set(spec.workers_to_delete) - names:
                self._edit(group, partial(_without_deleted, gone))
        self._types = [spec.node_type for spec in specs.values()]
        self._groups = {
            group: self._groups.get(group) or ReplicaGroup(group, lambda: os.urandom(4).hex())
            for group in specs
        }
        instances = []
        for group, spec in specs.items():
            own = [pod for pod in pods if pod["metadata"]["labels"].get(_GROUP_LABEL) == group]
            instances += self._groups[group].listed(spec.scale, [_pod(pod, spec) for pod in own])
        # The operator leaves the pods of a group that has been taken out of the spec. Their nodes
        # are alive, so they must be drained and not be taken for lost.
        for pod in pods:
            if (group := pod["metadata"]["labels"].get(_GROUP_LABEL, "")) not in specs:
                instances.append(Instance(pod["metadata"]["name"], group, *state_of(pod)))
        return instances

    def launch(self, name: str, node_type: NodeType) -> None:
        group = self._groups.get(node_type.name)
        if group is None:
            raise ProviderError(f"The RayCluster no longer has the group {node_type.name}.")

        def grow(spec: WorkerGroup) -> Object:
            replicas = group.replicas_to_launch(spec.scale)
            if replicas > spec.scale.max_replicas:
                raise ProviderError("Its group is suspended, or at its maxReplicas.")
            return {"replicas": replicas} if replicas != spec.scale.replicas else {}

        self._edit(node_type.name, grow)
        group.launched(name)

    def terminate(self, name: str) -> None:
        for group_name, spec in worker_groups(self.read()).items():
            group = self._groups.get(group_name)
            if group and (names := group.removed_with(name, spec.scale)):
                self._edit(group_name, partial(_shrink, group, names))
                group.removed(names)

    def suspend_cluster(self) -> None:
        patch = [{"op": "add", "path": "/spec/idleSuspend", "value": True}]
        self._api.call("PATCH", self._path, patch, _JSON_PATCH)

    def delete_cluster(self) -> None:
        """The finalizer tells the operator that the cause is idleness."""
        metadata = self.read()["metadata"]
        finalizers = list(dict.fromkeys([*metadata.get("finalizers", []), _IDLE_FINALIZER]))
        patch = [
            {
                "op": "test",
                "path": "/metadata/resourceVersion",
                "value": metadata["resourceVersion"],
            },
            {"op": "add", "path": "/metadata/finalizers", "value": finalizers},
        ]
        self._api.call("PATCH", self._path, patch, _JSON_PATCH)
        self._api.delete(self._path)

    def _edit(self, group: str, changes_for: Callable[[WorkerGroup], Object]) -> None:
        """Sets fields of a group in one patch. It starts over if another has edited the spec."""
        for attempt in range(1, _ATTEMPTS + 1):
            cluster = self.read()
            spec = worker_groups(cluster).get(group)
            if spec is None:
                raise ProviderError(f"The RayCluster no longer has the group {group}.")
            changes = changes_for(spec)
            generation = cluster["metadata"]["generation"]
            patch = [{"op": "test", "path": "/metadata/generation", "value": generation}]
            for key, value in changes.items():
                patch.append({"op": "add", "path": f"{spec.path}/{key}", "value": value})
            try:
                if changes:
                    self._api.call("PATCH", self._path, patch, _JSON_PATCH)
                return
            except ApiError as error:
                if error.status != _TEST_FAILED or attempt == _ATTEMPTS:
                    raise


def _shrink(group: ReplicaGroup, names: list[str], spec: WorkerGroup) -> Object:
    pods = {*spec.workers_to_delete, *filter(group.has_pod, names)}
    changes: Object = {"scaleStrategy": {"workersToDelete": sorted(pods)}}
    replicas = group.replicas_to_remove(names, spec.scale)
    if replicas != spec.scale.replicas:
        changes["replicas"] = replicas
    return changes


def _without_deleted(gone: set[str], spec: WorkerGroup) -> Object:
    remaining = [name for name in spec.workers_to_delete if name not in gone]
    return {"scaleStrategy": {"workersToDelete": remaining}}


def _pod(pod: Object, spec: WorkerGroup) -> Pod:
    name, group = pod["metadata"]["name"], spec.node_type.name
    phase, detail = state_of(pod)
    if name in spec.workers_to_delete:
        phase, detail = Phase.ENDING, "Its pod is in workersToDelete."
    # Where the operator does not say which pods form a replica, only the whole group is safe to go.
    replica = pod["metadata"]["labels"].get(_REPLICA_LABEL, group) if spec.scale.hosts > 1 else ""
    conditions = pod.get("status", {}).get("conditions", [])
    is_ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return Pod(Instance(name, group, phase, detail, replica=replica), is_ready)
