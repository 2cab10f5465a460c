"""Finds the dead or draining nodes that could have run some work which no other node can.

Such work is no mistake of its author's, so it is told of those nodes, and is offered no correction.
"""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from shoal._core.protocol.messages import NodeRecord
from shoal._core.scheduling.feasibility import LostNode
from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import Request


def lost_but_suitable(
    requests: Sequence[Request], records: Collection[NodeRecord]
) -> list[LostNode]:
    """Those that could run one of the requests: the draining ones, then the latest to die."""
    live = [record for record in records if record.is_alive and record.view.takes_work]
    lost = []
    for record in records:
        if record.is_alive and not record.view.is_draining:
            continue
        view = replace(record.view, is_draining=False, is_cordoned=False)
        successors = [each.view for each in live if _is_successor(each, record)]
        if _suits(requests, [view]) and not _suits(requests, successors):
            name = record.info.name if _has_name(record) else ""
            died_at = None if record.is_alive else record.ended_at
            lost.append(LostNode(view, name, died_at, record.death, record.has_left))
    lost.sort(key=lambda node: (node.died_at is None, node.died_at or 0), reverse=True)
    return lost


def _suits(requests: Sequence[Request], nodes: Iterable[NodeView]) -> bool:
    return any(can_ever_run(request, node) for node in nodes for request in requests)


def _is_successor(later: NodeRecord, earlier: NodeRecord) -> bool:
    """Whether it is the same node, started again. It has a new id then."""
    if earlier.info.is_head:
        return later.info.is_head
    is_namesake = _has_name(earlier) and later.info.name == earlier.info.name
    return is_namesake and later.began_at > earlier.began_at


def _has_name(record: NodeRecord) -> bool:
    return record.info.name != record.info.ip
