"""A plan while it is being made: the nodes that there are or will be, and the work on each."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from shoal._core.autoscaler.planner.backlog import Backlog, NodePacking, PlacedCopies, Unplaced
from shoal._core.autoscaler.planner.node_types import NodeTypes, PricedType
from shoal._core.autoscaler.planner.packing import NewNode, cheapest_replacement, improve, pack
from shoal._core.scheduling.bundles import Bundle
from shoal._core.scheduling.fit import Fit, fit
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.request import Request


class PlannedNode:
    """A live, launching or new node, with the work that the plan has put on it."""

    __slots__ = ("view", "new_type", "placed")

    def __init__(self, view: NodeView, new_type: PricedType | None = None) -> None:
        self.view = view
        self.new_type = new_type  # Set if the plan itself would launch the node.
        self.placed: list[PlacedCopies] = []

    def accept(self, packing: NodePacking) -> None:
        resource_pool = self.view.resource_pool
        self.view = replace(
            self.view,
            resource_pool=ResourcePool(
                resource_pool.total, packing.free, resource_pool.free_after_tasks
            ),
        )
        self.placed += packing.placed


class PlanBuilder:
    """Places work on the nodes that have room, and adds new nodes for the rest."""

    def __init__(self, views: Iterable[NodeView], node_types: NodeTypes) -> None:
        self.nodes = [PlannedNode(view) for view in views if view.takes_work]
        self.node_types = node_types
        self.unserved = 0
        # For each bundle: the nodes that may have room, and how many nodes there were then.
        self._candidates: dict[Bundle, tuple[list[PlannedNode], int]] = {}

    @property
    def launch(self) -> Counter[str]:
        return Counter(node.new_type.name for node in self.nodes if node.new_type)

    @property
    def needed(self) -> set[str]:
        """The live and launching nodes that have been given work."""
        return {node.view.node_id for node in self.nodes if node.placed and not node.new_type}

    def add(self, new_nodes: Iterable[NewNode]) -> None:
        """The caller has already taken them from `node_types`."""
        for node_type, packing in new_nodes:
            view = replace(node_type.node_with(packing.free), node_id=f"+{len(self.nodes)}")
            node = PlannedNode(view, node_type)
            node.placed += packing.placed
            self.nodes.append(node)

    def with_room_for(self, bundle: Bundle, enough: float) -> list[PlannedNode]:
        """Up to `enough` nodes. Room only shrinks, so a node that had none is not tried again."""
        known, node_count = self._candidates.get(bundle, ([], 0))
        request = Request(bundle.shape)
        untried = iter(known + self.nodes[node_count:])
        found = []
        for node in untried:
            if node.view.resource_pool.free.lacks(
                bundle.shape
            ):  # Most do, and this is quicker than `fit`.
                continue
            if fit(request, node.view, bundle.selector).fit is Fit.NOW:
                found.append(node)
                if len(found) >= enough:
                    break
        self._candidates[bundle] = ([*found, *untried], len(self.nodes))
        return found

    def serve(self, requests: list[Unplaced]) -> None:
        """As in the scheduler, free room under any fallback is used before a node is added."""
        ranks = range(max((len(work.request.selectors) for work in requests), default=0))
        first_new = len(self.nodes)
        for rank in ranks:
            self._use_room(requests, rank, self.nodes)
        for rank in ranks:
            for wants_gpus, candidates in launch_stages(self.node_types):
                waiting = [
                    work for work in requests if work.count and work.wants_gpus == wants_gpus
                ]
                self._use_room(waiting, rank, self.nodes[first_new:])
                if any(self.node_types.left(each) for each in candidates):
                    self._add_nodes(waiting, rank, candidates)
        self.unserved += sum(work.count for work in requests)

    def shrink_new_nodes(self) -> None:
        for node in self.nodes:
            if node.new_type:
                packing = NodePacking(node.placed, node.view.resource_pool.free)
                node.new_type = cheapest_replacement(
                    NewNode(node.new_type, packing), self.node_types
                )

    def _use_room(self, requests: list[Unplaced], rank: int, nodes: list[PlannedNode]) -> None:
        for node, packing in pack_into(nodes, requests, rank, self.node_types):
            node.accept(packing)

    def _add_nodes(self, requests: list[Unplaced], rank: int, candidates: list[PricedType]) -> None:
        greedy = pack(Backlog(requests, rank, candidates), self.node_types)
        improved = improve(greedy, candidates, self.node_types)
        first_new = len(self.nodes)
        self.add(improved)
        if improved != greedy:  # That may have left room, or freed a type that had run out.
            self._use_room(requests, rank, self.nodes[first_new:])
            self.add(pack(Backlog(requests, rank, candidates), self.node_types))


def pack_into(
    nodes: list[PlannedNode], requests: list[Unplaced], rank: int, node_types: NodeTypes
) -> list[tuple[PlannedNode, NodePacking]]:
    """Fills the nodes' free room. This lowers the requests' counts, but changes no node."""
    if not nodes:
        return []
    backlog = Backlog(requests, rank, node_types.all)
    packings = []
    for node in nodes:
        if not backlog:
            break
        packing = backlog.fill(node.view)
        if packing.placed:
            backlog.remove(packing)
            packings.append((node, packing))
    return packings


def launch_stages(node_types: NodeTypes) -> list[tuple[bool, list[PricedType]]]:
    """Whether work wants GPUs, and the types that it may get. Other work gets GPU nodes last."""
    with_gpus = [each for each in node_types.all if each.has_gpus]
    without_gpus = [each for each in node_types.all if not each.has_gpus]
    return [(True, with_gpus), (False, without_gpus), (False, with_gpus)]
