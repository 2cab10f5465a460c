"""The one way in which a machine records an event, whichever process it runs in."""

from collections.abc import Callable, Iterator
from typing import TypedDict, Unpack

from shoal._core.events.kinds import EventKind, EventSource
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import ClusterEvent

LONGEST_MESSAGE = 1500

_LONGEST_SUBJECT = 300
_CUT = " [...] "

EventSink = Callable[[ClusterEvent], None]


class Subjects(TypedDict, total=False):
    """What an event may be about. Empty values are left out."""

    node_id: str
    job_id: str
    submission_id: str
    actor_id: str
    task_id: str
    placement_group_id: str
    pid: str
    account: str
    user: str  # Who has caused it.


def discard(event: ClusterEvent) -> None:
    """The `EventSink` of a process that has no log."""


class EventRecorder:
    """Dates and names events, and passes them to a sink."""

    def __init__(
        self,
        source: EventSource,
        event_ids: Iterator[str],
        clock: Clock,
        sink: EventSink,
        node_id: str = "",
    ) -> None:
        """`node_id` is for a recorder whose events are all about one node."""
        self._source = source
        self._event_ids = event_ids
        self._clock = clock
        self._sink = sink
        self._node_id = node_id

    def record(self, kind: EventKind, message: str, **subjects: Unpack[Subjects]) -> None:
        """`message` is whole sentences, and gives the cause."""
        self._sink(self.make(kind, message, **subjects))

    def make(self, kind: EventKind, message: str, **subjects: Unpack[Subjects]) -> ClusterEvent:
        if len(message) > LONGEST_MESSAGE:  # The end of a traceback says the most.
            kept = (LONGEST_MESSAGE - len(_CUT)) // 2
            message = message[:kept] + _CUT + message[-kept:]
        named = {"node_id": self._node_id, **subjects}
        return ClusterEvent(
            event_id=next(self._event_ids),
            time=self._clock.date(),
            kind=kind.name,
            severity=kind.severity.value,
            source=self._source.value,
            message=message,
            subjects={key: str(value)[:_LONGEST_SUBJECT] for key, value in named.items() if value},
        )
