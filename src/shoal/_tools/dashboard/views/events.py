"""The JSON behind the page of events."""

import time

from shoal._core.protocol.messages import ClusterEvent
from shoal._state.events import EventReader, event_row, mentions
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
    if job := query.get("job"):
        rows = _of_job(cluster, job, rows)
    page = one_page(rows, query, lambda event: event.severity, {"time": lambda event: event.time})
    page["rows"] = list(map(event_row, page["rows"]))
    return page | {"kinds": sorted({event.kind for event in everything})}


def _of_job(cluster: StateReader, job: str, events: list[ClusterEvent]) -> list[ClusterEvent]:
    """For a submitted job, the events of its programs are included."""
    drivers = cluster.jobs_by_driver.values()
    job_ids = {job, *(each.job_id for each in drivers if each.job_policy.job == job)}
    return [
        event
        for event in events
        if event.subjects.get("job_id") in job_ids or event.subjects.get("submission_id") == job
    ]


def _matches(event: ClusterEvent, query: Query) -> bool:
    return (
        query.get("kind", event.kind) == event.kind
        and event.subjects.get("node_id", "").startswith(query.get("node", ""))
        and mentions(event, query.get("q", ""))
    )


VIEWS: dict[str, View] = {"events": events}
