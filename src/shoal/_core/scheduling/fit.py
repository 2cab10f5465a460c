"""The one test of whether a request fits a node. Everything that places work uses it."""

import enum
from typing import NamedTuple

from shoal._core.scheduling.labels import Selector, failed_constraint
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import CPU, GPU, GPU_MEMORY, UNIT, amount_in


class Fit(enum.IntEnum):
    """How well a request fits, best first. From `TOO_LARGE` on, waiting does not help."""

    NOW = 0
    AFTER_TASKS = 1  # Running tasks hold what is missing.
    RESERVED = 2  # It is free, but reserved for work that goes first.
    AFTER_ACTORS = 3  # Actors or bundles hold it, and they may never end.
    TOO_LARGE = 4
    NO_BUNDLE = 5  # The node has no bundle of the request's placement group.
    NO_MATCH = 6  # Its labels do not match.


class FitResult(NamedTuple):
    """How well a request fits a node, and why no better."""

    fit: Fit
    detail: str = ""  # The resource that is short, or the label that does not match.
    bundle: int = -1  # The best bundle, for a request in a placement group.


_FITS_NOW = FitResult(Fit.NOW)


def fit(request: Request, node: NodeView, selector: Selector = ()) -> FitResult:
    """How a request fits a node under one selector. Its own selectors are not looked at."""
    if node.is_guest or node.is_draining:
        return FitResult(Fit.TOO_LARGE, CPU)
    failed = failed_constraint(selector, node.labels)
    if failed is not None:
        return FitResult(Fit.NO_MATCH, failed.key)
    membership = request.membership
    if membership is None:
        if node.is_cordoned:
            return FitResult(Fit.TOO_LARGE, CPU)
        if request.needs_cpu_node and node.resource_pool.total.amounts.get(CPU, 0) < UNIT:
            return FitResult(Fit.TOO_LARGE, CPU)
        return _fit_pool(request, node.resource_pool)
    best = FitResult(Fit.NO_BUNDLE)
    for index, pool in node.bundles.get(membership.group, {}).items():
        if membership.allows(index):
            result = _fit_pool(request, pool)
            if result.fit < best.fit:
                best = result._replace(bundle=index)
            if best.fit is Fit.NOW:
                break
    return best


def best_fit(request: Request, node: NodeView) -> FitResult:
    """The best result under the request's selector or any of its fallbacks."""
    return min(fit(request, node, selector) for selector in request.selectors)


def can_ever_run(request: Request, node: NodeView) -> bool:
    return best_fit(request, node).fit < Fit.TOO_LARGE


def pool_for(request: Request, node: NodeView, bundle: int) -> ResourcePool:
    """The pool that a `FitResult` with this bundle is about."""
    if request.membership is None:
        return node.resource_pool
    return node.bundles[request.membership.group][bundle]


def pools_for(request: Request, node: NodeView) -> list[ResourcePool]:
    """The pools of a node in which the request could ever run."""
    if not can_ever_run(request, node):
        return []
    membership = request.membership
    if membership is None:
        return [node.resource_pool]
    return [
        pool
        for index, pool in node.bundles[membership.group].items()
        if membership.allows(index) and not pool.total.lacks(request.shape)
    ]


def _fit_pool(request: Request, pool: ResourcePool) -> FitResult:
    short_now = pool.free.lacks(request.shape)
    if short_now is None and pool.loans and (cpus := amount_in(request.shape, CPU)):
        if pool.free.amount(CPU) - pool.lent_beyond_reach(request) < cpus:
            short_now = CPU
    if short_now is None:
        reservation = pool.reservation
        if reservation is None or reservation.admits(request, pool.free):
            return _FITS_NOW
        return FitResult(Fit.RESERVED, reservation.contested_resource(request, pool.free) or "")
    short_after_tasks = pool.free_after_tasks.lacks(request.shape)
    if short_after_tasks is None:
        return FitResult(Fit.AFTER_TASKS, short_now)
    if short_when_empty := pool.total.lacks(request.shape):
        if short_when_empty == GPU and pool.total.gpus and amount_in(request.shape, GPU_MEMORY):
            short_when_empty = GPU_MEMORY
        return FitResult(Fit.TOO_LARGE, short_when_empty)
    return FitResult(Fit.AFTER_ACTORS, short_after_tasks)
