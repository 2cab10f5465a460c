"""Nodes and their processes as rows, under the names of Ray's fields."""

from collections import Counter

from shoal._core.protocol.addresses import node_key_from_id
from shoal._core.protocol.messages import (
    ExitReason,
    NodeRecord,
    StatePart,
    StateQuery,
    WorkerExit,
    WorkerRecord,
)
from shoal._core.scheduling.resources import to_floats
from shoal._state.fields import milliseconds, worker_id
from shoal._state.reader import Row, StateReader


def node_rows(cluster: StateReader) -> list[Row]:
    return [node_row(record) for record in cluster.nodes.values() if not record.view.is_guest]


def node_row(record: NodeRecord) -> Row:
    view, info = record.view, record.info
    cordoned = "Cordoned" if view.is_cordoned else None
    closed = "Draining" if view.is_draining else cordoned
    silence = f"Not heard from for {record.silent_s:.0f} s" if record.silent_s else None
    return {
        "node_id": view.node_id,
        "node_ip": info.ip,
        "is_head_node": info.is_head,
        "state": "ALIVE" if record.is_alive else "DEAD",
        "state_message": record.death or record.warning or silence or closed,
        "version": str(info.versions) if info.versions else None,
        "node_name": info.name,
        "resources_total": to_floats(view.resource_pool.total.amounts),
        "labels": view.labels,
        "start_time_ms": milliseconds(record.began_at),
        "end_time_ms": milliseconds(record.ended_at) or 0,
    }


def worker_rows(cluster: StateReader) -> list[Row]:
    """Workers and drivers: the live ones first, and then the newest first."""
    nodes, _ = cluster.query(StateQuery(StatePart.WORKERS))
    ips = {record.view.node_id: record.info.ip for record in cluster.nodes.values()}
    rows = [
        _worker_row(record, "WORKER", node.node_id, ips.get(node.node_id, ""))
        for node in nodes
        for record in node.workers
    ]
    for node_id, records in cluster.workers_of_dead_nodes.items():
        node = cluster.nodes.get(node_key_from_id(node_id))
        if node is not None and not node.is_alive:  # It may have died since the nodes were listed.
            rows += [_row_on_dead_node(record, node) for record in records]
    for name, job in cluster.jobs_by_driver.items():
        record = WorkerRecord(name, job.pid, job.began_at, job.ended_at)
        of_driver = cluster.node_id_of(job.driver)
        rows.append(_worker_row(record, "DRIVER", of_driver, cluster.ip_of(job.driver)))
    paused = Counter(worker_id(pause.worker) for pause in cluster.pauses)
    for row in rows:
        row["num_paused_threads"] = paused[row["worker_id"]]
    return sorted(rows, key=lambda row: (not row["is_alive"], -(row["start_time_ms"] or 0)))


def _row_on_dead_node(worker: WorkerRecord, node: NodeRecord) -> Row:
    row = _worker_row(worker, "WORKER", node.view.node_id, node.info.ip)
    if worker.ended_at:
        return row
    return row | {
        "is_alive": False,
        "exit_type": "INTENDED_SYSTEM_EXIT" if node.has_left else "SYSTEM_ERROR",
        "exit_detail": f"was alive at the last report of its node, which has ended. {node.death}",
        "end_time_ms": milliseconds(max(worker.began_at, node.ended_at)),
    }


def _worker_row(record: WorkerRecord, worker_type: str, node_id: str | None, ip: str) -> Row:
    return {
        "worker_id": worker_id(record.name),
        "is_alive": not record.ended_at,
        "worker_type": worker_type,
        "exit_type": _exit_type(record.exit) if record.ended_at else None,
        "node_id": node_id,
        "ip": ip,
        "pid": record.pid,
        "exit_detail": record.exit.describe() if record.exit else None,
        "start_time_ms": milliseconds(record.began_at),
        "end_time_ms": milliseconds(record.ended_at) or 0,
    }


def _exit_type(exit: WorkerExit | None) -> str:
    """Ray's name for the way a process ended. No exit is recorded for a driver."""
    if exit is None or exit.reason.is_user_exit:
        return "INTENDED_USER_EXIT"
    if exit.reason is ExitReason.SETUP_RAISED:
        return "USER_ERROR"
    if exit.reason is ExitReason.OUT_OF_MEMORY:
        return "NODE_OUT_OF_MEMORY"
    was_ended_on_purpose = exit.reason.forbids_restart or exit.reason is ExitReason.PREEMPTED
    exited_cleanly = exit.status is not None and exit.status.code == 0
    return "INTENDED_SYSTEM_EXIT" if was_ended_on_purpose or exited_cleanly else "SYSTEM_ERROR"
