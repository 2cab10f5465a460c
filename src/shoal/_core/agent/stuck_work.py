"""Notices lease requests that may never be granted, and tells their drivers to look into it.

The agent sees only its own queue and a possibly stale view of the other nodes, so it only suspects.
The driver then takes a snapshot of the cluster, and warns its user if the suspicion holds.
"""

import enum
import heapq
import math

from shoal._core.agent.garbage_collection import GarbageRequests
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.queued_request import EntryKey, QueuedRequest
from shoal._core.agent.scheduler.quota_client import QuotaClient
from shoal._core.agent.scheduler.request_queue import RequestQueue
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import CallStalled, WorkMayBeStuck
from shoal._core.scheduling.feasibility import Infeasible, NoSuitableBundle, why_infeasible
from shoal._core.scheduling.fit import pools_for

_CHECK_INTERVAL_S = 0.3
_SUSPECT_AFTER_S = 0.5
# One check covers as many distinct requests as this many calls of `fit` allow, or the least number.
_FITS_PER_CHECK = 2048
_LEAST_REQUESTS_PER_CHECK = 64


class _Blocked(enum.Enum):
    """Why a feasible request will not be granted merely by running tasks ending."""

    BY_QUOTA = enum.auto()
    BY_HOLDERS = enum.auto()  # Actors, bundles or stalled tasks hold what it needs.


class StuckWorkDetector:
    """Checks the requests that have waited for a while, and reports each new suspicion once."""

    def __init__(
        self,
        cluster: ClusterView,
        leases: LeaseTable,
        queue: RequestQueue,
        quotas: QuotaClient,
        garbage: GarbageRequests,
        outbox: Outbox,
        clock: Clock,
    ) -> None:
        self._cluster = cluster
        self._leases = leases
        self._queue = queue
        self._quotas = quotas
        self._garbage = garbage
        self._outbox = outbox
        self._clock = clock
        self._drivers_to_tell: dict[str, None] = {}
        self._reported: dict[EntryKey, Infeasible | _Blocked] = {}
        self._checked_at: dict[EntryKey, float] = {}
        self.check_soon = Debounce(clock, self._check, _CHECK_INTERVAL_S)

    def on_call_stalled(self, peer: str, message: CallStalled) -> None:
        lease = self._leases.of_address(peer)
        if lease is not None:
            self._leases.note_stalled(lease, message.is_stalled)
            may_deadlock = lease.held or lease.is_actor or self._reported
            if message.is_stalled and may_deadlock:
                self._drivers_to_tell[lease.worker.job.driver] = None
                self.check_soon()

    def _check(self) -> None:
        entries = self._queue.entries
        self._reported = {key: why for key, why in self._reported.items() if key in entries}
        self._checked_at = {key: at for key, at in self._checked_at.items() if key in entries}
        suspects = self._long_waiting()
        for entry in self._least_recently_checked(suspects):
            self._checked_at[entry.key] = self._clock.now()
            why = self._why_stuck(entry)
            if why is not None and why != self._reported.get(entry.key):
                self._reported[entry.key] = why
                self._drivers_to_tell[entry.lease_request.job.driver] = None
        self._drivers_to_tell.pop(CONTROL, None)  # It stands in as the driver of jobs' supervisors.
        for driver in self._drivers_to_tell:
            self._outbox[driver].append(WorkMayBeStuck())
        self._drivers_to_tell.clear()
        self._ask_for_collection([entry for entry in suspects if not self._is_settled(entry.key)])
        if not all(self._is_settled(key) for key in entries):
            self.check_soon()

    def _long_waiting(self) -> list[QueuedRequest]:
        """One for each driver and request, without those that other nodes have sent as copies."""
        long_ago = self._clock.now() - _SUSPECT_AFTER_S
        distinct: dict[object, QueuedRequest] = {}
        for entry in self._queue.originals():
            if entry.waiting_since <= long_ago:
                distinct.setdefault((entry.lease_request.job.driver, entry.request), entry)
        return list(distinct.values())

    def _least_recently_checked(self, suspects: list[QueuedRequest]) -> list[QueuedRequest]:
        count = max(_LEAST_REQUESTS_PER_CHECK, _FITS_PER_CHECK // len(self._cluster.nodes))
        unsettled = [entry for entry in suspects if not self._is_settled(entry.key)]
        return heapq.nsmallest(
            count, unsettled, key=lambda entry: self._checked_at.get(entry.key, -1.0)
        )

    def _is_settled(self, key: EntryKey) -> bool:
        """Whether a request was found infeasible. More bundles of a group may yet be placed."""
        why = self._reported.get(key)
        return isinstance(why, Infeasible) and not isinstance(why, NoSuitableBundle)

    def _why_stuck(self, entry: QueuedRequest) -> Infeasible | _Blocked | None:
        """None if the request need only wait for running tasks, or for its placement group."""
        request, nodes = entry.request, self._cluster.nodes.values()
        if cause := why_infeasible(request, nodes, self._quotas.of(entry)):
            return cause
        blocked = None
        for node in nodes:
            for pool in pools_for(request, node):
                if not pool.expected_free(request.preemption_priority).lacks(request.shape):
                    is_refused = self._quotas.is_refused(entry)
                    return _Blocked.BY_QUOTA if is_refused else None
                blocked = _Blocked.BY_HOLDERS
        return blocked

    def _ask_for_collection(self, waiting: list[QueuedRequest]) -> None:
        """An actor that only garbage refers to may hold what these requests need."""
        if waiting and any(node.actors for node in self._cluster.nodes.values()):
            stuck_since = [entry.waiting_since for entry in waiting if entry.key in self._reported]
            self._garbage.ask(max(stuck_since, default=-math.inf), is_work_stuck=bool(stuck_since))
