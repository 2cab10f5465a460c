"""Cluster events as rows, under the names of Ray's fields."""

import time

from shoal._core.protocol.messages import ClusterEvent, DroppedEvents, ListEvents
from shoal._core.protocol.questions import Ask
from shoal._core.scheduling import phrases
from shoal._state.reader import Row, StateReader


class EventReader:
    """Each `read` gives the events that have reached the head since the last one."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._position = 0
        self._dropped: list[DroppedEvents] = []

    def read(self) -> list[ClusterEvent]:
        """The oldest first."""
        events: list[ClusterEvent] = []
        position, has_more = self._position, True
        while has_more:
            page = self._ask(ListEvents(position))
            events += page.events
            position, has_more, self._dropped = page.position, page.has_more, page.dropped
        self._position = position  # Only now, so that a read that fails loses nothing.
        return sorted(events, key=lambda event: event.time)

    def notices(self, since: float = 0.0) -> list[str]:
        """Says which events from this time on have been dropped, if any."""
        parts = [
            f"{each.count:,} of kind {each.kind} (up to {local_date(each.until)})"
            for each in self._dropped
            if each.until >= since
        ]
        if not parts:
            return []
        dropped = phrases.listing(parts, most=len(parts))
        return [f"Only the latest events of each kind are kept. Dropped so far: {dropped}."]


def event_rows(cluster: StateReader) -> list[Row]:
    reader = EventReader(cluster.ask)
    rows = list(map(event_row, reader.read()))
    cluster.notices += reader.notices()
    return rows


def event_row(event: ClusterEvent) -> Row:
    return {
        "severity": event.severity,
        "time": local_date(event.time),
        "source_type": event.source,
        "message": event.message,
        "event_id": event.event_id,
        "custom_fields": {"kind": event.kind, **event.subjects},
        "timestamp": event.time,
        "kind": event.kind,
        **event.subjects,
    }


def mentions(event: ClusterEvent, text: str) -> bool:
    """Whether its message or an id in it contains the text, in either case."""
    text = text.strip().lower()
    return any(text in each.lower() for each in (event.message, *event.subjects.values()))


def local_date(unix_time: float) -> str:
    return time.strftime("%F %T", time.localtime(unix_time))
