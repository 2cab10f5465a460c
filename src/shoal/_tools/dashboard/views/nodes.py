"""The JSON behind the page of nodes."""

from collections import defaultdict

from shoal._core.protocol.messages import (
    LeaseRecord,
    NodeRecord,
)
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import GPU, UNIT, amount_in
from shoal._state.nodes import node_row
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.sampler import resource_use
from shoal._tools.dashboard.views.base import Query, View, leases_snapshot
from shoal._tools.dashboard.views.paging import first_rows


def nodes(cluster: StateReader, query: Query) -> Row:
    snapshot = leases_snapshot()
    leases: defaultdict[str, list[LeaseRecord]] = defaultdict(list)
    for node, lease in snapshot.leases:
        leases[node.node_id].append(lease)
    text = query.get("q", "").strip().lower()
    rows = []
    for record in cluster.nodes.values():
        view = snapshot.nodes.get(record.view.address, record.view)
        labels = [f"{key}={value}" for key, value in view.labels.items()]
        words = [view.node_id, record.info.name, *labels]
        if not view.is_guest and any(text in word.lower() for word in words):
            rows.append(_node_with_load(record, view, leases[view.node_id]))
    return {"rows": first_rows(cluster, rows, "nodes")}


def _node_with_load(record: NodeRecord, view: NodeView, leases: list[LeaseRecord]) -> Row:
    return node_row(record) | {
        "resources": resource_use(view) if record.is_alive else {},
        "devices": _devices(view.resource_pool, leases) if record.is_alive else [],
        "has_warning": bool(record.warning),
        "actors": view.actors,
        "tasks": sum(1 for lease in leases if lease.held and not lease.actor_id),
    }


def _devices(pool: ResourcePool, leases: list[LeaseRecord]) -> list[Row]:
    devices = []
    for device, total in enumerate(pool.total.gpus):
        holders = []
        for lease in leases:
            share = min(amount_in(lease.held, GPU), UNIT) / UNIT
            if share and device in lease.devices:
                holders.append(f"{lease.actor_title or 'task'} ({share:g})")
        devices.append({"used": (total - pool.free.gpus[device]) / UNIT, "holders": holders})
    return devices


VIEWS: dict[str, View] = {"nodes": nodes}
