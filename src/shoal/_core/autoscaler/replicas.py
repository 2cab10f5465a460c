"""Accounts for a group of pods that is scaled by a count of replicas, as KubeRay's are.

The autoscaler launches and terminates instances by name, but an operator makes and names these
pods. So each pod that the count promises, and that does not exist yet, is listed as a pending
instance. The next new pod takes its place.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoal._core.autoscaler.instances import Instance, Phase

_NO_POD_YET = "The operator has not made its pod yet."


class Scale(NamedTuple):
    """A group's size, as its specification has it."""

    replicas: int  # Between the two bounds.
    min_replicas: int
    max_replicas: int
    hosts: int  # The pods of each replica.


class Pod(NamedTuple):
    """A pod of the group."""

    instance: Instance
    is_ready: bool


class ReplicaGroup:
    """The `replicas_*` methods say what to write. Report the change once it has been written."""

    def __init__(self, type_name: str, new_suffix: Callable[[], str]) -> None:
        self._type_name = type_name
        self._new_suffix = new_suffix
        self._pods: dict[str, Instance] = {}  # Without those that are being deleted.
        self._promised: list[str] = []  # Oldest first.
        self._has_been_ready: set[str] = set()
        self._replacements: dict[str, str] = {}  # By the pod that failed to start.

    def listed(self, scale: Scale, pods: Sequence[Pod]) -> list[Instance]:
        """Takes the pods that exist. Returns them, and those that are promised."""
        instances = [pod.instance for pod in pods]
        earlier, self._pods = self._pods, {}
        unexpected = []
        for instance in instances:
            if instance.phase is Phase.ENDING:
                continue
            if instance.name not in earlier and self._promised:
                instance = instance._replace(launched_as=self._promised.pop(0))
            elif instance.name not in earlier:
                unexpected.append(instance.name)
            self._pods[instance.name] = instance
        missing = max(0, scale.replicas * scale.hosts - len(self._pods))
        del self._promised[missing:]
        while len(self._promised) < missing:
            self._promised.append(f"{self._type_name}-requested-{self._new_suffix()}")
            unexpected.append(self._promised[-1])
        failed = sorted(earlier.keys() - self._pods.keys() - self._has_been_ready)
        self._note_replacements(failed, unexpected)
        self._has_been_ready |= {pod.instance.name for pod in pods if pod.is_ready}
        self._has_been_ready &= self._pods.keys()

        replica = f"{self._type_name}/requested" if scale.hosts > 1 else ""
        promised = [
            Instance(name, self._type_name, Phase.PENDING, _NO_POD_YET, replica=replica)
            for name in self._promised
        ]
        return [self._pods.get(each.name, each) for each in instances] + promised

    def replicas_to_launch(self, scale: Scale) -> int:
        """The count that has room for one more instance. It may be above the maximum."""
        return max(scale.replicas, math.ceil((self._size + 1) / scale.hosts))

    def launched(self, name: str) -> None:
        self._promised.append(name)

    def removed_with(self, name: str, scale: Scale) -> list[str]:
        """The instances that go if this one is terminated. None, if it is not of this group.

        An operator replaces a pod that fails to start, for ever. Work would wait for each new one
        instead of using its fallback, so terminating such a pod removes its replacement.
        """
        name = self._replacements.get(name, name)
        if name in self._promised:
            return [name, *(other for other in self._promised if other != name)][: scale.hosts]
        if name not in self._pods:
            return []
        replica = self._pods[name].replica
        return [
            each.name
            for each in self._pods.values()
            if each.name == name or (replica and each.replica == replica)
        ]

    def replicas_to_remove(self, names: Sequence[str], scale: Scale) -> int:
        """The count without these instances. Pods that were beyond the count do not lower it."""
        staying = math.ceil((self._size - len(names)) / scale.hosts)
        lowered = scale.replicas - math.ceil(len(names) / scale.hosts)
        return max(scale.min_replicas, lowered, min(staying, scale.replicas))

    def removed(self, names: Sequence[str]) -> None:
        self._promised = [name for name in self._promised if name not in names]
        self._pods = {name: pod for name, pod in self._pods.items() if name not in names}

    def has_pod(self, name: str) -> bool:
        return name in self._pods

    @property
    def _size(self) -> int:
        return len(self._pods) + len(self._promised)

    def _note_replacements(self, failed: list[str], unexpected: list[str]) -> None:
        renamed = {pod.launched_as: pod.name for pod in self._pods.values()}
        current = {old: renamed.get(new, new) for old, new in self._replacements.items()}
        current.update(zip(failed, unexpected, strict=False))
        starting = {*self._pods, *self._promised} - self._has_been_ready
        self._replacements = {old: new for old, new in current.items() if new in starting}
