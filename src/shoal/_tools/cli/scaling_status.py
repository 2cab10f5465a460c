"""The autoscaler's part of `shoal status`."""

from collections import Counter

from shoal._api.lifecycle import existing_client
from shoal._core.explain.autoscaler_text import list_demand
from shoal._core.protocol.messages import AutoscalerStatus, DescribeAutoscaler
from shoal._core.query.collector import waiting_owners
from shoal._core.scheduling import phrases

_MAX_LISTED = 10


def scaling_status() -> list[str]:
    client = existing_client()
    if client.ask(DescribeAutoscaler()).status is None:
        return []
    snapshot = client.snapshot(backlogs=waiting_owners)
    status = snapshot.autoscaler.status or AutoscalerStatus(
        problem="The control service does not answer."
    )
    most = phrases.counted(status.max_workers, "worker")
    lines = [f"Autoscaler: {sum(status.workers.values())} of at most {most}"]
    if status.problem:
        lines.append(f"  Problem: {status.problem}")
    for node_type in status.types:
        lines += _node_type_lines(
            status, node_type.name, f"{node_type.min_workers} to {node_type.max_workers}"
        )
        if node_type.not_ready:
            lines.append(f"    Not ready: {node_type.not_ready.reason}")
    wanted = list_demand(snapshot)
    for entry in wanted[:_MAX_LISTED]:
        lines.append(entry.title)
        lines += [f"  {line}" for line in entry.forecast_lines(snapshot)]
    if len(wanted) > _MAX_LISTED:
        lines.append(f"Waiting: {len(wanted) - _MAX_LISTED} more kinds. See `shoal explain`.")
    return lines


def _node_type_lines(status: AutoscalerStatus, name: str, limits: str) -> list[str]:
    launching = Counter(each.detail for each in status.launching if each.type_name == name)
    counts = {
        "launching": launching.total(),
        "draining": status.leaving.get(name, 0),
        "cordoned": status.cordoned.get(name, 0),
    }
    running = status.workers.get(name, 0) - sum(counts.values())
    others = "".join(f", {count} {state}" for state, count in counts.items() if count)
    lines = [f"  {name} ({limits}): {running} running{others}"]
    lines += [f"    {detail}" for detail in list(launching)[:3] if detail]
    if failure := status.failures.get(name):
        times = phrases.counted(failure.count, "time")
        if failure.is_backing_off:
            times += ", backing off"
        lines.append(f"    Failed to launch {times}: {failure.reason}")
    return lines
