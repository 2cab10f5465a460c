"""What `--search`, `--sort` and `--internal` do to the rows of `shoal list`."""

from collections import Counter
from operator import methodcaller
from typing import Any

import click

from shoal._state.reader import StateReader
from shoal._state.search import actor_search, task_search
from shoal._state.sorting import sorted_rows
from shoal.util.state._query import Filters, Table


def matching(cluster: StateReader, kind: str, rows: list[Any], text: str) -> list[Any]:
    if kind == "actors":
        return list(filter(actor_search(text), rows))
    if kind != "tasks":
        raise click.UsageError("--search is for tasks and actors. For other lists, use --filter.")
    matches = task_search(cluster, text)
    return [row for row in rows if matches(row.attempt)]


def without_internal(
    cluster: StateReader, kind: str, rows: list[Any], conditions: Filters
) -> list[Any]:
    """A filter on `is_internal` or on an id counts as asking for them."""
    columns = {column.lower() for column, _, _ in conditions}
    if kind not in ("tasks", "actors") or columns & {"is_internal", "task_id", "actor_id"}:
        return rows
    shown = [row for row in rows if not row.get("is_internal")]
    if hidden := len(rows) - len(shown):
        cluster.notices.append(f"Internal {kind} are hidden: {hidden:,}. --internal shows them.")
    return shown


def in_order(table: Table[Any], rows: list[Any], order: str) -> list[Any]:
    keys = {name: methodcaller("get", name) for name in table.schema.list_columns()}
    try:
        return sorted_rows(rows, order, keys)
    except TypeError:
        raise click.UsageError(f"Rows cannot be sorted by {order.removeprefix('-')}.") from None


def note_outcomes(cluster: StateReader, rows: list[Any], conditions: Filters) -> None:
    """Ray's state FAILED takes in more than the tasks that failed, which may surprise."""
    asked = {(column.lower(), test, str(value).upper()) for column, test, value in conditions}
    if ("state", "=", "FAILED") not in asked:
        return
    counts = Counter(row.outcome for row in rows)
    if others := [f"{n:,} {name.lower()}" for name, n in counts.items() if name != "FAILED"]:
        cluster.notices.append(
            f"These attempts include {', '.join(others)}. For the {counts['FAILED']:,} that failed "
            "for good, use --filter outcome=FAILED."
        )
