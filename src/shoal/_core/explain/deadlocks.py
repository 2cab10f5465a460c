"""Finds work that waits in a cycle.

Everything is first taken to be stuck. Whatever could go on even so is then cleared, again and again
until nothing changes. What is left can only be waiting for itself. Anything unknown counts as able
to go on, so a deadlock may be missed, but none is made up.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.autoscaler.demand import group_demand
from shoal._core.autoscaler.forecast import forecast
from shoal._core.autoscaler.planner.model import Demand, RequestDemand
from shoal._core.ids import task_of
from shoal._core.protocol.messages import (
    ActorRecord,
    GroupRecord,
    GroupState,
    Stall,
    TaskInfo,
    TaskStage,
)
from shoal._core.query.snapshot import ClusterSnapshot, LeaseOnNode
from shoal._core.scheduling.bundles import place
from shoal._core.scheduling.feasibility import why_group_infeasible, why_over_quota
from shoal._core.scheduling.fit import pools_for
from shoal._core.scheduling.node_view import ResourcePool
from shoal._core.scheduling.placement import candidates_for
from shoal._core.scheduling.quotas import least_charge, over_quota
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import ResourceSet, Shape, amount_in, sum_of


class FullGroup(NamedTuple):
    """An actor's concurrency group in which no call can begin until another has ended."""

    worker: str
    name: str


Waiter = str | bytes | FullGroup
"""A worker by address; a task, an actor or a placement group by id; or a full concurrency group."""


class Deadlocks:
    """The wait-for graph of a snapshot, reduced to the waiters that can never go on."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot
        self._stalled_leases = [each for each in snapshot.leases if each.lease.is_stalled]
        self._running: set[bytes] = set()  # The calls that stalled workers have begun.
        self._loop_blockers: dict[tuple[str, str], bytes] = {}  # By worker and concurrency group.
        workers, full_groups = [], []
        for address, report in snapshot.waits.items():
            if report.stall or report.call_stalls:
                workers.append(address)
                full_groups += [FullGroup(address, name) for name in report.full_groups]
                self._running.update(task_id for task_id, _ in report.running)
                for call in report.call_stalls:
                    if call.blocks_group:
                        self._loop_blockers[address, call.concurrency_group] = call.task
        self._stuck: dict[Waiter, list[Waiter]] = {}  # Each with what it waits for.
        if workers:  # Every cycle runs through a stalled worker.
            groups = [
                bytes.fromhex(group_id)
                for group_id, group in snapshot.groups.items()
                if group.state is GroupState.PENDING
            ]
            self._reduce([*workers, *full_groups, *snapshot.tasks, *snapshot.actors, *groups])

    def __contains__(self, waiter: Waiter) -> bool:
        """Whether it is in a deadlock, or waits for something that is."""
        return waiter in self._stuck

    def cycle_through(self, start: Waiter) -> list[Waiter]:
        """The shortest cycle that begins with this waiter, or an empty list."""
        if start not in self._stuck:
            return []
        paths = deque([[start]])
        seen = set()
        while paths:
            path = paths.popleft()
            for following in self._stuck[path[-1]]:
                if following == start:
                    return path
                if following not in seen:
                    seen.add(following)
                    paths.append([*path, following])
        return []

    def _reduce(self, waiters: list[Waiter]) -> None:
        self._stuck = {waiter: [] for waiter in waiters}
        has_changed = True
        while has_changed:
            has_changed = False
            for waiter in list(self._stuck):
                self._stuck[waiter] = self._waits_for(waiter)
                if not self._stuck[waiter]:
                    del self._stuck[waiter]
                    has_changed = True

    def _waits_for(self, waiter: Waiter) -> list[Waiter]:
        """The stuck waiters that hold this one up. None means that it can go on."""
        snapshot = self._snapshot
        if isinstance(waiter, FullGroup):
            calls = snapshot.waits[waiter.worker].full_groups[waiter.name]
            stuck = self._stuck_among(calls)
            return stuck if len(stuck) == len(calls) else []
        if isinstance(waiter, str):
            report = snapshot.waits[waiter]
            if report.stall is not None:
                return self._awaited_in(report.stall)
            # A concurrent actor lives, and holds its resources, for as long as any call is pending.
            return self._stuck_among(call.task for call in report.call_stalls)
        subject = snapshot.subject(waiter)
        if isinstance(subject, GroupRecord):
            return self._group_waits_for(subject)
        if isinstance(subject, ActorRecord):
            return self._actor_waits_for(subject)
        return self._task_waits_for(subject)

    def _actor_waits_for(self, actor: ActorRecord) -> list[Waiter]:
        if actor.worker:
            return self._stuck_among([actor.worker])
        return self._holders(actor.request, actor.job_policy) if actor.request else []

    def _task_waits_for(self, task: TaskInfo) -> list[Waiter]:
        waits_to_start = (
            task.stage is not TaskStage.DEPENDENCY and task.task_id not in self._running
        )
        if task.has_deadline and waits_to_start:  # Its wait will end with an error.
            return []
        if task.group:
            return self._stuck_among([bytes.fromhex(task.group)])
        worker = self._snapshot.waits.get(task.worker)
        if worker is not None and (task.concurrency_group or worker.call_stalls):
            return self._concurrent_call_waits_for(task)
        if task.worker:
            return self._stuck_among([task.worker])
        if task.stage is TaskStage.QUEUED and task.request is not None:
            return self._holders(task.request, self._snapshot.policy_of(task))
        producers = [task_of(object_id) for object_id, _ in task.needs]
        return self._stuck_among([task.actor_id, *producers])

    def _concurrent_call_waits_for(self, call: TaskInfo) -> list[Waiter]:
        stalls = self._snapshot.stalls.get(call.task_id, ())
        if awaited := [each for _, stall in stalls for each in self._awaited_in(stall)]:
            return awaited
        blocker = self._loop_blockers.get((call.worker, call.concurrency_group))
        if blocker is not None and blocker != call.task_id and blocker in self._stuck:
            return [blocker]
        if call.task_id in self._running:
            return []
        return self._stuck_among([FullGroup(call.worker, call.concurrency_group)])

    def _awaited_in(self, stall: Stall) -> list[Waiter]:
        stuck = self._stuck_among(task_of(object_id) for object_id, _ in stall.awaited)
        return stuck if stall.needs_all or len(stuck) == len(stall.awaited) else []

    def _stuck_among(self, waiters: Iterable[Waiter]) -> list[Waiter]:
        return [waiter for waiter in waiters if waiter in self._stuck]

    def _holders(self, request: Request, job_policy: JobPolicy) -> list[Waiter]:
        """The stuck workers that keep a request from every node, or from its quota."""
        if request.membership is not None:
            if group := self._stuck_among([bytes.fromhex(request.membership.group)]):
                return group
        stuck = self._stuck_leases(request.preemption_priority)
        if self._snapshot.quotas_of(job_policy, request):
            charge = least_charge(request.shape, self._snapshot.nodes.values())
            if holders := self._quota_holders(charge, job_policy, stuck):
                return holders
        holders = []
        for node in candidates_for(request, self._snapshot.members):
            for resource_pool in pools_for(request, node):
                here = [each for each in stuck if each.resource_pool is resource_pool]
                short = _left_by(here, resource_pool).lacks(request.shape)
                if short is None:
                    return []
                holders += _workers_holding(short, here)
        if holders and self._may_get_nodes(Demand([RequestDemand(request)])):
            return []
        return holders

    def _group_waits_for(self, group: GroupRecord) -> list[Waiter]:
        spec, demand = group.spec, group_demand(group)
        stuck = [
            each
            for each in self._stuck_leases(spec.preemption_priority)
            if each.resource_pool is each.node.resource_pool
        ]
        if not stuck:
            return []
        nodes = list(self._snapshot.members.values())
        remainders = []
        for node in nodes:
            here = [each for each in stuck if each.node is node]
            remainders.append(
                replace(node, resource_pool=ResourcePool.of(_left_by(here, node.resource_pool)))
            )
        holders: list[Waiter] = []
        for bundles in demand.layouts:
            if why_group_infeasible([bundles], spec.strategy, spec.domain_label, nodes):
                continue
            total = sum_of(bundle.shape for bundle in bundles)
            if of_quota := self._quota_holders(total, spec.job_policy, stuck):
                holders += of_quota
            elif place(bundles, spec.strategy, remainders, spec.domain_label):
                return []
            elif self._may_get_nodes(Demand(groups=[demand])):
                return []
            else:
                for resource, _ in total:
                    holders += _workers_holding(resource, stuck)
        return holders

    def _stuck_leases(self, preemption_priority: int) -> list[LeaseOnNode]:
        """The leases of stuck workers, except those that work of this priority could preempt."""
        return [
            each
            for each in self._stalled_leases
            if each.lease.worker in self._stuck
            and (
                each.lease.request.grace_s is None
                or each.lease.request.priority >= preemption_priority
            )
        ]

    def _quota_holders(
        self, shape: Shape, job_policy: JobPolicy, stuck: list[LeaseOnNode]
    ) -> list[Waiter]:
        quotas = self._snapshot.quotas_of(job_policy)
        if why_over_quota(shape, quotas):  # No holder is to blame for that.
            return []
        for quota in quotas:
            own = [each for each in self._snapshot.leases_under(quota) if each in stuck]
            used = dict(sum_of(each.lease.held for each in own))
            if short := over_quota(shape, quota.limits, used):
                return _workers_holding(short, own)
        return []

    def _may_get_nodes(self, demand: Demand) -> bool:
        expected = forecast(self._snapshot, demand)
        return expected is not None and expected.has_hope


def _left_by(leases: list[LeaseOnNode], resource_pool: ResourcePool) -> ResourceSet:
    """What would be free if only these leases remained."""
    left = resource_pool.total.copy()
    for each in leases:
        left.take(each.lease.held, each.lease.devices)
    return left


def _workers_holding(resource: str, leases: list[LeaseOnNode]) -> list[Waiter]:
    return [each.lease.worker for each in leases if amount_in(each.lease.held, resource)]
