"""Each node in full: what is reserved and what is used, its GPUs and its processes.

Of a node that did not answer, only what it last told the control service is known. All else is
None, so that nobody takes it for idle.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import (
    LeaseRecord,
    NodeRecord,
    NodeReport,
    ProcessReport,
    StatePart,
    StateQuery,
)
from shoal._core.protocol.messages.utilization import (
    NodeUtilization,
    ProcessRole,
    ProcessUtilization,
)
from shoal._core.scheduling.commands import is_command_slot
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.resources import GPU, STORE, UNIT, amount_in, sum_of, to_floats
from shoal._state.attempts import RUNNING, Attempt, unfinished
from shoal._state.fields import worker_id
from shoal._state.nodes import node_row
from shoal._state.reader import Row, StateReader
from shoal._state.utilization import (
    gpu_fields,
    measurements_in,
    process_fields,
    utilization_row,
    utilization_totals,
)

NODE_PARTS = StatePart.LEASES | StatePart.WORKERS | StatePart.UTILIZATION
"""What `NodeDetails` needs of the agents. With `StatePart.TASKS`, it names running tasks too."""

_MOST_CALLS_NAMED = 3  # Of one worker.


class _Answer(NamedTuple):
    """What a node has answered."""

    report: NodeReport
    measurement: NodeUtilization | None


class NodeDetails:
    """Puts rows together from the answers to a query for `NODE_PARTS`."""

    def __init__(
        self, cluster: StateReader, reports: list[NodeReport], processes: dict[str, ProcessReport]
    ) -> None:
        self.measurements = measurements_in(reports)
        self._cluster = cluster
        self._answers = {
            report.node_id: _Answer(report, self.measurements.get(report.node_id))
            for report in reports
        }
        self._running: defaultdict[str, list[Attempt]] = defaultdict(list)  # By worker's name.
        for attempt in unfinished(processes):
            if attempt.state == RUNNING:
                self._running[name_of(attempt.worker)].append(attempt)

    @classmethod
    def read(cls, cluster: StateReader, *, with_tasks: bool) -> "NodeDetails":
        """Of all nodes."""
        parts = NODE_PARTS | StatePart.TASKS if with_tasks else NODE_PARTS
        return cls(cluster, *cluster.query(StateQuery(parts)))

    @classmethod
    def read_one(cls, cluster: StateReader, node_id: str) -> "NodeDetails":
        reports, _ = cluster.query(StateQuery(NODE_PARTS, node_id))
        processes: dict[str, ProcessReport] = {}
        if any(report.leases for report in reports):  # Its tasks' owners may be on any node.
            _, processes = cluster.query(StateQuery(StatePart.TASKS))
        return cls(cluster, reports, processes)

    def totals(self) -> Row:
        return utilization_totals(self.measurements, len(self._cluster.live_nodes()))

    def node_row(self, record: NodeRecord) -> Row:
        """Without its processes."""
        node_id = record.view.node_id
        answer = self._answers.get(node_id) if record.is_alive else None
        view = answer.report.view if answer and answer.report.view else record.view
        row = node_row(record) | {
            "hostname": record.info.hostname,
            "condition": node_condition(record, node_id in self._cluster.silent_nodes),
            "warning": record.warning or None,
            "silent_s": record.silent_s or None,
            "reserved": reserved_amounts(view) if record.is_alive else {},
            "counts": None,
            "utilization": None,
            "gpus": self._gpu_rows(view, answer) if record.is_alive else [],
        }
        if answer is not None:
            row["counts"] = self._counts(answer.report.leases)
            if answer.measurement is not None:
                age_s = answer.report.utilization_age_s
                row["utilization"] = utilization_row(answer.measurement, age_s)
        return row

    def process_rows(self, node_id: str) -> list[Row] | None:
        """Its live workers, its drivers, and its own processes."""
        answer = self._answers.get(node_id)
        if answer is None:
            return None
        measured = answer.measurement.processes if answer.measurement else []
        by_name = {each.name: each for each in measured if each.role is ProcessRole.WORKER}
        leases = defaultdict(list)
        for lease in answer.report.leases:
            leases[name_of(lease.worker)].append(lease)
        rows = [
            self._worker_row(each.name, each.pid, leases[each.name], by_name.get(each.name))
            for each in answer.report.workers
            if not each.ended_at
        ]
        for process in measured:
            if process.role is ProcessRole.DRIVER:
                if job := self._cluster.jobs_by_driver.get(process.name):  # A tool has none.
                    work = [_work("job", job.job_id, job.entrypoint or job.job_id)]
                    rows.append(_other_row(process, work))
            elif process.role is not ProcessRole.WORKER:
                rows.append(_other_row(process, []))
        return rows

    def _worker_row(
        self, name: str, pid: int, leases: list[LeaseRecord], measured: ProcessUtilization | None
    ) -> Row:
        held = to_floats(sum_of(lease.held for lease in leases))
        return {
            "role": ProcessRole.WORKER.value,
            "worker_id": worker_id(name),
            "pid": pid,
            "work": [work for lease in leases for work in self._work_under(lease)],
            "reserved": {each: amount for each, amount in held.items() if _is_shown(each)},
            **process_fields(measured),
        }

    def _work_under(self, lease: LeaseRecord) -> list[Row]:
        """Nothing for a lease that is parked."""
        if lease.request.is_command:
            return [_work("job", lease.job_policy.job, lease.job_policy.job)]
        running = self._running[name_of(lease.worker)][:_MOST_CALLS_NAMED]
        tasks = [_work("task", each.task_id.hex(), each.kind.name) for each in running]
        if lease.request.for_actor:
            return [_work("actor", lease.actor_id.hex(), lease.actor_title), *tasks]
        return tasks or ([_work("task", "", "")] if lease.held else [])

    def _counts(self, leases: list[LeaseRecord]) -> dict[str, int]:
        counts = {"task": 0, "actor": 0, "job": 0}
        for lease in leases:
            for work in self._work_under(lease)[:1]:
                counts[work["kind"]] += 1
        return {"tasks": counts["task"], "actors": counts["actor"], "commands": counts["job"]}

    def _gpu_rows(self, view: NodeView, answer: _Answer | None) -> list[Row]:
        pool = view.resource_pool
        measured = answer.measurement.gpus if answer and answer.measurement else []
        return [
            {
                "index": device,
                "reserved": (total - pool.free.gpus[device]) / UNIT,
                "holders": self._holders(device, view, answer.report.leases) if answer else None,
                **gpu_fields(measured[device] if measured else None),
            }
            for device, total in enumerate(pool.total.gpus)
        ]

    def _holders(self, device: int, view: NodeView, leases: list[LeaseRecord]) -> list[Row]:
        """The work that has a share of a GPU, and the groups that keep an unused share of it."""
        holders = []
        for lease in leases:
            share = min(amount_in(lease.held, GPU), UNIT) / UNIT
            if share and device in lease.devices:
                holders.append(self._work_under(lease)[0] | {"share": share})
        for group, pools in view.bundles.items():
            unused = sum(sum(pool.free.gpus[device : device + 1]) for pool in pools.values())
            if unused:
                holders.append(_work("placement group", group, "") | {"share": unused / UNIT})
        return holders


def node_condition(record: NodeRecord, is_silent: bool) -> str:
    """One word for a node's state. `is_silent` is whether it has left a query unanswered."""
    if not record.is_alive:
        return "LEFT" if record.has_left else "DEAD"
    if record.warning and not record.info.is_head:
        return "UNAVAILABLE"
    if is_silent or record.silent_s:
        return "NOT_ANSWERING"
    if record.view.is_draining:
        return "DRAINING"
    return "CORDONED" if record.view.is_cordoned else "ALIVE"


def reserved_amounts(view: NodeView) -> dict[str, Row]:
    """What has been given to work, of each resource. For the store, it is what objects take."""
    free = view.resource_pool.free.amounts
    return {
        name: {
            "used": view.store_used if name == STORE else (total - max(0, free[name])) / UNIT,
            "total": total / UNIT,
        }
        for name, total in view.resource_pool.total.amounts.items()
        if total and _is_shown(name)
    }


def total_reserved(nodes: Iterable[dict[str, Row]]) -> dict[str, Row]:
    """Adds up the results of `reserved_amounts`."""
    totals: dict[str, Row] = {}
    for amounts in nodes:
        for name, amount in amounts.items():
            total = totals.setdefault(name, {"used": 0, "total": 0})
            total["used"] += amount["used"]
            total["total"] += amount["total"]
    return totals


def _is_shown(resource: str) -> bool:
    """The others only serve to choose a node, or to limit the number of its commands."""
    return not (resource.startswith(("node:", "accelerator_type:")) or is_command_slot(resource))


def _work(kind: str, identity: str, name: str) -> Row:
    """The id is None for work that is starting, or whose owner did not answer."""
    return {"kind": kind, "id": identity or None, "name": name or None}


def _other_row(process: ProcessUtilization, work: list[Row]) -> Row:
    return {
        "role": process.role.value,
        "worker_id": worker_id(process.name),
        "pid": process.pid,
        "work": work,
        "reserved": {},
        **process_fields(process),
    }
