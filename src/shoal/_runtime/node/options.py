"""Checks what a user asks of a new node, from `init`, the command line or a test cluster."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal._core.scheduling.accelerators import NUMBERED_ACCELERATORS
from shoal._core.scheduling.gpu_memory import check_gpu_sizes
from shoal._core.scheduling.labels import check_labels
from shoal._core.scheduling.resources import CPU, GPU, UNIT, to_units
from shoal._core.scheduling.validation import check_resources
from shoal._runtime import logs
from shoal._runtime.node.accelerators import variable_of, visible_devices
from shoal._runtime.node.config import NodeConfig
from shoal._support import variables
from shoal._support.heavy_packages import packages_to_preload

_SMALLEST_STORE = 2**20
_LARGEST_STORE = 2**45
_MAX_DEVICES = 4096


class _Setting(NamedTuple):
    """A number in `NodeConfig`, its range, and the variables that may give it."""

    minimum: float
    maximum: float
    variables: tuple[str, ...]


_SETTINGS = {
    "node_timeout_s": _Setting(0.1, 86_400, ("SHOAL_NODE_TIMEOUT_S",)),
    "reconnect_grace_s": _Setting(
        0, 86_400, ("SHOAL_RECONNECT_GRACE_S", "RAY_CLIENT_RECONNECT_GRACE_PERIOD")
    ),
    "drain_deadline_s": _Setting(0, 30 * 86_400, ("SHOAL_DRAIN_DEADLINE_S",)),
    "memory_threshold": _Setting(0, 1, ("SHOAL_MEMORY_THRESHOLD", "RAY_memory_usage_threshold")),
}

_warned: set[str] = set()


def node_config(
    started_by: str,
    *,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    gpu_memory: float | Sequence[float] | None = None,
    memory: float | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: float | None = None,
    node_ip_address: str | None = None,
    node_name: str | None = None,
    temp_dir: str | os.PathLike[str] | None = None,
    object_spilling_directory: str | os.PathLike[str] | None = None,
    node_timeout_s: float | None = None,
    drain_deadline_s: float | None = None,
    memory_threshold: float | None = None,
) -> NodeConfig:
    """The arguments are those of `init`, and mean the same."""
    warn_of_variables(os.environ)
    packages_to_preload(os.environ)  # It raises for a setting that would fail every worker.
    spill_dir = object_spilling_directory or os.environ.get("RAY_object_spilling_directory")
    if memory_threshold is None and os.environ.get("RAY_memory_monitor_refresh_ms") == "0":
        memory_threshold = 1
    amounts = check_resources("resources", {} if resources is None else resources)
    given = {CPU: ("num_cpus", num_cpus), GPU: ("num_gpus", num_gpus), "memory": ("memory", memory)}
    for name, (label, amount) in given.items():
        if amount is not None:
            amounts[name] = to_units(label, amount)
    for name in GPU, *NUMBERED_ACCELERATORS:
        _check_devices(name, amounts.get(name, 0))
    if node_ip_address in ("0.0.0.0", "::"):
        raise ValueError(
            f"The node's address cannot be {node_ip_address}: give the one that other nodes "
            "should use to reach it"
        )
    config = NodeConfig(
        started_by,
        ip="127.0.0.1" if node_ip_address == "localhost" else node_ip_address or "",
        name=node_name or "",
        resources=amounts,
        labels=check_labels({} if labels is None else labels),
        store_bytes=None if object_store_memory is None else _store_bytes(object_store_memory),
        temp_dir=os.path.abspath(temp_dir) if temp_dir else None,
        overflow_dir=os.path.abspath(spill_dir) if spill_dir else None,
    )
    if gpu_memory is not None:  # If the GPUs are not counted yet, the node checks this again.
        listed = len(gpu_memory) if isinstance(gpu_memory, list | tuple) else 1
        count = amounts[GPU] // UNIT if GPU in amounts else listed
        config.gpu_memory = list(check_gpu_sizes(gpu_memory, count))
    settings = {
        "node_timeout_s": node_timeout_s,
        "reconnect_grace_s": None,
        "drain_deadline_s": drain_deadline_s,
        "memory_threshold": memory_threshold,
    }
    for name, value in settings.items():
        if (setting := _setting(name, value)) is not None:
            setattr(config, name, setting)
    return config


def warn_of_variables(environment: Mapping[str, str]) -> None:
    """Says, once for each, which of Ray's variables are set to no effect."""
    for name, reason in variables.without_effect(environment):
        if name not in _warned:
            _warned.add(name)
            logs.logger.warning("%s has no effect in Shoal. %s", name, reason)


def _setting(name: str, given: float | None) -> float | None:
    """The given value, or else that of the first of the setting's variables that is set."""
    setting = _SETTINGS[name]
    if given is None:
        name = next(filter(os.environ.get, setting.variables), "")
        if not name:
            return None
        try:
            given = float(os.environ[name])
        except ValueError:
            raise ValueError(f"{name} must be a number, not {os.environ[name]!r}") from None
    if not setting.minimum <= to_units(name, given) / UNIT <= setting.maximum:
        bounds = f"from {setting.minimum:g} to {setting.maximum:g}"
        raise ValueError(f"{name} must be {bounds}, not {given!r}")
    return float(given)


def _check_devices(resource: str, units: int) -> None:
    name = "num_gpus" if resource == GPU else resource
    count = units // UNIT
    visible = visible_devices(resource)
    if units % UNIT or count > _MAX_DEVICES:
        raise ValueError(
            f"A node's {name} must be a whole number up to {_MAX_DEVICES}, not {units / UNIT:g}"
        )
    if visible is not None and count > len(visible):
        raise ValueError(f"{name} is {count}, but {variable_of(resource)} contains {visible}")


def _store_bytes(amount: float) -> int:
    size = to_units("object_store_memory", amount) // UNIT
    if not _SMALLEST_STORE <= size <= _LARGEST_STORE:
        raise ValueError(
            f"object_store_memory is in bytes, from {_SMALLEST_STORE} to {_LARGEST_STORE}, "
            f"and cannot be {amount!r}"
        )
    return size
