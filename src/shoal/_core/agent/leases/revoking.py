"""The ways in which an agent ends a lease, from the gentlest to the harshest.

Revoking a task lease cuts its worker's gate, after which no more of its tasks can begin. The lease
is released when the last task that did begin has finished. The agent hears of that from the holder
or from the worker, whichever speaks first, so it never has to wait for a holder. An actor's lease
lasts as long as its process.
"""

from shoal._core.agent.leases.lease import TIME_SLICE_S, Lease, LeaseState
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.workers.handle import WorkerHandle, WorkerPhase
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    ExitReason,
    InterruptTask,
    LeaseRefused,
    NotifyWhenIdle,
    TasksRecalled,
    WorkerExit,
    WorkerExited,
)
from shoal._core.scheduling.node_view import ResourcePool
from shoal._core.scheduling.resources import GPU, Shape, amount_in

_ORPHAN_GRACE_S = 1.0  # For a task whose owner has died to end by itself.
_IDLE_REPLY_S = 0.2  # For a worker to report that it is idle, before it is killed.
_LONGEST_UNUSED_S = 5.0


class LeaseRevoker:
    """Ends leases: for other machines, and when a holder or a worker has died."""

    def __init__(
        self, leases: LeaseTable, workers: WorkerPool, outbox: Outbox, clock: Clock
    ) -> None:
        self._leases = leases
        self._workers = workers
        self._outbox = outbox
        self._clock = clock
        self._unused_grace_s: dict[str, float] = {}  # How long each holder may take to begin.

    def revoke(
        self, lease: Lease, *, cause: str, error: bytes = b"", is_preempted: bool = False
    ) -> None:
        """Ends a task lease once its running task has finished, or any lease that is starting.

        Given an error, the holder fails the running task with it. A lease may be revoked again, to
        add an error or to release it.
        """
        if lease.state is LeaseState.RELEASED:
            return
        if lease.state is LeaseState.STARTING:
            if error or not lease.is_extra:
                self._outbox[lease.holder].append(LeaseRefused(lease.queue, error))
            self._leases.transition(lease, LeaseState.RELEASED, cause=cause)
            return
        if lease.is_open or error or is_preempted:
            self._leases.cut_gate(lease)
            if lease.is_open:
                self._leases.transition(lease, LeaseState.REVOKED, cause=cause)
            self._announce_revocation(lease, error, is_preempted)
        if not lease.is_running_a_task:
            self._leases.transition(lease, LeaseState.RELEASED, cause=cause)

    def revoke_when_idle(self, lease: Lease) -> None:
        """Has the worker report when it has nothing to do, at which point the lease is revoked."""
        if lease.state in (LeaseState.ACTIVE, LeaseState.PARKED) and not lease.is_watched:
            self._leases.note_watched(lease)
            ticket = max(lease.first_ticket, lease.worker.gate.peek())
            self._outbox[lease.worker.address].append(NotifyWhenIdle(ticket))

    def revoke_if_slice_used(self, lease: Lease) -> None:
        """Revokes a lease if it has had its time slice, or has lain unused for too long."""
        if lease.activated_at is None:
            return
        age_s = self._clock.now() - lease.activated_at
        if lease.has_begun_a_task:
            self._unused_grace_s.pop(lease.holder, None)
            if age_s >= TIME_SLICE_S:
                self.revoke(lease, cause="it has had its time slice")
            return
        grace_s = self._unused_grace_s.get(lease.holder, 2 * TIME_SLICE_S)
        if age_s >= grace_s:
            # A distant or busy holder gets longer each time, or it might never start a task.
            self._unused_grace_s[lease.holder] = min(2 * grace_s, _LONGEST_UNUSED_S)
            self.revoke(lease, cause="it was never used")

    def revoke_all_but_actors(self, *, cause: str) -> None:
        """Actors that are still starting are not spared: they can be placed again at no cost."""
        for lease in self._leases:
            if not lease.hosts_actor:
                self.revoke(lease, cause=cause)

    def revoke_all_parked(self, *, cause: str) -> None:
        for lease in list(self._leases.parked.values()):
            self.revoke(lease, cause=cause)

    def revoke_parked_in_the_way(self, pool: ResourcePool, shape: Shape) -> bool:
        """Revokes one parked lease whose resources the shape needs. Returns False if there is none.

        A parked lease shows as free, yet its holder may start a task on it at any moment. So this
        must be called until it returns False, before the resources are given to anyone else.
        """
        parked = [lease for lease in self._leases.parked.values() if lease.pool is pool]
        if not parked:
            return False
        unclaimed = pool.free.copy()
        for lease in parked:
            unclaimed.take(lease.request.shape, lease.devices)
        if amount_in(shape, GPU) and any(lease.devices for lease in parked):
            scarce: str | None = GPU  # The shape might be given the very same device.
        else:
            scarce = unclaimed.lacks(shape)
        for lease in parked:
            if scarce and amount_in(lease.request.shape, scarce):
                self.revoke(lease, cause="other work needs its resources")
                return True
        return False

    def interrupt_task(
        self, lease: Lease, grace_s: float, *, cause: str, error: bytes = b""
    ) -> None:
        """Interrupts the task of a revoked lease, and kills its worker if the task goes on."""
        if lease.state is LeaseState.REVOKED:
            self._leases.transition(lease, LeaseState.STOPPING, cause=cause)
            self._outbox[lease.worker.address].append(InterruptTask(lease.last_begun, error))
            self._clock.after(grace_s, self._kill_worker, lease, ExitReason.INTERRUPT_IGNORED)

    def kill(self, lease: Lease, reason: ExitReason, error: bytes = b"") -> None:
        """Kills what runs under a lease. Given an error, that work fails and is not retried."""
        if not lease.hosts_actor:
            self.revoke(lease, cause=reason.name, error=error)
        if lease.is_actor:
            self._kill_worker(lease, reason, error)
            return
        if lease.state is LeaseState.REVOKED:
            self._leases.transition(lease, LeaseState.STOPPING, cause=reason.name)
        # Not at once: its last task may just have ended, and an idle worker may own objects.
        self._clock.after(_IDLE_REPLY_S, self._kill_worker, lease, reason, error)

    def worker_exited(self, worker: WorkerHandle, exit: WorkerExit) -> None:
        lease = self._leases.of_worker(worker)
        if lease is None:
            return
        cause = "its worker has exited"
        if lease.hosts_supervisor:  # Its holder first learns which of its runs never began.
            self.revoke(lease, cause=cause)
        if lease.hosts_actor or lease.hosts_supervisor:
            self._outbox[lease.holder].append(WorkerExited(worker.address, exit))
        if lease.state is LeaseState.STARTING:
            self.revoke(lease, cause=cause, error=exit.error)
        elif not lease.is_actor:  # An owner notices that the worker is gone, and asks why.
            self.revoke(lease, cause=cause)
        if lease.state is not LeaseState.RELEASED:
            self._leases.transition(lease, LeaseState.RELEASED, cause=cause)

    def peer_lost(self, peer: str) -> None:
        self._unused_grace_s.pop(peer, None)
        for lease in self._leases:
            if lease.holder != peer:
                continue
            if lease.is_actor:
                self._workers.kill(lease.worker)
            else:  # The worker interrupts its task, and so may live on with the objects it owns.
                self.revoke(lease, cause="its holder has died")
                self._clock.after(_ORPHAN_GRACE_S, self._end_orphaned_task, lease)

    def _announce_revocation(self, lease: Lease, error: bytes, is_preempted: bool) -> None:
        notice = TasksRecalled(
            lease=lease.number,
            begun=lease.last_begun,
            next_ticket=0,
            error=error if lease.is_running_a_task else b"",
            is_preempted=is_preempted,
        )
        self._outbox[lease.holder].append(notice)
        if lease.is_running_a_task and not lease.worker.is_leaving:
            self._outbox[lease.worker.address].append(NotifyWhenIdle(lease.last_begun))

    def _kill_worker(self, lease: Lease, reason: ExitReason, error: bytes = b"") -> None:
        if lease.state is not LeaseState.RELEASED:
            self._workers.kill(lease.worker, reason, error)

    def _end_orphaned_task(self, lease: Lease) -> None:
        worker = lease.worker
        if lease.state is not LeaseState.RELEASED and worker.phase is not WorkerPhase.EXITING:
            self._workers.retire(worker, interrupts=True, reason=ExitReason.OWNER_DIED)
