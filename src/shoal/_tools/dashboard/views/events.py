"""The JSON behind the page of events."""

import time

from shoal._core.protocol.messages import ClusterEvent
from shoal._state.events import EventReader, event_row
from shoal._state.reader import Row, StateReader
from shoal._support.durations import parse_duration
from shoal._tools.dashboard.views.base import Query, View
from shoal._tools.dashboard.views.paging import one_page


def events(cluster: StateReader, query: Query) -> Row:
    """The newest first."""
    reader = EventReader(cluster.ask)
    everything = reader.read()[::-1]
    since = time.time() - parse_duration(query["since"]) if query.get("since") else 0.0
    cluster.notices += reader.notices(since)
    rows = [event for event in everything if event.time >= since and _matches(event, query)]
    page = one_page(rows, query, lambda event: event.severity, {"time": lambda event: event.time})
    page["rows"] = list(map(event_row, page["rows"]))
    return page | {"kinds": sorted({event.kind for event in everything})}


def _matches(event: ClusterEvent, query: Query) -> bool:
    subjects, text = event.subjects, query.get("q", "").strip().lower()
    return (
        query.get("kind", event.kind) == event.kind
        and subjects.get("node_id", "").startswith(query.get("node", ""))
        and query.get("job") in (None, subjects.get("job_id"), subjects.get("submission_id"))
        and (not text or any(text in each.lower() for each in (event.message, *subjects.values())))
    )


VIEWS: dict[str, View] = {"events": events}
