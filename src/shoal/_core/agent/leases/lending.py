"""Has commands lend their CPUs, by the rules in `_core/scheduling/lending.py`.

The agent at which the work waits tells those on whose nodes the commands run.
"""

from collections.abc import Callable

from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.request_queue import RequestQueue
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import LendCpus
from shoal._core.scheduling.lending import lenders_for
from shoal._core.scheduling.node_view import Loan
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import CPU, amount_in

_CHECK_INTERVAL_S = 0.25
_MOST_REQUESTS_PER_CHECK = 8  # Of one job.


class CpuLending:
    """Finds the waiting requests that need a loan, and makes this node's loans."""

    def __init__(
        self,
        cluster: ClusterView,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        queue: RequestQueue,
        outbox: Outbox,
        clock: Clock,
        resources_changed: Callable[[], None],
    ) -> None:
        self._cluster = cluster
        self._pool = cluster.here.resource_pool
        self._leases = leases
        self._revoker = revoker
        self._queue = queue
        self._outbox = outbox
        self._clock = clock
        self._resources_changed = resources_changed
        self._loans: dict[int, Loan] = {}  # By the lender's lease.
        self.check_soon = Debounce(clock, self._check, _CHECK_INTERVAL_S)

    def on_lend_cpus(self, peer: str, message: LendCpus) -> None:
        for lease in self._leases:
            cpus = amount_in(lease.held, CPU)
            is_meant = lease.hosts_supervisor and lease.job_policy.job in message.jobs
            if is_meant and cpus and lease.number not in self._loans:
                self._loans[lease.number] = Loan(cpus, lease.request.depth)
                self._pool.free.give(((CPU, cpus),), ())
                self._publish()
                if lease.has_begun_a_task:  # An array's next run gets a new lease, and all of it.
                    self._revoker.revoke(lease, cause="it has lent its CPUs")

    def lease_released(self, lease: Lease) -> None:
        if loan := self._loans.pop(lease.number, None):
            self._pool.free.take(((CPU, loan.cpus),), ())
            self._publish()

    def _publish(self) -> None:
        self._pool.loans = tuple(self._loans.values())
        self._resources_changed()

    def _check(self) -> None:
        long_ago = self._clock.now() - _CHECK_INTERVAL_S
        waiting: dict[tuple[str, ...], list[Request]] = {}  # By the jobs that might lend.
        for entry in self._queue.entries.values():
            request = entry.request
            if request.awaited_by and not entry.is_copy and _wants_nodes_cpus(request):
                self.check_soon()
                if entry.waiting_since <= long_ago:
                    waiting.setdefault(request.awaited_by, []).append(request)
        for jobs, requests in waiting.items():
            agents = {
                node.address
                for request in requests[:_MOST_REQUESTS_PER_CHECK]
                for node in lenders_for(request, self._cluster.nodes.values())
            }
            for agent in sorted(agents):
                self._outbox[agent].append(LendCpus(jobs))


def _wants_nodes_cpus(request: Request) -> bool:
    return request.membership is None and amount_in(request.shape, CPU) > 0
