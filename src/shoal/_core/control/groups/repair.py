"""Keeps placement groups that have lost bundles from blocking each other.

Each keeps its surviving bundles while it waits, and those may be just what another one lacks. Then
some are *evicted*: they give up all their bundles, and wait to be placed again.
"""

from msgspec.structs import replace

from shoal._core.protocol.messages import GroupRecord
from shoal._core.protocol.placement_groups import missing_from
from shoal._core.scheduling.bundles import place
from shoal._core.scheduling.node_view import NodeView, ResourcePool


def is_idle(record: GroupRecord, views: dict[str, NodeView]) -> bool:
    """Whether nothing runs in any of the group's bundles."""
    return all(
        pool.free == pool.total
        for node_id in set(record.bundle_nodes) & views.keys()
        for pool in views[node_id].bundles.get(record.spec.group, {}).values()
    )


def groups_to_evict(
    stuck: GroupRecord, evictable: list[GroupRecord], views: dict[str, NodeView]
) -> list[GroupRecord]:
    """Those of `evictable` whose bundles stand in the way of `stuck`, which may be one of them."""
    spec = stuck.spec
    others = [record for record in evictable if record is not stuck]
    choices = [others]
    if len(evictable) > len(others):  # As a last resort, `stuck` gives up its own bundles too.
        choices.append(evictable)
    for victims in choices:
        starts_over = victims is evictable
        names = {record.spec.group for record in victims}
        freed = [_without(view, names) for view in views.values()]
        survivors = (
            [] if starts_over else [views[node] for node in stuck.bundle_nodes if node in views]
        )
        bundles = missing_from(stuck, stuck.layout, starts_over).bundles
        if spots := place(bundles, spec.strategy, freed, spec.domain_label, survivors):
            needed = {spot.node_id for spot in spots}
            return [
                each for each in victims if each is stuck or needed.intersection(each.bundle_nodes)
            ]
    return []


def _without(view: NodeView, groups: set[str]) -> NodeView:
    """The node as it would be if these groups had no bundles there."""
    free = view.resource_pool.free.copy()
    for group in groups & view.bundles.keys():
        for pool in view.bundles[group].values():
            free.give_part(pool.total)
    return replace(view, resource_pool=ResourcePool(view.resource_pool.total, free, free))
