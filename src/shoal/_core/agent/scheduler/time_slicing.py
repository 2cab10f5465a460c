"""Time slicing: which busy leases end at their next task boundary, because others are waiting.

Without this, a holder with a steady stream of tasks would keep its leases for ever. Revoking one
costs the holder only a round trip. The order of the queue says who gets the resources next, and
that may well be the same holder.
"""

from collections.abc import Callable

from shoal._core.agent.leases.lease import TIME_SLICE_S, Lease, LeaseState
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.scheduler.fair_share import FairShare
from shoal._core.agent.scheduler.queued_request import QueuedRequest
from shoal._core.agent.scheduler.request_queue import RequestQueue
from shoal._core.protocol.machine import Clock
from shoal._core.scheduling.node_view import ResourcePool
from shoal._core.scheduling.resources import CPU, amount_in

_LONGEST_TURN_S = 1.0  # While a larger request of another job waits, whatever their shares.


class TimeSlicer:
    """Revokes task leases in favour of waiting requests, by priority and fair share."""

    def __init__(
        self,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        queue: RequestQueue,
        fair_share: FairShare,
        clock: Clock,
        schedule_soon: Callable[[], None],
    ) -> None:
        self._leases = leases
        self._revoker = revoker
        self._queue = queue
        self._fair_share = fair_share
        self._clock = clock
        self._schedule_soon = schedule_soon
        self._next_pass_at = 0.0

    def make_way_for(self, entry: QueuedRequest, pool: ResourcePool, resource: str) -> None:
        """Weighs a waiting entry against each lease that holds the resource which it lacks."""
        priority = entry.request.priority
        for lease in self._task_leases_holding(pool, resource):
            if lease.queue_key == entry.queue_key or not lease.is_open:
                continue
            if lease.request.priority < priority:
                self._end_turn(lease, at_once=lease.has_begun_a_task or _is_older(lease, entry))
            elif lease.request.priority == priority:
                # Shares do not count what is held within a placement group.
                if lease.job_policy.job == entry.job or entry.request.membership:
                    self._balance_within_job(entry, lease)
                else:
                    self._balance_between_jobs(entry, lease)
            self._revoker.revoke_when_idle(lease)

    def shed_excess_cpu(self, pool: ResourcePool) -> None:
        """A task that stops blocking takes its CPU back at once, so another must give one up."""
        excess = -pool.free.amounts.get(CPU, 0)
        if excess <= 0:
            return
        for lease in self._task_leases_holding(pool, CPU):
            # Child tasks are spared, or their parent would have to ask for a lease for each one.
            if excess > 0 and lease.is_open and not lease.request.depth:
                excess -= amount_in(lease.held, CPU)
                self._revoker.revoke(lease, cause="the CPUs are oversubscribed")

    def _balance_within_job(self, entry: QueuedRequest, lease: Lease) -> None:
        """Evens out the numbers of leases that a job's queues hold."""
        if lease.request.depth > entry.request.depth:
            return
        counts = self._leases.open_counts
        waiting_count = counts.get(entry.queue_key, 0)
        if not waiting_count or counts[lease.queue_key] > waiting_count + 1:
            if rival := self._queue.find(lease.queue_key):
                self._queue.send_to_back(rival)
            self._end_turn(lease, at_once=False)

    def _balance_between_jobs(self, entry: QueuedRequest, lease: Lease) -> None:
        waiting_share, holding_share = self._fair_share.compare(entry.lease_request, lease)
        age_s = self._clock.now() - (lease.activated_at or 0.0)
        is_larger = any(
            amount > amount_in(lease.held, name) > 0 for name, amount in entry.request.shape
        )
        has_had_long_turn = age_s >= _LONGEST_TURN_S and is_larger and not entry.is_copy
        if waiting_share < holding_share or has_had_long_turn:
            holds_nothing = not waiting_share.current
            at_once = holds_nothing and lease.has_begun_a_task and _is_older(lease, entry)
            self._end_turn(lease, at_once=at_once)
        else:
            self._schedule_in(age_s / 4)  # Shares drift, but slowly where tasks are long.

    def _end_turn(self, lease: Lease, *, at_once: bool) -> None:
        if at_once:
            self._revoker.revoke(lease, cause="waiting work goes first")
        else:
            self._revoker.revoke_if_slice_used(lease)
            self._schedule_in(0.0)

    def _schedule_in(self, delay_s: float) -> None:
        now = self._clock.now()
        delay_s = max(delay_s, TIME_SLICE_S / 4)
        if not now < self._next_pass_at <= now + delay_s:
            self._next_pass_at = now + delay_s
            self._clock.after(delay_s, self._schedule_soon)

    def _task_leases_holding(self, pool: ResourcePool, resource: str) -> list[Lease]:
        return [
            lease
            for lease in self._leases.in_pool(pool)
            if lease.state is not LeaseState.STARTING
            and not lease.is_actor
            and amount_in(lease.held, resource)
        ]


def _is_older(lease: Lease, entry: QueuedRequest) -> bool:
    """A newer lease has been weighed against the entry already, and must get to run a task."""
    return (lease.activated_at or 0.0) < entry.waiting_since
