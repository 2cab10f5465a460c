"""What the commands in `state` print. Notices go to standard error, so that JSON stays clean."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

import click

from shoal._core.ids import short_id
from shoal._core.scheduling import phrases
from shoal._state.objects import memory_rows
from shoal._state.reader import Row, StateReader, connect
from shoal._state.trace import trace_events
from shoal._tools.cli import list_options
from shoal._tools.cli.columns import columns, escape_controls
from shoal._tools.cli.memory_text import memory_entry, memory_total
from shoal._tools.cli.parsing import parse_filter
from shoal._tools.cli.state_folders import folder_to_read
from shoal.util.state import _query

# For each kind of record, its table and the columns that are shown without --detail.
_TABLES: dict[str, tuple[_query.Table[Any], tuple[str, ...]]] = {
    "tasks": (
        _query.TASKS,
        (
            "task_id",
            "attempt_number",
            "name",
            "state",
            "node_id",
            "worker_pid",
            "duration_s",
            "error_type",
            "error_summary",
        ),
    ),
    "actors": (
        _query.ACTORS,
        ("actor_id", "class_name", "name", "state", "job_id", "node_id", "pid"),
    ),
    "nodes": (
        _query.NODES,
        (
            "node_id",
            "node_name",
            "node_ip",
            "state",
            "is_head_node",
            "version",
            "resources_total",
            "state_message",
        ),
    ),
    "objects": (
        _query.OBJECTS,
        ("object_id", "object_size", "task_status", "reference_type", "type", "pid"),
    ),
    "placement-groups": (
        _query.GROUPS,
        ("placement_group_id", "name", "state", "strategy", "creator_job_id"),
    ),
    "jobs": (_query.JOBS, ("job_id", "submission_id", "type", "status", "entrypoint")),
    "events": (_query.EVENTS, ()),  # `events.py` shows them in its own way.
    "workers": (
        _query.WORKERS,
        ("worker_id", "worker_type", "is_alive", "pid", "node_id", "exit_type"),
    ),
}
_WIDEST_CELL = 80
_TIMEOUT_S = 30.0


def show_list(
    address: str | None,
    state_dir: str | None,
    kind: str,
    filters: list[str],
    search: str | None,
    order: str | None,
    with_internal: bool,
    limit: int,
    detail: bool,
    as_json: bool,
) -> None:
    table, shown = _TABLES[kind]
    conditions = list(map(parse_filter, filters))
    with _read_cluster(address, state_dir=state_dir) as cluster:
        rows = table.select(cluster, conditions)
        if search is not None:
            rows = list_options.matching(cluster, kind, rows, search)
        if not with_internal:
            rows = list_options.without_internal(cluster, kind, rows, conditions)
        if order is not None:
            rows = list_options.in_order(table, rows, order)
        if kind == "tasks" and filters:
            list_options.note_outcomes(cluster, rows, conditions)
        names = table.schema.list_columns(detail)
        records = [table.record(row, detail).asdict() for row in rows[:limit]]
        if as_json:
            _print_json([{name: record[name] for name in names} for record in records])
        elif not rows:
            plural = kind.replace("-", " ")
            click.echo(f"No {plural} match." if filters or search else f"No {plural}.")
        elif detail:
            click.echo("\n\n".join(map(_in_detail, records)))
        else:
            body = [[_list_cell(name, row) for name in shown] for row in rows[:limit]]
            click.echo(columns([[name.upper() for name in shown], *body]))
        _note_limit(len(rows), limit)


def read_records(
    address: str | None,
    kind: str,
    filters: list[str],
    limit: int | None,
    detail: bool,
    timeout_s: float,
) -> list[Row]:
    """The records of a list, for a command that prints them in its own way."""
    table, _ = _TABLES[kind]
    conditions = list(map(parse_filter, filters))
    with _read_cluster(address, timeout_s) as cluster:
        rows = table.select(cluster, conditions)
        _note_limit(len(rows), limit)
        records = [table.record(row, detail).asdict() for row in rows[:limit]]
    names = table.schema.list_columns(detail)
    return [{name: record[name] for name in names} for record in records]


def show_summary(
    address: str | None,
    kind: str | None,
    as_json: bool,
    with_internal: bool = True,
    timeout_s: float = _TIMEOUT_S,
) -> None:
    with _read_cluster(address, timeout_s) as cluster:
        summaries = {
            name: _query.summarize(cluster, name, with_internal)
            for name in ("tasks", "actors", "objects")
            if kind in (None, name)
        }
        if as_json:
            _print_json({"cluster": summaries[kind]} if kind else summaries)
            return
        click.echo("\n\n".join(_summary_text(*each) for each in summaries.items()))
        if "objects" in summaries and (rows := memory_rows(cluster)):
            click.echo(memory_total(rows))


def show_memory_total(address: str | None) -> None:
    with _read_cluster(address) as cluster:
        click.echo(memory_total(memory_rows(cluster)))


def show_memory(address: str | None, limit: int | None, as_json: bool) -> None:
    with _read_cluster(address) as cluster:
        rows = memory_rows(cluster)
        if as_json:
            _print_json(rows[:limit])
        else:
            click.echo("\n\n".join([memory_total(rows), *map(memory_entry, rows[:limit])]))
        _note_limit(len(rows), limit)


def write_timeline(
    address: str | None, path: str | None, output: str | None, as_json: bool
) -> None:
    if path and output:
        raise click.UsageError("Give PATH or --output, not both.")
    with _read_cluster(address) as cluster:
        events = trace_events(cluster.ended_attempts())
        if as_json:
            click.echo(json.dumps(events))
        if path or output or not as_json:
            path = path or output or time.strftime("timeline-%Y-%m-%d_%H-%M-%S.json")
            with open(path, "w") as file:
                json.dump(events, file)
            count = phrases.counted(len(events), "task")
            click.echo(f"Wrote {count} to {path}. Open it at ui.perfetto.dev.", err=as_json)


@contextlib.contextmanager
def _read_cluster(
    address: str | None, timeout_s: float = _TIMEOUT_S, state_dir: str | None = None
) -> Iterator[StateReader]:
    """Afterwards, it prints what could not be read."""
    # Never by default: a script could take the nodes of an old folder for live ones.
    if state_dir is not None and (folder := folder_to_read(address, state_dir)):
        cluster = StateReader(folder.ask)
        cluster.notices.append("States are as the head last saved them, without unfinished tasks.")
    else:
        cluster = StateReader(connect(address, timeout_s))
    yield cluster
    _note(dict.fromkeys([*cluster.gaps, *cluster.notices]))


def _note(notices: Iterable[str]) -> None:
    for notice in notices:
        click.echo(notice, err=True)


def _note_limit(count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        click.echo(f"Showing {limit:,} of {count:,}. Raise --limit for more.", err=True)


def _print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def _list_cell(name: str, row: Any) -> str:
    """A task's state comes with its outcome, so that a retry does not look like a failure."""
    value = row.get(name)
    if name == "state" and row.get("is_debugger_paused"):
        value = f"{value} (paused)"
    elif name == "state" and row.get("outcome") not in (None, value):
        value = f"{value} ({row.get('outcome').lower()})"
    elif name == "pid":
        value = value or None  # Ray's records have 0 for one that is not known.
    elif name == "duration_s" and value is not None:
        value = f"~{value:.3f}" if row.get("is_estimate") else f"{value:.3f}"
    return _cell(name, value)


def _cell(name: str, value: Any) -> str:
    if name == "node_id" and value:
        value = short_id(value)
    elif name == "resources_total":
        named = sorted((k, v) for k, v in value.items() if ":" not in k and "memory" not in k)
        value = ", ".join(f"{amount:g} {resource}" for resource, amount in named)
    text = escape_controls("-" if value in (None, "") else str(value))
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def _in_detail(record: Row) -> str:
    return "\n".join(
        f"{name}: " + "\n    ".join(map(escape_controls, str(value).split("\n")))
        for name, value in record.items()
        if value not in (None, "", {}, [])
    )


def _summary_text(kind: str, summary: Row) -> str:
    entries = summary["summary"]
    if not entries:
        return f"No {kind}."
    if kind == "objects":
        (entry,) = entries.values()
        counts = [[name, f"{count:,}"] for name, count in entry["ref_type_counts"].items()]
        return columns([["OBJECTS", "REFERENCES"], *counts])
    by_name = {name: dict(entry["state_counts"]) for name, entry in entries.items()}
    for name, outcomes in summary.get("failed_outcomes", {}).items():
        by_name[name] |= {"FAILED": 0, **outcomes}
    states = sorted({state for each in by_name.values() for state in each})
    ranked = sorted(by_name.items(), key=lambda each: -sum(each[1].values()))
    body = [
        [_cell("name", name), *(f"{each.get(state, 0):,}" for state in states)]
        for name, each in ranked
    ]
    return columns([[kind.upper(), *states], *body])
