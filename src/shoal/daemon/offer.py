"""What a new node offers: what it was told to, and otherwise what the machine has."""

from shoal.node import hardware
from shoal.node.config import NodeConfig
from shoal.scheduling.labels import ACCELERATOR_TYPE, NODE_ID
from shoal.scheduling.request import NodeView, Room
from shoal.scheduling.resources import CPU, GPU, STORE, UNIT, Ledger
from shoal.wire.folder import Site

_STORE_SHARE = 0.3
_LARGEST_DEFAULT_STORE = 200 * 10**9


def describe_node(config: NodeConfig, site: Site, address: str) -> NodeView:
    amounts = dict(config.resources)
    found, model = hardware.find_gpus() if amounts.get(GPU) != 0 else (0, "")
    amounts.setdefault(GPU, found * UNIT)
    amounts.setdefault(CPU, hardware.usable_cpus() * UNIT)
    memory = hardware.usable_memory()
    store = config.store_bytes or min(int(memory * _STORE_SHARE), _LARGEST_DEFAULT_STORE)
    amounts[STORE] = store * UNIT
    amounts.setdefault("memory", max(memory - store, memory // 10) * UNIT)
    if config.started_by != "driver":
        amounts[f"node:{site.ip}"] = UNIT
    if not config.head:
        amounts["node:__internal_head__"] = UNIT
    prefix = "accelerator_type:"
    named = [name.removeprefix(prefix) for name in amounts if name.startswith(prefix)]
    labels = {ACCELERATOR_TYPE: named[0] if named else model, **config.labels}
    labels[NODE_ID] = site.node_id
    if labels[ACCELERATOR_TYPE]:
        amounts.setdefault(prefix + labels[ACCELERATOR_TYPE], UNIT)
    total = Ledger.of({name: amount for name, amount in amounts.items() if amount})
    return NodeView(
        site.node_id, address, labels, Room.of(total), is_guest=config.started_by == "driver"
    )
