"""A type of node that can be launched, and the labels that say where a node came from."""

from typing import NamedTuple

from msgspec import Struct

from shoal._core.scheduling.labels import ACCELERATOR_TYPE, NODE_ID
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import GPU, UNIT, GpuSizes, ResourceSet

NODE_GROUP = "ray.io/node-group"
ZONE = "ray.io/availability-zone"
REGION = "ray.io/availability-region"
MARKET_TYPE = "ray.io/market-type"
SPOT = "spot"

_ACCELERATOR = "accelerator_type:"


class NotReady(Struct, frozen=True, array_like=True):
    """Why the machine of a type cannot be used yet. Until it can, its resources are unknown."""

    reason: str
    has_failed: bool  # If not, this is the first attempt to set it up.


class NodeType(Struct, frozen=True, array_like=True):
    """One of the `available_node_types` of cluster.yaml."""

    name: str
    resources: dict[str, int]
    labels: dict[str, str] = {}
    min_workers: int = 0
    max_workers: int = 0
    cost: float | None = None  # Per node and hour.
    idle_timeout_s: float = 300.0
    gpu_sizes: GpuSizes = ()
    not_ready: NotReady | None = None
    priority: int = 0  # Of types that are equally good for the work, the highest is launched.
    grows_gradually: bool = False  # No more are launching than have joined, or else one.

    @property
    def has_gpus(self) -> bool:
        return bool(self.resources.get(GPU))

    @property
    def node_labels(self) -> dict[str, str]:
        return {NODE_GROUP: self.name, **self.labels}

    def view(self, node_id: str = "") -> NodeView:
        """How a new node is expected to describe itself."""
        amounts = dict(self.resources)
        labels = {**self.node_labels, NODE_ID: node_id}
        for name in amounts:
            if name.startswith(_ACCELERATOR):
                labels.setdefault(ACCELERATOR_TYPE, name.removeprefix(_ACCELERATOR))
        if not self.has_gpus:  # The model of unnamed GPUs is not known until a node has joined.
            labels.setdefault(ACCELERATOR_TYPE, "")
        if labels.get(ACCELERATOR_TYPE):
            amounts.setdefault(_ACCELERATOR + labels[ACCELERATOR_TYPE], UNIT)
        total = ResourceSet.of(amounts, self.gpu_sizes)
        return NodeView(node_id, "", labels, ResourcePool.of(total))


class Limits(NamedTuple):
    """What the autoscaler may launch."""

    types: list[NodeType]  # Of worker nodes.
    max_workers: int
    min_workers: int = 0  # Of any types, with those that a type's own minimum asks for.
