"""`ray list`, `get`, `summary`, `memory` and `timeline`."""

import datetime
import json
from typing import Any

import click
import yaml

from shoal._state.reader import Row
from shoal._tools.cli import state_actions
from shoal._tools.cli.columns import columns, escape_controls
from shoal._tools.cli.ray.flags import address_option, timeout_option, without_effect
from shoal._tools.cli.state import KINDS, Kind

_ID_COLUMNS = {
    "actors": "actor_id",
    "nodes": "node_id",
    "objects": "object_id",
    "placement-groups": "placement_group_id",
    "tasks": "task_id",
    "workers": "worker_id",
}
_NOT_KEPT = ("runtime-envs",)
_NOTHING = "No resource in the cluster"
_RULE = "-" * 30


class _RayKind(Kind):
    """Refuses by name the kinds that only Ray has."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value.replace("_", "-") in _NOT_KEPT:
            raise click.ClickException(f"Shoal keeps no list of {value}.")
        return super().convert(value, param, ctx)


@click.command("list")
@click.argument("kind", type=_RayKind(KINDS))
@click.option(
    "--format", "style", type=click.Choice(["default", "json", "yaml", "table"]), default="default"
)
@click.option("--filter", "-f", "filters", multiple=True, help="KEY=VALUE or KEY!=VALUE.")
@click.option("--limit", type=click.IntRange(0), default=100, show_default=True)
@click.option("--detail", is_flag=True, help="Show every field, by default as YAML.")
@timeout_option
@address_option
def list_command(
    kind: str,
    style: str,
    filters: list[str],
    limit: int,
    detail: bool,
    timeout_s: float,
    address: str,
) -> None:
    """List tasks, actors, nodes, objects, placement groups, jobs, workers or cluster events."""
    records = state_actions.read_records(address, kind, filters, limit, detail, timeout_s)
    if style == "json":
        click.echo(json.dumps(records))
    elif style == "yaml" or (records and detail and style == "default"):
        click.echo(_as_yaml(records))
    else:
        click.echo(_as_table(records) if records else _NOTHING)


@click.command("get")
@click.argument("kind", type=_RayKind(tuple(_ID_COLUMNS)))
@click.argument("record_id", metavar="ID")
@timeout_option
@address_option
def get_command(kind: str, record_id: str, timeout_s: float, address: str) -> None:
    """Show every field of one task, actor, node, object, placement group or worker."""
    wanted = [f"{_ID_COLUMNS[kind]}={record_id}"]
    records = state_actions.read_records(address, kind, wanted, None, True, timeout_s)
    click.echo(_as_yaml(records) if records else f"Resource with id={record_id} not found.")


@click.command("summary")
@click.argument("kind", type=Kind(("tasks", "actors", "objects")))
@timeout_option
@address_option
def summary_command(kind: str, timeout_s: float, address: str) -> None:
    """Count tasks, actors or objects by state."""
    state_actions.show_summary(address, kind, as_json=False, timeout_s=timeout_s)


@click.command("memory")
@address_option
@click.option("--num-entries", "--n", "limit", type=click.IntRange(0), help="Default: all.")
@click.option("--stats-only", is_flag=True, help="Show only the totals.")
@without_effect("Objects are in one list, the largest first.", "--group-by", "--sort-by")
@without_effect("Each size is shown in a unit that suits it.", "--units")
@without_effect("Lines are never wrapped.", "--no-format", is_flag=True)
def memory_command(address: str, limit: int | None, stats_only: bool) -> None:
    """Show the largest objects, and who keeps each alive."""
    if stats_only:
        state_actions.show_memory_total(address)
    else:
        state_actions.show_memory(address, limit, as_json=False)


@click.command("timeline")
@address_option
def timeline_command(address: str) -> None:
    """Write recent tasks to timeline-TIME.json, as a trace that Perfetto opens."""
    state_actions.write_timeline(address, path=None, output=None, as_json=False)


def _as_yaml(records: list[Row]) -> str:
    plain = json.loads(json.dumps(records))  # Without enums and tuples, which YAML would tag.
    return yaml.safe_dump(plain, sort_keys=False, explicit_start=True, explicit_end=True)


def _as_table(records: list[Row]) -> str:
    """One line for each record, so that `grep -c` counts them."""
    rows = [["", *map(str.upper, records[0])]]
    for number, record in enumerate(records):
        rows.append([f"{number:2}", *map(_cell, record.values())])
    return (
        f"\n======== List: {datetime.datetime.now()} ========\n"
        f"Stats:\n{_RULE}\nTotal: {len(records)}\n\n"
        f"Table:\n{_RULE}\n{columns(rows)}\n"
    )


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        value = ", ".join(f"{key}: {each}" for key, each in value.items())
    return "" if value is None else escape_controls(str(value))
