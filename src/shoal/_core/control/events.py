"""The cluster's events, as the control service keeps them.

Each kind has a bound of its own, so a flood of one kind pushes out none of another. Events are
numbered as they arrive, which lets a reader follow them even if some arrive late.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable

from shoal._core.control.records import Records
from shoal._core.events.kinds import EventSource
from shoal._core.events.recorder import EventRecorder, EventSink, Subjects
from shoal._core.protocol.addresses import node_key_from_id, node_key_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    ClusterEvent,
    DroppedEvents,
    EventPage,
    ListEvents,
    ReportEvents,
)

KEPT_PER_KIND = 2000

_PAGE_SIZE = 4000


class EventStore:
    """The service's own machines are given one of its two recorders."""

    def __init__(
        self,
        head_id: str,
        outbox: Outbox,
        clock: Clock,
        records: Records,
        write_to_log: EventSink,
        subjects_of_job: Callable[[str], Subjects] = lambda job_id: Subjects(),
    ) -> None:
        self._head_key = node_key_from_id(head_id)
        self._outbox = outbox
        self._records = records
        self._write_to_log = write_to_log
        self._subjects_of_job = subjects_of_job
        self._events: dict[int, ClusterEvent] = {}  # By position, in order.
        self._positions: defaultdict[str, deque[int]] = defaultdict(deque)  # By kind.
        self._ids: set[str] = set()
        self._dropped = records.restore("dropped events", DroppedEvents)
        self._last_position = 0
        for key, event in records.restore("event", ClusterEvent).items():
            self._file(int(key), event)
        event_ids = (f"head-{self._last_position + 1}" for _ in itertools.count())
        self.recorder = EventRecorder(EventSource.CONTROL, event_ids, clock, self._add_and_log)
        self.job_recorder = EventRecorder(
            EventSource.JOB_QUEUE, event_ids, clock, self._add_and_log
        )

    def on_report_events(self, peer: str, message: ReportEvents) -> None:
        # The processes of the head share one log, and have each written their own events there.
        add = self._add if node_key_of(peer) == self._head_key else self._add_and_log
        for event in message.events:
            if event.event_id not in self._ids:
                add(event)
        if message.wants_answer:
            self._outbox[peer].append(message.answer(None))

    def on_list_events(self, peer: str, message: ListEvents) -> None:
        # A position beyond the last is that of an earlier cluster at the same address.
        after = message.after if message.after <= self._last_position else 0
        newer = list(itertools.takewhile(lambda each: each > after, reversed(self._events)))
        positions = newer[::-1][:_PAGE_SIZE]
        page = EventPage(
            events=[self._events[position] for position in positions],
            position=positions[-1] if positions else self._last_position,
            has_more=len(newer) > len(positions),
            dropped=list(self._dropped.values()),
        )
        self._outbox[peer].append(message.answer(page))

    def check(self) -> None:
        assert len(self._ids) == len(self._events), "an event is kept twice"
        assert sum(map(len, self._positions.values())) == len(self._events)

    def _add_and_log(self, event: ClusterEvent) -> None:
        self._write_to_log(event)
        self._add(event)

    def _add(self, event: ClusterEvent) -> None:
        if job_id := event.subjects.get("job_id"):
            of_job = {key: str(each) for key, each in self._subjects_of_job(job_id).items() if each}
            event.subjects = of_job | event.subjects
        self._file(self._last_position + 1, event)
        self._records.save("event", str(self._last_position), event)
        positions = self._positions[event.kind]
        while len(positions) > KEPT_PER_KIND:
            self._drop(positions.popleft())

    def _file(self, position: int, event: ClusterEvent) -> None:
        self._events[position] = event
        self._positions[event.kind].append(position)
        self._ids.add(event.event_id)
        self._last_position = position

    def _drop(self, position: int) -> None:
        event = self._events.pop(position)
        self._ids.remove(event.event_id)
        self._records.erase("event", str(position))
        earlier = self._dropped.get(event.kind) or DroppedEvents(event.kind, 0, event.time)
        dropped = DroppedEvents(event.kind, earlier.count + 1, max(earlier.until, event.time))
        self._dropped[event.kind] = dropped
        self._records.save("dropped events", event.kind, dropped)
