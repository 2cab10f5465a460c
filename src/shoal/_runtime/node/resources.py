"""Works out a new node's resources and labels, from its configuration and its machine."""

from shoal._core.scheduling.accelerators import NUMBERED_ACCELERATORS, TPU
from shoal._core.scheduling.gpu_memory import check_gpu_sizes
from shoal._core.scheduling.labels import ACCELERATOR_TYPE, NODE_ID
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import CPU, GPU, STORE, UNIT, GpuSizes, ResourceSet
from shoal._runtime.linux import cgroups
from shoal._runtime.net.node_folder import Site
from shoal._runtime.node import accelerators
from shoal._runtime.node.config import NodeConfig
from shoal._support import variables

_STORE_SHARE = 0.3
_LARGEST_DEFAULT_STORE = 200 * 10**9


def describe_node(config: NodeConfig, site: Site, address: str) -> NodeView:
    amounts = dict(config.resources)
    found = {} if config.started_by == "driver" else _find_accelerators(amounts)
    found_labels = _add_accelerators(amounts, found)
    gpu_sizes = _gpu_sizes(
        config, amounts.get(GPU, 0) // UNIT, found.get(GPU, accelerators.Devices())
    )
    amounts.setdefault(CPU, cgroups.usable_cpus() * UNIT)
    memory = cgroups.usable_memory()
    store = config.store_bytes or _default_store_bytes(memory)
    amounts[STORE] = store * UNIT
    amounts.setdefault("memory", max(memory - store, memory // 10) * UNIT)
    if config.started_by != "driver":
        amounts[f"node:{site.ip}"] = UNIT
    if not config.head:
        amounts["node:__internal_head__"] = UNIT
    prefix = "accelerator_type:"
    named = [name.removeprefix(prefix) for name in amounts if name.startswith(prefix)]
    labels = {ACCELERATOR_TYPE: "", **found_labels}
    if named:
        labels[ACCELERATOR_TYPE] = named[0]
    labels.update(config.labels)
    labels[NODE_ID] = site.node_id
    if labels[ACCELERATOR_TYPE]:
        amounts.setdefault(prefix + labels[ACCELERATOR_TYPE], UNIT)
    total = ResourceSet.of({name: amount for name, amount in amounts.items() if amount}, gpu_sizes)
    return NodeView(
        site.node_id,
        address,
        labels,
        ResourcePool.of(total),
        is_guest=config.started_by == "driver",
    )


def _default_store_bytes(memory: int) -> int:
    share = variables.number("RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION", _STORE_SHARE, 0.001, 1)
    largest = variables.number(
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", _LARGEST_DEFAULT_STORE, 2**20, 2**45
    )
    return min(int(memory * share), largest)


def _find_accelerators(amounts: dict[str, int]) -> dict[str, accelerators.Devices]:
    wanted = [name for name in (GPU, *NUMBERED_ACCELERATORS) if amounts.get(name) != 0]
    return {name: accelerators.find(name) for name in wanted}


def _gpu_sizes(config: NodeConfig, count: int, found: accelerators.Devices) -> GpuSizes:
    if config.gpu_memory:
        return check_gpu_sizes(config.gpu_memory, count)
    return (*found.sizes, *[0] * count)[:count]  # A node may offer more GPUs than it has.


def _add_accelerators(
    amounts: dict[str, int], found: dict[str, accelerators.Devices]
) -> dict[str, str]:
    """Fills in the accelerators that `amounts` does not mention, and returns their labels."""
    labels: dict[str, str] = {}
    for resource, devices in found.items():
        if amounts.setdefault(resource, devices.number * UNIT) and devices.model:
            labels.setdefault(ACCELERATOR_TYPE, devices.model)
    if amounts.get(TPU):
        resources, slice_labels = accelerators.tpu_slice()
        labels.update(slice_labels)
        for name in resources:
            amounts.setdefault(name, UNIT)
    return labels
