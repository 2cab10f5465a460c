"""Each job's share of the cluster, as one agent reckons it: weighted dominant-resource fairness.

A share is what the job holds now, on all nodes. That cannot split two CPUs 3:1, so the job's recent
use of this node decides the last lease, and only that one: a newcomer gets its part at once, and
nobody is punished for having used an idle cluster.
"""

import math
from collections import Counter

from shoal.node.cluster import ClusterView
from shoal.node.leases import SLICE_S, Lease
from shoal.scheduling.request import Entitlement, Usage
from shoal.scheduling.resources import Shape, amount_in
from shoal.wire.machine import Clock
from shoal.wire.messages import Want

_TURNS_REMEMBERED = 12
_LONGEST_TURN_S = 3600.0
_IDLE_ACCOUNTS_KEPT = 64


class _Account:
    def __init__(self, now: float) -> None:
        self.held: Counter[str] = Counter()
        self.past: dict[str, float] = {}  # A moving average of `held`.
        self.priorities: Counter[int] = Counter()  # Of the leases that hold something.
        self.as_of = now


class Shares:
    def __init__(self, cluster: ClusterView, clock: Clock) -> None:
        self._cluster = cluster
        self._clock = clock
        self._accounts: dict[str, _Account] = {}
        self._turn_s = SLICE_S  # How long it usually takes until a lease changes hands.
        self._edition = -1
        self._totals: Counter[str] = Counter()
        self._elsewhere: dict[str, Counter[str]] = {}
        self._lowest_elsewhere = 0

    @property
    def memory_s(self) -> float:
        return _TURNS_REMEMBERED * self._turn_s

    def on_held(self, lease: Lease, before: Shape) -> None:
        name = lease.entitlement.account
        if name not in self._accounts:
            idle = [key for key, account in self._accounts.items() if not account.priorities]
            for key in idle[:-_IDLE_ACCOUNTS_KEPT]:
                del self._accounts[key]
            self._accounts[name] = _Account(self._clock.now())
        account = self._up_to_date(self._accounts[name])
        for sign, shape in (-1, before), (1, lease.held):
            for resource, amount in shape:
                account.held[resource] += sign * amount
        priority = lease.request.priority
        account.priorities[priority] += bool(lease.held) - bool(before)
        if not account.priorities[priority]:
            del account.priorities[priority]

    def on_released(self, lease: Lease) -> None:
        if lease.cut_at is not None and lease.begun:
            took_s = min(self._clock.now() - lease.cut_at + SLICE_S, _LONGEST_TURN_S)
            self._turn_s += (took_s - self._turn_s) / 4

    def published(self) -> dict[str, Usage]:
        return {
            name: Usage({r: n for r, n in account.held.items() if n}, min(account.priorities))
            for name, account in self._accounts.items()
            if account.priorities
        }

    def is_contested(self, want: Want) -> bool:
        """Whether the order of the queue may matter on other nodes too."""
        self._refresh()
        own = want.job.entitlement.account
        return (
            want.request.priority > self._lowest_elsewhere
            or any(name != own for name in self._elsewhere)
            or any(name != own and account.priorities for name, account in self._accounts.items())
        )

    def of_want(self, want: Want) -> tuple[float, float]:
        return self._share(want.job.entitlement, want.request.shape, ())

    def without(self, lease: Lease) -> tuple[float, float]:
        """The share of its job, were the lease to end and be asked for again."""
        return self._share(lease.entitlement, lease.request.shape, lease.held)

    def lately(self, entitlement: Entitlement) -> float:
        return self._share(entitlement, tuple(self._cluster.here.room.total.amounts.items()), ())[0]

    def _share(self, entitlement: Entitlement, lease: Shape, freed: Shape) -> tuple[float, float]:
        """With recent use counted for up to one more lease, and without."""
        self._refresh()
        account = self._accounts.get(entitlement.account) or _Account(0.0)
        elsewhere = self._elsewhere.get(entitlement.account) or Counter()
        past, smoothed, exact = self._up_to_date(account).past, 0.0, 0.0
        for name in past.keys() | account.held.keys() | elsewhere.keys():
            here = account.held[name] - amount_in(freed, name)
            held, total = here + elsewhere.get(name, 0), self._totals[name] or 1
            extra = min(max(0.0, past.get(name, 0.0) - here), amount_in(lease, name))
            smoothed, exact = max(smoothed, (held + extra) / total), max(exact, held / total)
        return smoothed / entitlement.weight, exact / entitlement.weight

    def _up_to_date(self, account: _Account) -> _Account:
        now = self._clock.now()
        kept = math.exp((account.as_of - now) / self.memory_s)
        account.as_of = now
        for name, held in account.held.items():
            account.past[name] = held + (account.past.get(name, 0.0) - held) * kept
        return account

    def _refresh(self) -> None:
        cluster = self._cluster
        if self._edition == cluster.edition:
            return
        self._edition = cluster.edition
        self._totals, self._elsewhere, self._lowest_elsewhere = Counter(), {}, 0
        for node in cluster.nodes.values():
            self._totals.update(node.room.total.amounts)
            for name, usage in node.usage.items() if node is not cluster.here else ():
                self._elsewhere.setdefault(name, Counter()).update(usage.held)
                self._lowest_elsewhere = min(self._lowest_elsewhere, usage.lowest_priority)
