"""All the leases of a node, and the only code that writes to a lease.

The table decides nothing. It carries out the changes that other machines ask for, and keeps the
resource pools, its own indexes and the worker pool in step with them.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from shoal._core.agent.leases.lease import Lease, LeaseState
from shoal._core.agent.workers.handle import WorkerHandle
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import ActorInfo, QueueKey
from shoal._core.scheduling.node_view import Allocation, NodeView, ResourcePool
from shoal._core.scheduling.resources import CPU, Shape, with_gpu_share


class LeaseEvents(Protocol):
    """What the table tells the rest of the agent."""

    def resources_changed(self) -> None:
        """What is free on this node, or may become free, has changed."""

    def lease_holding_changed(self, lease: Lease, before: Shape) -> None: ...

    def lease_released(self, lease: Lease) -> None: ...


class LeaseTable:
    """The leases that have not been released, oldest first."""

    def __init__(
        self, here: NodeView, workers: WorkerPool, clock: Clock, events: LeaseEvents
    ) -> None:
        self.parked: dict[int, Lease] = {}  # By number, in the order in which they were parked.
        self.open_counts: Counter[QueueKey] = Counter()  # Of task leases only.
        self._here = here
        self._workers = workers
        self._clock = clock
        self._events = events
        self._by_number: dict[int, Lease] = {}
        self._by_worker: dict[str, Lease] = {}
        self._published: dict[int, Allocation] = {}  # By lease number.

    def __len__(self) -> int:
        return len(self._by_number)

    def __iter__(self) -> Iterator[Lease]:
        """Goes over a copy, so that leases may be released on the way."""
        return iter(list(self._by_number.values()))

    @property
    def is_any_in_use(self) -> bool:
        return len(self._by_number) > len(self.parked)

    def get(self, number: int) -> Lease | None:
        return self._by_number.get(number)

    def of_worker(self, worker: WorkerHandle) -> Lease | None:
        return self._by_worker.get(worker.name)

    def of_address(self, address: str) -> Lease | None:
        """The lease of the living worker at an address."""
        worker = self._workers.find(address)
        return self.of_worker(worker) if worker is not None else None

    def in_pool(self, pool: ResourcePool) -> list[Lease]:
        return [lease for lease in self._by_number.values() if lease.pool is pool]

    def add(self, lease: Lease) -> None:
        """Enters a new lease, and takes its resources."""
        self._by_number[lease.number] = lease
        self._by_worker[lease.worker.name] = lease
        self.set_held(lease, lease.request.shape)
        if lease.is_actor:
            lease.pool.free_after_tasks.take(lease.request.shape, lease.devices)
            self._here.actors += 1
        else:
            self.open_counts[lease.queue_key] += 1

    def transition(self, lease: Lease, state: LeaseState, *, cause: str) -> None:
        """Moves a lease to another state, and does all the bookkeeping that follows from that."""
        now = self._clock.now()
        previous = lease.state
        was_open = lease.is_open
        lease.log.record(now, previous, state, cause)
        lease.state = state

        if was_open and not lease.is_open and not lease.is_actor:
            lease.revoked_at = now
            self.open_counts[lease.queue_key] -= 1
            if not self.open_counts[lease.queue_key]:
                del self.open_counts[lease.queue_key]

        if previous is LeaseState.PARKED:
            del self.parked[lease.number]
            lease.parked_at = None
            # A holder that resumes a lease does not wait for the agent, so a task may have begun.
            if state is LeaseState.ACTIVE or lease.is_running_a_task:
                self.set_held(lease, lease.request.shape)
        elif state is LeaseState.ACTIVE:
            lease.activated_at = now
            lease.first_ticket = lease.worker.gate.first_ticket
        elif state is LeaseState.PARKED:
            lease.parked_at = now
            self.parked[lease.number] = lease
            self.set_held(lease, ())
        elif state is LeaseState.RELEASED:
            self._remove(lease)

    def set_held(self, lease: Lease, shape: Shape) -> None:
        """Changes how much a lease has taken from its pool."""
        before = lease.held
        if lease.devices and (sizes := lease.pool.total.gpu_sizes):
            shape = with_gpu_share(shape, [sizes[lease.devices[0]]])  # For quotas and shares.
        lease.pool.free.give(before, lease.devices)
        lease.pool.free.take(shape, lease.devices)
        lease.held = shape
        self._events.lease_holding_changed(lease, before)
        self._publish_allocation(lease)
        self._events.resources_changed()

    def cut_gate(self, lease: Lease) -> None:
        """Keeps the tasks that wait at the worker from beginning, and notes the last that began."""
        lease.last_begun = max(lease.last_begun, lease.worker.gate.cut())

    def note_finished(self, lease: Lease, ticket: int) -> None:
        lease.last_finished = max(lease.last_finished, ticket)

    def note_watched(self, lease: Lease) -> None:
        lease.is_watched = True

    def note_stalled(self, lease: Lease, is_stalled: bool) -> None:
        lease.is_stalled = is_stalled
        self._publish_allocation(lease)

    def note_overdue(self, lease: Lease, since: float) -> None:
        lease.overdue_since = since
        self._publish_allocation(lease)

    def note_quota(self, lease: Lease, counts_against_quota: bool) -> None:
        lease.counts_against_quota = counts_against_quota

    def note_actor(self, lease: Lease, actor: ActorInfo) -> None:
        lease.actor = actor

    def note_constructed(self, lease: Lease) -> None:
        lease.is_constructed = True

    def check(self) -> None:
        bundles = [pool for pools in self._here.bundles.values() for pool in pools.values()]
        for pool in bundles:
            expected = pool.total.copy()
            for lease in self.in_pool(pool):
                expected.take(lease.held, lease.devices)
            assert pool.free == expected, "a bundle's resources have leaked"
        for pool in [self._here.resource_pool, *bundles]:
            assert all(amount >= 0 for name, amount in pool.free.amounts.items() if name != CPU)
            assert all(free >= 0 for free in pool.free.gpus), "a GPU is oversubscribed"
        for lease in self._by_number.values():
            assert self.of_worker(lease.worker) is lease, f"a worker has two leases. {lease.log}"
            assert (lease.number in self.parked) == (lease.state is LeaseState.PARKED), lease.log

    def _remove(self, lease: Lease) -> None:
        del self._by_number[lease.number]
        del self._by_worker[lease.worker.name]
        self.set_held(lease, ())
        if lease.is_actor:
            lease.pool.free_after_tasks.give(lease.request.shape, lease.devices)
            self._here.actors -= 1
        self._workers.put_back(lease.worker)
        self._events.lease_released(lease)

    def _publish_allocation(self, lease: Lease) -> None:
        """Brings the lease's entry in its pool, which other nodes see, up to date."""
        allocation = lease.allocation()
        if allocation == self._published.get(lease.number):
            return
        allocations = list(lease.pool.allocations)
        if lease.number in self._published:
            allocations.remove(self._published.pop(lease.number))
        if allocation is not None:
            allocations.append(allocation)
            self._published[lease.number] = allocation
        lease.pool.allocations = tuple(allocations)
        self._events.resources_changed()
