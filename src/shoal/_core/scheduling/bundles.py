"""Finds nodes, and GPUs on them, for all bundles of a placement group at once.

Counting comes first, and rules out most groups that cannot fit. A strategy that spreads then tries
a bipartite matching of bundles to nodes, which is exact at any size. One that packs tries each node
alone. Unless the strategy is strict, a search over all the nodes follows: see `bundle_search.py`.
Last, `stranded_gpus.py` may move bundles that would take the CPUs which free GPUs need.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.scheduling.bundle_search import BundleChoice, BundleSearch, match_to_distinct_nodes
from shoal._core.scheduling.fit import Fit, fit
from shoal._core.scheduling.labels import Selector
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.placement import strands_gpus, utilisation
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import GPU, Devices, Shape, amount_in, sum_of
from shoal._core.scheduling.stranded_gpus import leave_cpus_for_gpus

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_STRICT_FORM = {"PACK": "STRICT_PACK", "SPREAD": "STRICT_SPREAD"}
_PACKING = ("PACK", "STRICT_PACK")


class Bundle(NamedTuple):
    """Resources that must all be on one node, and the labels which that node must have."""

    shape: Shape
    selector: Selector = ()


class BundlePlacement(NamedTuple):
    """Where one bundle goes."""

    node_id: str
    devices: Devices


def place(
    bundles: Sequence[Bundle],
    strategy: str,
    nodes: Sequence[NodeView],
    domain_label: str = "",
    survivors: Sequence[NodeView] = (),
) -> list[BundlePlacement] | None:
    """A placement for each bundle, or None.

    With a `domain_label`, all the nodes used have the same value of that label. When a group that
    has lost bundles is repaired, `survivors` are the nodes that hold the rest of it.
    """
    if strategy == "STRICT_SPREAD":
        taken = {node.node_id for node in survivors}
        nodes = [node for node in nodes if node.node_id not in taken]
    for domain in _domains(nodes, domain_label, survivors):
        if placements := _place_within(bundles, strategy, domain):
            return placements
    return None


def could_do_better(
    bundles: Sequence[Bundle],
    strategy: str,
    nodes: Sequence[NodeView],
    domain_label: str,
    placements: Sequence[BundlePlacement] | None,
) -> bool:
    """Whether on empty nodes the bundles would fit or, if they fit now, would fit strictly."""
    if placements is not None:
        ideal_node_count = 1 if strategy in _PACKING else len(placements)
        if len({placement.node_id for placement in placements}) == ideal_node_count:
            return False
        strategy = _STRICT_FORM[strategy]
    emptied = [
        replace(node, resource_pool=ResourcePool.of(node.resource_pool.total)) for node in nodes
    ]
    return place(bundles, strategy, emptied, domain_label) is not None


def _domains(
    nodes: Sequence[NodeView], label: str, survivors: Sequence[NodeView]
) -> list[list[NodeView]]:
    """The sets of nodes that share a value of the label, with each other and with the survivors."""
    if not label:
        return [list(nodes)]
    by_value: dict[str, list[NodeView]] = {}
    for node in nodes:
        value = node.labels.get(label)
        if value is not None and all(each.labels.get(label) == value for each in survivors):
            by_value.setdefault(value, []).append(node)
    return list(by_value.values())


def _place_within(
    bundles: Sequence[Bundle], strategy: str, nodes: list[NodeView]
) -> list[BundlePlacement] | None:
    needs_gpus = any(amount_in(bundle.shape, GPU) for bundle in bundles)
    has_gpu_nodes = any(node.resource_pool.total.gpus for node in nodes)
    together = sum_of(bundle.shape for bundle in bundles)

    def preference(node: NodeView) -> tuple[bool, bool, float]:
        wastes_gpus = bool(node.resource_pool.total.gpus) and not needs_gpus
        is_stranding = strategy in _PACKING and strands_gpus(together, node.resource_pool.free)
        return wastes_gpus, is_stranding, utilisation(node)

    nodes.sort(key=preference)
    choices = None
    if strategy in _PACKING and not needs_gpus and nodes and _holds(nodes[0], bundles, together):
        choices = [BundleChoice(0, ())] * len(bundles)  # The usual case needs no search.
    choices = choices or _choose_nodes(bundles, strategy, nodes)
    if choices is None:
        return None
    if has_gpu_nodes and strategy != "STRICT_PACK":
        requests = [Request(bundle.shape, (bundle.selector,)) for bundle in bundles]
        choices = leave_cpus_for_gpus(requests, nodes, choices, packs=strategy == "PACK")
    return [BundlePlacement(nodes[choice.node].node_id, choice.devices) for choice in choices]


def _holds(node: NodeView, bundles: Sequence[Bundle], together: Shape) -> bool:
    """For bundles without GPUs, whose amounts simply add up."""
    request, selectors = Request(together), {bundle.selector for bundle in bundles}
    return all(fit(request, node, selector).fit is Fit.NOW for selector in selectors)


def _choose_nodes(
    bundles: Sequence[Bundle], strategy: str, nodes: list[NodeView]
) -> list[BundleChoice] | None:
    counts = Counter(bundles)
    capacity = {bundle: _capacity_for(bundle, nodes) for bundle in counts}
    if any(sum(capacity[bundle].values()) < count for bundle, count in counts.items()):
        return None
    shapes = [bundle.shape for bundle in bundles]
    free = [node.resource_pool.free for node in nodes]
    nodes_for = {bundle: list(capacity[bundle]) for bundle in counts}
    options = [nodes_for[bundle] for bundle in bundles]  # Equal bundles share one list.

    if strategy in _PACKING:
        search = BundleSearch(shapes, free)
        for node in range(len(nodes)):
            if all(capacity[bundle].get(node, 0) >= count for bundle, count in counts.items()):
                if choices := search.run([[node]] * len(bundles), spreads=False):
                    return choices
    elif matched := match_to_distinct_nodes(options):
        return [
            BundleChoice(node, free[node].devices_for(shape))
            for shape, node in zip(shapes, matched, strict=True)
        ]
    if strategy not in _STRICT_FORM:  # It is strict already.
        return None

    search = BundleSearch(shapes, free)
    if strategy == "SPREAD":
        choices = search.run(options, spreads=True)
        if choices or not search.has_given_up:
            return choices
    for bundle, candidates in nodes_for.items():  # The roomiest first, so that few are needed.
        candidates.sort(key=capacity[bundle].__getitem__, reverse=True)
    return search.run(options, spreads=False)


def _capacity_for(bundle: Bundle, nodes: list[NodeView]) -> dict[int, int]:
    """How many copies of the bundle fit on each node that could take one, by the node's index."""
    request = Request(bundle.shape)
    return {
        index: node.resource_pool.free.copies(bundle.shape)
        for index, node in enumerate(nodes)
        if fit(request, node, bundle.selector).fit is Fit.NOW
    }
