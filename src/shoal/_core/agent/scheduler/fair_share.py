"""Each job's share of the cluster, as one agent sees it: weighted dominant-resource fairness.

A share is what the job holds now, on all nodes. That alone cannot split two CPUs 3:1, so the job's
recent use decides who gets the last lease, and only that one. A newcomer thus gets its part at
once, and nobody is punished for having used an idle cluster.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TypeVar

from shoal._core.agent.leases.lease import TIME_SLICE_S, Lease
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import LeaseRequest
from shoal._core.scheduling.node_view import AccountUsage, NodeView
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import Shape, amount_in, is_implicit

Key = TypeVar("Key")

_TURNS_REMEMBERED = 16
_LONGEST_TURN_S = 3600.0
_IDLE_ACCOUNTS_KEPT = 64


class Share(NamedTuple):
    """A job's dominant share, divided by its weight. The smaller share goes first."""

    smoothed: float  # With recent use counted, for up to one more lease.
    current: float


class _Account:
    """What the programs of one job hold, and have held lately."""

    def __init__(self, now: float) -> None:
        self.held: Counter[str] = Counter()  # On all nodes.
        self.held_here: Counter[str] = Counter()
        self.priorities_here: Counter[int] = Counter()  # Of its leases that hold something.
        self.updated_at = now
        self.age = 0.0  # In units of `FairShare.memory_s`.
        self._averages: dict[str, tuple[float, float]] = {}  # Each with the age that it dates from.

    def average(self, name: str) -> float:
        """A moving average of `held`. It is worked out on demand: there may be thousands."""
        value, age = self._averages.get(name, (0.0, self.age))
        held = self.held[name]
        return held + (value - held) * math.exp(age - self.age)

    def averages(self) -> Iterator[tuple[str, float]]:
        return ((name, self.average(name)) for name in self._averages)

    def change_held(self, amounts: Collection[tuple[str, int]], sign: int) -> None:
        for name, _ in amounts:
            self._averages[name] = self.average(name), self.age
        _add(self.held, amounts, sign)


class FairShare:
    """Keeps the accounts, from this node's leases and from what the other nodes report."""

    def __init__(self, here: NodeView, clock: Clock) -> None:
        self._clock = clock
        self._accounts: dict[str, _Account] = {}
        self._turn_s = TIME_SLICE_S  # How long it usually takes until a lease changes hands.
        self._cluster_totals = Counter(here.resource_pool.total.amounts)
        self._priorities_elsewhere: Counter[int] = Counter()
        self.lowest_group_priority = 0  # Among the placement groups that wait.

    @property
    def memory_s(self) -> float:
        """For about how long past use counts."""
        return _TURNS_REMEMBERED * max(self._turn_s, TIME_SLICE_S)

    def lease_holding_changed(self, lease: Lease, before: Shape) -> None:
        account = self._account(lease.job_policy.job)
        account.change_held(before, -1)
        account.change_held(lease.held, +1)
        _add(account.held_here, before, -1)
        _add(account.held_here, lease.held, +1)
        if bool(lease.held) != bool(before):
            _add(account.priorities_here, [(lease.request.priority, 1)], +1 if lease.held else -1)

    def lease_released(self, lease: Lease) -> None:
        """Updates the moving average of how long a lease takes to change hands."""
        if lease.revoked_at is not None and lease.activated_at is not None and lease.last_begun:
            took_s = self._clock.now() - max(lease.activated_at, lease.revoked_at - TIME_SLICE_S)
            self._turn_s += (min(took_s, _LONGEST_TURN_S) - self._turn_s) / 4

    def node_replaced(self, old: NodeView | None, new: NodeView | None) -> None:
        """Another node has joined (there is no old view), changed, or left (no new one)."""
        if old is not None:
            self._count_usage(old, -1)
        if new is not None:
            self._count_usage(new, +1)
        if old is None and new is not None:
            _add(self._cluster_totals, new.resource_pool.total.amounts.items(), +1)
        if new is None and old is not None:
            _add(self._cluster_totals, old.resource_pool.total.amounts.items(), -1)

    def usage_here(self) -> dict[str, AccountUsage]:
        """By account, for other nodes to see."""
        return {
            name: AccountUsage(dict(account.held_here), min(account.priorities_here))
            for name, account in self._accounts.items()
            if account.priorities_here
        }

    def is_contested(self, lease_request: LeaseRequest) -> bool:
        """Whether the request might go before work on other nodes, by priority or by share."""
        lowest_priority = min([0, self.lowest_group_priority, *self._priorities_elsewhere])
        if lease_request.request.priority > lowest_priority:
            return True
        own = lease_request.job.job_policy.job
        return any(account.held for name, account in self._accounts.items() if name != own)

    def share_for(self, lease_request: LeaseRequest) -> Share:
        """The share of the job that asks."""
        return self._share(lease_request.job.job_policy, lease_request.request.shape, freed=())

    def share_without(self, lease: Lease) -> Share:
        """The share of a lease's job, if the lease were to end and be asked for again."""
        return self._share(lease.job_policy, lease.request.shape, freed=lease.held)

    def recent_share(self, job_policy: JobPolicy) -> float:
        averages = self._account(job_policy.job).averages()
        shares = (amount / self._total(name) for name, amount in averages)
        return max(shares, default=0.0) / job_policy.weight

    def _share(self, job_policy: JobPolicy, asked: Shape, freed: Shape) -> Share:
        account = self._account(job_policy.job)
        smoothed = 0.0
        current = 0.0
        for name in account.held.keys() | dict(asked):
            held = account.held[name] - amount_in(freed, name)
            lease_size = amount_in(asked, name)
            # Taken halfway through the coming turn, or light jobs would be rounded up.
            average = account.average(name) + lease_size * self._turn_s / (2 * self.memory_s)
            total = self._total(name)
            smoothed = max(smoothed, min(max(average, held), held + lease_size) / total)
            current = max(current, held / total)
        return Share(smoothed / job_policy.weight, current / job_policy.weight)

    def _total(self, name: str) -> float:
        """An implicit resource belongs to one deployment, so using it takes from nobody's share."""
        return self._cluster_totals[name] or (math.inf if is_implicit(name) else 1)

    def _count_usage(self, node: NodeView, sign: int) -> None:
        for name, usage in node.usage.items():
            self._account(name).change_held(usage.held.items(), sign)
            _add(self._priorities_elsewhere, [(usage.lowest_priority, 1)], sign)

    def _account(self, name: str) -> _Account:
        """Finds or opens an account, and brings its age up to date."""
        now = self._clock.now()
        if name not in self._accounts:
            self._forget_oldest_idle_accounts()
            self._accounts[name] = _Account(now)
        account = self._accounts[name]
        account.age += (now - account.updated_at) / self.memory_s
        account.updated_at = now
        return account

    def _forget_oldest_idle_accounts(self) -> None:
        idle = [name for name, account in self._accounts.items() if not account.held]
        for name in idle[:-_IDLE_ACCOUNTS_KEPT]:
            del self._accounts[name]


def _add(counter: Counter[Key], amounts: Iterable[tuple[Key, int]], sign: int) -> None:
    """Adds or subtracts, and drops the keys that reach zero."""
    for key, amount in amounts:
        counter[key] += sign * amount
        if not counter[key]:
            del counter[key]
