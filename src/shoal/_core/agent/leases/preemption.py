"""Preemption: stops work that has said it may be stopped, to make room for higher priorities.

A task is interrupted, and an actor is asked to exit. Either is killed if it has not ended after its
grace period. The agent does this, so it works even on a task that never lets go of the GIL.
"""

from collections.abc import Callable

from shoal._core.agent.leases.lease import Lease, LeaseState
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.scheduling.node_view import ResourcePool
from shoal._core.scheduling.resources import ResourceSet, Shape


class Preemptor:
    """Chooses which leases to preempt, and preempts them."""

    def __init__(
        self,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        workers: WorkerPool,
        recorder: EventRecorder,
        resources_changed: Callable[[], None],
    ) -> None:
        self._leases = leases
        self._revoker = revoker
        self._workers = workers
        self._recorder = recorder
        self._resources_changed = resources_changed
        # By the pool's id: what is free or about to be, less what this pass has made room for.
        self._unpromised: dict[int, ResourceSet] = {}

    def begin_pass(self) -> None:
        self._unpromised.clear()

    def make_room(self, pool: ResourcePool, shapes: list[Shape], preemption_priority: int) -> bool:
        """Preempts the least that makes room for the shapes. Returns False if nothing would."""
        if not pool.has_preemptible(preemption_priority):
            return False
        holders = [lease for lease in self._leases.in_pool(pool) if lease.held]
        if id(pool) not in self._unpromised:
            stopping = [lease for lease in holders if lease.state is LeaseState.STOPPING]
            self._unpromised[id(pool)] = _after_ending(stopping, pool.free)
        unpromised = self._unpromised[id(pool)]
        victims = [lease for lease in holders if _may_preempt(lease, preemption_priority)]
        if not _after_ending(victims, unpromised).holds_all(shapes):
            return False
        # The highest priorities are spared first, and among equals those that have run longest.
        for lease in sorted(victims, key=lambda lease: (-lease.request.priority, lease.number)):
            others = [victim for victim in victims if victim is not lease]
            if _after_ending(others, unpromised).holds_all(shapes):
                victims = others
        unpromised = _after_ending(victims, unpromised)
        unpromised.take_all(shapes)
        self._unpromised[id(pool)] = unpromised
        for lease in victims:
            self.preempt(lease, f"Work of priority {preemption_priority} needs its resources.")
        return True

    def preempt(self, lease: Lease, cause: str) -> None:
        """`cause` is a sentence for people."""
        grace_s = lease.request.grace_s
        if grace_s is None or lease.state is LeaseState.STOPPING:
            return
        if lease.hosts_actor:
            self._leases.transition(lease, LeaseState.STOPPING, cause="preempted")
            self._workers.preempt_actor(lease.worker, grace_s)
        else:
            self._revoker.revoke(lease, cause="preempted", is_preempted=True)
            self._revoker.interrupt_task(lease, grace_s, cause="preempted")
        if lease.state is not LeaseState.RELEASED:  # Otherwise nothing was running.
            text = (
                f"A worker that runs {lease.describe_work()}, at priority "
                f"{lease.request.priority}, is preempted, with {grace_s:g} s of grace. {cause}"
            )
            self._recorder.record(EventKind.PREEMPTED, text, **lease.event_subjects())
        self._resources_changed()


def _may_preempt(lease: Lease, preemption_priority: int) -> bool:
    allocation = lease.allocation()
    if allocation is None or lease.state is LeaseState.STOPPING:
        return False
    return allocation.yields_to(preemption_priority)


def _after_ending(leases: list[Lease], free: ResourceSet) -> ResourceSet:
    """What would be free if these leases ended too."""
    result = free.copy()
    for lease in leases:
        result.give(lease.held, lease.devices)
    return result
