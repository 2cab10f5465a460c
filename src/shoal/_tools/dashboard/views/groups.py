"""The JSON behind the page of placement groups."""

from shoal._core.scheduling.node_view import ResourcePool
from shoal._state.groups import group_rows
from shoal._state.nodes import node_row
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.views.base import Query, View
from shoal._tools.dashboard.views.paging import first_rows

_LEAST_NODES_DRAWN = 12


def groups(cluster: StateReader, query: Query) -> Row:
    rows = group_rows(cluster)
    live = [row for row in rows if row["state"] != "REMOVED"]
    text = query.get("q", "").strip().lower()
    found = [row for row in live if text in f"{row['placement_group_id']} {row['name']}".lower()]
    # Those that lack a bundle come first, so that they are never among those left out.
    found.sort(key=lambda row: row["state"] == "CREATED")
    shown = first_rows(cluster, found, "groups")
    records = {
        record.view.node_id: record
        for record in cluster.nodes.values()
        if record.is_alive and not record.view.is_guest
    }
    for row in shown:
        for index, bundle in enumerate(row["bundles"]):
            record = records.get(bundle["node_id"])
            pools = record.view.bundles.get(row["placement_group_id"], {}) if record else {}
            bundle["used"] = _used_fraction(pools[index]) if index in pools else 0
    with_bundles = {bundle["node_id"] for row in shown for bundle in row["bundles"]}
    drawn = sorted(records.values(), key=lambda record: record.view.node_id not in with_bundles)
    del drawn[max(len(with_bundles), _LEAST_NODES_DRAWN) :]
    return {
        "groups": shown,
        "nodes": [node_row(record) for record in drawn],
        "removed": len(rows) - len(live),
    }


def _used_fraction(pool: ResourcePool) -> float:
    totals = pool.total.amounts.items()
    return max((1 - pool.free.amounts[name] / total for name, total in totals if total), default=0)


VIEWS: dict[str, View] = {"groups": groups}
