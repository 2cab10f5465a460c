"""What an agent gives up when its machine's memory is nearly gone.

First it gives up what costs nothing: parked leases, idle workers and the store's free pages. If the
shortage lasts, it kills one worker at a time, beginning with tasks that can be retried.
"""

import enum
import pickle
from typing import NamedTuple

from shoal._core.agent.leases.lease import Lease, LeaseState
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import ExitReason
from shoal._core.store.catalog import Catalog
from shoal._support.sizes import format_size
from shoal.exceptions import ActorDiedError, OutOfMemoryError

_USERS_LISTED = 8
_SETTLE_S = 0.1  # For memory that has been given up to show as free.


class MemoryUser(NamedTuple):
    """A process on the machine, and how many bytes it uses."""

    size: int
    pid: int
    worker: str  # Its name, if it is one of this node's workers.
    command: str


class MemoryShortage(NamedTuple):
    """A reading of the machine's memory, in bytes."""

    used: int
    limit: int
    threshold: float  # The share of the limit above which the agent acts.
    users: list[MemoryUser]


class ActorOutOfMemoryError(OutOfMemoryError, ActorDiedError):
    """An actor was killed for lack of memory. Programs catch it as either of its bases."""


class _KillOrder(enum.IntEnum):
    """Which work is killed first."""

    RETRIABLE_TASK = 0
    OTHER_TASK = 1
    ACTOR_OR_JOB = 2


class MemoryPressure:
    """Frees memory when the node's monitor reports a shortage."""

    def __init__(
        self,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        workers: WorkerPool,
        catalog: Catalog,
        clock: Clock,
    ) -> None:
        self._leases = leases
        self._revoker = revoker
        self._workers = workers
        self._catalog = catalog
        self._clock = clock
        self._last_victim = ""
        self._not_before = 0.0
        self._has_tried_without_killing = False  # During this shortage.

    @property
    def is_ready(self) -> bool:
        """False while the memory that the last step gave up may not show as free yet."""
        if self._last_victim in self._workers.by_name:
            self._not_before = self._clock.now() + _SETTLE_S
        return self._clock.now() >= self._not_before

    def relax(self) -> None:
        """The shortage is over."""
        self._has_tried_without_killing = False

    def relieve(self, shortage: MemoryShortage) -> None:
        """Takes the next step against a shortage."""
        self._revoker.revoke_all_parked(cause="memory is short")
        has_retired = self._workers.retire_idle()
        self._catalog.give_back_free_pages()
        if not self._has_tried_without_killing:
            self._has_tried_without_killing = True
            self._not_before = self._clock.now() + (_SETTLE_S if has_retired else 0)
            return
        victim = self._choose_victim(shortage)
        if victim is not None:
            self._last_victim = victim.worker.name
            error = self.blame_memory(victim.worker.name, shortage)
            self._workers.kill(victim.worker, ExitReason.OUT_OF_MEMORY, error)

    def blame_memory(self, name: str, shortage: MemoryShortage) -> bytes:
        """The pickled error for a worker that the agent or the kernel kills for its memory."""
        worker = self._workers.by_name.get(name)
        lease = self._leases.of_worker(worker) if worker is not None else None
        if lease is None:
            return b""
        users = "".join(
            f"\n  {format_size(user.size):>12}  pid {user.pid:<8}{self._describe(user, name)}"
            for user in sorted(shortage.users, reverse=True)[:_USERS_LISTED]
        )
        subject = "job" if lease.request.is_command else "actor" if lease.is_actor else "task"
        text = (
            f"The {subject} was killed due to the node running low on memory. When last measured, "
            f"{format_size(shortage.used)} of {format_size(shortage.limit)} were in use, with a "
            f"threshold of {shortage.threshold:g}. The top memory users:{users}\n"
            "Have fewer run at once, by giving each more num_cpus or a memory= of its own."
        )
        if not lease.is_actor:
            return pickle.dumps(OutOfMemoryError(text))
        # The constructors of its two bases take different arguments, so neither is called.
        error = ActorOutOfMemoryError.__new__(ActorOutOfMemoryError)
        error.args = (text,)
        error.__dict__ = vars(ActorDiedError(text))
        return pickle.dumps(error)

    def _choose_victim(self, shortage: MemoryShortage) -> Lease | None:
        sizes = {user.worker: user.size for user in shortage.users}

        def size_of(lease: Lease) -> int:
            return sizes.get(lease.worker.name, 0)

        leases = [lease for lease in self._leases if lease.state is not LeaseState.STARTING]
        leases.sort(key=lambda lease: (_kill_order(lease), -size_of(lease)))
        # Killing tasks that hold next to nothing would not save an actor that holds it all.
        excess = shortage.used - shortage.limit * shortage.threshold
        largest = max(map(size_of, leases), default=0)
        least_worth_killing = min(excess, largest / 4)
        return next((lease for lease in leases if size_of(lease) >= least_worth_killing), None)

    def _describe(self, user: MemoryUser, victim: str) -> str:
        worker = self._workers.by_name.get(user.worker)
        if worker is None:
            return user.command
        lease = self._leases.of_worker(worker)
        if lease is None:
            return "an idle worker"
        role = "an actor" if lease.is_actor else "a task"
        if lease.request.is_command:
            role = f"job {lease.job_policy.job}"
        return f"{role} (killed)" if worker.name == victim else role


def _kill_order(lease: Lease) -> _KillOrder:
    if lease.is_actor or lease.request.is_command:
        return _KillOrder.ACTOR_OR_JOB
    return _KillOrder.RETRIABLE_TASK if lease.is_retriable else _KillOrder.OTHER_TASK
