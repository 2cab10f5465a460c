"""Buffers the attempts that have ended, and sends them to the control service in batches.

Every task passes here, so an attempt costs only six items in one flat list. All else is done for a
whole batch, a column at a time. The few attempts that have more to tell get an `AttemptDetail`.

A batch also says which tasks are unfinished, so that they are not forgotten if the owner is killed.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar

import msgspec

from shoal._core.ids import ActorId
from shoal._core.owner.tasks import Task, WorkerConnection
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.error_summaries import summarize_error
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    NO_DURATION,
    OTHER_NAMES,
    AddTaskEvents,
    AttemptDetail,
    CountKey,
    ErrorSummary,
    TaskEventBatch,
    TaskKind,
    TaskOutcome,
    UnfinishedTask,
    UnfinishedTasks,
)
from shoal._core.protocol.questions import PendingReply, Questions
from shoal.exceptions import TaskCancelledError

K = TypeVar("K", bound=Hashable)

TaskEvent = tuple[int, TaskKind, str, float, float, ActorId]
"""An attempt's task number, kind, worker, start, duration in seconds, and actor."""

MOST_UNCONFIRMED_BYTES = 16 * 2**20
"""While the control service is away, attempts beyond this are only counted."""

MOST_UNFINISHED_LISTED = 500

_COLUMNS = 6
_CELLS_PER_BATCH = 2000 * _COLUMNS
_INTERVAL_S = 1.0
_SCAN_PAUSE_PER_TASK_S = 50e-6  # A thousand times what counting a pending task takes.
_NO_ERROR = -1  # In place of a position among a batch's error summaries.
_OTHER_KINDS = TaskKind(OTHER_NAMES, OTHER_NAMES, None)


class TaskEventBuffer:
    """The ended attempts that the control service has yet to be sent."""

    def __init__(
        self,
        questions: Questions,
        clock: Clock,
        pending: dict[int, Task],
        on_event: Callable[[TaskEvent], None] | None = None,
    ) -> None:
        self.unconfirmed_bytes = 0
        self.has_timer = False
        self._questions = questions
        self._clock = clock
        self._on_event = on_event  # For a tool that observes the program.
        self._unfinished = _UnfinishedTracker(clock, pending)
        self._cells: list[Any] = []
        self._most_cells = _CELLS_PER_BATCH
        self._details: list[AttemptDetail] = []
        self._error_summaries: dict[ErrorSummary, int] = {}  # Each with its position.
        # One error may end a great many tasks, and is then summarized only once.
        self._last_error = b""
        self._last_error_position = _NO_ERROR
        self._is_last_error_a_cancellation = False
        self._counts: Counter[CountKey] = Counter()  # Of the attempts that have not been sent.
        self._starts: dict[int, float] = {}  # By task number. See `note_interruption`.
        self._next_serial = 0
        self._unanswered: dict[int, AddTaskEvents] = {}  # By serial number.
        self._is_closed = False

    def add(self, event: TaskEvent) -> None:
        if self._on_event is not None:
            self._on_event(event)
        cells = self._cells
        if not cells:
            self.start_timer()
        cells += event
        if len(cells) >= self._most_cells:
            self._send()

    def start_timer(self) -> None:
        if not self.has_timer:
            self.has_timer = True
            self._clock.after(_INTERVAL_S, self._on_timer)

    def note_interruption(self, connection: WorkerConnection) -> None:
        """Notes since when a worker has run its tasks, which are about to be taken from it."""
        tasks = islice(connection.in_flight.values(), 1 if connection.is_ordered else None)
        self._starts = {task.number: self._unfinished.start_of(task) for task in tasks}

    def add_unanswered(self, task: Task, error: bytes, is_retried: bool = False) -> None:
        """For an attempt that never ran, or whose worker was lost."""
        if task.spec.is_recorded:
            self.annotate_next(task, error, is_retried, is_estimate=True)
            self._add_ending_now(task)

    def add_preempted(self, task: Task) -> None:
        if task.spec.is_recorded and task.number in self._starts:
            self._add_detail(task, _NO_ERROR, TaskOutcome.PREEMPTED, is_estimate=True)
            self._add_ending_now(task)

    def annotate_next(
        self, task: Task, error: bytes, is_retried: bool, is_estimate: bool = False
    ) -> None:
        """Gives the event that is added next an attempt number, a parent and perhaps an error."""
        position = self._position_of(error) if error else _NO_ERROR
        if is_retried:
            outcome = TaskOutcome.RETRIED
        elif not error:
            outcome = TaskOutcome.FINISHED
        elif self._is_last_error_a_cancellation:
            outcome = TaskOutcome.CANCELLED
        else:
            outcome = TaskOutcome.FAILED
        self._add_detail(task, position, outcome, is_estimate)

    def ship(self) -> None:
        """Sends what has been buffered, and any change among the unfinished tasks."""
        self._send(may_scan=True)

    def close(self, cancelled: Iterable[Task]) -> None:
        """Sends the last batch. These further tasks end with the process, and are only counted."""
        for spec, count in Counter(task.spec for task in cancelled).items():
            if spec.is_recorded:
                kind = spec.kind or spec.make_kind()
                self._counts[CountKey.of(kind, TaskOutcome.CANCELLED)] += count
        self._send(is_last=True)
        self._is_closed = True

    def _on_timer(self) -> None:
        self.has_timer = False
        self.ship()
        if self._unfinished.may_change and not self._is_closed:
            self.start_timer()

    def _add_detail(self, task: Task, error: int, outcome: TaskOutcome, is_estimate: bool) -> None:
        position = len(self._cells) // _COLUMNS
        detail = AttemptDetail(position, task.attempts, task.parent_id, error, outcome, is_estimate)
        self._details.append(detail)

    def _add_ending_now(self, task: Task) -> None:
        now = self._clock.date()
        began = min(self._starts.pop(task.number, 0.0), now)
        kind = task.spec.kind or task.spec.make_kind()
        took_s = now - began if began else NO_DURATION
        self.add((task.number, kind, task.worker, began or now, took_s, task.route.actor_id))

    def _position_of(self, error: bytes) -> int:
        if error is not self._last_error:
            summaries, summary = self._error_summaries, summarize_error(error)
            self._last_error = error
            self._last_error_position = summaries.setdefault(summary, len(summaries))
            self._is_last_error_a_cancellation = summary.kind == TaskCancelledError.__name__
        return self._last_error_position

    def _send(self, may_scan: bool = False, is_last: bool = False) -> None:
        batch = self._take_batch()
        listed, kind_counts = self._count(batch)
        self._most_cells = _CELLS_PER_BATCH
        if is_last:
            self._unfinished.clear()
        elif may_scan and self._unfinished.scan():
            # The end of those tasks is sent at once, in case the owner is killed right after it.
            if count := self._unfinished.count:
                self._most_cells = min(count * _COLUMNS, _CELLS_PER_BATCH)
        else:
            self._unfinished.forget_ended(batch.numbers, kind_counts)
        has_news = self._counts or self._unfinished.has_changed
        if self._is_closed or not (has_news or (is_last and self.unconfirmed_bytes)):
            return
        if self.unconfirmed_bytes > MOST_UNCONFIRMED_BYTES and not is_last:
            return  # The counts go with a later batch.
        message = AddTaskEvents(
            serial=self._next_serial,
            batch=msgspec.msgpack.encode(batch),
            listed=dict(listed),
            has_failures=any(
                detail.attempt or detail.outcome is not TaskOutcome.FINISHED
                for detail in batch.details
            ),
            counts=list(self._counts.items()),
            unfinished=self._unfinished.take_change(),
            is_last=is_last,
            is_first_unanswered=not self._unanswered,
        )
        self._unanswered[message.serial] = message
        self._next_serial += 1
        self._counts.clear()
        self.unconfirmed_bytes += len(message.batch)
        self._questions.ask(CONTROL, message, partial(self._on_confirmed, message.serial))

    def _on_confirmed(self, serial: int, pending_reply: PendingReply[None]) -> None:
        self.unconfirmed_bytes -= len(self._unanswered.pop(serial).batch)
        if oldest := next(iter(self._unanswered.values()), None):
            oldest.is_first_unanswered = True  # In case it is sent again.
        if self._counts and pending_reply.answered:
            self.ship()

    def _take_batch(self) -> TaskEventBatch:
        columns = [self._cells[column::_COLUMNS] for column in range(_COLUMNS)]
        numbers, kinds, workers, began, took_s, actors = columns
        all_kinds, kind_positions = _intern(kinds)
        all_actors, actor_positions = _intern(actors)
        all_workers, worker_positions = _intern(workers)
        batch = TaskEventBatch(
            all_kinds=all_kinds,
            all_actors=all_actors,
            all_workers=all_workers,
            error_summaries=list(self._error_summaries),
            numbers=numbers,
            kinds=kind_positions,
            actors=actor_positions,
            workers=worker_positions,
            began=began,
            took_s=took_s,
            details=self._details,
        )
        self._cells = []
        self._details = []
        self._error_summaries = {}
        self._last_error = b""
        return batch

    def _count(self, batch: TaskEventBatch) -> tuple[Counter[TaskOutcome], Counter[TaskKind]]:
        """Adds a batch to the counts that are to be sent. Returns it by outcome, and by kind."""
        is_uniform = len(batch.all_kinds) == 1
        by_position = {0: len(batch.kinds)} if is_uniform else Counter(batch.kinds)
        counts = Counter({(kind, TaskOutcome.FINISHED): n for kind, n in by_position.items()})
        for detail in batch.details:
            if detail.outcome is not TaskOutcome.FINISHED:
                position = batch.kinds[detail.position]
                counts[position, TaskOutcome.FINISHED] -= 1
                counts[position, detail.outcome] += 1
        by_outcome: Counter[TaskOutcome] = Counter()
        by_kind: Counter[TaskKind] = Counter()
        for (position, outcome), count in (+counts).items():
            kind = batch.all_kinds[position]
            self._counts[CountKey.of(kind, outcome)] += count
            by_outcome[outcome] += count
            by_kind[kind] += count
        return by_outcome, by_kind


class _UnfinishedTracker:
    """What the control service is told of the pending tasks.

    Looking through them all is done now and then. In between, those that end are only taken away,
    so that no task is ever reported both as ended and as unfinished.
    """

    def __init__(self, clock: Clock, pending: dict[int, Task]) -> None:
        self.has_changed = False
        self._clock = clock
        self._pending = pending
        self._counts: dict[TaskKind, int] = {}  # Rows refer to its keys by position.
        self._listed: dict[int, UnfinishedTask] = {}  # By number.
        self._scanned_at = 0.0  # A Unix time.
        self._next_scan = -math.inf
        self._is_scan_overdue = False

    @property
    def count(self) -> int:
        return sum(self._counts.values())

    @property
    def may_change(self) -> bool:
        """Whether a later scan may find something new, even if no task is submitted or ends."""
        return bool(self._counts) or self._is_scan_overdue

    def start_of(self, task: Task) -> float:
        """About when a task began to run, or 0. Only its worker knows for sure."""
        connection = task.sent_to
        if connection is None:
            return 0.0
        if connection.is_ordered:
            return connection.busy_since if task.is_first_in_flight else 0.0
        row = self._listed.get(task.number)
        if row is not None and (row.attempt, row.worker) == (task.attempts, task.worker):
            return row.began
        return max(connection.busy_since, self._scanned_at)

    def scan(self) -> bool:
        """Looks through the pending tasks, unless that would cost too much. Returns if it did."""
        now = self._clock.now()
        self._is_scan_overdue = now < self._next_scan
        if self._is_scan_overdue:
            return False
        self._next_scan = now + len(self._pending) * _SCAN_PAUSE_PER_TASK_S
        counts: dict[TaskKind, int] = {}
        for spec, count in Counter(map(attrgetter("spec"), self._pending.values())).items():
            if spec.is_recorded:
                kind = spec.kind or spec.make_kind()
                if kind not in counts and len(counts) >= MOST_UNFINISHED_LISTED:
                    kind = _OTHER_KINDS
                counts[kind] = counts.get(kind, 0) + count
        positions = {kind: position for position, kind in enumerate(counts)}
        listed = {
            task.number: UnfinishedTask(
                number=task.number,
                kind=positions[task.spec.kind],
                actor_id=task.route.actor_id,
                worker=task.worker,
                attempt=task.attempts,
                parent=task.parent_id,
                began=self.start_of(task),
            )
            for task in islice(self._pending.values(), MOST_UNFINISHED_LISTED)
            if task.spec.is_recorded and task.spec.kind is not None
        }
        self._scanned_at = self._clock.date()
        self._replace(counts, listed)
        return True

    def forget_ended(self, numbers: list[int], kind_counts: Counter[TaskKind]) -> None:
        if self._counts and numbers:
            counts = {kind: max(0, n - kind_counts[kind]) for kind, n in self._counts.items()}
            ended = self._listed.keys() & numbers if self._listed else ()
            self._replace(counts, {n: row for n, row in self._listed.items() if n not in ended})

    def clear(self) -> None:
        self._replace({}, {})

    def take_change(self) -> UnfinishedTasks | None:
        if not self.has_changed:
            return None
        self.has_changed = False
        counts = self._counts
        return UnfinishedTasks(list(counts), list(counts.values()), list(self._listed.values()))

    def _replace(self, counts: dict[TaskKind, int], listed: dict[int, UnfinishedTask]) -> None:
        self.has_changed |= counts != self._counts or listed != self._listed
        self._counts, self._listed = counts, listed


def _intern(column: list[K]) -> tuple[list[K], list[int]]:
    """A column's distinct values, and the column as positions among those."""
    if column and column[-1] is column[0] and column.count(column[0]) == len(column):
        return column[:1], [0] * len(column)  # The usual case, which needs no hashing.
    positions = {value: position for position, value in enumerate(dict.fromkeys(column))}
    return list(positions), list(map(positions.__getitem__, column))
