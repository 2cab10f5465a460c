"""Keeps each account within its quota, across all nodes.

Before an agent grants a lease to a job with a quota, it asks here. It does so by reporting all that
the job's account holds and asks for on its node. A request that has been granted counts as held
until the agent's next report shows what became of it. A placement group counts as one more
*reporter*, under its own id. While a request is refused, quota is *reclaimed* for it from less
urgent work of the same account.

Nothing is saved: after a restart the agents report again, and nothing is granted until all have.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shoal._core.control.nodes.states import NodeTable
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    GroupSpec,
    QuotaGrant,
    QuotaHolding,
    QuotaReclaim,
    QuotaRequest,
    QuotaUsage,
)
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.quotas import group_charge, over_quota
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import Shape, amount_in, sum_of

_KEEP_AFTER_S = 1.0
_RECLAIM_INTERVAL_S = 0.02
_RECLAIMED_FOR = 8  # For how many refused requests at a time quota is reclaimed.


class _Reclaim(NamedTuple):
    """An order to an agent to give up a lease."""

    agent: str
    lease: int
    preempts: bool  # Otherwise its running task may finish.


class _Account:
    """What the jobs under one quota hold and ask for. Requests go by reporter and number."""

    def __init__(self) -> None:
        self.usages: dict[str, QuotaUsage] = {}  # By agent or group.
        self.held: Counter[str] = Counter()
        self.pinned: Counter[str] = Counter()  # The part of that which no task's end frees.
        self.since: dict[tuple[str, int], float] = {}  # When each request was first made.
        self.answers: dict[tuple[str, int], bool] = {}  # The last that was sent for each.
        self.reclaims_sent: set[_Reclaim] = set()

    def replace(self, reporter: str, usage: QuotaUsage | None, now: float) -> None:
        """Takes a new report. The requests in it that were refused will be answered again."""
        old = self.usages.pop(reporter, None)
        asked = {request.number for request in usage.quota_requests} if usage else set()
        if usage is not None:
            self._count(usage, 1)
        if old is not None:
            self._count(old, -1)
            for request in old.quota_requests:
                if request.number not in asked:
                    del self.since[reporter, request.number]
                if request.number not in asked or not self.is_granted(reporter, request):
                    self.answers.pop((reporter, request.number), None)
        for number in sorted(asked):
            self.since.setdefault((reporter, number), now)
        if usage and (usage.holdings or usage.quota_requests):
            self.usages[reporter] = usage

    def is_granted(self, reporter: str, request: QuotaRequest) -> bool:
        return self.answers.get((reporter, request.number), False)

    def in_line(self) -> list[tuple[str, QuotaRequest]]:
        """The requests with their reporters: by priority, then the deepest, then the oldest."""

        def rank(entry: tuple[str, QuotaRequest]) -> tuple[int, int, float]:
            reporter, request = entry
            return -request.priority, -request.depth, self.since[reporter, request.number]

        quota_requests = [
            (reporter, request)
            for reporter, usage in self.usages.items()
            for request in usage.quota_requests
        ]
        return sorted(quota_requests, key=rank)

    def _count(self, usage: QuotaUsage, sign: int) -> None:
        for holding in usage.holdings:
            for name, amount in holding.held:
                self.held[name] += sign * amount
                if holding.has_no_end:
                    self.pinned[name] += sign * amount


class QuotaManager:
    """Grants and refuses quota."""

    def __init__(
        self, outbox: Outbox, clock: Clock, nodes: NodeTable, group_granted: Callable[[], None]
    ) -> None:
        """`group_granted` is called when a placement group that was refused gets its quota."""
        self._group_granted = group_granted
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._accounts: dict[str, _Account] = {}
        self._groups: dict[str, _Account] = {}  # The groups that have been refused, by id.
        self._settle_soon = Debounce(clock, self._settle_all)
        self._reclaim_soon = Debounce(clock, self._reclaim_all, _RECLAIM_INTERVAL_S)
        self._settle_later = Debounce(clock, self._settle_soon, _KEEP_AFTER_S / 2)

    def on_quota_usage(self, peer: str, message: QuotaUsage) -> None:
        if self._nodes.is_alive(peer):
            self._report(peer, message)

    def claim(self, spec: GroupSpec, layout: int, node_ids: list[str]) -> bool:
        """Counts a group against its quota if there is room, and otherwise puts it in line."""
        if not spec.job_policy.quota:
            return True
        request = QuotaRequest(
            number=layout,
            queue_key=(spec.group, 0),
            shape=self._charge(spec, layout, node_ids),
            priority=spec.priority,
            preemption_priority=spec.preemption_priority,
        )
        account = self._report(spec.group, QuotaUsage(spec.job_policy, [], [request]))
        self._settle(account)
        if account.is_granted(spec.group, request):
            self.hold(spec, layout, node_ids)
            return True
        self._groups[spec.group] = account
        return False

    def hold(self, spec: GroupSpec, layout: int, node_ids: list[str]) -> None:
        """Counts a group against its quota, whether or not there is room."""
        if spec.job_policy.quota:
            holding = QuotaHolding(
                number=0,
                queue_key=(spec.group, 0),
                held=self._charge(spec, layout, node_ids),
                priority=spec.priority,
            )
            self._report(spec.group, QuotaUsage(spec.job_policy, [holding], []))

    def release(self, spec: GroupSpec) -> None:
        """Forgets what a group holds or asks for."""
        if spec.job_policy.quota:
            self._report(spec.group, QuotaUsage(spec.job_policy, [], []))

    def is_beyond(self, spec: GroupSpec, layout: int, node_ids: list[str]) -> bool:
        """Whether this layout alone is more than the quota."""
        return bool(over_quota(self._charge(spec, layout, node_ids), spec.job_policy.quota, {}))

    def is_refused(self, group: str) -> bool:
        return group in self._groups

    def take_back_unused(self) -> None:
        """Frees the quota of groups that were granted it, and then found no place."""
        for group, account in list(self._groups.items()):
            usage = account.usages[group]
            if account.is_granted(group, usage.quota_requests[0]):
                self._report(group, QuotaUsage(usage.job_policy, [], []))

    def _charge(self, spec: GroupSpec, layout: int, node_ids: list[str]) -> Shape:
        views = [record.view for record in self._nodes.alive.values()]
        return group_charge(spec.layouts[layout].shapes, node_ids, views)

    def _report(self, reporter: str, usage: QuotaUsage) -> _Account:
        account = self._account_of(usage.job_policy)
        account.replace(reporter, usage, self._clock.now())
        self._groups.pop(reporter, None)
        self._settle_soon()
        return account

    def _account_of(self, job_policy: JobPolicy) -> _Account:
        return self._accounts.setdefault(job_policy.job, _Account())

    def node_died(self, node: NodeView) -> None:
        for account in self._accounts.values():
            account.replace(node.address, None, self._clock.now())
        self._settle_soon()

    def _settle_all(self) -> None:
        self._accounts = {name: each for name, each in self._accounts.items() if each.usages}
        for account in self._accounts.values():
            self._settle(account)

    def _settle(self, account: _Account) -> None:
        """Answers the account's requests in order. An answer is sent only if it has changed."""
        line = account.in_line()
        used = account.held.copy()
        for reporter, request in line:
            if account.is_granted(reporter, request):
                used.update(dict(request.shape))
        for reporter, request in line:
            key = (reporter, request.number)
            quota = account.usages[reporter].job_policy.quota
            if account.answers.get(key):
                continue
            fits = not (self._nodes.restored or over_quota(request.shape, quota, used))
            if fits or self._is_kept_for(account, reporter, request):
                used.update(dict(request.shape))
            if account.answers.get(key) is not fits:
                account.answers[key] = fits
                if self._nodes.is_alive(reporter):
                    self._outbox[reporter].append(QuotaGrant(request.number, fits))
                elif fits and reporter in self._groups:
                    self._group_granted()
            if not fits:
                self._reclaim_soon()
                self._settle_later()

    def _is_kept_for(self, account: _Account, reporter: str, request: QuotaRequest) -> bool:
        """Whether the requests behind a refused one must wait, so that a large one gets its turn.

        After the first 8 s they are let through now and then, ever more rarely, because a task that
        holds quota may be waiting for one of them.
        """
        if over_quota(request.shape, account.usages[reporter].job_policy.quota, account.pinned):
            return False
        waited = (self._clock.now() - account.since[reporter, request.number]) / _KEEP_AFTER_S
        if waited < 1:
            others = (other for usage in account.usages.values() for other in usage.quota_requests)
            return any(other.priority < request.priority for other in others)
        return waited < 8 or math.log2(waited) % 1 > 0.25

    def _reclaim_all(self) -> None:
        """Tells agents which leases to give up, for the first requests that are refused."""
        for account in self._accounts.values():
            refused = [entry for entry in account.in_line() if not account.is_granted(*entry)]
            holdings = [
                (agent, holding)
                for agent, usage in account.usages.items()
                for holding in usage.holdings
            ]
            reclaims: dict[_Reclaim, None] = {}
            for reporter, request in refused[:_RECLAIMED_FOR]:
                quota = account.usages[reporter].job_policy.quota
                reclaims.update(dict.fromkeys(_reclaims_for(account, quota, request, holdings)))
            for reclaim in reclaims:
                if reclaim not in account.reclaims_sent:
                    self._outbox[reclaim.agent].append(
                        QuotaReclaim(reclaim.lease, reclaim.preempts)
                    )
            account.reclaims_sent = set(reclaims)


def _reclaims_for(
    account: _Account, quota: Shape, request: QuotaRequest, holdings: list[tuple[str, QuotaHolding]]
) -> Iterator[_Reclaim]:
    """The leases that should make way for a refused request."""
    scarce = over_quota(request.shape, quota, account.held)
    if not scarce:
        return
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
    if over_quota(request.shape, quota, account.pinned):
        return
    counts = Counter(each.queue_key for _, each in holdings if each.may_be_revoked)
    own = counts[request.queue_key]
    for agent, rival in rivals:
        if not rival.may_be_revoked or rival.queue_key == request.queue_key:
            continue
        has_more = rival.depth <= request.depth and counts[rival.queue_key] > own + 1
        is_unfair = rival.priority == request.priority and (has_more or not own)
        if rival.priority < request.priority or is_unfair:
            yield _Reclaim(agent, rival.number, preempts=False)


def _is_over(request: QuotaRequest, quota: Shape, holdings: list[QuotaHolding]) -> bool:
    return bool(over_quota(request.shape, quota, dict(sum_of(each.held for each in holdings))))
