"""Takes the owners' batches of ended attempts, and answers questions about the history.

The latest batches are kept in memory, and one is decoded only if it has failures. The failures and
the totals are saved, at most once a second, so that a busy cluster does not wait for the disk.

An owner numbers its batches, and sends those that are unanswered again after a restart. A batch is
answered only once it has been saved, along with the number that is expected next. So each is
counted exactly once.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from shoal._core.control.history.failures import FailureStore
from shoal._core.control.history.lost_tasks import lost_tasks
from shoal._core.control.history.totals import TotalsTable
from shoal._core.control.records import Records, SavedTaskOwner
from shoal._core.ids import job_of
from shoal._core.protocol.addresses import process_id_of
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    HISTORY_LIMIT,
    AddTaskEvents,
    GetTaskTotals,
    KeptAttempt,
    ListTaskEvents,
    Ping,
    TaskHistory,
    TaskOutcome,
    TaskTotals,
)
from shoal._core.protocol.questions import PendingReply, Questions

MOST_BYTES = 64 * 2**20  # Only errors' texts come near it.

_SAVE_INTERVAL_S = 1.0
_MOST_UNSAVED_BYTES = 4 * 2**20  # Well below what an owner holds while it waits for answers.


class _Batch(NamedTuple):
    owner: str
    encoded: bytes
    listed: dict[TaskOutcome, int]


class TaskEventStore:
    """The cluster's history of ended tasks, within bounds."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        records: Records,
        first_serial: int,
        is_restart: bool,
        failures_added: Callable[[list[KeptAttempt]], None],
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._records = records
        self._failures_added = failures_added
        self._batches: deque[_Batch] = deque()
        self._oldest = first_serial  # The serial number of the first batch.
        self._listed: Counter[TaskOutcome] = Counter()  # The attempts in those batches.
        self._bytes = 0
        self._failures = FailureStore(records, first_serial)
        self._totals = TotalsTable(records)
        self._owners = records.restore("task owner", SavedTaskOwner)
        self._unsaved_owners: dict[str, None] = {}
        self._unsaved_bytes = 0
        self._unanswered: list[tuple[str, AddTaskEvents]] = []
        self._save_soon = Debounce(clock, self._save, _SAVE_INTERVAL_S)
        self.restarted_at = clock.date() if is_restart else 0.0
        self.unlisted_at_restart = self.unlisted()
        # Only the state of a version that saved no history lacks this record after a restart.
        saved_start = records.restore("history start", float)
        self.counted_since = saved_start.get("", self.restarted_at)
        if not saved_start:
            records.save("history start", "", self.counted_since)
        self._unheard = set(self._owners)  # These may have died while the service was down.
        for owner in self._owners:
            questions.ask(owner, Ping(), self._on_ping_settled)

    def on_add_task_events(self, peer: str, message: AddTaskEvents) -> None:
        owner = self._owners.setdefault(peer, SavedTaskOwner())
        if message.is_first_unanswered:  # A full disk may have kept earlier ones from being saved.
            owner.next_batch = max(owner.next_batch, message.serial)
        if message.serial > owner.next_batch:
            return  # After a restart it has overtaken earlier ones, and comes again behind them.
        if message.serial == owner.next_batch:
            owner.next_batch += 1
            owner.reported_at = self._clock.date()
            owner.unfinished = message.unfinished or owner.unfinished
            self._unsaved_owners[peer] = None
            self._add(peer, message)
        self._unanswered.append((peer, message))
        if message.is_last or self._unsaved_bytes > _MOST_UNSAVED_BYTES:
            self._save()
        else:
            self._save_soon()

    def on_list_task_events(self, peer: str, message: ListTaskEvents) -> None:
        self._save()  # Nobody is shown what a crash could undo.
        skipped = min(max(0, message.first - self._oldest), len(self._batches))
        batches = itertools.islice(self._batches, skipped, None)
        older = list(self._failures.before(self._oldest))
        history = TaskHistory(
            oldest=self._oldest,
            first=self._oldest + skipped,
            batches=[(batch.owner, batch.encoded) for batch in batches],
            older_serials=[attempt.serial for attempt in older],
            older=[attempt for attempt in older if attempt.serial >= message.first_older],
        )
        self._outbox[peer].append(message.answer(history))

    def on_get_task_totals(self, peer: str, message: GetTaskTotals) -> None:
        self._save()
        by_job = self._totals.by_job() if message.by_job else {}
        self._outbox[peer].append(message.answer(TaskTotals(self._totals.of_cluster(), by_job)))

    def unlisted(self) -> dict[TaskOutcome, int]:
        """How many attempts are in the totals, and no longer in the history."""
        older = Counter(attempt.outcome for attempt in self._failures.before(self._oldest))
        return dict(self._totals.by_outcome() - self._listed - older)

    def peer_lost(self, peer: str) -> None:
        owner = self._owners.pop(peer, None)
        if owner is None:
            return
        if owner.unfinished is not None and owner.unfinished.kinds:
            died_at = owner.reported_at if peer in self._unheard else self._clock.date()
            self._add(peer, lost_tasks(peer, owner.unfinished, died_at))
        self._unheard.discard(peer)
        self._unsaved_owners[peer] = None
        self._save_soon()

    def check(self) -> None:
        self._failures.check()
        assert self._listed <= self._totals.by_outcome()

    def _on_ping_settled(self, ping: PendingReply[None]) -> None:
        if ping.answered:
            self._unheard.discard(ping.peer)

    def _add(self, owner: str, message: AddTaskEvents) -> None:
        process_id = process_id_of(owner)
        self._totals.add(job_of(process_id), message.counts)
        if not any(message.listed.values()):
            return
        if message.has_failures:
            serial = self._oldest + len(self._batches)
            self._failures_added(self._failures.add_from(process_id, message.batch, serial))
        self._batches.append(_Batch(owner, message.batch, message.listed))
        self._listed.update(message.listed)
        self._bytes += len(message.batch)
        self._unsaved_bytes += len(message.batch)
        while self._listed.total() > HISTORY_LIMIT or self._bytes > MOST_BYTES:
            dropped = self._batches.popleft()
            self._oldest += 1
            self._listed.subtract(dropped.listed)
            self._bytes -= len(dropped.encoded)

    def _save(self) -> None:
        if self._unsaved_owners:
            self._failures.save()
            self._totals.save(running_jobs={job_of(process_id_of(each)) for each in self._owners})
        for address in self._unsaved_owners:
            if address in self._owners:
                self._records.save("task owner", address, self._owners[address])
            else:
                self._records.erase("task owner", address)
        for address, message in self._unanswered:
            if address in self._owners:
                self._outbox[address].append(message.answer(None))
        self._unsaved_owners.clear()
        self._unanswered.clear()
        self._unsaved_bytes = 0
