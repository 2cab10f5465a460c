"""Works out why a task or an actor was given the node that it has."""

from shoal._core.explain.findings import Location, Spill, SpillCause, WhyNode
from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.messages import Placement
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.fit import Fit, best_fit
from shoal._core.scheduling.labels import failed_constraint
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import Request


def locate(snapshot: ClusterSnapshot, placement: Placement | None) -> Location | None:
    if placement is None:
        return None
    request = placement.request
    node = snapshot.nodes.get(placement.agent)
    spill = None
    if request.membership is not None:
        choice = WhyNode.BUNDLE
    elif node and request.affinity and request.affinity.node_id == node.node_id:
        choice = WhyNode.AFFINITY
    else:
        choice = _why_asked_first(placement)
        if placement.agent != placement.asked:
            spill = _spill(placement, snapshot.nodes.get(placement.asked), node)
    fallback = _selector_used(request, node)
    return Location(
        node_key_of(placement.agent), choice, spill, fallback, request.selectors[fallback]
    )


def _why_asked_first(placement: Placement) -> WhyNode:
    if not placement.was_anchored:
        return WhyNode.LOCAL
    return WhyNode.SPREAD if placement.request.spread else WhyNode.DATA


def _spill(placement: Placement, first: NodeView | None, chosen: NodeView | None) -> Spill:
    name = node_key_of(placement.asked)
    if first is None or not first.takes_work:
        return Spill(name, SpillCause.TAKES_NO_WORK)
    verdict = best_fit(placement.request, first)
    if verdict.fit is Fit.NO_MATCH:
        return Spill(name, SpillCause.NO_MATCH, verdict.detail)
    if verdict.fit is Fit.TOO_LARGE:
        return Spill(name, SpillCause.TOO_SMALL, verdict.detail)
    if first.resource_pool.total.gpus and chosen and not chosen.resource_pool.total.gpus:
        return Spill(name, SpillCause.KEPT_FOR_GPUS)
    return Spill(name, SpillCause.BUSIER)


def _selector_used(request: Request, node: NodeView | None) -> int:
    for rank, selector in enumerate(request.selectors):
        if node is not None and failed_constraint(selector, node.labels) is None:
            return rank
    return 0
