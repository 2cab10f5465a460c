"""Reserves resources for a large request, which smaller ones would otherwise overtake for ever.

A reservation begins when such a request is about to be overtaken: at once if by work of a lower
priority, and after `RESERVE_AFTER_S` if by its equals. The control service asks for the same on
behalf of a placement group, with a `ReserveForGroup`.

A reservation is made only if tasks hold all that is missing. But even a task may never end, or may
be waiting for the very work that is kept out. So a task that outlasts a reservation's time limit is
no longer counted on. If it does end after all, the limit becomes twice as long as that took.
"""

from collections.abc import Callable

from msgspec.structs import replace

from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.scheduler.fair_share import FairShare
from shoal._core.agent.scheduler.queued_request import EntryKey, QueuedRequest
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import LowestGroupPriority, ReserveForGroup
from shoal._core.scheduling.node_view import Reservation, ResourcePool
from shoal._core.scheduling.resources import sum_of

RESERVE_AFTER_S = 1.0

_FIRST_TIME_LIMIT_S = 10.0
_OVER_SHARE_WAIT_S = 5.0  # The least wait of a job that has lately had more than its share.

_Beneficiary = QueuedRequest | ReserveForGroup


class _ReservedPool:
    """A pool that has a reservation, for whom that is, and when its time limit began."""

    def __init__(self, pool: ResourcePool, beneficiary: _Beneficiary, since: float) -> None:
        self.pool = pool
        self.beneficiary = beneficiary
        self.since = since


class Reservations:
    """Makes, reviews and drops the reservations on this node's pools. Each pool has one at most."""

    def __init__(
        self,
        node_pool: ResourcePool,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        fair_share: FairShare,
        clock: Clock,
        *,
        schedule_soon: Callable[[], None],
        resources_changed: Callable[[], None],
    ) -> None:
        self.holds: dict[str, ReserveForGroup] = {}  # By placement group.
        self._node_pool = node_pool
        self._leases = leases
        self._revoker = revoker
        self._fair_share = fair_share
        self._clock = clock
        self._schedule_soon = schedule_soon
        self._resources_changed = resources_changed
        # The entries that wait for a pool of this node, and so might be overtaken there.
        self._waiting: dict[EntryKey, tuple[QueuedRequest, ResourcePool]] = {}
        self._reserved: dict[int, _ReservedPool] = {}  # By the pool's id.
        self._time_limit_s = _FIRST_TIME_LIMIT_S
        self._next_pass_at = 0.0

    def on_reserve_for_group(self, peer: str, message: ReserveForGroup) -> None:
        """A hold without shapes ends the group's last one."""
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
            self._time_limit_s = _FIRST_TIME_LIMIT_S

    def note_waiting(self, entry: QueuedRequest, pool: ResourcePool) -> None:
        if entry.key in self._waiting:
            _, previous_pool = self._waiting[entry.key]
            if previous_pool is not pool:
                self.forget(entry)
        self._waiting[entry.key] = entry, pool

    def forget(self, entry: QueuedRequest) -> None:
        if self._waiting.pop(entry.key, None):
            self._drop_reservations_for(entry)

    def forget_skipped(self, was_skipped: Callable[[QueuedRequest], bool]) -> None:
        """Entries far back in a long queue are noted again when they near its front."""
        for entry, _ in list(self._waiting.values()):
            if was_skipped(entry) and not self._reserved_for(entry):
                del self._waiting[entry.key]

    def reserve_if_starving_another(self, entry: QueuedRequest, pool: ResourcePool) -> bool:
        """Is called before a grant. Returns True if the pool is now reserved for another entry."""
        starved = [
            other
            for other, its_pool in self._waiting.values()
            if its_pool is pool and self._would_starve(other, entry, pool)
        ]
        if not starved:
            return False
        first = min(starved, key=lambda other: (-other.request.priority, other.waiting_since))
        self._reserve(pool, first, _reservation_for(first))
        return True

    def lease_released(self, lease: Lease) -> None:
        if lease.overdue_since is not None:
            took_s = self._clock.now() - lease.overdue_since
            self._time_limit_s = max(self._time_limit_s, 2 * took_s)

    def check(self) -> None:
        pool = self._node_pool
        assert (pool.reservation is not None) == (id(pool) in self._reserved)
        for reserved in self._reserved.values():
            if isinstance(reserved.beneficiary, ReserveForGroup):
                assert reserved.beneficiary.group in self.holds
            else:
                assert reserved.beneficiary.key in self._waiting

    def _would_starve(self, large: QueuedRequest, small: QueuedRequest, pool: ResourcePool) -> bool:
        """Whether `large` deserves a reservation that would keep `small` out of the pool."""
        waited_s = self._clock.now() - large.waiting_since
        priority = large.request.priority
        are_equals = priority == small.request.priority
        if priority <= small.request.priority:
            if waited_s < RESERVE_AFTER_S or small.waiting_since < large.waiting_since:
                return False
        if not pool.free.lacks(large.request.shape) or not _may_replace_reservation(pool, priority):
            return False
        reservation = _reservation_for(large)
        # The children of running tasks get through, but not for ever.
        has_waited_too_long = are_equals and waited_s > self._time_limit_s
        if reservation.admits(small.request, pool.free) and not has_waited_too_long:
            return False
        if (
            not reservation.contested_resource(small.request, pool.free)
            or large.request == small.request
        ):
            return False
        if are_equals and large.job != small.job:
            least_wait_s = max(_OVER_SHARE_WAIT_S, self._fair_share.memory_s())
            is_over_share = self._fair_share.has_had_more(large.job_policy, small.job_policy)
            if is_over_share and waited_s < least_wait_s:
                return False
        return _can_be_met(pool, large)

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
        if now >= reserved.since + self._time_limit_s:
            self._pass_time_limit(reserved, task_leases, now)
        if not _can_be_met(pool, reserved.beneficiary):
            self._drop_reservations_for(reserved.beneficiary)
            return
        assert pool.reservation is not None
        for lease in task_leases:
            if lease.is_open:
                free_without_it = pool.free.copy()
                free_without_it.give(lease.held, lease.devices)
                if not pool.reservation.admits(lease.request, free_without_it):
                    self._revoker.revoke(lease, cause="its resources are reserved")
        deadline = reserved.since + self._time_limit_s
        if not now < self._next_pass_at <= deadline:
            self._next_pass_at = deadline
            self._clock.after(deadline - now, self._schedule_soon)

    def _pass_time_limit(self, reserved: _ReservedPool, leases: list[Lease], now: float) -> None:
        for lease in leases:
            if lease.overdue_since is None and (lease.activated_at or now) <= reserved.since:
                self._leases.note_overdue(lease, reserved.since)
        # If no lease has lasted this long, a stream of child tasks is in the way: keep those out.
        assert reserved.pool.reservation is not None
        reserved.pool.reservation = replace(reserved.pool.reservation, depth=None)
        reserved.since = now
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
