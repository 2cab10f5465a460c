"""Sends what the node's workers print to the head, and holds it until the head has saved it.

One batch is under way at a time. So batches arrive in order, even across a restart of the head, and
a heartbeat never waits behind more than one. No worker ever waits for the head: when too much is
held, the oldest lines are dropped, and a gap is sent in their place.
"""

import math
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from shoal._core.agent.logs.chunker import Chunker
from shoal._core.ids import NO_TASK, TaskId
from shoal._core.logs.chunks import Piece, size_of
from shoal._core.logs.table import LogTable
from shoal._core.protocol.addresses import CONTROL, name_of
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    ActorInfo,
    AddLogs,
    CloseLogs,
    ExitReason,
    GapCause,
    KeepLastLines,
    LogChunk,
    LogSource,
    Printed,
    WorkerExit,
    WorkerOutput,
)
from shoal._core.protocol.questions import PendingReply, Questions

_SEND_INTERVAL_S = 0.1
_SETTLE_INTERVAL_S = 1.0  # For lines that are not finished.
_BATCH_BYTES = 2**19
_SHARE_OF_HEADS_BUDGET = 0.25
_HEAD_AWAY_S = 2.0
_LONGEST_WAIT_S = 2.0  # Less than a state query waits for an agent.
_TIME_STEP_S = 1e-6
_MOST_FAILED_TASKS = 100  # Of one worker in a batch, since the head must search for each.
_TURNS_TO_SETTLE = 2


class LogSender:
    """`actor_of` gives the actor that a worker hosts. This is also its table's `TableEvents`."""

    def __init__(
        self,
        node_id: str,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        actor_of: Callable[[str], ActorInfo | None],
    ) -> None:
        self._node_id = node_id
        self._outbox = outbox
        self._clock = clock
        self._questions = questions
        self._actor_of = actor_of
        self._send_soon = Debounce(clock, self._send, _SEND_INTERVAL_S)
        self._settle_soon = Debounce(clock, self._settle, _SETTLE_INTERVAL_S)
        self._chunkers: dict[str, Chunker] = {}  # By worker, once it has printed.
        self._unsent = LogTable(self, _SHARE_OF_HEADS_BUDGET)
        self._changed: dict[str, list[TaskId]] = {}  # Since the last batch, with failed tasks.
        self._drawing: dict[str, int] = {}  # Workers with unfinished lines: turns left to settle.
        self._ended: set[str] = set()
        self._last_time = 0.0
        self._batches = 0
        self._sent_at: float | None = None  # Of the batch that is under way.
        # Each with the time of the last line that it waits for, and the first batch that will do.
        self._waiters: dict[Callable[[bool], None], tuple[float, int]] = {}

    @property
    def is_all_saved(self) -> bool:
        return self._sent_at is None and not (self._changed or self._unsent.workers())

    @property
    def head_silent_s(self) -> float:
        """How long the head has left the latest batch unanswered."""
        return 0.0 if self._sent_at is None else self._clock.now() - self._sent_at

    def on_printed(self, peer: str, message: Printed) -> None:
        worker = name_of(peer)
        chunker = self._chunkers.get(worker)
        if chunker is None:
            source = LogSource(worker, self._node_id, message.pid)
            chunker = self._chunkers[worker] = Chunker(source, partial(self._unsent.add, worker))
        if not chunker.source.actor_id and (actor := self._actor_of(worker)):
            chunker.became_actor(actor)
        # Readers sort by time, so it must go forwards even if the machine's clock is set back.
        time = self._last_time = max(self._clock.date(), self._last_time + _TIME_STEP_S)
        chunker.write(Piece(time, message.is_stderr, message.label, message.task, message.text))
        if chunker.has_unfinished_lines:
            self._drawing[worker] = _TURNS_TO_SETTLE
            self._settle_soon()
            if "\n" not in message.text:  # A redrawn bar is sent only as often as it is settled.
                return
        if worker not in self._changed:
            self._note_change(worker)

    def on_keep_last_lines(self, peer: str, message: KeepLastLines) -> None:
        if (worker := name_of(peer)) in self._chunkers:
            self._note_change(worker)
            self._protect(worker, message.task)

    def worker_ended(self, worker: str, exit: WorkerExit) -> None:
        if worker in self._chunkers:
            self._chunkers[worker].finish_lines()
            self._drawing.pop(worker, None)
            self._ended.add(worker)
            self._note_change(worker)
            if _is_crash(exit):
                self._protect(worker, NO_TASK)

    def when_saved(self, then: Callable[[bool], None]) -> None:
        """Calls `then` with True once the head has all that was printed so far, or with False."""
        for worker in self._drawing:
            self._note_change(worker)
        if self.is_all_saved:
            then(True)
        else:
            self._waiters[then] = self._last_time, self._batches + bool(self._changed)
            self._clock.after(_LONGEST_WAIT_S, self._stop_waiting, then)
            self._send()

    def close(self) -> bool:
        """For a node whose workers have ended. It is to be called until it returns True."""
        for worker, chunker in self._chunkers.items():
            if chunker.has_unfinished_lines:
                chunker.finish_lines()
                self._note_change(worker)
        if self.is_all_saved:
            self._outbox[CONTROL].append(CloseLogs())
        return self.is_all_saved

    def check(self) -> None:
        self._unsent.check()
        assert {*self._unsent.workers(), *self._changed, *self._ended} <= self._chunkers.keys()

    def chunks_replaced(self, worker: str, old: list[LogChunk], new: LogChunk) -> None:
        self._send_soon()

    def gap_cause(self, is_over_own_bound: bool) -> GapCause:
        return GapCause.HEAD_AWAY if self.head_silent_s > _HEAD_AWAY_S else GapCause.TOO_FAST

    def _note_change(self, worker: str) -> None:
        self._changed.setdefault(worker, [])
        self._send_soon()

    def _protect(self, worker: str, task: TaskId) -> None:
        self._chunkers[worker].close_chunk()
        failed_tasks = self._changed[worker]
        if not self._unsent.protect(worker, task) and len(failed_tasks) < _MOST_FAILED_TASKS:
            failed_tasks.append(task)

    def _settle(self) -> None:
        for worker, turns in list(self._drawing.items()):
            self._chunkers[worker].settle()
            self._note_change(worker)
            if turns > 1:
                self._drawing[worker] = turns - 1
                self._settle_soon()
            else:
                del self._drawing[worker]

    def _send(self) -> None:
        if self._sent_at is not None or self.is_all_saved:
            return
        changed, self._changed = self._changed, {}
        for worker in changed:
            self._chunkers[worker].close_chunk()
        chunks = self._take_chunks()
        outputs = [
            WorkerOutput(self._source_of(worker), chunks.get(worker, []), changed.get(worker, []))
            for worker in changed | chunks
        ]
        for worker in changed | chunks:
            if worker in self._ended and worker not in self._unsent:
                self._ended.remove(worker)
                del self._chunkers[worker]
        left = [self._unsent.chunks_of(worker)[0].began_at for worker in self._unsent.workers()]
        self._batches += 1
        self._sent_at = self._clock.now()
        complete_until = min(left, default=self._clock.date())
        batch = AddLogs(self._batches, outputs, complete_until, has_more=bool(left))
        self._questions.ask(CONTROL, batch, partial(self._on_saved, min(left, default=math.inf)))

    def _take_chunks(self) -> dict[str, list[LogChunk]]:
        """Workers take turns, so that a quiet one's lines do not wait behind a flood."""
        taken: dict[str, list[LogChunk]] = {}
        size = 0
        while workers := self._unsent.workers():
            for worker in workers:
                chunk = self._unsent.take_oldest(worker)
                taken.setdefault(worker, []).append(chunk)
                size += size_of(chunk)
                if size >= _BATCH_BYTES:
                    return taken
        return taken

    def _source_of(self, worker: str) -> LogSource:
        chunker = self._chunkers[worker]
        unfinished = None if worker in self._unsent else chunker.unfinished()
        return replace(chunker.source, unfinished=unfinished)

    def _on_saved(self, oldest_left_at: float, pending_reply: PendingReply[None]) -> None:
        if not pending_reply.answered:  # The node is about to end.
            return
        self._sent_at = None
        for then, (last_time, batch) in list(self._waiters.items()):
            if last_time < oldest_left_at and batch <= self._batches:
                del self._waiters[then]
                then(True)
        if self._waiters or self._unsent.workers():
            self._send()
        elif self._changed:
            self._send_soon()

    def _stop_waiting(self, then: Callable[[bool], None]) -> None:
        if self._waiters.pop(then, None):
            then(False)


def _is_crash(exit: WorkerExit) -> bool:
    if exit.reason is ExitReason.UNKNOWN:
        return exit.status is None or exit.status.code != 0
    return exit.reason in (
        ExitReason.OUT_OF_MEMORY,
        ExitReason.SETUP_RAISED,
        ExitReason.INTERRUPT_IGNORED,
    )
