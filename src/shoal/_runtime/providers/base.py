"""The interface of a provider.

A `Deployment` starts and ends a whole cluster, for `shoal up` and `shoal down`. A `Provider`
launches, lists and terminates the nodes of a running cluster, for its autoscaler.
"""

import abc
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from shoal._core.autoscaler.instances import Instance
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.resources import CPU, GPU, STORE, UNIT
from shoal._runtime.net.node_folder import Site
from shoal._runtime.providers.cluster_file import ClusterFile
from shoal._support.yamlfiles import Entry

STORE_SHARE = 0.3  # The object store's part of a node's memory.
_OBJECT_MOVING_S = 30  # After its deadline, a drain needs time to move objects to other nodes.


class ProviderError(OSError):
    """The cluster manager refused, or could not be reached."""


class Provider(abc.ABC):
    """Launches and terminates nodes.

    The autoscaler calls its methods from one thread. They may block, and may raise OSError.
    """

    poll_s = 1.0
    """How often to list the instances while some are starting or ending."""

    idle_poll_s = 15.0
    """How often to list them otherwise."""

    @abc.abstractmethod
    def launch(self, name: str, node_type: NodeType) -> None:
        """Asks for a node of that name. From now on `instances` lists it, until it is gone."""

    @abc.abstractmethod
    def instances(self) -> list[Instance]:
        """All instances of this cluster, whoever launched them."""

    @abc.abstractmethod
    def terminate(self, name: str) -> None:
        """Does nothing if the instance is gone."""

    def node_types(self) -> list[NodeType] | None:
        """The types as they are now, if the provider learns more of them than the file states."""
        return None

    def max_workers(self) -> int | None:
        """The limit for all of `node_types` together, if there is no file to state it."""
        return None

    def relabel(self, name: str, changes: Mapping[str, str | None]) -> None:
        """Sets labels, or with None removes them. Needed only if instances have labels."""
        raise NotImplementedError

    def watch(self, changed: Callable[[], None]) -> None:  # noqa: B027
        """Runs in a thread of its own. It may call `changed` to have the instances listed soon."""


class Deployment(abc.ABC):
    """A cluster as a cluster.yaml describes it. Its methods return text for the user.

    The constructor checks the provider's part of the file. `keys` are those that this provider
    accepts under `provider:`.
    """

    launch_timeout_s = 600.0
    """How long an instance may be pending."""

    can_replace_head = False
    """Whether the provider is able to restart a running head."""

    may_replace_head = False
    """Whether `up` may restart a healthy head whose settings have changed."""

    def __init__(self, file: ClusterFile, text: str, keys: Collection[str]) -> None:
        self.name = file.name
        self.text = text
        self.warnings = file.warnings
        self.settings = file.settings.fields(optional=["type", "launch_timeout_minutes", *keys])
        if timeout := self.settings.get("launch_timeout_minutes"):
            self.launch_timeout_s = 60 * timeout.number(0.01)
        self.head = self.complete(file.head, file.node_configs[file.head.name])
        types = [
            self.complete(node_type, file.node_configs[node_type.name])
            for node_type in file.limits.types
        ]
        self.limits = file.limits._replace(types=types)

    def setting(self, key: str, default: str = "") -> str:
        return self.settings[key].text() if key in self.settings else default

    @abc.abstractmethod
    def complete(self, node_type: NodeType, node_config: Entry) -> NodeType:
        """Checks a `node_config`, and adds the resources and labels that follow from it."""

    @abc.abstractmethod
    def describe(self) -> str:
        """What `up` would make."""

    @abc.abstractmethod
    def up(self) -> str:
        """Starts the cluster, or gives a running one these settings."""

    @abc.abstractmethod
    def down(self, delete_state: bool = False) -> str:
        """Ends the cluster and all its nodes. The head's state stays for the next `up`."""

    @abc.abstractmethod
    def provider(self, head: Site, folder: str, started_by: str) -> Provider:
        """The provider for the autoscaler, which may keep files in `folder`."""


def state_is_kept(place: str) -> str:
    """What `down` says of the state that it leaves."""
    return f"Its state, with its jobs, stays in {place}. `shoal down --delete-state` deletes it."


def node_settings(node_type: NodeType) -> dict[str, Any]:
    """The arguments of `node_config` for a node of this type."""
    amounts = {name: amount / UNIT for name, amount in node_type.resources.items()}
    return {
        "num_cpus": amounts.pop(CPU, 0),
        "num_gpus": int(amounts.pop(GPU, 0)),
        "gpu_memory": node_type.gpu_sizes or None,
        "memory": amounts.pop("memory", None),
        "object_store_memory": amounts.pop(STORE, None),
        "resources": amounts or None,
        "labels": node_type.node_labels,
    }


def start_flags(node_type: NodeType) -> list[str]:
    """The flags of `shoal start` for a node of this type."""
    flags = []
    for name, value in node_settings(node_type).items():
        if value is not None:
            if isinstance(value, tuple):
                text = ",".join(map(str, value))
            else:
                text = json.dumps(value) if isinstance(value, dict) else f"{value:.16g}"
            flags.append(f"--{name.replace('_', '-')}={text}")
    return flags


def with_memory(resources: dict[str, int], whole_bytes: int) -> dict[str, int]:
    """Divides a node's memory between its store and its work, unless the type already does."""
    store = resources.get(STORE, max(2**20, int(whole_bytes * STORE_SHARE)) * UNIT)
    work = max(whole_bytes - store // UNIT, whole_bytes // 10) * UNIT
    return {STORE: store, "memory": work} | resources


def whole_memory(resources: dict[str, int]) -> int:
    """The bytes that a node of this type needs, or 0 if the type does not say."""
    work = resources.get("memory", 0) // UNIT
    if work and STORE in resources:
        return work + resources[STORE] // UNIT
    return round(work / (1 - STORE_SHARE))


def drain_deadline_s(notice_s: float) -> int:
    """The time that running work gets, on a node that is killed `notice_s` after SIGTERM."""
    return int(max(notice_s - _OBJECT_MOVING_S, notice_s / 2))
