"""What holds up a waiting request, and a quick test of whether that may have changed.

Requests with the same bottleneck can be ruled out together, however they differ otherwise. The test
errs in one direction only: it never rules out a request that could be placed, or could preempt.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.scheduling.fit import Fit, best_fit
from shoal._core.scheduling.node_view import NodeView, Reservation, ResourcePool
from shoal._core.scheduling.placement import candidates_for
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.request import Membership, Request
from shoal._core.scheduling.resources import GPU, GPU_MEMORY, ResourceSet, Shape, amount_in


class Bottleneck(NamedTuple):
    """Where a request could run, and what is short there. It is valid while `layout_of` is."""

    node_ids: tuple[str, ...]  # Those that could ever run the request, if it is in no group.
    membership: Membership | None
    resource: str
    outlasts_tasks: bool  # The end of all running tasks would not free enough.


class QuotaBottleneck(NamedTuple):
    """If one request is refused this much of its quotas, so are those behind it."""

    amounts: Shape


class Opening(NamedTuple):
    """Resources that a request might get, and the reservation that guards them, if any."""

    available: ResourceSet
    reservation: Reservation | None

    def suits(self, request: Request) -> bool:
        if self.available.lacks(request.shape):
            return False
        return self.reservation is None or self.reservation.admits(request, self.available)


def layout_of(nodes: Mapping[str, NodeView]) -> object:
    """A value that changes whenever the set of nodes that could ever run a request may have."""
    return [(node.node_id, node.labels, node.takes_work) for node in nodes.values()]


def bottleneck_of(request: Request, here: NodeView, nodes: Mapping[str, NodeView]) -> Bottleneck:
    if request.affinity is not None and request.affinity.spill_when_busy:
        request = replace(request, affinity=None)
    verdicts = {node.node_id: best_fit(request, node) for node in candidates_for(request, nodes)}
    suitable = [node_id for node_id, verdict in verdicts.items() if verdict.fit < Fit.TOO_LARGE]
    if not suitable:
        return Bottleneck((), request.membership, resource="", outlasts_tasks=True)
    best_id = min(suitable, key=lambda node_id: (verdicts[node_id].fit, node_id != here.node_id))
    return Bottleneck(
        node_ids=() if request.membership else tuple(suitable),
        membership=request.membership,
        resource=verdicts[best_id].detail,
        outlasts_tasks=verdicts[best_id].fit is Fit.AFTER_ACTORS,
    )


def quota_bottleneck_of(request: Request, quotas: tuple[Quota, ...]) -> QuotaBottleneck:
    names = [name for quota in quotas for name, _ in quota.limits]
    if GPU in names:
        names.append(GPU_MEMORY)  # It decides how much of a GPU the request counts as.
    return QuotaBottleneck(tuple((name, amount_in(request.shape, name)) for name in names))


def openings_for(
    nodes: Mapping[str, NodeView], bottleneck: Bottleneck, least: Shape, priority: int
) -> list[Opening]:
    """All openings that may suit requests of at least this shape and at most this priority."""
    openings = []
    for pool in _pools_of(bottleneck, nodes):
        if bottleneck.outlasts_tasks and not pool.free_after_tasks.lacks(least):
            openings.append(Opening(pool.free_after_tasks, None))
        available = (
            pool.free_after_preemption(priority) if pool.has_preemptible(priority) else pool.free
        )
        if available.lacks(least):
            continue
        opening = Opening(available, pool.reservation)
        is_outranked = pool.reservation is not None and pool.reservation.priority > priority
        if not is_outranked or opening.suits(Request(least, priority=priority)):
            openings.append(opening)
    return openings


def _pools_of(bottleneck: Bottleneck, nodes: Mapping[str, NodeView]) -> Iterator[ResourcePool]:
    membership = bottleneck.membership
    if membership is None:
        for node_id in bottleneck.node_ids:
            yield nodes[node_id].resource_pool
        return
    for node in nodes.values():
        for index, pool in node.bundles.get(membership.group, {}).items():
            if membership.allows(index):
                yield pool
