"""Chooses a node for one request, from one agent's view of the cluster."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from shoal._core.scheduling.fit import Fit, FitResult, best_fit, can_ever_run, fit
from shoal._core.scheduling.labels import failed_constraint
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import CPU, GPU, ResourceSet, Shape, amount_in

_SPREAD_THRESHOLD = 0.5  # Work stays on the caller's node while less than this of it is in use.
_SAMPLE_SIZE = 32


class NodeChoice(NamedTuple):
    """A node for a request, and how the request fits there."""

    node: NodeView
    verdict: FitResult
    fallback: int = 0  # Which selector matched: 0 is the first choice.


def choose(
    request: Request,
    here: NodeView,
    nodes: Mapping[str, NodeView],
    prefer_local: bool,
    turn: int = 0,
) -> NodeChoice | None:
    """The node that should take the request now or, failing that, the one to wait on.

    `prefer_local` says that the request was sent here on purpose (its data is here, or another node
    spilled it), so it stays whenever there is room. None means that no node will do for now.
    In a large cluster the choice is among the first `_SAMPLE_SIZE` nodes with room, counted from a
    start that moves on with `turn`.
    """
    candidates = candidates_for(request, nodes)
    sample_size = len(candidates)
    if sample_size > _SAMPLE_SIZE and not request.preferred:
        sample_size = _SAMPLE_SIZE
        start = (zlib.crc32(here.node_id.encode()) + turn * _SAMPLE_SIZE) % len(candidates)
        candidates = [here, *candidates[start:], *candidates[:start]]
    to_wait_on: NodeChoice | None = None
    first_busy: NodeChoice | None = None  # The first other node that is suitable, but full.
    for fallback, selector in enumerate(request.selectors):
        busy_better_match = first_busy  # Found under an earlier selector.
        with_room = []
        for node in candidates:
            verdict = fit(request, node, selector)
            if verdict.fit is Fit.NOW:
                with_room.append(NodeChoice(node, verdict, fallback))
                if len(with_room) == sample_size:
                    break
                continue
            if verdict.fit is Fit.AFTER_TASKS and (to_wait_on is None or node is here):
                to_wait_on = NodeChoice(node, verdict, fallback)
            if verdict.fit < Fit.TOO_LARGE and first_busy is None and node is not here:
                first_busy = NodeChoice(node, verdict, fallback)
        if with_room and busy_better_match and not prefer_local:
            return busy_better_match  # It may only look full. If it is, it passes the request on.
        if len(with_room) == 1:
            return with_room[0]
        if with_room:
            return min(with_room, key=lambda each: _rank(request, each.node, here, prefer_local))
    return to_wait_on


def affinity_obstacle(request: Request, nodes: Mapping[str, NodeView]) -> str | None:
    """Why a request that is bound to one node must fail, in words for its error."""
    affinity = request.affinity
    if affinity is None or affinity.soft:
        return None
    node = nodes.get(affinity.node_id)
    if node is None:
        return f"it is bound to node {affinity.node_id}, which is not in the cluster"
    if node.is_cordoned and affinity.fail_when_busy:
        return f"it is bound to node {node.node_id}, which is cordoned"
    verdict = best_fit(request, node.uncordoned())  # Otherwise it waits for the cordon to end.
    if verdict.fit is Fit.NO_MATCH:
        return f"it is bound to node {node.node_id}, whose label {verdict.detail!r} does not match"
    if verdict.fit is Fit.TOO_LARGE or (affinity.fail_when_busy and verdict.fit is not Fit.NOW):
        return f"it is bound to node {node.node_id}, which has too little {verdict.detail}"
    return None


def candidates_for(request: Request, nodes: Mapping[str, NodeView]) -> list[NodeView]:
    """The nodes that the request's affinity, if it has one, leaves to choose from."""
    affinity = request.affinity
    if affinity is not None:
        target = nodes.get(affinity.node_id)
        if target is not None and can_ever_run(request, target):
            if not affinity.spill_when_busy or best_fit(request, target).fit is Fit.NOW:
                return [target]
        elif not affinity.soft:
            return []
    return list(nodes.values())


def utilisation(node: NodeView) -> float:
    """The used share of whichever of CPU, GPU and memory is scarcest."""
    total = node.resource_pool.total.amounts
    free = node.resource_pool.free.amounts
    shares = [1 - free[name] / total[name] for name in (CPU, GPU, "memory") if total.get(name)]
    return max(shares, default=0.0)


def strands_gpus(shape: Shape, free: ResourceSet) -> bool:
    """Whether taking the shape would leave free GPUs without a CPU each, or more of them."""
    cpus, gpus = amount_in(shape, CPU), amount_in(shape, GPU)
    gpus_left = free.amounts.get(GPU, 0) - gpus
    return cpus > gpus and gpus_left > 0 and free.amounts.get(CPU, 0) - cpus < gpus_left


def _rank(
    request: Request, node: NodeView, here: NodeView, prefer_local: bool
) -> tuple[float, ...]:
    """Orders the nodes that have room. The lowest is chosen."""
    is_not_preferred = failed_constraint(request.preferred, node.labels) is not None
    if prefer_local and node is here:
        return (is_not_preferred, -1)
    wastes_gpus = bool(node.resource_pool.total.gpus) and not amount_in(request.shape, GPU)
    load: float
    if request.for_actor and not request.shape:  # It takes nothing, so only a count can spread it.
        load = node.actors
    else:
        load = utilisation(node)
        if node is here and load < _SPREAD_THRESHOLD and not request.spread:
            load = -1
    is_stranding = strands_gpus(request.shape, node.resource_pool.free)
    return (is_not_preferred, wastes_gpus, is_stranding, load, node is not here)
