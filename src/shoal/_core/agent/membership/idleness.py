"""Lets a node leave when it has been idle for long enough. Only its agent can know that for sure.

The autoscaler asks `LeaveIfIdle`. The answer is how long to wait before asking again, or 0 if the
node has begun to drain.
"""

from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.membership.drain import NodeDrain
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import LeaveIfIdle

_POLL_S = 0.02
_WORKERS_EXIT_S = 1.0  # How long idle workers get to exit before the answer is no.
_SHORTEST_WAIT_S = 0.25
_LONGEST_WAIT_FOR_PROCESSES_S = 30.0
_DRAIN_DEADLINE_S = 3600.0  # Nothing runs any more, so the drain ends once the objects are out.


class IdleShutdown:
    """Keeps track of when the node was last busy, and drains it when asked, if it is idle."""

    def __init__(
        self,
        cluster: ClusterView,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        workers: WorkerPool,
        drain: NodeDrain,
        outbox: Outbox,
        clock: Clock,
    ) -> None:
        self.is_retiring_workers = False
        self._cluster = cluster
        self._leases = leases
        self._revoker = revoker
        self._workers = workers
        self._drain = drain
        self._outbox = outbox
        self._clock = clock
        self._is_busy = False
        self._last_busy_at = clock.now()

    def note_change(self) -> None:
        was_busy = self._is_busy
        self._is_busy = self._leases.is_any_in_use or bool(self._cluster.here.bundles)
        if self._is_busy or was_busy:
            self._last_busy_at = self._clock.now()

    def on_leave_if_idle(self, peer: str, message: LeaveIfIdle) -> None:
        self._try_to_leave(peer, message, self._clock.now() + _WORKERS_EXIT_S)

    def _try_to_leave(self, peer: str, question: LeaveIfIdle, deadline: float) -> None:
        self.note_change()
        self.is_retiring_workers = False
        now = self._clock.now()
        may_leave_at = self._last_busy_at + question.idle_s
        if self._is_busy or self._cluster.here.is_cordoned or now < may_leave_at:
            wait_s = max(may_leave_at - now, _SHORTEST_WAIT_S)
        elif self._workers.by_name or self._cluster.has_local_processes:
            self._revoker.revoke_all_parked(cause="the node is about to leave")
            self._workers.retire_idle()
            if now < deadline:
                self.is_retiring_workers = True
                self._clock.after(_POLL_S, self._try_to_leave, peer, question, deadline)
                return
            # What is left is a driver, or a worker that owns objects which others need.
            wait_s = min(max(question.idle_s, _SHORTEST_WAIT_S), _LONGEST_WAIT_FOR_PROCESSES_S)
        else:
            if not question.is_dry_run:
                cause = f"It has been idle for {question.idle_s:g} s, so the autoscaler removes it."
                self._drain.begin(_DRAIN_DEADLINE_S, cause)
            wait_s = 0.0
        self._outbox[peer].append(question.answer(wait_s))
