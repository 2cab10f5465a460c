"""The JSON behind the list of actors, and the page of one actor."""

import time

from shoal._state.actors import actor_rows, find_actor_row
from shoal._state.reader import Row, StateReader
from shoal._state.search import actor_search
from shoal._state.sorting import SortKeys
from shoal._tools.dashboard.views.base import Query, View, explanation_of
from shoal._tools.dashboard.views.paging import one_page
from shoal._tools.dashboard.views.scope import Scope


def actors(cluster: StateReader, query: Query) -> Row:
    scope, matches = Scope.of(cluster, query), actor_search(query.get("q", ""))
    rows = [row for row in actor_rows(cluster) if scope.has_actor(row) and matches(row)]
    shown = [row for row in rows if scope.with_internal or not row["is_internal"]]
    return one_page(shown, query, _tab_of, _sort_keys(cluster)) | {"hidden": len(rows) - len(shown)}


def _tab_of(row: Row) -> str:
    state: str = row["state"]
    return state if state in ("ALIVE", "DEAD") else "WAITING"


def _sort_keys(cluster: StateReader) -> SortKeys[Row]:
    node_names = {record.view.node_id: record.info.name for record in cluster.nodes.values()}
    now_ms = time.time() * 1000

    def age_ms(row: Row) -> float | None:
        start = row["start_time_ms"]
        return (row["end_time_ms"] or now_ms) - start if start else None

    return {
        "class": lambda row: row["class_name"].lower(),
        "name": lambda row: row["name"].lower() or None,
        "state": lambda row: (_tab_of(row), row["has_failed"]),
        "job": lambda row: row["job_id"],
        "node": lambda row: node_names.get(row["node_id"]),
        "restarts": lambda row: row["num_restarts"],
        "created": lambda row: row["start_time_ms"],
        "age": age_ms,
        "death": lambda row: row.get("death_summary"),
    }


def actor(cluster: StateReader, query: Query) -> Row:
    row = find_actor_row(cluster, query.get("id", ""))
    is_waiting = row is not None and _tab_of(row) == "WAITING"
    return {"actor": row, "explanation": explanation_of(query["id"]) if is_waiting else None}


VIEWS: dict[str, View] = {"actors": actors, "actor": actor}
