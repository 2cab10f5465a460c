"""Reads cluster.yaml, apart from what only its provider understands."""

from collections.abc import Collection
from typing import NamedTuple

from shoal._core.scheduling.gpu_memory import check_gpu_sizes
from shoal._core.scheduling.labels import check_labels, check_value
from shoal._core.scheduling.node_type import Limits, NodeType
from shoal._core.scheduling.resources import (
    GPU,
    GPU_MEMORY,
    STORE,
    UNIT,
    GpuSizes,
    built_in_meant,
    to_units,
)
from shoal._support.pairs import parse_amount
from shoal._support.sizes import SMALLEST_MEMORY, parse_memory
from shoal._support.yamlfiles import Entry

MAX_WORKERS = 100_000
MAX_TYPES = 200
TYPE_KEYS = (
    "resources",
    "labels",
    "min_workers",
    "max_workers",
    "cost",
    "priority",
    "idle_timeout_s",
    GPU_MEMORY,
)

_DEFAULT_MAX_WORKERS = 2
_DEFAULT_IDLE_MINUTES = 5
_MAX_GPUS = 4096
_KEYS = ("cluster_name", "provider", "head_node_type", "max_workers", "idle_timeout_minutes")
# Ray's keys that get a warning, since the cluster works as meant without them.
_WITHOUT_EFFECT = {
    "upscaling_speed": "all that waiting work needs is launched at once",
    "auth": "SSH is used only with provider.worker_ips",
    "head_start_ray_commands": "Shoal starts its nodes itself",
    "worker_start_ray_commands": "Shoal starts its nodes itself",
}
# Ray's keys that are refused, since the cluster would not.
_UNSUPPORTED = (
    "docker",
    "file_mounts",
    "cluster_synced_files",
    "file_mounts_sync_continuously",
    "rsync_exclude",
    "rsync_filter",
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
)
# The keys under `provider:` that play no part in identifying the cluster.
_RUNTIME_SETTINGS = (
    "launch_timeout_minutes",
    "head_ip",
    "port",
    "python",
    "image",
    "machine_labels",
    "state_size",
    "storage_class",
)


class ClusterFile(NamedTuple):
    """A checked cluster.yaml. Its `Entry` fields are left for the provider to check."""

    name: str
    provider: str
    head: NodeType
    limits: Limits
    settings: Entry  # What is under `provider:`.
    node_configs: dict[str, Entry]  # By type, the head's included.
    warnings: list[str]


def read_cluster(root: Entry, providers: Collection[str]) -> ClusterFile:
    """`providers` are the valid values of `provider.type`."""
    fields = root.fields(["available_node_types"], [*_KEYS, *_WITHOUT_EFFECT, *_UNSUPPORTED])
    for key in fields.keys() & _UNSUPPORTED:
        if fields[key].plain():
            raise fields[key].error(
                "Shoal does not set up machines, apart from those in provider.worker_ips. Install "
                "what nodes need in their image or on a shared file system, or use a runtime_env."
            )
    warnings = [
        str(fields[key].error(f"This has no effect: {why}."))
        for key, why in _WITHOUT_EFFECT.items()
        if key in fields and fields[key].plain()
    ]
    nothing = Entry.of(None, root.source)
    settings = fields.get("provider", nothing)
    chosen = settings.mapping().get("type")
    entries = fields["available_node_types"].mapping()
    head_name = fields["head_node_type"].choice(entries) if "head_node_type" in fields else ""
    limits = read_limits(fields["available_node_types"], fields, head_name, ["node_config"])
    head = next((each for each in limits.types if each.name == head_name), NodeType("head", {}))
    worker_types = [each for each in limits.types if each is not head or each.max_workers]
    node_configs = {
        name: entry.mapping().get("node_config", nothing) for name, entry in entries.items()
    }
    return ClusterFile(
        name=read_name(fields),
        provider=chosen.choice(providers) if chosen else "local",
        head=head,
        limits=limits._replace(types=worker_types),
        settings=settings,
        node_configs={head.name: nothing} | node_configs,
        warnings=warnings,
    )


def without_runtime_settings(root: Entry) -> Entry:
    """The file without its node types, and without settings that do not say which cluster it is.

    An unknown key is still an error: a misspelt name or namespace would mean another cluster.
    """
    fields = root.fields(optional=["available_node_types", *_KEYS, *_WITHOUT_EFFECT, *_UNSUPPORTED])
    if "available_node_types" not in root.mapping():  # It may be some other file, or an empty one.
        raise root.error("The key 'available_node_types' is missing.")
    settings = fields["provider"].mapping() if "provider" in fields else {}
    provider = {
        key: None if entry.is_empty else entry.text()
        for key, entry in settings.items()
        if key not in _RUNTIME_SETTINGS
    }
    name = read_name(fields)
    kept = {"cluster_name": name, "provider": provider, "available_node_types": {"any": None}}
    return Entry.of(kept, root.source)


def read_limits(
    types: Entry,
    fields: dict[str, Entry],
    head: str = "",
    other_keys: Collection[str] = (),
    least_memory: int = SMALLEST_MEMORY,
) -> Limits:
    """Reads `available_node_types`, of a cluster.yaml or of a scenario for `shoal simulate`.

    `fields` are the file's top-level keys, of which `max_workers` and `idle_timeout_minutes` are
    used. A type may have `other_keys` too. Memory below `least_memory` bytes needs a unit.
    """
    entries = types.mapping()
    if not 0 < len(entries) <= MAX_TYPES:
        raise types.error(f"Expected from 1 to {MAX_TYPES} node types, not {len(entries)}.")
    total = fields["max_workers"].integer(0, MAX_WORKERS) if "max_workers" in fields else None
    idle_s = read_idle_timeout(fields)
    default_max = _DEFAULT_MAX_WORKERS if total is None else total
    node_types = []
    for name, entry in entries.items():
        with entry.locating_errors():
            _check_name(name)
        own = entry.fields(optional=[*TYPE_KEYS, *other_keys])
        own_max = 0 if name == head else default_max
        node_types.append(read_node_type(name, own, own_max, idle_s, least_memory))
    required = sum(each.min_workers for each in node_types)
    if total is None:
        total = sum(each.max_workers for each in node_types)
    elif required > total:
        raise fields["max_workers"].error(f"The types' min_workers add up to more: {required}.")
    return Limits(node_types, total)


def read_idle_timeout(fields: dict[str, Entry]) -> float:
    """In seconds, from a file's top-level keys."""
    minutes = fields.get("idle_timeout_minutes")
    return 60 * (minutes.number() if minutes else _DEFAULT_IDLE_MINUTES)


def read_node_type(
    name: str,
    fields: dict[str, Entry],
    default_max: int,
    idle_s: float,
    least_memory: int = SMALLEST_MEMORY,
) -> NodeType:
    minimum = fields["min_workers"].integer(0, MAX_WORKERS) if "min_workers" in fields else 0
    maximum = max(minimum, default_max)
    if "max_workers" in fields:
        maximum = fields["max_workers"].integer(0, MAX_WORKERS)
        if minimum > maximum:
            raise fields["min_workers"].error(f"This is more than max_workers, which is {maximum}.")
    resources = _resources(fields["resources"], least_memory) if "resources" in fields else {}
    return NodeType(
        name=name,
        resources=resources,
        gpu_sizes=read_gpu_sizes(fields, resources.get(GPU, 0) // UNIT),
        labels=read_labels(fields["labels"]) if "labels" in fields else {},
        min_workers=minimum,
        max_workers=maximum,
        cost=fields["cost"].number(0, 1e12) if "cost" in fields else None,
        priority=fields["priority"].integer(-(2**31), 2**31) if "priority" in fields else 0,
        idle_timeout_s=fields["idle_timeout_s"].number() if "idle_timeout_s" in fields else idle_s,
    )


def _resources(resources: Entry, least_memory: int) -> dict[str, int]:
    amounts = {}
    for name, entry in resources.mapping().items():
        if meant := built_in_meant(name):
            raise entry.error(f"This would be a custom resource. Did you mean {meant!r}?")
        with entry.locating_errors():
            if not name:
                raise ValueError("A resource needs a name.")
            if name == GPU:
                amount: float = entry.integer(0, _MAX_GPUS)
            else:
                amount = parse_amount(name, entry.text(), least_memory)
            amounts[name] = to_units("The amount", amount)
        if name == STORE and amounts[name] < 2**20 * UNIT:
            raise entry.error("This is in bytes, and must be at least 1 MiB.")
    return amounts


def read_gpu_sizes(fields: dict[str, Entry], count: int) -> GpuSizes:
    """From the keys of a node or a node type that has so many GPUs."""
    if "resources" in fields and (misplaced := fields["resources"].mapping().get(GPU_MEMORY)):
        raise misplaced.error("The size of each GPU goes beside 'resources', not under it.")
    stated = fields.get(GPU_MEMORY)
    if stated is None:
        return ()
    texts = [each.text() for each in (stated.list() if stated.is_list else [stated])]
    with stated.locating_errors():
        return check_gpu_sizes(list(map(parse_memory, texts)), count)


def read_labels(labels: Entry) -> dict[str, str]:
    checked: dict[str, str] = {}
    for key, entry in labels.mapping().items():
        with entry.locating_errors():
            checked |= check_labels({key: entry.text()})
    return checked


def read_name(fields: dict[str, Entry]) -> str:
    """The cluster's, from a file's top-level keys."""
    if "cluster_name" not in fields:
        return "default"
    with fields["cluster_name"].locating_errors():
        return _check_name(fields["cluster_name"].text())


def _check_name(name: str) -> str:
    try:
        return check_value("name", name or "-")
    except ValueError:
        raise ValueError(
            f"{name[:100]!r} cannot be a name. A name has at most 63 letters, digits, '-', '_' "
            "and '.', with a letter or digit at each end."
        ) from None
