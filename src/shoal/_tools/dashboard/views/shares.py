"""What jobs hold of the cluster, and what their weights entitle them to."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Accounts
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import UNIT, Shape, is_implicit, sum_of, to_floats
from shoal._state.reader import Row


def cluster_totals(nodes: Iterable[NodeView]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for node in nodes:
        totals.update(node.resource_pool.total.amounts)
    return totals


def share_of(held: Shape, totals: Counter[str]) -> float:
    """That of the resource of which it holds the largest part."""
    return max((amount / totals[name] for name, amount in held if totals[name]), default=0.0)


def job_shares(snapshot: ClusterSnapshot) -> list[Row]:
    """A row for each job that has a program connected."""
    totals = cluster_totals(snapshot.members.values())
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
        rows.append(
            {
                "job": name,
                "account": job.job_policy.account,
                "job_id": job.job_id,
                "entrypoint": job.entrypoint,
                "weight": job.job_policy.weight,
                "quota": {each: amount / UNIT for each, amount in job.job_policy.quota},
                "held": to_floats(
                    {each: units for each, units in held[name] if not is_implicit(each)}
                ),
                "share": share_of(held[name], totals),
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
