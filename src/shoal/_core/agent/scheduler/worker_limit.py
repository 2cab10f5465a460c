"""What becomes of work that has its resources, on a node that can start no more workers.

The limit is the number of workers that the agent has file descriptors for, or fewer for a while
after a start has failed. The work waits in the queue, while spare workers are retired and busy ones
are shared. If no running task is left that could free a worker, the wait might never end, so after
`PATIENCE_S` the work fails.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from shoal._core.agent.leases.granting import LeaseGranter
from shoal._core.agent.leases.lease import Lease, LeaseState
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.scheduler.queued_request import QueuedRequest
from shoal._core.agent.workers.handle import WorkerHandle
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import Output
from shoal._core.scheduling.node_view import ResourcePool

PATIENCE_S = 10.0

_RETRY_S = 0.1
_RAISE_CAP_AFTER_S = 0.5
_WARN_EVERY_S = 60.0


class WorkerCap(NamedTuple):
    """How many workers a node may have at once."""

    max_workers: int
    limit: str  # The system limit that it follows from, in words for the user.


NO_WORKER_CAP = WorkerCap(sys.maxsize, "")


class WorkerLimit:
    """Keeps the number of workers within the cap, and frees workers for the work that waits."""

    def __init__(
        self,
        cap: WorkerCap,
        workers: WorkerPool,
        leases: LeaseTable,
        granter: LeaseGranter,
        revoker: LeaseRevoker,
        outbox: Outbox,
        clock: Clock,
        schedule_soon: Callable[[], None],
    ) -> None:
        self._usual_cap = cap
        self._cap = cap
        self._workers = workers
        self._leases = leases
        self._granter = granter
        self._revoker = revoker
        self._outbox = outbox
        self._clock = clock
        self._schedule_later = Debounce(clock, schedule_soon, _RETRY_S)
        self._failed_starts = 0
        self._stuck_since = 0.0
        self._last_wait_at = -math.inf
        self._workers_at_last_wait: set[str] = set()
        self._gave_up_in_this_pass = False
        self._warned_at: dict[str, float] = {}  # By driver.

    @property
    def problem(self) -> str:
        count = len(self._workers.by_name)
        return f"the node has reached {self._cap.limit}; workers running: {count}"

    def note_failed_start(self, worker: WorkerHandle, limit: str) -> None:
        """A system limit has kept a worker from starting. Its holder is told to ask again."""
        lease = self._leases.of_worker(worker)
        if lease is not None:
            self._revoker.revoke(lease, cause="a system limit kept its worker from starting")
        self._cap = WorkerCap(min(self._cap.max_workers, len(self._workers.by_name) - 1), limit)
        self._failed_starts += 1
        self._clock.after(_RAISE_CAP_AFTER_S, self._raise_cap, 1, self._failed_starts)

    def begin_pass(self) -> None:
        if self._gave_up_in_this_pass:  # Work that comes later gets the full time again.
            self._gave_up_in_this_pass = False
            self._last_wait_at = -math.inf

    def admits(self, entry: QueuedRequest, pool: ResourcePool) -> bool:
        """Whether a lease for the entry could have a worker now."""
        if len(self._workers.by_name) < self._cap.max_workers:
            return True
        if entry.request.for_actor:
            return False
        return self._workers.has_idle(self._granter.worker_key_for(entry.lease_request, pool))

    def free_a_worker(self, entry: QueuedRequest) -> bool:
        """Takes one step toward a free worker. Returns whether one has fallen idle just now."""
        if self._workers.retire_idle():
            return False
        lease_count = len(self._leases)
        if self._leases.parked:
            longest_parked = next(iter(self._leases.parked.values()))
            self._revoker.revoke(longest_parked, cause="no more workers can be started")
        elif entry.queue_key not in self._leases.open_counts:
            for lease in self._leases:
                ranks_no_higher = lease.request.priority <= entry.request.priority
                if lease.is_open and not lease.is_actor and ranks_no_higher:
                    self._revoker.revoke_if_slice_used(lease)
                    break
        return len(self._leases) < lease_count

    def may_wait(self, entry: QueuedRequest) -> bool:
        """False once nothing has happened for `PATIENCE_S` that could free a worker."""
        now = self._clock.now()
        workers = {name for name, worker in self._workers.by_name.items() if worker.has_connected}
        is_new_wait = now > self._last_wait_at + PATIENCE_S
        have_workers_changed = workers != self._workers_at_last_wait
        if is_new_wait or have_workers_changed or any(map(_will_end, self._leases)):
            self._stuck_since = now
        self._last_wait_at = now
        self._workers_at_last_wait = workers
        self._schedule_later()
        # A worker whose packages are being installed may yet run tasks, and be free afterwards.
        is_any_starting = any(lease.state is LeaseState.STARTING for lease in self._leases)
        if now < self._stuck_since + PATIENCE_S or entry.is_copy or is_any_starting:
            self._warn(entry.lease_request.job.driver)
            return True
        self._gave_up_in_this_pass = True
        return False

    def _warn(self, driver: str) -> None:
        now = self._clock.now()
        self._warned_at = {
            warned: at for warned, at in self._warned_at.items() if now < at + _WARN_EVERY_S
        }
        if driver != CONTROL and driver not in self._warned_at:
            self._warned_at[driver] = now
            text = f"Work is waiting for a worker: {self.problem}."
            self._outbox[driver].append(Output(text, True, "shoal"))

    def _raise_cap(self, step: int, failed_starts: int) -> None:
        """Raises it by twice as much each time, until another start fails."""
        if failed_starts != self._failed_starts:
            return
        self._cap = WorkerCap(self._cap.max_workers + step, self._cap.limit)
        if self._cap.max_workers < self._usual_cap.max_workers:
            self._clock.after(_RAISE_CAP_AFTER_S, self._raise_cap, 2 * step, failed_starts)
        else:
            self._cap = self._usual_cap


def _will_end(lease: Lease) -> bool:
    """Whether it runs tasks that are not waiting for other work."""
    if lease.is_actor or lease.state is LeaseState.STARTING:
        return False
    return not lease.is_stalled and len(lease.held) == len(lease.request.shape)
