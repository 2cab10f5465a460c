"""Grants leases. `LeaseGranter.grant_lease` is the one place where a lease comes into being.

The scheduler calls it once it has decided that a request is to be served here and now. The lease
takes its resources and a worker at once. Its holder is told when that worker is ready, which is
immediately if the worker was idle.
"""

import itertools
from collections.abc import Callable

from shoal._core.agent.leases.lease import TIME_SLICE_S, Lease, LeaseState
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.workers.handle import WorkerHandle, WorkerKey
from shoal._core.agent.workers.pool import WorkerPool
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import LeaseGranted, LeaseRequest
from shoal._core.scheduling.accelerators import NUMBERED_ACCELERATORS, DeviceIds, choose_devices
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import UNIT, Shape


class LeaseGranter:
    """Turns a lease request that the scheduler has accepted into an active lease."""

    def __init__(
        self,
        here: NodeView,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        workers: WorkerPool,
        outbox: Outbox,
        clock: Clock,
        *,
        start_deposited_task: Callable[[Lease, LeaseGranted], bool],
        resources_changed: Callable[[], None],
    ) -> None:
        self._here = here
        self._leases = leases
        self._revoker = revoker
        self._workers = workers
        self._outbox = outbox
        self._clock = clock
        self._start_deposited_task = start_deposited_task
        self._resources_changed = resources_changed
        self._numbers = itertools.count(1)

    def grant_lease(
        self,
        lease_request: LeaseRequest,
        pool: ResourcePool,
        *,
        is_second_choice: bool,
        is_extra: bool,
        counts_against_quota: bool,
    ) -> None:
        """Grants one lease. The caller has made sure that the pool has the resources for it."""
        key = self.worker_key_for(lease_request, pool)
        if lease_request.request.for_actor:
            worker = self._start_worker(key, lease_request)
        else:
            if not self._workers.has_idle(key):
                self._free_parked_worker(key)
            worker = self._workers.take_idle(key) or self._start_worker(key, lease_request)
        lease = Lease(
            next(self._numbers),
            lease_request,
            worker,
            pool,
            is_second_choice=is_second_choice,
            is_extra=is_extra,
            counts_against_quota=counts_against_quota,
        )
        self._leases.add(lease)
        if worker.has_connected:
            self._activate(lease)

    def worker_key_for(self, lease_request: LeaseRequest, pool: ResourcePool) -> WorkerKey:
        """The kind of worker that a lease would need if it were granted now."""
        request = lease_request.request
        return WorkerKey(
            job=lease_request.job,
            environment=request.environment,
            devices=pool.free.devices_for(request.shape),
            accelerators=self._choose_accelerators(request.shape),
            starts_cold=request.starts_cold,
        )

    def worker_ready(self, worker: WorkerHandle) -> None:
        lease = self._leases.of_worker(worker)
        if lease is None:  # It was revoked while the worker was starting.
            self._workers.put_back(worker)
        else:
            self._activate(lease)

    def _start_worker(self, key: WorkerKey, lease_request: LeaseRequest) -> WorkerHandle:
        return self._workers.start(key, lease_request.imports, lease_request.request.threads)

    def _activate(self, lease: Lease) -> None:
        self._leases.transition(lease, LeaseState.ACTIVE, cause="its worker is ready")
        grant = lease.grant_message(lease.first_ticket, is_extra=lease.is_extra)
        # If a deposited task is started, the holder learns of the grant from the notice of that.
        if not self._start_deposited_task(lease, grant):
            self._outbox[lease.holder].append(grant)
        self._resources_changed()

    def _free_parked_worker(self, key: WorkerKey) -> None:
        """A worker that has imported the job's modules is better than a new one, if it is spare."""
        long_ago = self._clock.now() - TIME_SLICE_S
        for lease in self._leases.parked.values():
            if lease.worker.key == key and (lease.parked_at or 0) <= long_ago:
                self._revoker.revoke(lease, cause="its worker is wanted for another lease")
                return

    def _choose_accelerators(self, shape: Shape) -> DeviceIds:
        """Chooses devices other than GPUs. Those of parked leases count as taken."""
        chosen = []
        for name, amount in shape:
            if name in NUMBERED_ACCELERATORS:
                taken: list[int] = []
                for lease in self._leases:
                    taken += dict(lease.accelerators).get(name, ())
                total = self._here.resource_pool.total.amounts[name] // UNIT
                chosen.append((name, choose_devices(amount // UNIT, total, taken)))
        return tuple(chosen)
