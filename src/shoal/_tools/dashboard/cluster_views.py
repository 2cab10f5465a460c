"""The JSON behind the pages about the cluster as a whole.

Each view takes a `StateReader` and the request's query parameters.
"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import asdict

from shoal._api.explain import explain
from shoal._api.lifecycle import existing_client
from shoal._core.explain import obstacles, render
from shoal._core.explain.autoscaler_text import list_demand
from shoal._core.protocol.messages import (
    AutoscalerStatus,
    DescribeAutoscaler,
    LeaseRecord,
    NodeRecord,
)
from shoal._core.query.collector import leases_only, waiting_owners
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Accounts
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import GPU, UNIT, Shape, amount_in, sum_of, to_floats
from shoal._state.groups import group_rows
from shoal._state.nodes import node_row
from shoal._state.reader import Row, StateReader
from shoal._support.version import __version__
from shoal._tools.dashboard.request_form import parse_request
from shoal._tools.dashboard.sampler import measure, resource_use
from shoal._tools.dashboard.work_views import Query, task_record
from shoal.util.state._jobs import job_rows

_MOST_FUNCTIONS = 8
_MOST_FAILURES = 5
_MOST_DEMAND_ENTRIES = 8
_MOST_ROWS = 200
_LEAST_NODES_DRAWN = 12

# What will not run without help comes first, and what only follows other work comes last.
_ORDER_OF_REASONS = {"deadlock": 0, "too_large": 0, "no_matching_node": 0, "dependency": 2}
_ORDER_OF_OTHER_REASONS = 1


def overview(cluster: StateReader, samples: Iterable[Row]) -> Row:
    now = measure(cluster)  # This also brings the history up to date.
    history = cluster.history
    failures = (attempt for attempt in history.newest_first() if attempt.error)
    functions = [
        {"name": name, **asdict(counts)} for name, counts in history.counts_by_name.items()
    ]
    functions.sort(key=lambda row: -(row["finished"] + row["failed"]))
    return {
        "now": now,
        "samples": list(samples),
        "programs": sum(job.is_running for job in cluster.jobs_by_driver.values()),
        "functions": functions[:_MOST_FUNCTIONS],
        "failures": [task_record(a, cluster) for a in itertools.islice(failures, _MOST_FAILURES)],
    }


def about(cluster: StateReader, query: Query) -> Row:
    site = existing_client().site
    return {"address": site.control or "This machine", "version": __version__}


def nodes(cluster: StateReader, query: Query) -> Row:
    snapshot = _leases_snapshot()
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
    return {"rows": _first_rows(cluster, rows, "nodes")}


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


def jobs(cluster: StateReader, query: Query) -> Row:
    shares = _shares(_leases_snapshot())
    return {"shares": shares, "rows": _first_rows(cluster, job_rows(cluster), "jobs")}


def _shares(snapshot: ClusterSnapshot) -> list[Row]:
    """What each running job holds of the cluster, and what its weight entitles it to."""
    totals: Counter[str] = Counter()
    for node in snapshot.members.values():
        totals.update(node.resource_pool.total.amounts)
    waiting = {each.job_policy.job for each in snapshot.lease_requests if each.count}
    shapes: defaultdict[str, list[Shape]] = defaultdict(list)
    for _, lease in snapshot.leases:
        shapes[lease.job_policy.job].append(lease.held)
    jobs = {job.job_policy.job: job for job in snapshot.running_jobs}
    held = {name: sum_of(shapes[name]) for name in jobs}
    active = [job.job_policy for name, job in jobs.items() if held[name] or name in waiting]
    due = _due_by_weight(active, snapshot.accounts)
    rows = []
    for name, job in jobs.items():
        fractions = [amount / totals[each] for each, amount in held[name] if totals[each]]
        rows.append(
            {
                "job": name,
                "account": job.job_policy.account,
                "job_id": job.job_id,
                "entrypoint": job.entrypoint,
                "weight": job.job_policy.weight,
                "quota": {each: amount / UNIT for each, amount in job.job_policy.quota},
                "held": to_floats(held[name]),
                "share": max(fractions, default=0),
                "due": due.get(name),
                "is_waiting": name in waiting,
            }
        )
    return rows


def _due_by_weight(active: list[JobPolicy], accounts: Accounts) -> dict[str, float]:
    """By job: its part of its account's part of the cluster."""
    job_weights: defaultdict[str, float] = defaultdict(float)
    for job_policy in active:
        job_weights[job_policy.account] += job_policy.weight
    weights = {name: accounts.get(name, DEFAULT_ACCOUNT).effective_weight for name in job_weights}
    total = sum(weights.values())
    return {
        each.job: weights[each.account] / total * each.weight / job_weights[each.account]
        for each in active
    }


def groups(cluster: StateReader, query: Query) -> Row:
    rows = group_rows(cluster)
    live = [row for row in rows if row["state"] != "REMOVED"]
    shown = _first_rows(cluster, live, "groups")[::-1]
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


def waiting(cluster: StateReader, query: Query) -> Row:
    rows = [dataclasses.asdict(explanation) for explanation in explain()]
    rows.sort(key=lambda row: _ORDER_OF_REASONS.get(row["reason"], _ORDER_OF_OTHER_REASONS))
    return {"rows": _first_rows(cluster, rows, "kinds of work")}


def fit(cluster: StateReader, query: Query) -> Row:
    """What the scheduler would say to a request, which is not actually made."""
    request = parse_request(query.get("resources", ""), query.get("selector", ""))
    obstacle = obstacles.of_request(_leases_snapshot(), request, JobPolicy())
    fits = any(verdict.reason == "fits" for verdict in obstacle.nodes.values())
    rows = [
        node_row(record) | dataclasses.asdict(obstacle.nodes[record.view.node_id])
        for record in cluster.nodes.values()
        if record.view.node_id in obstacle.nodes
    ]
    rows.sort(key=lambda row: row["reason"] != "fits")
    return {
        "reason": "fits" if fits else obstacle.reason,
        "lines": render.obstacle_summary(obstacle) if fits else render.obstacle_lines(obstacle),
        "nodes": _first_rows(cluster, rows, "nodes"),
    }


def autoscaler(cluster: StateReader, query: Query) -> Row:
    status = cluster.ask(DescribeAutoscaler()).status
    if status is None:
        return {"types": None}
    snapshot = existing_client().snapshot(backlogs=waiting_owners)
    return {
        "types": [_node_type_row(node_type, status) for node_type in status.types],
        "max_workers": status.max_workers,
        "problem": status.problem,
        "launching": [asdict(launch) for launch in status.launching],
        "wanted": [
            {"title": entry.title, "lines": entry.forecast_lines(snapshot)}
            for entry in list_demand(snapshot)[:_MOST_DEMAND_ENTRIES]
        ],
    }


def _node_type_row(node_type: NodeType, status: AutoscalerStatus) -> Row:
    workers = status.workers.get(node_type.name, 0)
    leaving = status.leaving.get(node_type.name, 0)
    launching = sum(launch.type_name == node_type.name for launch in status.launching)
    failure = status.failures.get(node_type.name)
    return asdict(node_type) | {
        "resources": to_floats(node_type.resources),
        "failure": asdict(failure) if failure else None,
        "not_ready": asdict(node_type.not_ready) if node_type.not_ready else None,
        "workers": workers,
        "launching": launching,
        "leaving": leaving,
        "running": workers - launching - leaving,
    }


def _leases_snapshot() -> ClusterSnapshot:
    return existing_client().snapshot(backlogs=leases_only)


def _first_rows(cluster: StateReader, rows: list[Row], what: str) -> list[Row]:
    if len(rows) > _MOST_ROWS:
        cluster.notices.append(f"These are the first {_MOST_ROWS} of {len(rows):,} {what}.")
    return rows[:_MOST_ROWS]
