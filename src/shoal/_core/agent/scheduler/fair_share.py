"""The shares of accounts, and of the jobs within each account, as one agent sees them.

Two jobs are compared by their accounts' shares or, if they have the same account, by their own.
A share counts what is held on all nodes. `_core/scheduling/shares.py` has the arithmetic.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from shoal._core.agent.leases.lease import TIME_SLICE_S, Lease
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import LeaseRequest
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Accounts
from shoal._core.scheduling.node_view import JobUsage, NodeView
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import Shape
from shoal._core.scheduling.shares import Share, Shares, add_amounts

_TURNS_IN_MEMORY = 16
_LONGEST_TURN_S = 86_400.0
_NO_SHARE = Share(0.0, 0.0)

_Amounts = Collection[tuple[str, int]]


class _HeldHere(NamedTuple):
    """What one job holds on this node."""

    account: str
    amounts: Counter[str]
    priorities: Counter[int]  # Of its leases and bundles.


class FairShare:
    """Keeps the shares, from this node's leases and bundles and from what other nodes report."""

    def __init__(self, here: NodeView, accounts: Accounts, clock: Clock) -> None:
        self.lowest_group_priority = 0  # Among the placement groups that wait.
        self._accounts = accounts
        self._clock = clock
        self._turn_s = TIME_SLICE_S  # How long it usually takes until a lease changes hands.
        self._account_shares = Shares(clock.now, self.memory_s)
        self._job_shares: dict[str, Shares] = {}  # By account.
        self._here: dict[str, _HeldHere] = {}  # By job.
        self._holdings_here: Counter[str] = Counter()  # How many leases and bundles, by account.
        self._jobs_elsewhere: Counter[str] = Counter()  # On how many nodes each holds something.
        self._priorities_elsewhere: Counter[int] = Counter()
        self._cluster_totals = Counter(here.resource_pool.total.amounts)

    def memory_s(self) -> float:
        """For about how long recent use counts."""
        return _TURNS_IN_MEMORY * max(self._turn_s, TIME_SLICE_S)

    def holding_changed(
        self, job_policy: JobPolicy, priority: int, before: Shape, after: Shape, *, is_charged: bool
    ) -> None:
        """Of a lease or a bundle here. Work in a bundle is not charged, since the bundle is."""
        if not (before or after):
            return
        account, job = job_policy.account, job_policy.job
        here = self._here.get(job)
        if here is None:
            here = self._here[job] = _HeldHere(account, Counter(), Counter())
        if is_charged:
            self._charge(account, job, before, after)
            add_amounts(here.amounts, before, -1)
            add_amounts(here.amounts, after, +1)
        if not (before and after):
            sign = +1 if after else -1
            add_amounts(here.priorities, [(priority, 1)], sign)
            add_amounts(self._holdings_here, [(account, 1)], sign)
        if not here.priorities:
            del self._here[job]

    def lease_released(self, lease: Lease) -> None:
        """Lets recent use fade, and learns how long a lease takes to change hands."""
        if lease.activated_at is None or not lease.request.shape:
            return
        account = lease.job_policy.account
        self._account_shares.note_hand_over(self._holdings_here.total() + 1)
        self._jobs_of(account).note_hand_over(self._holdings_here[account] + 1)
        if lease.request.is_command or lease.last_begun:
            wanted_since = max(lease.activated_at, (lease.revoked_at or 0.0) - TIME_SLICE_S)
            took_s = self._clock.now() - wanted_since
            self._turn_s += (min(took_s, _LONGEST_TURN_S) - self._turn_s) / 4

    def node_replaced(self, old: NodeView | None, new: NodeView | None) -> None:
        """Another node has joined (there is no old view), changed, or left (no new one)."""
        before, after = old.usage if old else {}, new.usage if new else {}
        for job, usage in after.items():
            if usage != before.get(job):
                self._count_elsewhere(job, usage, +1)
        for job, usage in before.items():
            if usage != after.get(job):
                self._count_elsewhere(job, usage, -1)
        if old is None and new is not None:
            add_amounts(self._cluster_totals, new.resource_pool.total.amounts.items(), +1)
        if new is None and old is not None:
            add_amounts(self._cluster_totals, old.resource_pool.total.amounts.items(), -1)

    def usage_here(self) -> dict[str, JobUsage]:
        """By job, for other nodes to see."""
        return {
            job: JobUsage(here.account, dict(here.amounts), min(here.priorities))
            for job, here in self._here.items()
        }

    def is_contested(self, lease_request: LeaseRequest) -> bool:
        """Whether the request might go before work on other nodes, by priority or by share."""
        lowest_priority = min([0, self.lowest_group_priority, *self._priorities_elsewhere])
        if lease_request.request.priority > lowest_priority:
            return True
        own = lease_request.job.job_policy.job
        return any(job != own for jobs in (self._here, self._jobs_elsewhere) for job in jobs)

    def rank_among_accounts(self, lease_request: LeaseRequest) -> tuple[float, ...]:
        """The lower goes first."""
        job_policy, request = lease_request.job.job_policy, lease_request.request
        if request.membership is not None:
            return (*_NO_SHARE, 0)
        account = self._accounts.get(job_policy.account, DEFAULT_ACCOUNT)
        return (*self._account_share(job_policy, request.shape), account.past_use_rank)

    def rank_within_account(self, lease_request: LeaseRequest) -> tuple[float, ...]:
        """The lower goes first."""
        job_policy, request = lease_request.job.job_policy, lease_request.request
        if request.membership is not None:
            return _NO_SHARE
        if request.is_command:
            is_new = self._jobs_of(job_policy.account).is_new(job_policy.job)
            if is_new or lease_request.count == 1:
                # Such commands go first, and by arrival, whatever their sizes and weights. Their
                # queues' numbers give the same order on every node.
                return (-1 - request.depth, lease_request.queue)
        return self._job_share(job_policy, request.shape)

    def compare(self, lease_request: LeaseRequest, lease: Lease) -> tuple[Share, Share]:
        """The share of a job that waits, and that of a lease's job if the lease were to end."""
        waiting = lease_request.job.job_policy
        is_one_account = waiting.account == lease.job_policy.account
        share = self._job_share if is_one_account else self._account_share
        return (
            share(waiting, lease_request.request.shape),
            share(lease.job_policy, lease.request.shape, lease.held),
        )

    def has_had_more(self, first: JobPolicy, second: JobPolicy) -> bool:
        """Whether the first job has lately had a larger share than the second."""

        def recent_share(job_policy: JobPolicy) -> float:
            if first.account == second.account:
                shares, name = self._jobs_of(first.account), job_policy.job
                return shares.recent_share_of(name, job_policy.weight, self._cluster_totals)
            name, weight = job_policy.account, self._weight_of(job_policy.account)
            return self._account_shares.recent_share_of(name, weight, self._cluster_totals)

        return recent_share(first) > recent_share(second)

    def _account_share(self, job_policy: JobPolicy, asked: Shape, freed: Shape = ()) -> Share:
        name, weight = job_policy.account, self._weight_of(job_policy.account)
        return self._account_shares.share_of(name, weight, self._cluster_totals, asked, freed)

    def _job_share(self, job_policy: JobPolicy, asked: Shape, freed: Shape = ()) -> Share:
        shares, weight = self._jobs_of(job_policy.account), job_policy.weight
        return shares.share_of(job_policy.job, weight, self._cluster_totals, asked, freed)

    def _weight_of(self, account: str) -> float:
        return self._accounts.get(account, DEFAULT_ACCOUNT).effective_weight

    def _jobs_of(self, account: str) -> Shares:
        if account not in self._job_shares:
            self._job_shares[account] = Shares(self._clock.now, self.memory_s)
        return self._job_shares[account]

    def _charge(self, account: str, job: str, before: _Amounts, after: _Amounts) -> None:
        self._account_shares.change(account, before, after)
        self._jobs_of(account).change(job, before, after)

    def _count_elsewhere(self, job: str, usage: JobUsage, sign: int) -> None:
        if held := usage.held.items():
            self._charge(usage.account, job, held if sign < 0 else (), held if sign > 0 else ())
        add_amounts(self._jobs_elsewhere, [(job, 1)], sign)
        add_amounts(self._priorities_elsewhere, [(usage.lowest_priority, 1)], sign)
