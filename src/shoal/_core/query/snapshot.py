"""Who holds what and who waits for what, across the cluster.

The parts of a snapshot are gathered a few milliseconds apart, so they may disagree a little.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from shoal._core.ids import TaskId
from shoal._core.protocol.messages import (
    AccountList,
    ActorRecord,
    AutoscalerState,
    ClusterReport,
    CommandRecord,
    GroupRecord,
    GroupState,
    JobRecord,
    LeaseRecord,
    LeaseRequestRecord,
    NodeRecord,
    Pause,
    Stall,
    TaskInfo,
    WaitReport,
)
from shoal._core.scheduling.accounts import Account
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.quotas import Quota, group_charge, over_quota, quotas_of
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import Shape, sum_of

Subject = TaskInfo | ActorRecord | GroupRecord | CommandRecord
"""Something that can wait, and so can be explained."""


class LeaseOnNode(NamedTuple):
    """A granted lease, with the node that granted it."""

    node: NodeView
    lease: LeaseRecord

    @property
    def resource_pool(self) -> ResourcePool | None:
        """The resources that it is taken from: its bundle's, or else the node's own."""
        membership = self.lease.request.membership
        if membership is None:
            return self.node.resource_pool
        return self.node.bundles.get(membership.group, {}).get(self.lease.bundle)


class ClusterSnapshot:
    """What the control service, the agents and the owners have reported."""

    def __init__(self, nodes: dict[str, NodeView]) -> None:
        # From the control service.
        self.nodes = nodes  # The live ones by address, guests included.
        self.node_records: list[NodeRecord] = []  # The live ones, then the dead.
        self.actors: dict[bytes, ActorRecord] = {}
        self.groups: dict[str, GroupRecord] = {}
        self.running_jobs: list[JobRecord] = []
        self.accounts: dict[str, Account] = {}
        self.waiting_commands: list[CommandRecord] = []
        self.named_commands: list[CommandRecord] = []  # Those that were asked for by id.
        self.autoscaler = AutoscalerState()
        # From the agents.
        self.leases: list[LeaseOnNode] = []
        self.lease_requests: list[LeaseRequestRecord] = []
        self.pauses: dict[str, list[Pause]] = {}  # At breakpoints, by node id.
        # From the drivers and workers.
        self.waits: dict[str, WaitReport] = {}  # By address.
        self.running_calls: dict[str, set[TaskId]] = {}  # Also of some silent workers.
        self.tasks: dict[bytes, TaskInfo] = {}  # By id.
        self.backlog: list[TaskInfo] = []  # One entry for each kind of waiting task.
        # Who did not answer in time: the control service, nodes by id, and processes by address.
        self.silent: set[str] = set()
        self.waited_for_silent_s = 0.0

    def add_tables(
        self,
        nodes: list[NodeRecord],
        actors: list[ActorRecord],
        groups: list[GroupRecord],
        jobs: list[JobRecord],
        accounts: AccountList,
        commands: tuple[list[CommandRecord], list[CommandRecord]],
        autoscaler: AutoscalerState,
    ) -> None:
        self.node_records = nodes
        self.nodes = {node.view.address: node.view for node in nodes if node.is_alive}
        self.actors = {actor.actor_id: actor for actor in actors}
        self.groups = {group.spec.group: group for group in groups}
        self.running_jobs = [job for job in jobs if job.is_running]
        self.accounts = {record.name: record.account for record in accounts.records}
        self.waiting_commands, self.named_commands = commands
        self.autoscaler = autoscaler

    def add_report(self, report: ClusterReport) -> None:
        self.silent.update(report.silent_nodes, report.silent_processes())
        for node in report.nodes:
            self.pauses[node.node_id] = node.pauses
            if node.view is not None:
                self.nodes[node.view.address] = node.view
                self.leases += [LeaseOnNode(node.view, lease) for lease in node.leases]
                self.lease_requests += node.lease_requests
        for address, process in report.decode_processes().items():
            self.running_calls[address] = {task for task, _ in process.running}
            if (waits := process.waits) is not None:
                self.waits[address] = waits
                self.backlog += waits.backlog
                self.tasks.update({task.task_id: task for task in (*waits.backlog, *waits.tasks)})

    @property
    def members(self) -> dict[str, NodeView]:
        """The nodes that run work, by id."""
        return {node.node_id: node for node in self.nodes.values() if not node.is_guest}

    @cached_property
    def paused(self) -> dict[bytes, Pause]:
        """By the id of each task and actor that is paused at a breakpoint."""
        pauses = [pause for on_node in self.pauses.values() for pause in on_node]
        return {key: pause for pause in pauses for key in (pause.task, pause.actor_id) if key}

    @cached_property
    def has_several_jobs(self) -> bool:
        holding = {each.lease.job_policy.job for each in self.leases}
        waiting = {request.job_policy.job for request in self.lease_requests}
        return len(holding | waiting) > 1

    @cached_property
    def stalls(self) -> dict[object, list[tuple[str, Stall]]]:
        """The long waits, each with the address of its worker.

        The key is that address if the whole worker waits, or else the id of the call that does.
        """
        stalls: dict[object, list[tuple[str, Stall]]] = {}
        for address, report in self.waits.items():
            if report.stall is not None:
                stalls[address] = [(address, report.stall)]
            for call in report.call_stalls:
                stalls.setdefault(call.task, []).append((address, call.stall))
        return stalls

    def subject(self, identity: bytes) -> TaskInfo | ActorRecord | GroupRecord:
        return self.tasks.get(identity) or self.actors.get(identity) or self.groups[identity.hex()]

    def policy_of(self, task: TaskInfo) -> JobPolicy:
        report = self.waits.get(task.owner)
        return report.job_policy if report else JobPolicy()

    def quotas_of(self, job_policy: JobPolicy, request: Request | None = None) -> list[Quota]:
        """The quotas that a job is under or, given a request, those that this counts against."""
        quotas = quotas_of(job_policy, self.accounts)
        return [quota for quota in quotas if request is None or quota.counts(request)]

    def leases_under(self, quota: Quota) -> list[LeaseOnNode]:
        return [
            each
            for each in self.leases
            if quota.covers(each.lease.job_policy) and quota.counts(each.lease.request)
        ]

    def quota_used(self, quota: Quota) -> Counter[str]:
        shapes = [each.lease.held for each in self.leases_under(quota)]
        for group in self.groups.values():
            is_placed = group.state in (GroupState.CREATED, GroupState.RESCHEDULING)
            if is_placed and quota.covers(group.spec.job_policy):
                bundles = group.spec.layouts[group.layout].shapes
                shapes.append(group_charge(bundles, group.bundle_nodes, self.nodes.values()))
        return Counter(dict(sum_of(shapes)))

    def full_quota(self, shape: Shape, quotas: Iterable[Quota]) -> Quota | None:
        """The first of the quotas that has too little left for the shape."""
        full = (each for each in quotas if over_quota(shape, each.limits, self.quota_used(each)))
        return next(full, None)

    def leases_for(self, subject: TaskInfo | ActorRecord | CommandRecord) -> list[LeaseRecord]:
        """The leases that have been granted to the queue in which it waits."""
        leases = [each.lease for each in self.leases]
        if isinstance(subject, CommandRecord):
            return [
                each for each in leases if each.request.is_command and each.queue in subject.queues
            ]
        if isinstance(subject, ActorRecord):
            return [
                each for each in leases if each.request.for_actor and each.queue == subject.queue
            ]
        return [
            each
            for each in leases
            if each.holder == subject.owner and each.request == subject.request
        ]
