"""The JSON behind the pages of jobs."""

from collections import Counter, defaultdict

from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Accounts
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import UNIT, Shape, sum_of, to_floats
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.views.base import Query, View, leases_snapshot
from shoal._tools.dashboard.views.paging import first_rows
from shoal.util.state._jobs import job_rows


def jobs(cluster: StateReader, query: Query) -> Row:
    shares = _shares(leases_snapshot())
    return {"shares": shares, "rows": first_rows(cluster, job_rows(cluster), "jobs")}


def _shares(snapshot: ClusterSnapshot) -> list[Row]:
    """What each running job holds of the cluster, and what its weight entitles it to."""
    totals: Counter[str] = Counter()
    for node in snapshot.members.values():
        totals.update(node.resource_pool.total.amounts)
    waiting = {each.job_policy.job for each in snapshot.lease_requests if each.count}
    shapes: defaultdict[str, list[Shape]] = defaultdict(list)
    for _, lease in snapshot.leases:
        shapes[lease.job_policy.job].append(lease.held)
    jobs = {job.job_policy.job: job for job in snapshot.running_jobs}
    held = {name: sum_of(shapes[name]) for name in jobs}
    active = [job.job_policy for name, job in jobs.items() if held[name] or name in waiting]
    due = _due_by_weight(active, snapshot.accounts)
    rows = []
    for name, job in jobs.items():
        fractions = [amount / totals[each] for each, amount in held[name] if totals[each]]
        rows.append(
            {
                "job": name,
                "account": job.job_policy.account,
                "job_id": job.job_id,
                "entrypoint": job.entrypoint,
                "weight": job.job_policy.weight,
                "quota": {each: amount / UNIT for each, amount in job.job_policy.quota},
                "held": to_floats(held[name]),
                "share": max(fractions, default=0),
                "due": due.get(name),
                "is_waiting": name in waiting,
            }
        )
    return rows


def _due_by_weight(active: list[JobPolicy], accounts: Accounts) -> dict[str, float]:
    """By job: its part of its account's part of the cluster."""
    job_weights: defaultdict[str, float] = defaultdict(float)
    for job_policy in active:
        job_weights[job_policy.account] += job_policy.weight
    weights = {name: accounts.get(name, DEFAULT_ACCOUNT).effective_weight for name in job_weights}
    total = sum(weights.values())
    return {
        each.job: weights[each.account] / total * each.weight / job_weights[each.account]
        for each in active
    }


VIEWS: dict[str, View] = {"jobs": jobs}
