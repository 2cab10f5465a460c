"""Warns a driver's user of work that can never run, or is deadlocked.

It takes a snapshot only when an agent or the control service says that work may be stuck, and warns
once for each cause.
"""

from collections.abc import Callable, Collection
from functools import partial

from shoal._core.explain.explainer import Explainer
from shoal._core.explain.findings import Finding, Obstacle
from shoal._core.explain.obstacles import why_hopeless
from shoal._core.ids import job_of_hex
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import ActorRecord, GroupRecord, TaskInfo
from shoal._core.query.collector import SnapshotCollector
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.request import Request

_SHORTEST_PAUSE_S = 0.4
_LONGEST_PAUSE_S = 30.0
_PAUSE_FACTOR = 10  # So that snapshots take a tenth of the time at most.
_CONFIRM_AFTER_S = 0.1
_MOST_WARNINGS = 1000


class StuckWorkWarner:
    """Checks the work of one job."""

    def __init__(
        self, job_id: str, collector: SnapshotCollector, clock: Clock, warn: Callable[[str], None]
    ) -> None:
        self._job_id = job_id
        self._collector = collector
        self._clock = clock
        self._warn = warn
        self._warned_of: set[object] = set()
        # A deadlock must show twice, because the parts of a snapshot are not from the same moment.
        self._seen_once: set[object] = set()
        self._needs_check = False
        self._is_checking = False  # Or pausing after a check.

    def check_soon(self) -> None:
        self._needs_check = True
        if not self._is_checking:
            self._take_snapshot()

    def _take_snapshot(self) -> None:
        self._is_checking = self._needs_check
        if self._needs_check:
            self._needs_check = False
            then = partial(self._check, self._clock.now())
            self._collector.collect(then, backlogs=self._owners_to_ask)

    def _owners_to_ask(self, snapshot: ClusterSnapshot) -> Collection[str] | None:
        owners = dict.fromkeys(
            waiting.holder
            for waiting in snapshot.lease_requests
            if waiting.job_id == self._job_id
            and waiting.holder != CONTROL
            and why_hopeless(snapshot, waiting.request, waiting.job_policy)
        )
        stalled = [each.lease for each in snapshot.leases if each.lease.is_stalled]
        may_deadlock = any(lease.held or lease.request.for_actor for lease in stalled)
        return owners if owners or may_deadlock else None

    def _check(self, began: float, snapshot: ClusterSnapshot) -> None:
        explainer = Explainer(snapshot)
        new_deadlocks = set()
        for subject in explainer.waiting():
            if _job_of(subject, snapshot) != self._job_id:
                continue
            finding = explainer.find(subject)
            cause = _cause_to_warn_of(finding)
            if cause is None or cause in self._warned_of or len(self._warned_of) >= _MOST_WARNINGS:
                continue
            if finding.cycle and cause not in self._seen_once:
                new_deadlocks.add(cause)
            else:
                self._warned_of.add(cause)
                count = subject.count if isinstance(subject, TaskInfo) else 1
                self._warn(explainer.explain(subject, count).text)
        self._seen_once = new_deadlocks
        if new_deadlocks:
            self._needs_check = True
            pause_s = _CONFIRM_AFTER_S
        else:
            worked_s = self._clock.now() - began - snapshot.waited_for_silent_s
            pause_s = min(max(_SHORTEST_PAUSE_S, _PAUSE_FACTOR * worked_s), _LONGEST_PAUSE_S)
        self._clock.after(pause_s, self._take_snapshot)


def _job_of(subject: TaskInfo | ActorRecord | GroupRecord, snapshot: ClusterSnapshot) -> str:
    if isinstance(subject, TaskInfo):
        return snapshot.waits[subject.owner].job_id
    if isinstance(subject, GroupRecord):
        return job_of_hex(subject.spec.group)
    return subject.job_id


def _cause_to_warn_of(finding: Finding) -> object | None:
    """It leaves out the amounts asked for: a program may give each task its own `memory=`."""
    if finding.cycle:
        return frozenset(finding.cycle)
    obstacle = finding.detail
    if not (isinstance(obstacle, Obstacle) and obstacle.is_hopeless):
        return None
    shape = obstacle.asked.shape if isinstance(obstacle.asked, Request) else ()
    return finding.subject.kind, tuple(resource for resource, _ in shape), obstacle.blocker
