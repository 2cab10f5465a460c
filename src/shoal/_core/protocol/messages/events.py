"""Cluster events: what has happened to nodes, workers, actors and jobs, and why."""

from shoal._core.protocol.messages.base import Part, Question


class ClusterEvent(Part):
    """One event. `shoal._core.events.kinds` has the kinds, severities and sources."""

    event_id: str
    time: float  # A Unix time, by the clock of the machine that recorded it.
    kind: str
    severity: str
    source: str
    message: str
    subjects: dict[str, str]  # What it is about, such as a "node_id" or a "user".


class DroppedEvents(Part):
    """The events of one kind that were not kept."""

    kind: str
    count: int
    until: float  # The time of the latest.


class ReportEvents(Question[None], tag=520):
    """From an agent or the autoscaler. The reply says that the events have been saved."""

    events: list[ClusterEvent]


class EventPage(Part):
    """Some events, in the order in which they reached the control service."""

    events: list[ClusterEvent]
    position: int  # For `ListEvents.after`, to go on from here.
    has_more: bool
    dropped: list[DroppedEvents]


class ListEvents(Question[EventPage], tag=521):
    """Asks for the events that have arrived after a position."""

    after: int = 0
