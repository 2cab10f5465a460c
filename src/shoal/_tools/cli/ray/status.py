"""`ray status` and `ray health-check`. The headings and the layout are those that scripts parse."""

import datetime
from collections import Counter

import click

from shoal._api import cluster
from shoal._api.lifecycle import existing_client, init
from shoal._core.explain.autoscaler_text import list_demand
from shoal._core.ids import short_id
from shoal._core.protocol.messages import AutoscalerStatus, ListNodes, NodeRecord
from shoal._core.query.collector import waiting_owners
from shoal._state.reader import connect
from shoal._support.pairs import IN_BYTES
from shoal._tools.cli.ray.addresses import cluster_address
from shoal._tools.cli.ray.flags import address_option, refused, without_effect

Amounts = dict[str, float]

_RULE = "-" * 63
_NODE_TYPE_LABEL = "ray.io/node-group"
_UNLISTED_RESOURCES = ("node:", "accelerator_type:")
_BYTE_UNITS = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


@click.command("status")
@address_option
@click.option("--verbose", "-v", is_flag=True, help="Also show what is in use on each node.")
def status_command(address: str, verbose: bool) -> None:
    """Show a cluster's nodes, what is in use, and what waits."""
    with init(cluster_address(address), _is_listed=False):
        records = [record for record in cluster.node_records() if not record.view.is_guest]
        totals = cluster.total_resources_per_node()
        free = cluster.available_resources_per_node()
        overall = _usage(cluster.cluster_resources(), cluster.available_resources())
        snapshot = existing_client().snapshot(backlogs=waiting_owners)
    autoscaler = snapshot.autoscaler.status or AutoscalerStatus()
    active: list[NodeRecord] = []
    idle: list[NodeRecord] = []
    for record in records:
        node_id = record.view.node_id
        if record.is_alive and node_id in totals:
            is_idle = not any(_used(totals[node_id], free.get(node_id, {})).values())
            (idle if is_idle else active).append(record)
    requested, waiting = [], []
    for entry in list_demand(snapshot):
        if entry.demand is not None and entry.demand.requested:
            requested.append(entry.title)
        else:
            waiting.append(entry.title)

    click.echo(f"======== Autoscaler status: {datetime.datetime.now()} ========")
    click.echo(f"Node status\n{_RULE}")
    _print_section("Active", _count_by_type(active), "no active nodes")
    _print_section("Idle", _count_by_type(idle), "no idle nodes")
    _print_section("Pending", _launches(autoscaler), "no pending nodes")
    _print_section("Recent failures", _failures(autoscaler, records), "no failures")
    click.echo(f"\nResources\n{_RULE}")
    _print_section("Total Usage", overall, "no resources")
    click.echo()
    _print_section("From request_resources", requested, "none")
    _print_section("Pending Demands", waiting, "no resource demands")
    overdue = {record.view.node_id for record in records if record.silent_s}
    if silent := overdue | (snapshot.silent & totals.keys()):
        nodes = ", ".join(sorted(map(short_id, silent)))
        click.echo(f"These nodes do not answer, and count as last reported: {nodes}.", err=True)
    if verbose:
        for record in [*active, *idle]:
            node_id = record.view.node_id
            click.echo(f"\nNode: {node_id}")
            _print_section(" Usage", _usage(totals[node_id], free.get(node_id, {})), "no resources")


@click.command("health-check")
@address_option
@refused("Without it, the check is of the head.", "--component")
@without_effect("Versions are always checked.", "--skip-version-check", is_flag=True)
def health_check_command(address: str) -> None:
    """Exit with 0 if the cluster's head answers."""
    connect(address)(ListNodes())


def _print_section(heading: str, lines: list[str], if_empty: str) -> None:
    click.echo(f"{heading}:")
    for line in lines or [f"({if_empty})"]:
        click.echo(f" {line}")


def _count_by_type(records: list[NodeRecord]) -> list[str]:
    """A node that no autoscaler has launched is a type of its own."""
    types = Counter(
        record.view.labels.get(_NODE_TYPE_LABEL) or f"node_{record.view.node_id}"
        for record in records
    )
    return [f"{count} {name}" for name, count in types.items()]


def _launches(autoscaler: AutoscalerStatus) -> list[str]:
    types = Counter(launch.type_name for launch in autoscaler.launching)
    return [f"{name}, {count} launching" for name, count in types.items()]


def _failures(autoscaler: AutoscalerStatus, records: list[NodeRecord]) -> list[str]:
    lines = [f"{name}: {failure.reason}" for name, failure in autoscaler.failures.items()]
    dead = [record for record in records if not (record.is_alive or record.has_left)]
    return lines + [f"{short_id(record.view.node_id)}: {record.death}" for record in dead]


def _used(total: Amounts, free: Amounts) -> Amounts:
    return {name: round(amount - free.get(name, 0), 4) for name, amount in total.items()}


def _usage(total: Amounts, free: Amounts) -> list[str]:
    lines = []
    for name, used in sorted(_used(total, free).items()):
        if name in IN_BYTES:
            lines.append(f"{_format_bytes(used)}/{_format_bytes(total[name])} {name}")
        elif not name.startswith(_UNLISTED_RESOURCES):
            lines.append(f"{float(used)}/{float(total[name])} {name}")
    return lines


def _format_bytes(size: float) -> str:
    """Without a space, since scripts split these lines into words."""
    for unit, scale in _BYTE_UNITS:
        if size >= scale:
            return f"{size / scale:.2f}{unit}"
    return f"{size:.0f}B"
