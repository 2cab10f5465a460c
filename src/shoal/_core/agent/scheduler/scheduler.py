"""Decides what becomes of each waiting lease request: grant it here, spill it, or let it wait.

The scheduler makes a pass over the queue whenever this node's resources, or its view of the other
nodes, change. For each request in turn it asks `choose` for the best node. If that is this node,
`_try_to_grant` has the lease granted. If it is another, the request is spilled there; should that
node turn out to be full, the request waits in its queue instead. If no node has room, `_make_room`
preempts, ends the time slices of others, or has resources reserved.

The cost of a pass follows the number of distinct bottlenecks, not that of tasks or requests.
"""

import itertools
import math
from collections.abc import Callable

from shoal._core.agent.leases.granting import LeaseGranter
from shoal._core.agent.leases.lease import TIME_SLICE_S
from shoal._core.agent.leases.preemption import Preemptor
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.fair_share import FairShare
from shoal._core.agent.scheduler.queued_request import QueuedRequest
from shoal._core.agent.scheduler.quota_client import QuotaClient
from shoal._core.agent.scheduler.request_copies import RequestCopies
from shoal._core.agent.scheduler.request_manager import RequestManager
from shoal._core.agent.scheduler.request_queue import RequestQueue
from shoal._core.agent.scheduler.reservations import Reservations
from shoal._core.agent.scheduler.time_slicing import TimeSlicer
from shoal._core.agent.scheduler.worker_limit import WorkerLimit
from shoal._core.protocol.machine import Clock, Debounce
from shoal._core.scheduling.fit import Fit, can_ever_run, pool_for, pools_for
from shoal._core.scheduling.labels import failed_constraint
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.placement import NodeChoice, affinity_obstacle, candidates_for, choose
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import Devices, Shape
from shoal.exceptions import ActorUnschedulableError, RayError, TaskUnschedulableError

_NEW_NODE_DELAY_S = 0.5  # For so long, a node that has just joined may be missing from the view.


class Scheduler:
    """Makes passes over the queue. The methods that return a bool say whether there was progress.

    After progress the same request is tried again, before any that is behind it.
    """

    def __init__(
        self,
        *,
        cluster: ClusterView,
        queue: RequestQueue,
        requests: RequestManager,
        copies: RequestCopies,
        leases: LeaseTable,
        granter: LeaseGranter,
        revoker: LeaseRevoker,
        fair_share: FairShare,
        time_slicer: TimeSlicer,
        preemptor: Preemptor,
        reservations: Reservations,
        quotas: QuotaClient,
        worker_limit: WorkerLimit,
        clock: Clock,
        schedule_soon: Callable[[], None],
        requests_left_waiting: Callable[[], None],
    ) -> None:
        self.spills_back = True  # Only simulations switch it off, to show what it is worth.
        self._cluster = cluster
        self._here = cluster.here
        self._queue = queue
        self._requests = requests
        self._copies = copies
        self._leases = leases
        self._granter = granter
        self._revoker = revoker
        self._fair_share = fair_share
        self._time_slicer = time_slicer
        self._preemptor = preemptor
        self._reservations = reservations
        self._quotas = quotas
        self._worker_limit = worker_limit
        self._clock = clock
        self._requests_left_waiting = requests_left_waiting
        self._schedule_later = Debounce(clock, schedule_soon, TIME_SLICE_S / 2)
        # As in `NodeView`, but by this node's own clock.
        self._waiting_accounts: dict[str, float] = {}
        self._choice_numbers = itertools.count()
        # Kept from others, until the pass ends, for requests that await an answer about quota.
        self._set_aside: list[tuple[ResourcePool, Shape, Devices]] = []

    def run_pass(self) -> None:
        waiting_before = self._waiting_accounts
        self._waiting_accounts = {}
        self._preemptor.begin_pass()
        self._worker_limit.begin_pass()
        self._reservations.begin_pass()
        for hold in self._reservations.holds.values():
            self._preemptor.make_room(
                self._here.resource_pool, hold.shapes, hold.preemption_priority
            )

        self._queue.serve_in_order(self._serve, self._fair_share)

        self._reservations.forget_skipped(self._queue.was_skipped)
        self._quotas.forget_skipped(self._queue.was_skipped)
        while self._set_aside:
            pool, shape, devices = self._set_aside.pop()
            pool.free.give(shape, devices)
        self._time_slicer.shed_excess_cpu(self._here.resource_pool)
        self._quotas.end_pass()
        if self._quotas.is_reclaiming:
            self._schedule_later()

        for agent in self._requests.take_recent_spillers():
            self._cluster.report(agent)  # Its view of this node may have been wrong.
        if self._queue.entries:
            self._requests_left_waiting()
        if self._waiting_accounts != waiting_before:
            offset = self._clock.date() - self._clock.now()
            waiting = {name: since + offset for name, since in self._waiting_accounts.items()}
            self._here.waiting_accounts = waiting
            self._cluster.report_soon()
        if self._here.waiting != len(self._queue.entries):
            self._cluster.report_soon()

    def _serve(self, entry: QueuedRequest) -> bool:
        request = entry.request
        nodes = self._cluster.nodes
        if not self._may_spill(entry):
            nodes = {self._here.node_id: self._here}
        elif obstacle := affinity_obstacle(request, nodes):
            return self._refuse_when_sure(entry, obstacle)
        if self._quotas.is_refused(entry):
            self._reservations.forget(entry)
            self._copies.withdraw(entry)
            self._queue.note_no_quota(entry, self._quotas.of(entry))
            return False

        prefer_local = entry.lease_request.prefer_local
        choice = choose(request, self._here, nodes, prefer_local, next(self._choice_numbers))
        if choice is None or choice.verdict.fit is not Fit.NOW:
            self._queue.note_no_room(entry, choice)
            lease_count = len(self._leases)
            # If a lease is released on the way, its resources must not go to those behind.
            return self._make_room(entry, choice) or len(self._leases) < lease_count
        if choice.node is self._here:
            return self._try_to_grant(entry, choice)
        self._cluster.assume_placed(request, choice.node, choice.verdict.bundle)
        self._spill(entry, choice.node, count=1)
        return True

    def _try_to_grant(self, entry: QueuedRequest, choice: NodeChoice) -> bool:
        """Has one lease granted on this node, which has room, if nothing else is in the way."""
        shape = entry.request.shape
        pool = pool_for(entry.request, self._here, choice.verdict.bundle)
        if self._reservations.reserve_if_starving_another(entry, pool):
            return True
        if self._revoker.revoke_parked_in_the_way(pool, shape):
            return True
        if not self._worker_limit.admits(entry, pool):
            return self._wait_for_worker(entry)
        if not self._quotas.take(entry):
            devices = pool.free.devices_for(shape)
            pool.free.take(shape, devices)
            self._set_aside.append((pool, shape, devices))
            self._queue.note_no_quota(entry, self._quotas.of(entry))
            return False
        self._granter.grant_lease(
            entry.lease_request,
            pool,
            is_second_choice=self._is_second_choice(entry.request, choice),
            is_extra=entry.is_copy,
            counts_against_quota=bool(self._quotas.of(entry)),
        )
        self._requests.note_served(entry, 1)
        return True

    def _make_room(self, entry: QueuedRequest, choice: NodeChoice | None) -> bool:
        """No node has room for the entry. The choice, if any, is a node where tasks will end."""
        if not self._quotas.is_worth_making_room_for(entry):
            self._queue.note_no_quota(entry, self._quotas.of(entry))
            return False
        self._note_waiting_account(entry, choice)
        count = entry.lease_request.count
        may_spill = self._may_spill(entry)
        covered = 0 if entry.is_copy else self._preempt_here(entry)
        if may_spill and covered < count and (node := self._node_to_preempt_on(entry)):
            self._cluster.assume_preempted(entry.request, node)
            self._spill(entry, node, count=1)
            return True
        if choice is not None and choice.node is self._here:
            pool = pool_for(entry.request, self._here, choice.verdict.bundle)
            self._time_slicer.make_way_for(entry, pool, choice.verdict.detail)
            # A command may wait for hours, so it keeps its place on every node that it could use.
            if not covered and (entry.request.is_command or not entry.is_copy):
                self._reservations.note_waiting(entry, pool)
        elif choice is not None and not covered:
            self._spill(entry, choice.node, count)
            return True
        has_neighbours = len(self._cluster.nodes) > 1
        if may_spill and has_neighbours and self._fair_share.is_contested(entry.lease_request):
            self._copies.send(entry)
        return False

    def _note_waiting_account(self, entry: QueuedRequest, choice: NodeChoice | None) -> None:
        since = math.inf if choice is None else entry.waiting_since
        known = self._waiting_accounts.get(entry.account)
        if (known is None or since < known) and entry.request.membership is None:
            if can_ever_run(entry.request, self._here):
                self._waiting_accounts[entry.account] = since

    def _wait_for_worker(self, entry: QueuedRequest) -> bool:
        if self._worker_limit.free_a_worker(entry):
            return True
        if self._worker_limit.may_wait(entry):
            return False
        self._requests.refuse(entry, _unschedulable(entry.request, self._worker_limit.problem))
        return True

    def _preempt_here(self, entry: QueuedRequest) -> int:
        """Returns for how many of the entry's leases room is being made."""
        request = entry.request
        pools = _pools_to_preempt_in(request, self._here)
        if not pools:
            return 0
        if not any(node is self._here for node in candidates_for(request, self._cluster.nodes)):
            return 0
        # A quota is granted for one lease at a time.
        most = 1 if self._quotas.of(entry) else entry.lease_request.count
        covered = 0
        for pool in pools:
            while covered < most:
                if not self._preemptor.make_room(
                    pool, [request.shape], request.preemption_priority
                ):
                    break
                covered += 1
                self._reservations.note_waiting(entry, pool)
        return covered

    def _node_to_preempt_on(self, entry: QueuedRequest) -> NodeView | None:
        """Another node on which preemption would make room for the entry."""
        for node in candidates_for(entry.request, self._cluster.nodes):
            if node is self._here or not _pools_to_preempt_in(entry.request, node):
                continue
            # Two nodes whose victims are promised to others must not pass it back and forth.
            has_just_come = self._clock.now() < entry.waiting_since + TIME_SLICE_S
            if entry.lease_request.prefer_local and has_just_come:
                self._schedule_later()
                return None
            return node
        return None

    def _refuse_when_sure(self, entry: QueuedRequest, obstacle: str) -> bool:
        affinity = entry.request.affinity
        assert affinity is not None
        is_known = affinity.node_id in self._cluster.nodes
        if is_known or self._clock.now() > entry.waiting_since + _NEW_NODE_DELAY_S:
            self._requests.refuse(entry, _unschedulable(entry.request, obstacle))
            return True
        self._schedule_later()
        return False

    def _may_spill(self, entry: QueuedRequest) -> bool:
        return not entry.is_copy and (self.spills_back or not entry.lease_request.prefer_local)

    def _spill(self, entry: QueuedRequest, node: NodeView, count: int) -> None:
        self._cluster.note_spill()
        self._requests.spill(entry, node.address, count)

    def _is_second_choice(self, request: Request, choice: NodeChoice) -> bool:
        return bool(
            choice.fallback
            or (request.affinity is not None and request.affinity.node_id != self._here.node_id)
            or failed_constraint(request.preferred, self._here.labels)
        )


def _pools_to_preempt_in(request: Request, node: NodeView) -> list[ResourcePool]:
    """The pools of a node in which preemption would make room for the request."""
    if (
        not node.resource_pool.allocations and request.membership is None
    ):  # The usual case, ruled out quickly.
        return []
    pools = []
    for pool in pools_for(request, node):
        if not pool.has_preemptible(request.preemption_priority):
            continue
        available = pool.free_after_preemption(request.preemption_priority)
        if available.lacks(request.shape):
            continue
        if pool.reservation is None or pool.reservation.admits(request, available):
            pools.append(pool)
    return pools


def _unschedulable(request: Request, why: str) -> RayError:
    if request.for_actor:
        return ActorUnschedulableError(f"The actor is not schedulable: {why}.")
    return TaskUnschedulableError(f"The task is not schedulable: {why}.")
