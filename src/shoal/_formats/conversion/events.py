"""Cluster events, and when the head was last up."""

from shoal._core.control.records import SavedHead
from shoal._core.protocol.messages import ClusterEvent, DroppedEvents
from shoal._formats import control_2


def store_event(event: ClusterEvent) -> control_2.Event:
    return control_2.Event(
        event_id=event.event_id,
        time=event.time,
        kind=event.kind,
        severity=event.severity,
        source=event.source,
        message=event.message,
        subjects=event.subjects,
    )


def restore_event(stored: control_2.Event) -> ClusterEvent:
    return ClusterEvent(
        event_id=stored.event_id,
        time=stored.time,
        kind=stored.kind,
        severity=stored.severity,
        source=stored.source,
        message=stored.message,
        subjects=stored.subjects,
    )


def store_dropped(dropped: DroppedEvents) -> control_2.DroppedEvents:
    return control_2.DroppedEvents(kind=dropped.kind, count=dropped.count, until=dropped.until)


def restore_dropped(stored: control_2.DroppedEvents) -> DroppedEvents:
    return DroppedEvents(kind=stored.kind, count=stored.count, until=stored.until)


def store_head(head: SavedHead) -> control_2.Head:
    return control_2.Head(node_id=head.node_id, seen_at=head.seen_at, is_stopped=head.is_stopped)


def restore_head(stored: control_2.Head) -> SavedHead:
    return SavedHead(node_id=stored.node_id, seen_at=stored.seen_at, is_stopped=stored.is_stopped)
