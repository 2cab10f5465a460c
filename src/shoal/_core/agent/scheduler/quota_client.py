"""Before granting a lease that counts against a quota, the agent asks the control service.

After each pass the agent reports what such work of each account holds and asks for on this node.
The service answers each request, and may reclaim leases for more urgent work under the same quota.
Quota that has been granted is used in the next pass or handed back, so none lies unused at a busy
node while another has room. Leases are reused, so none of this is on the path of a task.
"""

import itertools
from collections.abc import Callable

from shoal._core.agent.leases.lease import Lease, LeaseState
from shoal._core.agent.leases.preemption import Preemptor
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.scheduler.queued_request import EntryKey, QueuedRequest
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    QuotaGrant,
    QuotaHolding,
    QuotaReclaim,
    QuotaRequest,
    QuotaUsage,
)
from shoal._core.scheduling.accounts import Accounts
from shoal._core.scheduling.quotas import Quota, over_quota, quotas_of
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import GpuSizes, with_gpu_share

_ANSWER_WAIT_S = 0.25  # For so long, the resources that quota is asked for are kept from others.
_GRANT_REMEMBERED_S = 1.0


class _OpenRequest:
    """A request for quota that is being reported to the control service."""

    def __init__(self, entry: QueuedRequest, message: QuotaRequest, now: float) -> None:
        self.entry = entry
        self.message = message
        self.asked_at = now
        self.is_granted: bool | None = None  # None until it is answered.


class QuotaClient:
    """Asks the control service for quota on behalf of the entries in the queue."""

    def __init__(
        self,
        accounts: Accounts,
        gpu_sizes: GpuSizes,
        leases: LeaseTable,
        revoker: LeaseRevoker,
        preemptor: Preemptor,
        outbox: Outbox,
        clock: Clock,
        schedule_soon: Callable[[], None],
    ) -> None:
        self._gpu_sizes = gpu_sizes
        self._accounts = accounts
        self._leases = leases
        self._revoker = revoker
        self._preemptor = preemptor
        self._outbox = outbox
        self._clock = clock
        self._schedule_soon = schedule_soon
        self._numbers = itertools.count(1)
        self._open: dict[EntryKey, _OpenRequest] = {}
        # Entries that had to hand a grant back for lack of room, and until when that is recent.
        self._recently_granted: dict[EntryKey, float] = {}
        self._last_reported: dict[str, QuotaUsage | None] = {}  # By account. None if in doubt.
        self._reclaimed: dict[int, Lease] = {}  # Those that are still open, by number.

    @property
    def is_reclaiming(self) -> bool:
        """Whether a lease is to be revoked in a later pass, once it has had its time slice."""
        return bool(self._reclaimed)

    def of(self, entry: QueuedRequest) -> tuple[Quota, ...]:
        """The quotas that the entry counts against."""
        return self._counting(entry.request, entry.job_policy)

    def is_refused(self, entry: QueuedRequest) -> bool:
        """Whether the entry cannot have quota now. A late answer counts as a refusal."""
        quotas = self.of(entry)
        if not quotas:
            return False
        asked = self._open.get(entry.key)
        if asked is None:
            return any(over_quota(entry.request.shape, quota.limits, {}) for quota in quotas)
        if asked.is_granted is None:
            return self._clock.now() >= asked.asked_at + _ANSWER_WAIT_S
        return not asked.is_granted

    def take(self, entry: QueuedRequest) -> bool:
        """Uses up the quota for one lease. If that has not been granted, it is asked for."""
        if not self.of(entry):
            return True
        if not self._has_grant_or_ask(entry):
            return False
        del self._open[entry.key]
        self._recently_granted.pop(entry.key, None)
        return True

    def is_worth_making_room_for(self, entry: QueuedRequest) -> bool:
        """Whether the entry could have had quota lately. If that is not known, it is asked for."""
        if not self.of(entry):
            return True
        if self._clock.now() < self._recently_granted.get(entry.key, 0.0):
            return True
        return self._has_grant_or_ask(entry)

    def forget(self, entry: QueuedRequest) -> None:
        self._recently_granted.pop(entry.key, None)
        if self._open.pop(entry.key, None):
            self._schedule_soon()

    def forget_skipped(self, was_skipped: Callable[[QueuedRequest], bool]) -> None:
        """Entries far back in a long queue ask again when they near its front."""
        for key, asked in list(self._open.items()):
            if was_skipped(asked.entry):
                del self._open[key]

    def end_pass(self) -> None:
        """Hands back unused grants, revokes reclaimed leases that are due, and reports."""
        self._reclaimed = {
            number: lease for number, lease in self._reclaimed.items() if lease.is_open
        }
        if not self._open and not self._last_reported:
            return
        for key, asked in list(self._open.items()):
            if asked.is_granted:
                del self._open[key]
                self._recently_granted[key] = self._clock.now() + _GRANT_REMEMBERED_S
        for number in sorted(self._reclaimed):
            self._revoker.revoke_if_slice_used(self._reclaimed[number])
        self._report()

    def lease_released(self, lease: Lease) -> None:
        """The account's refusals may no longer stand, so keeps room for it until it hears again."""
        if not lease.counts_against_quota:
            return
        for asked in self._open.values():
            if asked.is_granted is False and asked.entry.account == lease.job_policy.account:
                asked.is_granted = None
                asked.asked_at = self._clock.now()
                self._clock.after(_ANSWER_WAIT_S, self._schedule_soon)

    def quota_changed(self, account: str) -> None:
        """Counts the account's leases anew. Those that count must ask again after their task."""
        self._open = {
            key: each for key, each in self._open.items() if each.entry.account != account
        }
        self._recently_granted.clear()
        for lease in self._leases:
            if lease.job_policy.account == account:
                counts = bool(self._counting(lease.request, lease.job_policy))
                self._leases.note_quota(lease, counts)
                if counts and not lease.hosts_actor:
                    self._revoker.revoke(lease, cause="its account's quota has changed")
        self._report()

    def on_quota_grant(self, peer: str, message: QuotaGrant) -> None:
        for asked in self._open.values():
            if asked.message.number == message.number:
                asked.is_granted = message.is_granted
                self._schedule_soon()

    def on_quota_reclaim(self, peer: str, message: QuotaReclaim) -> None:
        lease = self._leases.get(message.lease)
        if lease is None:
            return
        if message.preempts:
            self._preemptor.preempt(lease, "Work of a higher priority needs its part of a quota.")
        else:
            self._reclaimed[lease.number] = lease
            self._schedule_soon()

    def peer_restarted(self, peer: str) -> None:
        self._open.clear()  # The new control service does not know what the old one granted.
        # It may have got the last reports, or not. So each is replaced, if only by an empty one.
        self._last_reported = dict.fromkeys(self._last_reported)
        self._report()
        self._schedule_soon()

    def _counting(self, request: Request, job_policy: JobPolicy) -> tuple[Quota, ...]:
        quotas = quotas_of(job_policy, self._accounts)
        return quotas and tuple(quota for quota in quotas if quota.counts(request))

    def _has_grant_or_ask(self, entry: QueuedRequest) -> bool:
        asked = self._open.get(entry.key)
        if asked is not None:
            return bool(asked.is_granted)
        request = entry.request
        message = QuotaRequest(
            number=next(self._numbers),
            queue_key=entry.queue_key,
            job_policy=entry.job_policy,
            shape=with_gpu_share(request.shape, self._gpu_sizes),
            priority=request.priority,
            preemption_priority=request.preemption_priority,
            depth=request.depth,
            is_command=request.is_command,
        )
        self._open[entry.key] = _OpenRequest(entry, message, self._clock.now())
        self._clock.after(_ANSWER_WAIT_S, self._schedule_soon)
        entry.lease_request.prefer_local = True  # The answer will be of use only on this node.
        return False

    def _report(self) -> None:
        """Reports the accounts whose usage has changed, which includes having dropped to none."""
        reports = {account: QuotaUsage(account, [], []) for account in self._last_reported}

        def report_of(job_policy: JobPolicy) -> QuotaUsage:
            return reports.setdefault(job_policy.account, QuotaUsage(job_policy.account, [], []))

        for lease in self._leases:
            if lease.counts_against_quota:
                report_of(lease.job_policy).holdings.append(_holding_of(lease))
        for asked in self._open.values():
            report_of(asked.entry.job_policy).quota_requests.append(asked.message)
        self._outbox[CONTROL] += [
            report
            for account, report in reports.items()
            if report != self._last_reported.get(account)
        ]
        self._last_reported = {
            account: report
            for account, report in reports.items()
            if report.holdings or report.quota_requests
        }


def _holding_of(lease: Lease) -> QuotaHolding:
    is_stopping = lease.state is LeaseState.STOPPING
    return QuotaHolding(
        number=lease.number,
        queue_key=lease.queue_key,
        job_policy=lease.job_policy,
        held=lease.held,
        priority=lease.request.priority,
        depth=lease.request.depth,
        has_no_end=lease.is_actor or lease.is_stalled,
        may_be_revoked=lease.is_open and not lease.is_actor,
        may_be_preempted=lease.request.grace_s is not None and not is_stopping,
        is_stopping=is_stopping,
        is_command=lease.request.is_command,
    )
