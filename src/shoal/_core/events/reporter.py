"""Sends the events of an agent or the autoscaler to the control service, however late.

One report is under way at a time, and is sent again if the service restarts. The service knows an
event by its id, so each is kept once. Meanwhile new events wait here, within a bound for each kind.
"""

import itertools
from collections import Counter

from shoal._core.events.kinds import EventKind, EventSource
from shoal._core.events.recorder import EventRecorder, EventSink
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Debounce
from shoal._core.protocol.messages import ClusterEvent, ReportEvents
from shoal._core.protocol.questions import PendingReply, Questions
from shoal._core.scheduling import phrases

WAITING_PER_KIND = 200


class EventReporter:
    """Machines are given its `recorder`."""

    def __init__(
        self,
        source: EventSource,
        origin: str,
        clock: Clock,
        questions: Questions,
        write_to_log: EventSink,
        node_id: str = "",
    ) -> None:
        """`origin` begins the ids of its events, so no other process may ever have the same."""
        event_ids = (f"{origin}-{number}" for number in itertools.count(1))
        self.recorder = EventRecorder(source, event_ids, clock, self._add, node_id)
        self._questions = questions
        self._write_to_log = write_to_log
        self._send_soon = Debounce(clock, self._send_next)
        self._waiting: list[ClusterEvent] = []
        self._counts: Counter[str] = Counter()  # By kind, with those that had no room to wait.
        self._under_way: list[ClusterEvent] = []

    def take_unsaved(self) -> list[ClusterEvent]:
        """For a process that is ending: the events that the service may not have."""
        return [*self._under_way, *self._take_waiting()]

    def adopt(self, events: list[ClusterEvent]) -> None:
        """Sends what an earlier process has left unsaved."""
        self._waiting += events
        self._send_soon()

    def send_now(self) -> None:
        """Sends what waits, without regard to a report that is under way."""
        if events := self._take_waiting():
            self._under_way = [*self._under_way, *events]
            self._questions.ask(CONTROL, ReportEvents(events), self._on_reply)

    def _add(self, event: ClusterEvent) -> None:
        self._write_to_log(event)
        self._counts[event.kind] += 1
        if self._counts[event.kind] <= WAITING_PER_KIND:
            self._waiting.append(event)
        self._send_soon()

    def _send_next(self) -> None:
        if not self._under_way:
            self.send_now()

    def _on_reply(self, pending: PendingReply[None]) -> None:
        if pending.answered:  # Otherwise this node has been declared dead.
            assert isinstance(pending.question, ReportEvents)
            self._under_way = self._under_way[len(pending.question.events) :]
            self._send_next()

    def _take_waiting(self) -> list[ClusterEvent]:
        events, self._waiting = self._waiting, []
        for kind, count in self._counts.items():
            if count > WAITING_PER_KIND:
                lost = phrases.counted(count - WAITING_PER_KIND, f"more {kind} event")
                text = f"{lost} could not be sent to the head, and went only to the node's own log."
                events.append(self.recorder.make(EventKind.EVENTS_DROPPED, text))
        self._counts.clear()
        return events
