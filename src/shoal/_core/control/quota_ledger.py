"""What one account holds and asks for under quotas: under its own, and under those of its jobs."""

from collections import Counter
from collections.abc import Iterator, Mapping

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import QuotaHolding, QuotaRequest, QuotaUsage
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import CPU, Shape, amount_in, sum_of
from shoal._core.scheduling.shares import Share, Shares, add_amounts

_NEWCOMER_AFTER_S = 10.0


class Amounts:
    """Some amounts of each job of an account, and those of all its jobs together."""

    def __init__(self) -> None:
        self.total: Counter[str] = Counter()
        self._by_job: dict[str, Counter[str]] = {}

    def under(self, quota: Quota) -> Mapping[str, int]:
        return self.total if quota.job is None else self.of_job(quota.job)

    def of_job(self, job: str) -> Mapping[str, int]:
        return self._by_job.get(job, {})

    def add(self, job: str, shape: Shape, sign: int = 1, *, to_total: bool = True) -> None:
        if to_total:
            add_amounts(self.total, shape, sign)
        add_amounts(self._by_job.setdefault(job, Counter()), shape, sign)
        if not self._by_job[job]:
            del self._by_job[job]

    def copy(self) -> "Amounts":
        copy = Amounts()
        copy.total = self.total.copy()
        copy._by_job = {job: amounts.copy() for job, amounts in self._by_job.items()}
        return copy


class QuotaLedger:
    """The last report of each reporter. Requests go by reporter and number."""

    def __init__(self, clock: Clock) -> None:
        self.usages: dict[str, QuotaUsage] = {}  # By agent or group.
        self.held = Amounts()
        self.pinned = Amounts()  # The part of that which no task's end frees.
        self._commands = Amounts()  # The part that jobs' commands hold.
        self.since: dict[tuple[str, int], float] = {}  # When each request was first made.
        self.answers: dict[tuple[str, int], bool] = {}  # The last that was sent for each.
        self._clock = clock
        self._shares = Shares(clock.now, lambda: _NEWCOMER_AFTER_S)

    def replace(self, reporter: str, usage: QuotaUsage | None) -> None:
        """Takes a new report. The requests in it that were refused will be answered again."""
        old = self.usages.pop(reporter, None)
        asked = {request.number for request in usage.quota_requests} if usage else set()
        self._replace_holdings(old.holdings if old else [], usage.holdings if usage else [])
        if old is not None:
            for request in old.quota_requests:
                if request.number not in asked:
                    del self.since[reporter, request.number]
                if request.number not in asked or not self.is_granted(reporter, request):
                    self.answers.pop((reporter, request.number), None)
        for number in sorted(asked):
            self.since.setdefault((reporter, number), self._clock.now())
        if usage and (usage.holdings or usage.quota_requests):
            self.usages[reporter] = usage

    def is_granted(self, reporter: str, request: QuotaRequest) -> bool:
        return self.answers.get((reporter, request.number), False)

    def holdings(self) -> Iterator[tuple[str, QuotaHolding]]:
        """Each with its reporter."""
        for reporter, usage in self.usages.items():
            for holding in usage.holdings:
                yield reporter, holding

    def requests(self) -> Iterator[tuple[str, QuotaRequest]]:
        """Each with its reporter."""
        for reporter, usage in self.usages.items():
            for request in usage.quota_requests:
                yield reporter, request

    def is_awaited(self, request: QuotaRequest) -> bool:
        """Whether a command that holds some of the quota may be waiting for it."""
        return any(map(self._commands.of_job, request.awaited_by))

    def limits_for(self, request: QuotaRequest, quota: Quota) -> Shape:
        """The quota's limits, raised by the CPUs that commands must lend to the request.

        They lend only if the end of every task would leave too little. See `scheduling/lending.py`.
        """
        limit = dict(quota.limits).get(CPU)
        if limit is None or not self.is_awaited(request):
            return quota.limits
        lasting = sum(each.under(quota).get(CPU, 0) for each in (self.pinned, self._commands))
        if lasting + amount_in(request.shape, CPU) <= limit:
            return quota.limits
        # Two jobs may each need the CPUs of both commands.
        waiting = (each for _, each in self.requests() if quota.covers(each.job_policy))
        lenders = {job for each in waiting for job in each.awaited_by if quota.job in (None, job)}
        return sum_of([quota.limits, ((CPU, sum(map(self._command_cpus, lenders))),)])

    def in_line(self, limits: Shape) -> list[tuple[str, QuotaRequest]]:
        """By priority, then by the job's share of the account's limits, then by depth and age."""

        def rank(entry: tuple[str, QuotaRequest]) -> tuple[float, ...]:
            reporter, request = entry
            share = self.share_of(request.job_policy, limits, request.shape) if limits else ()
            return -request.priority, *share, -request.depth, self.since[reporter, request.number]

        return sorted(self.requests(), key=rank)

    def share_of(
        self, job_policy: JobPolicy, limits: Shape, asked: Shape, freed: Shape = ()
    ) -> Share:
        """A job's share of its account's quota. Resources without a limit do not count."""
        totals = dict.fromkeys([*self.held.total, *dict(asked)], 2**62) | dict(limits)
        return self._shares.share_of(job_policy.job, job_policy.weight, totals, asked, freed)

    def _command_cpus(self, job: str) -> int:
        return self._commands.of_job(job).get(CPU, 0)

    def _replace_holdings(self, old: list[QuotaHolding], new: list[QuotaHolding]) -> None:
        before = {holding.number: holding for holding in old}
        for holding in new:
            known = before.pop(holding.number, None)
            if known != holding:
                self._count(holding, +1)
                if known is not None:
                    self._count(known, -1)
        for holding in before.values():
            self._count(holding, -1)
            others = sum(len(usage.holdings) for usage in self.usages.values())
            self._shares.note_hand_over(len(old) + others)

    def _count(self, holding: QuotaHolding, sign: int) -> None:
        job_policy, held = holding.job_policy, holding.held
        self.held.add(job_policy.job, held, sign)
        if holding.is_command:
            self._commands.add(job_policy.job, held, sign)
        elif holding.has_no_end:
            self.pinned.add(job_policy.job, held, sign)
        self._shares.change(job_policy.job, held if sign < 0 else (), held if sign > 0 else ())
