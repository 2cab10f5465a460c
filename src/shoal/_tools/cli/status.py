"""What `shoal status` does. Its flags are in `cluster`."""

import click

from shoal._api import cluster
from shoal._api.lifecycle import init
from shoal._core.ids import short_id
from shoal._core.protocol.messages import NodeRecord
from shoal._core.scheduling.labels import NODE_ID
from shoal._core.scheduling.phrases import counted
from shoal._support.pairs import IN_BYTES
from shoal._support.sizes import format_size
from shoal._tools.cli.scaling_status import scaling_status
from shoal.util import placement_group_table


def show_status(address: str | None) -> None:
    with init(address or "auto", _is_listed=False) as context:
        records = [record for record in cluster.node_records() if not record.view.is_guest]
        totals = cluster.total_resources_per_node()
        free = cluster.available_resources_per_node()
        overall = _usage(cluster.cluster_resources(), cluster.available_resources())
        groups = [g for g in placement_group_table().values() if g["state"] != "REMOVED"]
        jobs = [job for job in cluster.job_records() if job.is_running]
        scaling = scaling_status()
    alive = [record for record in records if record.is_alive]
    nodes = counted(len(alive), "node")
    if len(records) > len(alive):
        nodes += f", {len(records) - len(alive)} dead"
    click.echo(f"Cluster at {context['address']}: {nodes}")
    if troubled := sum(bool(record.warning) for record in alive):
        click.echo(f"Warning: something is wrong with {troubled} of them. See below.")
    click.echo(f"In use: {overall}")
    click.echo(f"Programs connected: {len(jobs)}")
    if groups:
        pending = sum(group["state"] != "CREATED" for group in groups)
        click.echo(f"Placement groups: {len(groups) - pending} placed, {pending} waiting")
    for line in scaling:
        click.echo(line)
    for record in records:
        view, info = record.view, record.info
        name = "" if info.name == info.ip else f" {info.name}"
        click.echo(f"\n{short_id(view.node_id)}{name} at {info.ip}: {_state(record)}")
        if view.node_id in totals:
            click.echo(f"  {_usage(totals[view.node_id], free.get(view.node_id, {}))}")
        if labels := [f"{k}={v}" for k, v in sorted(view.labels.items()) if v and k != NODE_ID]:
            click.echo(f"  labels: {', '.join(labels)}")
        click.echo(f"  version: {info.versions or 'unknown'}")


def _state(record: NodeRecord) -> str:
    if not record.is_alive:
        return f"dead. {record.death}"
    if record.info.is_head:
        state = "head, cordoned" if record.view.is_cordoned else "head"
        return f"{state}. {record.warning}" if record.warning else state
    if record.warning:
        return f"unavailable. {record.warning}"
    if record.view.is_draining:
        return "draining"
    return "cordoned" if record.view.is_cordoned else "alive"


def _usage(total: dict[str, float], free: dict[str, float]) -> str:
    parts = []
    for name in sorted(total, key=lambda name: (name not in ("CPU", "GPU"), name)):
        used = round(total[name] - free.get(name, 0), 4)
        if name in IN_BYTES:
            parts.append(f"{name} {format_size(used)}/{format_size(total[name])}")
        elif not name.startswith("node:"):
            parts.append(f"{name} {used:.12g}/{total[name]:.12g}")
    return ", ".join(parts)
