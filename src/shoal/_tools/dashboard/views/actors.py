"""The JSON behind the list of actors, and the page of one actor."""

from shoal._state.actors import actor_rows
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.views.base import Query, View, explanation_of
from shoal._tools.dashboard.views.paging import one_page


def actors(cluster: StateReader, query: Query) -> Row:
    text = query.get("q", "").strip().lower()
    rows = [
        row
        for row in actor_rows(cluster)
        if query.get("job") in (None, row["job_id"])
        and any(text in row[key].lower() for key in ("class_name", "name", "actor_id"))
    ]
    return one_page(rows, query, _actor_tab)


def _actor_tab(row: Row) -> str:
    state: str = row["state"]
    return state if state in ("ALIVE", "DEAD") else "WAITING"


def actor(cluster: StateReader, query: Query) -> Row:
    row = next((each for each in actor_rows(cluster) if each["actor_id"] == query.get("id")), None)
    is_waiting = row is not None and _actor_tab(row) == "WAITING"
    return {"actor": row, "explanation": explanation_of(query["id"]) if is_waiting else None}


VIEWS: dict[str, View] = {"actors": actors, "actor": actor}
