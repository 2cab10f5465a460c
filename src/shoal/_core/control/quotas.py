"""Keeps each job and each account within its quota, across all nodes.

Before an agent grants a lease that counts against a quota, it asks here. It does so by reporting
all that the account holds and asks for under quotas on its node. A request that has been granted
counts as held until the agent's next report shows what became of it. A placement group counts as
one more *reporter*, under its own id. While a request is refused, quota is *reclaimed* for it from
less urgent work under the same quota.

Nothing is saved: after a restart the agents report again, and nothing is granted until all have.
The same goes for an account whose quota has just been changed.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.quota_ledger import QuotaLedger
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    GroupSpec,
    QuotaGrant,
    QuotaHolding,
    QuotaReclaim,
    QuotaRequest,
    QuotaUsage,
)
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT
from shoal._core.scheduling.feasibility import why_over_quota
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.quotas import Quota, group_charge, over_quota
from shoal._core.scheduling.resources import Shape, amount_in, sum_of

_KEEP_AFTER_S = 1.0
_RECLAIM_INTERVAL_S = 0.02
_RECLAIMED_FOR = 8  # For how many refused requests at a time quota is reclaimed.


class _Reclaim(NamedTuple):
    """An order to an agent to give up a lease."""

    agent: str
    lease: int
    preempts: bool  # Otherwise its running task may finish.


class QuotaManager:
    """Grants and refuses quota."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        accounts: AccountTable,
        group_granted: Callable[[], None],
    ) -> None:
        """`group_granted` is called when a placement group that was refused gets its quota."""
        self._group_granted = group_granted
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._accounts = accounts
        self._ledgers: dict[str, QuotaLedger] = {}  # By account.
        self._refused_groups: dict[str, QuotaLedger] = {}  # By id.
        self._reclaims_sent: set[_Reclaim] = set()
        self.settle_soon = Debounce(clock, self._settle_all)
        self._reclaim_soon = Debounce(clock, self._reclaim_all, _RECLAIM_INTERVAL_S)
        self._settle_later = Debounce(clock, self.settle_soon, _KEEP_AFTER_S / 2)

    def on_quota_usage(self, peer: str, message: QuotaUsage) -> None:
        if self._nodes.is_alive(peer):
            self._report(peer, message)

    def claim(self, spec: GroupSpec, layout: int, node_ids: list[str]) -> bool:
        """Counts a group against its quotas if there is room, and otherwise puts it in line."""
        if not self._accounts.quotas_of(spec.job_policy):
            return True
        account = spec.job_policy.account
        request = QuotaRequest(
            number=layout,
            queue_key=(spec.group, 0),
            job_policy=spec.job_policy,
            shape=self._charge(spec, layout, node_ids),
            priority=spec.priority,
            preemption_priority=spec.preemption_priority,
            is_command=spec.is_command,
        )
        ledger = self._report(spec.group, QuotaUsage(account, [], [request]))
        self._settle(account, ledger)
        if ledger.is_granted(spec.group, request):
            self.hold(spec, layout, node_ids)
            return True
        self._refused_groups[spec.group] = ledger
        return False

    def hold(self, spec: GroupSpec, layout: int, node_ids: list[str]) -> None:
        """Counts a group against the quotas that it has now, whether or not there is room."""
        if not self._accounts.quotas_of(spec.job_policy):
            self.release(spec)
            return
        holding = QuotaHolding(
            number=0,
            queue_key=(spec.group, 0),
            job_policy=spec.job_policy,
            held=self._charge(spec, layout, node_ids),
            priority=spec.priority,
            has_no_end=not spec.is_command,
            is_command=spec.is_command,
        )
        self._report(spec.group, QuotaUsage(spec.job_policy.account, [holding], []))

    def release(self, spec: GroupSpec) -> None:
        """Forgets what a group holds or asks for."""
        account = spec.job_policy.account
        if account in self._ledgers and spec.group in self._ledgers[account].usages:
            self._report(spec.group, QuotaUsage(account, [], []))

    def is_beyond(self, spec: GroupSpec, layout: int, node_ids: list[str]) -> bool:
        """Whether this layout alone is more than a quota."""
        total = self._charge(spec, layout, node_ids)
        return why_over_quota(total, self._accounts.quotas_of(spec.job_policy)) is not None

    def is_refused(self, group: str) -> bool:
        return group in self._refused_groups

    def take_back_unused(self) -> None:
        """Frees the quota of groups that were granted it, and then found no place."""
        for group, ledger in list(self._refused_groups.items()):
            usage = ledger.usages[group]
            if ledger.is_granted(group, usage.quota_requests[0]):
                self._report(group, QuotaUsage(usage.account, [], []))

    def node_died(self, node: NodeView) -> None:
        for ledger in self._ledgers.values():
            ledger.replace(node.address, None)
        self.settle_soon()

    def _charge(self, spec: GroupSpec, layout: int, node_ids: list[str]) -> Shape:
        views = [record.view for record in self._nodes.alive.values()]
        return group_charge(spec.layouts[layout].shapes, node_ids, views)

    def _report(self, reporter: str, usage: QuotaUsage) -> QuotaLedger:
        if usage.account not in self._ledgers:
            self._ledgers[usage.account] = QuotaLedger(self._clock)
        ledger = self._ledgers[usage.account]
        ledger.replace(reporter, usage)
        self._refused_groups.pop(reporter, None)
        self.settle_soon()
        return ledger

    def _settle_all(self) -> None:
        self._ledgers = {name: each for name, each in self._ledgers.items() if each.usages}
        for account, ledger in self._ledgers.items():
            self._settle(account, ledger)

    def _in_line(self, account: str, ledger: QuotaLedger) -> list[tuple[str, QuotaRequest]]:
        return ledger.in_line(self._accounts.settings.get(account, DEFAULT_ACCOUNT).quota)

    def _settle(self, account: str, ledger: QuotaLedger) -> None:
        """Answers the account's requests in order. An answer is sent only if it has changed."""
        line = self._in_line(account, ledger)
        is_count_complete = not (self._nodes.restored or self._accounts.quota_changes[account])
        used = ledger.held.copy()
        for reporter, request in line:
            if ledger.is_granted(reporter, request):
                used.add(request.job_policy.job, request.shape)
        # What is kept for a command must not keep out the work for which running ones wait.
        used_for_awaited = used.copy()
        for reporter, request in line:
            key = (reporter, request.number)
            if ledger.answers.get(key):
                continue
            quotas = self._accounts.quotas_of(request.job_policy)
            counted = used_for_awaited if ledger.is_awaited(request) else used
            full = [
                each
                for each in quotas
                if over_quota(request.shape, ledger.limits_for(request, each), counted.under(each))
            ]
            fits = is_count_complete and not full
            if fits or self._is_kept_for(ledger, reporter, request):
                # What waits for its own job's quota must not hold up the account's other jobs.
                is_job_full = any(each.job is not None for each in full)
                used.add(request.job_policy.job, request.shape, to_total=not is_job_full)
                if fits or not request.is_command or ledger.is_awaited(request):
                    used_for_awaited.add(
                        request.job_policy.job, request.shape, to_total=not is_job_full
                    )
            if ledger.answers.get(key) is not fits:
                ledger.answers[key] = fits
                if self._nodes.is_alive(reporter):
                    self._outbox[reporter].append(QuotaGrant(request.number, fits))
                elif fits and reporter in self._refused_groups:
                    self._group_granted()
            if not fits:
                self._reclaim_soon()
                self._settle_later()

    def _is_kept_for(self, ledger: QuotaLedger, reporter: str, request: QuotaRequest) -> bool:
        """Whether the requests behind a refused one must wait, so that a large one gets its turn.

        After the first 8 s they are let through now and then, ever more rarely, because a task that
        holds quota may be waiting for one of them.
        """
        for quota in self._accounts.quotas_of(request.job_policy):
            if over_quota(request.shape, quota.limits, ledger.pinned.under(quota)):
                return False
        waited = (self._clock.now() - ledger.since[reporter, request.number]) / _KEEP_AFTER_S
        if waited < 1:
            return any(other.priority < request.priority for _, other in ledger.requests())
        return waited < 8 or math.log2(waited) % 1 > 0.25

    def _reclaim_all(self) -> None:
        """Tells agents which leases to give up, for the first requests that are refused."""
        reclaims: dict[_Reclaim, None] = {}
        for account, ledger in self._ledgers.items():
            line = self._in_line(account, ledger)
            refused = [each for reporter, each in line if not ledger.is_granted(reporter, each)]
            for request in _first_of_each_job(refused):
                for quota in self._accounts.quotas_of(request.job_policy):
                    reclaims.update(dict.fromkeys(_reclaims_for(ledger, quota, request)))
        for reclaim in reclaims:
            if reclaim not in self._reclaims_sent:
                self._outbox[reclaim.agent].append(QuotaReclaim(reclaim.lease, reclaim.preempts))
        self._reclaims_sent = set(reclaims)


def _first_of_each_job(requests: list[QuotaRequest]) -> Iterator[QuotaRequest]:
    """The first few of the line, and of each job that has a quota of its own."""
    counts: Counter[str | None] = Counter()
    for request in requests:
        job = request.job_policy.job if request.job_policy.quota else None
        counts[job] += 1
        if counts[job] <= _RECLAIMED_FOR:
            yield request


def _reclaims_for(ledger: QuotaLedger, quota: Quota, request: QuotaRequest) -> Iterator[_Reclaim]:
    """The leases that should make way for a request, if this quota refuses it."""
    scarce = over_quota(request.shape, quota.limits, ledger.held.under(quota))
    if not scarce:
        return
    holdings = [(agent, each) for agent, each in ledger.holdings() if quota.covers(each.job_policy)]
    rivals = [(agent, each) for agent, each in holdings if amount_in(each.held, scarce)]

    # Preempt one lease of the lowest priority, but only if preempting every candidate would do.
    victims = [
        (agent, each)
        for agent, each in rivals
        if each.may_be_preempted and each.priority < request.preemption_priority
    ]
    staying = [each for _, each in holdings if not each.is_stopping]
    unpreemptible = [each for each in staying if all(each is not victim for _, victim in victims)]
    if (
        victims
        and _is_over(request, quota, staying)
        and not _is_over(request, quota, unpreemptible)
    ):
        agent, victim = min(reversed(victims), key=lambda pair: pair[1].priority)
        yield _Reclaim(agent, victim.number, preempts=True)

    # End leases after their running task: those of a lower priority, or with more than their share.
    if over_quota(request.shape, quota.limits, ledger.pinned.under(quota)):
        return
    counts = Counter(each.queue_key for _, each in holdings if each.may_be_revoked)
    own = counts[request.queue_key]
    share = ledger.share_of(request.job_policy, quota.limits, request.shape)
    for agent, rival in rivals:
        if not rival.may_be_revoked or rival.queue_key == request.queue_key:
            continue
        if rival.job_policy.job == request.job_policy.job:
            has_more = not own or (
                rival.depth <= request.depth and counts[rival.queue_key] > own + 1
            )
        else:
            has_more = share < ledger.share_of(
                rival.job_policy, quota.limits, rival.held, rival.held
            )
        if rival.priority < request.priority or (rival.priority == request.priority and has_more):
            yield _Reclaim(agent, rival.number, preempts=False)


def _is_over(request: QuotaRequest, quota: Quota, holdings: list[QuotaHolding]) -> bool:
    held = dict(sum_of(each.held for each in holdings))
    return bool(over_quota(request.shape, quota.limits, held))
