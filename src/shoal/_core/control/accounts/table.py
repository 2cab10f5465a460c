"""The accounts' weights and quotas, and their shares as the control service sees them.

An account needs no setting up: one that was never set has a weight of 1 and no quota.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from shoal._core.control.accounts.past_use import PastUse
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.records import Records, SavedAccount, SavedPastUse
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import AccountList, AccountRecord
from shoal._core.scheduling import phrases
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Account
from shoal._core.scheduling.feasibility import why_over_quota
from shoal._core.scheduling.quotas import Quota, quotas_of
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import Shape, is_implicit

_Held = defaultdict[str, Counter[str]]


class AccountTable:
    """Other machines read it, and only `AccountManager` changes it."""

    def __init__(self, clock: Clock, nodes: NodeTable, records: Records) -> None:
        saved = records.restore("account", SavedAccount)
        # Of those that have been set.
        self.settings = {name: Account(each.weight, each.quota) for name, each in saved.items()}
        self.past_use = PastUse(records)
        self.accounts: dict[str, Account] = {}  # With past use counted, as the agents have them.
        # For how many changes of each account's quota some agents have yet to report anew.
        self.quota_changes: Counter[str] = Counter()
        self._clock = clock
        self._nodes = nodes
        self._records = records
        self.count_past_use()

    def quotas_of(self, job_policy: JobPolicy) -> tuple[Quota, ...]:
        return quotas_of(job_policy, self.settings)

    def quota_refusal(self, job_policy: JobPolicy, shape: Shape) -> str:
        """Why so much can never fit the job's quota or its account's. Empty if it can."""
        cause = why_over_quota(shape, self.quotas_of(job_policy))
        if cause is None:
            return ""
        asked = f"It asks for {phrases.amounts(shape)}."
        return " ".join([asked, *phrases.infeasible(cause), phrases.remedy(cause)])

    def ranks(self, job_policies: Collection[JobPolicy]) -> dict[JobPolicy, tuple[float, ...]]:
        """Between equal priorities the lower goes first: by account's share, then by job's."""
        if len(job_policies) < 2:
            return dict.fromkeys(job_policies, ())
        totals = self._cluster_totals()
        by_account, by_job = self._held()

        def part(held: Counter[str]) -> float:
            return max((held[name] / totals[name] for name in held if totals[name]), default=0.0)

        ranks: dict[JobPolicy, tuple[float, ...]] = {}
        for job_policy in job_policies:
            account = self.accounts.get(job_policy.account, DEFAULT_ACCOUNT)
            ranks[job_policy] = (
                part(by_account[job_policy.account]) / account.effective_weight,
                account.past_use_rank,
                part(by_job[job_policy.job]) / job_policy.weight,
            )
        return ranks

    def describe(self) -> AccountList:
        self.past_use.fade(self._clock.date())
        held, _ = self._held()
        waiting = {name for view in self._nodes.current_views() for name in view.waiting_accounts}
        records = []
        for name in sorted(self.accounts.keys() | held | waiting):
            past = self.past_use.by_account.get(name) or SavedPastUse(faded_at=0.0)
            record = AccountRecord(
                name=name,
                account=self.accounts.get(name, DEFAULT_ACCOUNT),
                is_set=name in self.settings,
                held=_without_implicit(held[name].items()),
                past_cpu_s=past.cpu_s,
                past_gpu_s=past.gpu_s,
            )
            records.append(record)
        return AccountList(records, self.past_use.half_life_s)

    def set(self, name: str, account: Account | None) -> None:
        """None forgets what was set."""
        if account is None:
            del self.settings[name]
            self._records.erase("account", name)
        else:
            self.settings[name] = account
            self._records.save("account", name, SavedAccount(account.weight, account.quota))
        self.count_past_use()

    def count_past_use(self) -> None:
        self.past_use.fade(self._clock.date())
        self.accounts = self.past_use.applied_to(self.settings, self._cluster_totals())

    def _cluster_totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for node in self._nodes.alive.values():
            totals.update(node.view.resource_pool.total.amounts)
        return totals

    def _held(self) -> tuple[_Held, _Held]:
        """By account, and by job."""
        by_account: _Held = defaultdict(Counter)
        by_job: _Held = defaultdict(Counter)
        for node in self._nodes.alive.values():
            for job, usage in node.view.usage.items():
                by_account[usage.account].update(usage.held)
                by_job[job].update(usage.held)
        return by_account, by_job


def _without_implicit(amounts: Iterable[tuple[str, int]]) -> Shape:
    return tuple(sorted(each for each in amounts if not is_implicit(each[0])))
