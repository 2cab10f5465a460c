"""What a placement group has yet to place, and how a node looks to it.

The control service places groups by these, and explanations use them to say why one waits.
"""

from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.protocol.messages import GroupRecord, GroupSpec
from shoal._core.scheduling.bundles import Bundle
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import CPU, GPU, ResourceSet


class MissingBundles(NamedTuple):
    """The bundles of a group that have no node, and their positions in its layout."""

    positions: list[int]
    bundles: list[Bundle]


def missing_from(record: GroupRecord, layout_number: int, everything: bool) -> MissingBundles:
    """The bundles of one of its layouts that have no node, or with `everything`, all of them."""
    layout = record.spec.layouts[layout_number]
    positions = [i for i in range(len(layout.shapes)) if everything or not record.bundle_nodes[i]]
    bundles = [Bundle(layout.shapes[i], layout.selectors[i]) for i in positions]
    return MissingBundles(positions, bundles)


def as_seen_by(spec: GroupSpec, view: NodeView, date: float | None = None) -> NodeView:
    """The node as this group sees it: without what is reserved or lent there for other work.

    The Unix time may be left out if the view is fresh.
    """
    pool = view.resource_pool
    kept = pool.reservation
    if kept is None and not pool.loans:
        return view
    free = pool.free.copy()
    if lent := pool.lent_beyond_reach(spec.standing):
        free.amounts[CPU] -= lent
    if kept is not None and date is not None:
        kept = kept.at(date)
    if kept is not None and kept.group != spec.group and not kept.lets_through(spec.standing):
        for name, amount in kept.shape:
            free.amounts[name] = max(0, free.amounts.get(name, 0) - amount)
            if name == GPU:
                free.amounts[name], free.gpus = 0, [0] * len(free.gpus)
    return with_free(view, free)


def with_free(view: NodeView, free: ResourceSet) -> NodeView:
    """A copy of the view in which `free` is what is free."""
    return replace(
        view,
        resource_pool=ResourcePool(
            view.resource_pool.total, free, view.resource_pool.free_after_tasks
        ),
    )
