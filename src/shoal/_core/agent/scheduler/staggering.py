"""Keeps nodes whose work ends at the same moment from handing out their resources all at once.

Equal runs that began together end together. Each node would then go by what the others held a
moment ago, all would favour the same job, and the shares would swing around the wrong mean. So
where shares compete, each node waits for a moment of its own length, in which it hears from those
that wait less.
"""

from collections.abc import Callable

from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.fair_share import FairShare
from shoal._core.agent.scheduler.request_queue import RequestQueue
from shoal._core.protocol.machine import Clock

_SHORTEST_RUN_S = 0.25  # After a shorter one, the wait would be too short to hear anything in.
_PART_OF_RUN = 0.04
_LONGEST_WAIT_S = 0.05


class Staggering:
    """Says when the scheduler should put off its pass."""

    def __init__(
        self,
        cluster: ClusterView,
        queue: RequestQueue,
        fair_share: FairShare,
        clock: Clock,
        schedule_soon: Callable[[], None],
    ) -> None:
        self.is_waiting = False
        self._cluster = cluster
        self._queue = queue
        self._fair_share = fair_share
        self._clock = clock
        self._schedule_soon = schedule_soon
        self._not_before = 0.0

    def lease_released(self, lease: Lease) -> None:
        nodes, now = self._cluster.nodes, self._clock.now()
        if len(nodes) == 1 or lease.revoked_at is None or now < self._not_before:
            return
        run_s = now - lease.revoked_at
        if run_s < _SHORTEST_RUN_S or not self._do_shares_decide():
            return
        self._not_before = now + _SHORTEST_RUN_S
        if place := sum(node_id < self._cluster.here.node_id for node_id in nodes):
            self.is_waiting = True
            longest_s = min(_PART_OF_RUN * run_s, _LONGEST_WAIT_S)
            self._clock.after(longest_s * place / (len(nodes) - 1), self._stop_waiting)

    def _do_shares_decide(self) -> bool:
        """Not if a priority does: a group of a lower one might take the resources meanwhile."""
        entries = self._queue.entries.values()
        if any(each.request.priority > self._fair_share.lowest_group_priority for each in entries):
            return False
        accounts = {entry.account for entry in entries}
        streams = {entry.job for entry in entries if entry.lease_request.count > 1}
        return len(accounts) > 1 or len(streams) > 1

    def _stop_waiting(self) -> None:
        self.is_waiting = False
        self._schedule_soon()
