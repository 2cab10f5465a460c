"""When the commands and the time-limited tasks on this node will have ended, at the latest."""

from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.leases.time_limits import TimeLimits
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import BundleTerms
from shoal._core.scheduling.node_view import Ending, ResourcePool
from shoal._core.scheduling.resources import Devices, Shape


class Endings:
    """Works them out on demand, for reservations and for the node's view."""

    def __init__(
        self, node_pool: ResourcePool, leases: LeaseTable, time_limits: TimeLimits, clock: Clock
    ) -> None:
        self._node_pool = node_pool
        self._leases = leases
        self._time_limits = time_limits
        self._clock = clock
        self._of_gangs: dict[int, Ending] = {}  # By the id of the bundle's pool.

    def add_gang_bundle(
        self, pool: ResourcePool, shape: Shape, devices: Devices, terms: BundleTerms
    ) -> None:
        ends_by = None if terms.time_limit_s is None else self._clock.date() + terms.time_limit_s
        self._of_gangs[id(pool)] = Ending(shape, devices, ends_by, terms.job_policy.job)

    def remove_gang_bundle(self, pool: ResourcePool) -> None:
        del self._of_gangs[id(pool)]

    def in_pool(self, pool: ResourcePool) -> list[Ending]:
        endings = [
            self._ending_of(lease)
            for lease in self._leases.in_pool(pool)
            if lease.is_sure_to_end and lease.held and not lease.is_stalled
        ]
        return [*endings, *self._of_gangs.values()] if pool is self._node_pool else endings

    def _ending_of(self, lease: Lease) -> Ending:
        request, now = lease.request, self._clock.now()
        job = lease.job_policy.job if request.is_command else ""
        if request.time_limit_s is None:
            return Ending(lease.held, lease.devices, None, job)
        if request.is_command:  # With a time limit, it has a lease to itself.
            end = (lease.activated_at or now) + request.time_limit_s
        else:
            end = (
                self._time_limits.end_of(lease) or (lease.revoked_at or now) + request.time_limit_s
            )
        return Ending(lease.held, lease.devices, self._clock.date() + end - now, job)
