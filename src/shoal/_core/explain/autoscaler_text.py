"""Puts the autoscaler's demand and its forecasts into words."""

from collections import Counter, defaultdict
from typing import NamedTuple

from shoal._core.autoscaler.demand import demand_of
from shoal._core.autoscaler.forecast import Forecast, RejectedType, Unlaunchable, forecast
from shoal._core.autoscaler.planner.model import Demand, RequestDemand
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling import phrases
from shoal._core.scheduling.resources import GPU_MEMORY

_MOST_TYPES_SHOWN = 6
_MOST_LAUNCH_DETAILS = 2


class DemandEntry(NamedTuple):
    """One kind of demand, as `shoal status` and the dashboard list it."""

    title: str
    demand: Demand | None  # None if a quota keeps the autoscaler from acting on it.

    def forecast_lines(self, snapshot: ClusterSnapshot) -> list[str]:
        expected = forecast(snapshot, self.demand) if self.demand else None
        return forecast_lines(expected) if expected else []


def list_demand(snapshot: ClusterSnapshot) -> list[DemandEntry]:
    """The snapshot must have the backlogs of the waiting owners."""
    demand = demand_of(snapshot)
    entries = []
    if demand.requested:
        asked = [f"{each.copies:,} x {phrases.request(each.request)}" for each in demand.requested]
        entries.append(
            DemandEntry(f"Requested: {phrases.listing(asked)}", Demand(requested=demand.requested))
        )
    entries += _waiting_requests(snapshot, demand)
    for group, count in Counter(demand.groups).items():
        size = f"{phrases.counted(len(group.layouts[0]), 'bundle')} ({group.strategy})"
        title = f"Waiting: {phrases.counted(count, 'placement group')} of {size}"
        entries.append(
            DemandEntry(title, Demand(groups=[group] * count, quota_left=demand.quota_left))
        )
    return entries


def _waiting_requests(snapshot: ClusterSnapshot, demand: Demand) -> list[DemandEntry]:
    """Those that read the same are one entry, whatever their jobs. The most numerous come first."""
    alike: defaultdict[tuple[str, str], list[RequestDemand]] = defaultdict(list)
    for waiting in demand.requests:
        request, whose_quota = waiting.request, ""
        full = snapshot.full_quota(request.shape, waiting.quotas)
        if request.membership is None and full:
            whose_quota = "account" if full.job is None else "job"
        alike[phrases.request(request), whose_quota].append(waiting)
    copies = Counter({key: sum(each.copies for each in group) for key, group in alike.items()})
    entries = []
    for (asked, whose_quota), count in copies.most_common():
        title = f"Waiting: {count:,} x {asked}"
        if whose_quota:
            entries.append(DemandEntry(f"{title}, beyond its {whose_quota}'s quota", None))
        else:
            wanted = Demand(alike[asked, whose_quota], quota_left=demand.quota_left)
            entries.append(DemandEntry(title, wanted))
    return entries


def forecast_lines(expected: Forecast, is_trial: bool = False) -> list[str]:
    """With `is_trial`, the work has not been submitted: someone only asks what would happen."""
    lines = []
    if expected.problem:
        lines.append(phrases.autoscaler_problem(expected.problem))
    if expected.launching:
        counts = Counter(each.type_name for each in expected.launching)
        details = list(dict.fromkeys(each.detail for each in expected.launching if each.detail))
        lines += [phrases.launching(counts), *details[:_MOST_LAUNCH_DETAILS]]
    if expected.about_to_launch:
        verb = "would launch" if is_trial else "is about to launch"
        lines.append(f"The autoscaler {verb} {phrases.nodes_by_type(expected.about_to_launch)}.")
    for type_name, error in expected.last_failures.items():
        lines.append(phrases.failed_launch(type_name, error))
    if expected.rejected is not None:
        how_much = "no more" if expected.launching or expected.about_to_launch else "nothing"
        lines.append(f"The autoscaler can launch {how_much} for it:")
        for rejected in expected.rejected[:_MOST_TYPES_SHOWN]:
            lines.append(f"  type {rejected.node_type.name!r} {_rejection(rejected)}")
        if (hidden := len(expected.rejected) - _MOST_TYPES_SHOWN) > 0:
            lines.append(f"  and {phrases.counted(hidden, 'more type')}")
    return lines


def _rejection(rejected: RejectedType) -> str:
    detail, limit = rejected.detail, rejected.limit
    match rejected.cause:
        case Unlaunchable.BACKING_OFF:
            return f"failed to launch, and will be tried again: {detail}"
        case Unlaunchable.NOT_READY:
            return f"is not ready: {detail}"
        case Unlaunchable.TYPE_AT_MAX:
            return f"is at its max_workers, {limit}"
        case Unlaunchable.CLUSTER_AT_MAX:
            return f"would do, but the cluster is at max_workers, {limit}"
        case Unlaunchable.TOO_FEW_FOR_GROUP:
            return f"suits a bundle, but {limit} more (max_workers) cannot hold the group"
        case Unlaunchable.TOO_SMALL if detail == GPU_MEMORY and not rejected.node_type.gpu_sizes:
            return "does not state the size of its GPUs (gpu_memory)"
        case Unlaunchable.TOO_SMALL:
            return f"has too little {detail}"
        case Unlaunchable.NO_MATCH:
            value = rejected.node_type.view().labels.get(detail)
            label = f"no label {detail}" if value is None else f"{detail}={value}"
            return f"does not match: it has {label}"
