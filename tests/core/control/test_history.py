"""The history of tasks, from an owner's buffer through the control service to a reader's copy."""

import pickle
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from shoal._core.control.actors import deaths
from shoal._core.control.actors.deaths import DeadActors, DeathReason
from shoal._core.control.history import failures, store, totals
from shoal._core.control.history.store import TaskEventStore
from shoal._core.control.records import SavedDeath
from shoal._core.owner import task_events
from shoal._core.owner.task_events import TaskEventBuffer
from shoal._core.owner.tasks import Task, TaskSpec
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    ActorInfo,
    ActorProfile,
    Answer,
    GetTaskTotals,
    ListTaskEvents,
    TaskKind,
)
from shoal._core.protocol.questions import Questions
from shoal._core.scheduling.request import Request
from shoal._formats.control_records import DurableRecords
from shoal._runtime.serialization.task_errors import pickle_task_error
from shoal._state.attempts import TaskEventCache
from shoal.exceptions import ActorDiedError, TaskCancelledError

JOB = "0000000a"
OWNER = f"{'1' * 24}{JOB}/node/host:1"


def raised(error):
    return pickle_task_error(error, "f", "")[0]


class Rig:
    """One owner and the service, whose disk gets only what `commit` has seen."""

    def __init__(self):
        self.now, self.disk, self.starts, self.number = 1000.0, {}, 0, 0
        self.pending, self.to_control = {}, defaultdict(list)
        self.questions = Questions(self.to_control)
        self.owner_clock = Clock(lambda: self.now)
        self.buffer = TaskEventBuffer(self.questions, self.owner_clock, self.pending)
        self.cache = TaskEventCache()
        self.restart()

    def restart(self):
        self.starts += 1
        self.outbox, self.clock = defaultdict(list), Clock(lambda: self.now)
        self.records = DurableRecords(dict(self.disk))
        first = self.starts * 2**40
        self.store = TaskEventStore(
            self.outbox,
            self.clock,
            Questions(self.outbox),
            self.records,
            first,
            self.starts > 1,
            failures_added=lambda attempts: None,
        )
        self.commit()
        self.questions.on_peer_restarted(CONTROL)

    def commit(self):
        rows = self.disk | self.records.changes
        self.disk = {key: value for key, value in rows.items() if value is not None}
        self.records.changes.clear()

    def submit(self, name, environment=""):
        self.number += 1
        spec = TaskSpec(name, None, max_retries=0, is_recorded=True)
        spec.kind = TaskKind(name, name, Request((), environment=environment))
        route = SimpleNamespace(actor_id=b"")
        task = self.pending[self.number] = Task(self.number, spec, route, b"", None, [], None)
        return task

    def end(self, task, error=b"", is_retried=False):
        if error or task.attempts:
            self.buffer.annotate_next(task, error, is_retried)
        self.buffer.add((task.number, task.spec.kind, "worker", self.now, 0.1, b""))
        if is_retried:
            task.attempts += 1
        else:
            del self.pending[task.number]

    def run(self, name, count=1, error=b""):
        for _ in range(count):
            self.end(self.submit(name), error)

    def deliver(self):
        """The service gets what the owner has. It need not save it yet."""
        self.buffer.ship()
        for message in self.to_control.pop(CONTROL, []):
            self.store.on_add_task_events(OWNER, message)

    def settle(self, is_answer_lost=False):
        self.deliver()
        self.now += 1
        self.clock.run_due()
        self.commit()
        self.store.check()
        for message in self.outbox.pop(OWNER, []):
            if isinstance(message, Answer) and not is_answer_lost:
                self.questions.on_answer(CONTROL, message)

    def listed(self):
        question = ListTaskEvents(self.cache.next_serial, self.cache.next_older_serial)
        self.store.on_list_task_events("reader", question)
        self.cache.update(self.outbox["reader"].pop().body)
        return self.cache.newest_first()

    def outcomes(self):
        return Counter((each.kind.name, each.outcome) for each in self.listed())

    def totals(self, job=None):
        self.store.on_get_task_totals("reader", GetTaskTotals(by_job=True))
        reply = self.outbox["reader"].pop().body
        counts = reply.by_job[job] if job else reply.of_cluster
        return {(key.name, key.outcome): count for key, count in counts}


@pytest.fixture
def rig():
    return Rig()


def test_failures_their_retries_and_the_totals_outlast_a_restart(rig):
    rig.run("good", 5000)
    rig.run("bad", error=raised(ValueError("first line\nlast line")))
    rig.run("unwanted", error=pickle.dumps(TaskCancelledError()))
    flaky = rig.submit("flaky")
    rig.end(flaky, raised(OSError()), is_retried=True)
    rig.end(flaky)
    rig.settle()
    rig.restart()
    kept = [
        ("bad", "FAILED"),
        ("unwanted", "CANCELLED"),
        ("flaky", "RETRIED"),
        ("flaky", "FINISHED"),
    ]
    assert rig.outcomes() == Counter(kept)
    assert rig.listed()[-1].error.headline == "ValueError: first line"
    assert rig.totals() == rig.totals(JOB) == {("good", "FINISHED"): 5000, **Counter(kept)}
    assert rig.store.unlisted() == {"FINISHED": 5000}
    assert rig.store.restarted_at and not rig.store.counted_since


@pytest.mark.parametrize("is_saved", [False, True])
def test_batches_that_come_again_and_out_of_order_count_once(rig, is_saved):
    rig.run("f", error=raised(ValueError()))
    if is_saved:
        rig.settle(is_answer_lost=True)
    else:
        rig.deliver()
    rig.run("f", 2)
    rig.buffer.ship()  # Its channel sends this one again before the open questions are.
    rig.restart()
    rig.settle()
    assert rig.totals() == {("f", "FAILED"): 1, ("f", "FINISHED"): 2} == rig.outcomes()
    assert rig.buffer.unconfirmed_bytes == 0


def test_batches_are_taken_again_after_some_that_were_answered_never_reached_the_disk(rig):
    disk = rig.disk
    rig.run("unsaved")
    rig.deliver()
    rig.clock.run_due()
    rig.run("f")
    rig.buffer.ship()
    rig.questions.on_answer(CONTROL, *rig.outbox.pop(OWNER))
    rig.disk = disk
    rig.restart()
    rig.settle()
    assert rig.totals() == {("f", "FINISHED"): 1}


def test_batches_of_successes_are_not_decoded_and_share_one_save(rig, monkeypatch):
    monkeypatch.delattr(failures.FailureStore, "add_from")
    rig.run("f", 10_000)
    rig.deliver()
    assert not rig.records.changes
    rig.clock.run_due()
    assert sorted(kind for kind, _ in rig.records.changes) == ["task owner", *["task totals"] * 2]


def test_neither_successes_nor_a_storm_push_out_a_lone_failure(rig, monkeypatch):
    monkeypatch.setattr(store, "HISTORY_LIMIT", 50)
    monkeypatch.setattr(failures, "MOST_KEPT", 20)
    monkeypatch.setattr(failures, "MOST_PER_FUNCTION", 15)
    rig.run("rare", error=raised(ValueError()))
    rig.run("storm", error=raised(KeyError()))
    for _ in range(3):
        rig.run("storm", 40, raised(ValueError()))
        rig.run("other storm", 40, raised(ValueError()))
        rig.settle()
        rig.listed()
    rig.run("good", 50)
    rig.settle()
    kept = Counter((each.kind.name, each.error.exception) for each in rig.listed() if each.error)
    assert kept.total() == 20 and kept["rare", "ValueError"] == kept["storm", "KeyError"] == 1
    assert rig.store.unlisted() == {"FAILED": 222}
    assert sum(kind == "task failure" for kind, _ in rig.disk) == 20


def test_only_the_task_that_a_preempted_worker_had_begun_is_recorded(rig):
    begun, queued = rig.submit("f"), rig.submit("f")
    in_flight = {begun.number: begun, queued.number: queued}
    lease = SimpleNamespace(worker="w", in_flight=in_flight, is_ordered=True, busy_since=990.0)
    begun.sent_to = queued.sent_to = lease
    rig.buffer.note_interruption(lease)
    rig.buffer.add_preempted(queued)
    rig.buffer.add_preempted(begun)
    rig.settle()
    (run,) = rig.listed()
    assert (run.number, run.outcome, run.took_s, run.is_estimate) == (1, "PREEMPTED", 10, True)


def test_an_owner_that_must_drop_attempts_still_counts_them(rig, monkeypatch):
    monkeypatch.setattr(task_events, "MOST_UNCONFIRMED_BYTES", 1)
    for _ in range(4):
        rig.run("f")
        rig.buffer.ship()
    assert len(rig.to_control[CONTROL]) == 1
    rig.settle()
    rig.settle()
    assert rig.totals() == {("f", "FINISHED"): 4}
    assert rig.store.unlisted() == {"FINISHED": 3}


@pytest.mark.parametrize("dies_with_the_head", [False, True])
def test_the_unfinished_tasks_of_a_dead_owner_are_lost(rig, monkeypatch, dies_with_the_head):
    monkeypatch.setattr(task_events, "MOST_UNFINISHED_LISTED", 3)
    tasks = [rig.submit("f") for _ in range(2010)]
    rig.settle()
    for task in tasks[2:2002]:  # These fill a batch, for which the pending ones are not scanned.
        rig.end(task)
    rig.store.on_add_task_events(OWNER, *rig.to_control.pop(CONTROL))
    rig.now += 1
    rig.clock.run_due()
    rig.commit()
    if dies_with_the_head:
        rig.restart()
    rig.store.peer_lost(OWNER)
    assert rig.totals() == {("f", "FINISHED"): 2000, ("f", "LOST"): 10}
    lost = [each for each in rig.listed() if each.outcome == "LOST"]
    assert [each.number for each in lost] == [2, 1] and "died" in lost[0].error.headline
    rig.commit()
    assert not any(kind == "task owner" for kind, _ in rig.disk)


def test_an_owner_that_is_killed_just_after_its_tasks_end_has_lost_none(rig):
    tasks = [rig.submit("f") for _ in range(3)]
    rig.settle()
    for task in tasks:
        rig.end(task)
    rig.store.on_add_task_events(OWNER, *rig.to_control.pop(CONTROL))
    rig.store.peer_lost(OWNER)
    assert rig.totals() == {("f", "FINISHED"): 3}


def test_an_owner_that_ends_in_order_loses_nothing_and_is_saved_at_once(rig):
    task = rig.submit("f")
    rig.settle()
    rig.buffer.close(cancelled=[task])
    rig.deliver()
    rig.commit()
    rig.restart()
    rig.store.peer_lost(OWNER)
    assert rig.totals() == {("f", "CANCELLED"): 1}


def test_a_failure_is_stored_without_its_environments_secrets(rig):
    task = rig.submit("f", environment='{"env_vars": {"KEY": "hunter22"}}')
    rig.end(task, raised(ValueError("hunter22 was refused")))
    rig.settle()
    assert not any(b"hunter22" in value for value in rig.disk.values())
    rig.restart()
    assert rig.listed()[0].error.headline == "ValueError: ${KEY} was refused"


def test_names_beyond_the_limit_are_counted_together(monkeypatch):
    monkeypatch.setattr(totals, "MOST_NAMES_PER_JOB", 1)
    rig = Rig()
    for name in "abc":
        rig.run(name)
    rig.settle()
    assert rig.totals(JOB) == {("a", "FINISHED"): 1, ("(others)", "FINISHED"): 2}


def test_the_state_of_a_version_without_history_says_since_when_tasks_are_counted(rig):
    rig.disk.clear()
    rig.restart()
    rig.now += 60
    rig.restart()
    assert rig.store.counted_since == 1000


def test_actors_that_end_as_they_should_never_push_out_the_one_that_failed(monkeypatch):
    monkeypatch.setattr(deaths, "_DEAD_KEPT", 5)
    records = DurableRecords({})
    dead = DeadActors(records)
    for number in range(20):
        profile = ActorProfile(ActorInfo(bytes([number]), "A", "", "", False, 0, b""), OWNER, 1.0)
        reason = DeathReason.OUT_OF_SCOPE if number else DeathReason.WORKER_DIED
        dead.add(profile, reason, SavedDeath(0, pickle.dumps(ActorDiedError("Why.")), number > 0))
    dead = DeadActors(DurableRecords({key: row for key, row in records.changes.items() if row}))
    assert [actor_id[0] for actor_id in dead.profiles] == [0, 16, 17, 18, 19]
    assert dead.profiles[b"\0"].death.headline == "ActorDiedError: Why." and dead.forgotten == 15
