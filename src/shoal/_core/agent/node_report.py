"""An agent's answer to a state query."""

from collections.abc import Callable
from functools import partial

import msgspec

from shoal._core.agent.leases.lease import Lease, LeaseState
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.logs.sender import LogSender
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.request_queue import RequestQueue
from shoal._core.agent.workers.registry import WorkerRegistry
from shoal._core.ids import NO_ACTOR, TaskId
from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    LeaseRecord,
    LeaseRequestRecord,
    NodeReport,
    ProcessReport,
    QueryNode,
    StatePart,
    StateQuery,
)
from shoal._core.protocol.questions import Questions
from shoal._core.query.fanout import MEASURING_TIMEOUT_S, query_processes
from shoal._core.store.catalog import Catalog

GetUtilization = Callable[[Callable[[bytes, float], None], float], None]
"""Like `UtilizationCache.get`."""

ReadRunningCalls = Callable[[str], list[tuple[TaskId, float]] | None]
"""Takes a worker's name. Finds out without its help which calls it runs, if that can be done."""


def no_utilization(then: Callable[[bytes, float], None], timeout_s: float) -> None:
    """For a node that has no machine under it, as in the simulator."""
    then(b"", 0.0)


class NodeReporter:
    """Asks the node's processes for their parts of a query, and adds the agent's own."""

    def __init__(
        self,
        cluster: ClusterView,
        leases: LeaseTable,
        queue: RequestQueue,
        catalog: Catalog,
        workers: WorkerRegistry,
        logs: LogSender,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        get_utilization: GetUtilization,
        read_running_calls: ReadRunningCalls,
    ) -> None:
        self._cluster = cluster
        self._leases = leases
        self._queue = queue
        self._catalog = catalog
        self._workers = workers
        self._logs = logs
        self._outbox = outbox
        self._clock = clock
        self._questions = questions
        self._get_utilization = get_utilization
        self._read_running_calls = read_running_calls

    def on_query_node(self, peer: str, message: QueryNode) -> None:
        here, deadline = self._cluster.here, self._clock.now() + MEASURING_TIMEOUT_S
        report = NodeReport(here.node_id)

        def add_processes(processes: dict[str, bytes], silent: list[str]) -> None:
            report.processes, report.silent_processes = processes, silent
            self._answer_for_silent_workers(report)
            if StatePart.UTILIZATION in message.query.parts and not here.is_guest:
                self._get_utilization(add_utilization, max(0.0, deadline - self._clock.now()))
            else:
                answer()

        def add_utilization(encoded: bytes, age_s: float) -> None:
            report.utilization, report.utilization_age_s = encoded, age_s
            answer()

        def answer() -> None:
            self._add_own_parts(report, message.query)
            if StatePart.LOGS in message.query.parts:
                self._logs.when_saved(partial(send, report))
            else:
                self._outbox[peer].append(message.answer(report))

        def send(report: NodeReport, are_logs_saved: bool) -> None:
            report.has_unsent_logs = not are_logs_saved
            self._outbox[peer].append(message.answer(report))

        local = self._cluster.local_processes
        query_processes(self._questions, self._clock, local, message.query, add_processes)

    def _answer_for_silent_workers(self, report: NodeReport) -> None:
        """They still count as silent, since what they own is missing."""
        for address in report.silent_processes:
            if (calls := self._read_running_calls(name_of(address))) is not None:
                known = ProcessReport(self._workers.pid_of(name_of(address)), running=calls)
                report.processes[address] = msgspec.msgpack.encode(known)

    def _add_own_parts(self, report: NodeReport, query: StateQuery) -> None:
        report.pauses = self._workers.pauses()
        if StatePart.LEASES in query.parts:
            report.view = self._cluster.snapshot()
            report.leases = [self._describe_lease(each) for each in self._leases]
            report.lease_requests = self._describe_queue()
        if StatePart.WORKERS in query.parts:
            report.workers = self._workers.records()
        elif silent := set(map(name_of, report.silent_processes)):  # So that they can be named.
            report.workers = [each for each in self._workers.records() if each.name in silent]
        if StatePart.OBJECTS in query.parts:
            report.blobs = self._catalog.describe()

    def _describe_queue(self) -> list[LeaseRequestRecord]:
        """Copies of requests that wait at other nodes are left to those nodes."""
        return [
            LeaseRequestRecord(
                holder=entry.lease_request.holder,
                job_id=entry.lease_request.job.job_id,
                job_policy=entry.job_policy,
                request=entry.request,
                count=entry.lease_request.count,
            )
            for entry in self._queue.originals()
        ]

    def _describe_lease(self, lease: Lease) -> LeaseRecord:
        actor_id, actor_title = NO_ACTOR, ""
        if (info := lease.actor) is not None:
            actor_id = info.actor_id
            actor_title = f"{info.class_name} {info.name!r}" if info.name else info.class_name
        return LeaseRecord(
            holder=lease.holder,
            queue=lease.queue,
            job_policy=lease.job_policy,
            request=lease.request,
            held=lease.held,
            devices=lease.devices,
            bundle=self._bundle_index(lease),
            worker=lease.worker.address,
            is_stalled=lease.is_stalled,
            is_stopping=lease.state is LeaseState.STOPPING,
            actor_id=actor_id,
            actor_title=actor_title,
        )

    def _bundle_index(self, lease: Lease) -> int:
        if (membership := lease.request.membership) is not None:
            for index, pool in self._cluster.here.bundles.get(membership.group, {}).items():
                if pool is lease.pool:
                    return index
        return -1
