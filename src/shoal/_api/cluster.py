"""Functions that list, label and drain the cluster's nodes, and add up their resources."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from shoal._api.lifecycle import existing_client
from shoal._core.protocol.addresses import host_port_of
from shoal._core.protocol.messages import (
    DrainNode,
    JobRecord,
    ListJobs,
    ListNodes,
    NodeRecord,
    RelabelNode,
)
from shoal._core.protocol.public_ids import NodeID
from shoal._core.scheduling.labels import check_labels
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.resources import STORE, UNIT, to_floats, to_units
from shoal._runtime.client import current
from shoal._runtime.submitted_job import current_user


def nodes() -> list[dict[str, Any]]:
    """Every node, the dead ones included."""
    return [_describe(record) for record in node_records() if not record.view.is_guest]


def cluster_resources() -> dict[str, float]:
    """The total resources of the live nodes."""
    return _sum([view.resource_pool.total.amounts for view in _live_views()])


def available_resources() -> dict[str, float]:
    """What was free a few hundredths of a second ago. Resources with none free are left out."""
    return _sum([free_amounts(view) for view in _live_views()])


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return {view.node_id: to_floats(free_amounts(view)) for view in _live_views()}


def total_resources_per_node() -> dict[str, dict[str, float]]:
    return {view.node_id: to_floats(view.resource_pool.total.amounts) for view in _live_views()}


def update_node_labels(node_id: str, labels: Mapping[str, str | None]) -> None:
    """Adds or changes labels of a live node. A value of None removes the label.

    Waiting work is placed under the new labels. Work that is running stays where it is.
    """
    if isinstance(labels, Mapping):
        check_labels({key: "" if value is None else value for key, value in labels.items()})
    else:
        check_labels(labels)
    if refusal := existing_client().ask(RelabelNode(_as_hex(node_id), dict(labels))):
        raise ValueError(refusal.message)


def drain_node(node_id: str, deadline_s: float = 30.0) -> None:
    """Tells a node to take no more work, move its objects to other nodes, and leave.

    It leaves when its work has ended, or after `deadline_s` seconds. This returns at once.
    """
    cause = f"{current_user()} asked for that."
    order = DrainNode(_as_hex(node_id), to_units("deadline_s", deadline_s) / UNIT, cause)
    if refusal := existing_client().ask(order):
        raise ValueError(refusal.message)


def get_node_ip_address() -> str:
    return current.client.site.ip if current.client is not None else "127.0.0.1"


def node_records() -> list[NodeRecord]:
    return existing_client().ask(ListNodes())


def job_records() -> list[JobRecord]:
    return existing_client().ask(ListJobs())


def _as_hex(node_id: object) -> str:
    return node_id.hex() if isinstance(node_id, NodeID) else str(node_id)


def _live_views() -> list[NodeView]:
    return [
        record.view for record in node_records() if record.is_alive and not record.view.is_guest
    ]


def free_amounts(view: NodeView) -> dict[str, int]:
    """What is free on a node, with the room in its object store."""
    free = {
        name: max(0, view.resource_pool.free.amounts[name])
        for name in view.resource_pool.total.amounts
    }
    if STORE in free:
        free[STORE] -= view.store_used * UNIT
    return free


def _sum(amounts: list[dict[str, int]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for of_one_node in amounts:
        total.update(of_one_node)
    return to_floats(total)


def _describe(record: NodeRecord) -> dict[str, Any]:
    view, info = record.view, record.info
    return {
        "NodeID": view.node_id,
        "Alive": record.is_alive,
        "alive": record.is_alive,
        "NodeManagerAddress": info.ip,
        "NodeManagerHostname": info.hostname,
        "NodeManagerPort": int(host_port_of(view.address).rpartition(":")[2] or 0),
        "NodeName": info.name,
        "ObjectStoreSocketName": "",  # ROLL reads it. Only Shoal's processes can use the store.
        "Draining": view.is_draining and record.is_alive,
        "Cordoned": view.is_cordoned and record.is_alive,
        "DeathReasonMessage": record.death,
        "Resources": to_floats(view.resource_pool.total.amounts) if record.is_alive else {},
        "Labels": view.labels,
    }
