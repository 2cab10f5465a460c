"""The JSON behind the list of nodes, and the page of one node."""

from operator import itemgetter

from shoal._core.protocol.messages import NodeRecord
from shoal._core.scheduling.resources import STORE
from shoal._state.node_details import NodeDetails
from shoal._state.reader import Row, StateReader
from shoal._state.sorting import SortKeys
from shoal._tools.dashboard.views.base import Query, View
from shoal._tools.dashboard.views.paging import one_page


def nodes(cluster: StateReader, query: Query) -> Row:
    # Owners are asked for their tasks only to name those that hold GPUs.
    pools = [view.resource_pool for view in cluster.live_nodes()]
    are_gpus_held = any(pool.free.gpus != pool.total.gpus for pool in pools)
    details = NodeDetails.read(cluster, with_tasks=are_gpus_held)
    text = query.get("q", "").strip().lower()
    rows = [details.node_row(record) for record in _members(cluster) if _matches(record, text)]
    return one_page(rows, query, _node_tab, _NODE_SORT_KEYS)


def node(cluster: StateReader, query: Query) -> Row:
    """Its `id` may be cut short, as lists show it."""
    wanted = query.get("id", "")
    found = [each for each in _members(cluster) if wanted and each.view.node_id.startswith(wanted)]
    if len(found) != 1:
        return {"node": None}
    node_id = found[0].view.node_id
    details = NodeDetails.read_one(cluster, node_id)
    processes, page = details.process_rows(node_id), None
    if processes is not None:
        page = one_page(processes, query, _process_tab, _PROCESS_SORT_KEYS)
    return {"node": details.node_row(found[0]), "processes": page}


def _members(cluster: StateReader) -> list[NodeRecord]:
    return [record for record in cluster.nodes.values() if not record.view.is_guest]


def _matches(record: NodeRecord, text: str) -> bool:
    view, info = record.view, record.info
    labels = [f"{key}={value}" for key, value in view.labels.items()]
    words = [view.node_id, info.name, info.ip, info.hostname, *labels]
    return any(text in word.lower() for word in words)


def _node_tab(row: Row) -> str:
    return "ALIVE" if row["state"] == "ALIVE" else str(row["condition"])


def _process_tab(row: Row) -> str:
    if row["role"] != "worker":
        return "OTHER"
    return "BUSY" if row["work"] else "IDLE"


def _fullness(level: Row | None) -> float | None:
    return level["used"] / level["total"] if level and level["used"] is not None else None


def _gpu_load(row: Row) -> float | None:
    loads = [gpu["busy_percent"] for gpu in row["gpus"] if gpu["busy_percent"] is not None]
    return sum(loads) / len(loads) if loads else None


_NODE_SORT_KEYS: SortKeys[Row] = {
    "name": lambda row: row["node_name"],
    "cpu": lambda row: _fullness(row["utilization"] and row["utilization"]["cpu"]),
    "memory": lambda row: _fullness(row["utilization"] and row["utilization"]["memory"]),
    "gpu": _gpu_load,
    "store": lambda row: _fullness(row["reserved"].get(STORE)),
}
_PROCESS_SORT_KEYS: SortKeys[Row] = {
    name: itemgetter(name)
    for name in (
        "pid",
        "cpus",
        "memory",
        "read_per_s",
        "written_per_s",
        "gpu_memory",
        "gpu_percent",
    )
}

VIEWS: dict[str, View] = {"nodes": nodes, "node": node}
