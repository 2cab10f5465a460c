"""Reserves resources for a large request, which smaller ones would otherwise overtake for ever.

A reservation begins when such a request is about to be overtaken: at once if by work of a lower
priority, and after `RESERVE_AFTER_S` if by its equals. The control service asks for the same on
behalf of a placement group, with a `ReserveForGroup`.

A reservation is made only if tasks and commands hold all that is missing. But a task may never end,
or may be waiting for the very work that is kept out. So one without a `timeout_s` that outlasts the
reservation's *patience* is no longer counted on. If it does end after all, the patience becomes
twice as long as that took. A command is counted on for as long as it runs, and the work that it may
be waiting for is let through.

Where time limits say by when there will be room, work that ends before then is *backfilled*.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.endings import Endings
from shoal._core.agent.scheduler.fair_share import FairShare
from shoal._core.agent.scheduler.queued_request import EntryKey, QueuedRequest
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import BundleTerms, LowestGroupPriority, ReserveForGroup
from shoal._core.scheduling.node_view import Ending, Reservation, ResourcePool
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import Shape, amount_in, sum_of
from shoal._core.scheduling.start_estimate import keep_earlier, time_of_room

RESERVE_AFTER_S = 1.0

_FIRST_PATIENCE_S = 10.0
_TICK_S = 0.01
_OVER_SHARE_WAIT_S = 5.0  # The least wait of a job that has lately had more than its share.

_Beneficiary = QueuedRequest | ReserveForGroup


class _ReservedPool:
    """A pool that has a reservation, for whom that is, and since when its patience runs."""

    def __init__(self, pool: ResourcePool, beneficiary: _Beneficiary, since: float) -> None:
        self.pool = pool
        self.beneficiary = beneficiary
        self.since = since
        self.has_lost_patience = False


class _Claimant(NamedTuple):
    """Work that is about to be given resources: a lease, or the bundles of a group."""

    request: Request
    job_policy: JobPolicy
    waiting_since: float


class Reservations:
    """Makes, reviews and drops the reservations on this node's pools. Each pool has one at most."""

    def __init__(
        self,
        cluster: ClusterView,
        endings: Endings,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        fair_share: FairShare,
        clock: Clock,
        *,
        schedule_soon: Callable[[], None],
        resources_changed: Callable[[], None],
    ) -> None:
        self.holds: dict[str, ReserveForGroup] = {}  # By placement group.
        self._cluster = cluster
        self._node_pool = cluster.here.resource_pool
        self._endings = endings
        self._leases = leases
        self._revoker = revoker
        self._fair_share = fair_share
        self._clock = clock
        self._schedule_soon = schedule_soon
        self._resources_changed = resources_changed
        # The entries that wait for a pool of this node, and so might be overtaken there.
        self._waiting: dict[EntryKey, tuple[QueuedRequest, ResourcePool]] = {}
        self._reserved: dict[int, _ReservedPool] = {}  # By the pool's id.
        self._patience_s = _FIRST_PATIENCE_S
        self._last_ended_at: dict[str, float] = {}  # Of the last reservation, by account.
        self._next_pass_at = 0.0

    def on_reserve_for_group(self, peer: str, message: ReserveForGroup) -> None:
        """A hold without shapes ends the group's last one."""
        known = self.holds.get(message.group)
        if known is not None and known.shapes == message.shapes:
            known.starts_by = message.starts_by
            self._schedule_soon()
            return
        self._end_hold(message.group)
        if message.shapes:
            self.holds[message.group] = message
        self._schedule_soon()

    def on_lowest_group_priority(self, peer: str, message: LowestGroupPriority) -> None:
        self._fair_share.lowest_group_priority = message.priority
        self._schedule_soon()

    def peer_restarted(self, peer: str) -> None:
        """The control service has forgotten what it asked for."""
        self._fair_share.lowest_group_priority = 0
        for group in list(self.holds):
            self._end_hold(group)
            self._schedule_soon()

    def begin_pass(self) -> None:
        for reserved in list(self._reserved.values()):
            self._review(reserved)
        pool = self._node_pool
        for hold in self.holds.values():
            if _may_replace_reservation(pool, hold.priority) and _can_be_met(pool, hold):
                shape = sum_of(hold.shapes)
                reservation = Reservation(shape, hold.priority, depth=0, group=hold.group)
                self._reserve(pool, hold, reservation)
        if not self._waiting and not self.holds:
            self._patience_s = _FIRST_PATIENCE_S

    def note_waiting(self, entry: QueuedRequest, pool: ResourcePool) -> None:
        if entry.key in self._waiting:
            _, previous_pool = self._waiting[entry.key]
            if previous_pool is not pool:
                self.forget(entry)
        self._waiting[entry.key] = entry, pool

    def forget(self, entry: QueuedRequest) -> None:
        if self._waiting.pop(entry.key, None):
            if self._reserved_for(entry):
                self._last_ended_at[entry.account] = self._clock.now()
            self._drop_reservations_for(entry)

    def forget_skipped(self, was_skipped: Callable[[QueuedRequest], bool]) -> None:
        """Entries far back in a long queue are noted again when they near its front."""
        for entry, _ in list(self._waiting.values()):
            if was_skipped(entry) and not self._reserved_for(entry):
                del self._waiting[entry.key]

    def reserve_if_starving_another(self, entry: QueuedRequest, pool: ResourcePool) -> bool:
        """Is called before a grant. Returns True if the pool is now reserved for another entry."""
        if not self._waiting:
            return False
        claimant = _Claimant(entry.request, entry.job_policy, entry.waiting_since)
        return self._reserve_against(claimant, pool)

    def reserve_if_group_starves_another(self, terms: BundleTerms, shape: Shape) -> bool:
        """The same, before a group's bundles are prepared. The shape is their sum."""
        request = Request(shape, priority=terms.priority, is_command=terms.is_command)
        claimant = _Claimant(request, terms.job_policy, self._clock.now() - terms.waited_s)
        return self._reserve_against(claimant, self._node_pool)

    def lease_released(self, lease: Lease) -> None:
        if lease.overdue_since is not None:
            took_s = self._clock.now() - lease.overdue_since
            self._patience_s = max(self._patience_s, 2 * took_s)

    def check(self) -> None:
        pool = self._node_pool
        assert (pool.reservation is not None) == (id(pool) in self._reserved)
        for reserved in self._reserved.values():
            if isinstance(reserved.beneficiary, ReserveForGroup):
                assert reserved.beneficiary.group in self.holds
            else:
                assert reserved.beneficiary.key in self._waiting

    def _reserve_against(self, claimant: _Claimant, pool: ResourcePool) -> bool:
        starved = [
            other
            for other, its_pool in self._waiting.values()
            if its_pool is pool and self._would_starve(other, claimant, pool)
        ]
        if not starved:
            return False
        first = min(starved, key=lambda other: (-other.request.priority, other.waiting_since))
        self._reserve(pool, first, _reservation_for(first))
        return True

    def _would_starve(self, large: QueuedRequest, small: _Claimant, pool: ResourcePool) -> bool:
        """Whether `large` deserves a reservation that would keep `small` out of the pool."""
        priority = large.request.priority
        if not pool.free.lacks(large.request.shape) or not _may_replace_reservation(pool, priority):
            return False
        if priority <= small.request.priority and not self._has_waited_enough(large, small):
            return False
        reservation = _reservation_for(large)
        # The children of running tasks get through, but not for ever.
        has_waited_too_long = (
            priority == small.request.priority
            and self._clock.now() - large.waiting_since > self._patience_s
        )
        if reservation.admits(small.request, pool.free) and not has_waited_too_long:
            return False
        if (
            not reservation.contested_resource(small.request, pool.free)
            or large.request == small.request
        ):
            return False
        return _can_be_met(pool, large)

    def _has_waited_enough(self, large: QueuedRequest, small: _Claimant) -> bool:
        """Whether `large` goes before work of its own priority."""
        now = self._clock.now()
        since = large.waiting_since
        if large.account == small.job_policy.account:
            if small.waiting_since < since:
                return False
            if large.request.is_command and small.request.is_command:
                return True
        else:  # An account with many old requests must not have one reservation after another.
            since = max(since, self._last_ended_at.get(large.account, since))
        if large.job != small.job_policy.job:
            if self._fair_share.has_had_more(large.job_policy, small.job_policy):
                return now - since >= max(_OVER_SHARE_WAIT_S, self._fair_share.memory_s())
        return large.request.is_command or now - large.waiting_since >= RESERVE_AFTER_S

    def _reserve(
        self, pool: ResourcePool, beneficiary: _Beneficiary, reservation: Reservation
    ) -> None:
        reserved = self._reserved[id(pool)] = _ReservedPool(pool, beneficiary, self._clock.now())
        pool.reservation = reservation
        self._review(reserved)
        self._resources_changed()

    def _review(self, reserved: _ReservedPool) -> None:
        """Drops a reservation that cannot be met, or else revokes the leases in its way."""
        pool = reserved.pool
        now = self._clock.now()
        task_leases = [lease for lease in self._leases.in_pool(pool) if not lease.is_actor]
        if now >= reserved.since + self._patience_s:
            self._lose_patience(reserved, task_leases, now)
        if not _can_be_met(pool, reserved.beneficiary):
            self._drop_reservations_for(reserved.beneficiary)
            return
        reservation = self._bring_up_to_date(reserved)
        next_review_s = reserved.since + self._patience_s - now
        for lease in task_leases:
            if not lease.is_open:
                continue
            free_without_it = pool.free.copy()
            free_without_it.give(lease.held, lease.devices)
            limit_s = lease.request.time_limit_s
            if not reservation.admits(lease.request, free_without_it):
                self._revoker.revoke(lease, cause="its resources are reserved")
            elif limit_s is not None and limit_s <= reservation.backfill_s:
                # From then on, its next task might end too late.
                next_review_s = min(next_review_s, reservation.backfill_s - limit_s + _TICK_S)
        if not now < self._next_pass_at <= now + next_review_s + _TICK_S:
            self._next_pass_at = now + next_review_s
            self._clock.after(next_review_s, self._schedule_soon)

    def _bring_up_to_date(self, reserved: _ReservedPool) -> Reservation:
        """Works out what the reservation waits for, and by when it will be met."""
        pool, beneficiary, date = reserved.pool, reserved.beneficiary, self._clock.date()
        old = pool.reservation
        assert old is not None
        endings = self._endings.in_pool(pool)
        if isinstance(beneficiary, ReserveForGroup):
            starts_by = beneficiary.starts_by
        else:
            room_at = time_of_room([old.shape], pool.free, endings)
            starts_by = keep_earlier(old.starts_by, room_at, date)
        own = [each for each in endings if any(amount_in(each.held, name) for name, _ in old.shape)]
        # Two reservations must not each keep out the work for which the other's commands wait.
        elsewhere: list[Ending] = []
        for node in self._cluster.nodes.values():
            theirs = node.resource_pool.reservation
            if theirs is not None and node is not self._cluster.here:
                is_same_group = bool(old.group) and theirs.group == old.group
                (own if is_same_group else elsewhere).extend(node.endings_in_the_way(theirs.shape))
        waits_for = {each.command_of for each in own + elsewhere if each.command_of}
        may_wait_for_ever = starts_by is None and any(each.is_unlimited_command for each in own)
        new = replace(
            old,
            waits_for=tuple(sorted(waits_for)),
            yields_to_equals=reserved.has_lost_patience and may_wait_for_ever,
            starts_by=starts_by,
        )
        if new != old:
            self._resources_changed()
        pool.reservation = new.at(date)
        return pool.reservation

    def _lose_patience(self, reserved: _ReservedPool, leases: list[Lease], now: float) -> None:
        lasting = [lease for lease in leases if (lease.activated_at or now) <= reserved.since]
        for lease in lasting:
            if lease.overdue_since is None and not lease.is_sure_to_end:
                self._leases.note_overdue(lease, reserved.since)
        # A stream of child tasks may be in the way, so those are kept out, unless a task that is
        # still counted on may need them.
        has_parents = any(
            lease.is_sure_to_end and not lease.request.is_command for lease in lasting
        )
        assert reserved.pool.reservation is not None
        if not has_parents:
            reserved.pool.reservation = replace(reserved.pool.reservation, depth=None)
        reserved.since = now
        reserved.has_lost_patience = True
        self._resources_changed()

    def _end_hold(self, group: str) -> None:
        if group in self.holds:
            self._drop_reservations_for(self.holds.pop(group))

    def _reserved_for(self, beneficiary: _Beneficiary) -> list[_ReservedPool]:
        return [each for each in self._reserved.values() if each.beneficiary is beneficiary]

    def _drop_reservations_for(self, beneficiary: _Beneficiary) -> None:
        for reserved in self._reserved_for(beneficiary):
            del self._reserved[id(reserved.pool)]
            reserved.pool.reservation = None
            self._resources_changed()


def _reservation_for(entry: QueuedRequest) -> Reservation:
    request = entry.request
    return Reservation(request.shape, request.priority, request.depth, request)


def _may_replace_reservation(pool: ResourcePool, priority: int) -> bool:
    return pool.reservation is None or pool.reservation.priority < priority


def _can_be_met(pool: ResourcePool, beneficiary: _Beneficiary) -> bool:
    """Whether waiting and preempting can be expected to free enough."""
    if isinstance(beneficiary, ReserveForGroup):
        return pool.expected_free(beneficiary.preemption_priority).holds_all(beneficiary.shapes)
    request = beneficiary.request
    return not pool.expected_free(request.preemption_priority).lacks(request.shape)
