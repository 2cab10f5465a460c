"""The simulated worker, which carries out each task's script and records what it did."""

import pickle
from collections import Counter
from collections.abc import Callable
from functools import partial

from shoal._core.owner.records import ObjectRecord, PackedValue, Value
from shoal._core.protocol.addresses import CONTROL, node_key_of
from shoal._core.protocol.messages import (
    ActorConstructed,
    Assignment,
    ConstructActor,
    FailureKind,
    Job,
    WaitQuery,
    WaitReport,
    WorkerReady,
)
from shoal._core.protocol.tickets import FetchAndAdd, WorkerGate
from shoal._core.protocol.wrapped_errors import as_argument_error
from shoal._core.worker.invocations import Invocation
from shoal._core.worker.machine import WorkerMachine
from shoal._core.worker.states import ServingState
from shoal._core.worker.supervisor import Supervisor
from shoal._core.worker.waits import STALL_S, Wait
from shoal.exceptions import RayError
from shoal.sim.engine.timeline import never
from shoal.sim.history import Attempt, GroupHistory, WorkHistory
from shoal.sim.processes.job_supervisor import SimulatedCommandHost
from shoal.sim.processes.node import Node
from shoal.sim.processes.outbox import inline_bytes
from shoal.sim.processes.owner import ArgumentLost, Interrupt, OwnerProcess, UserCode
from shoal.sim.processes.submission import get_number, submit
from shoal.sim.task_script import (
    ENDLESS_S,
    ScriptedError,
    TaskScript,
    checksum,
    is_in_zone,
)


class WorkerProcess(OwnerProcess):
    """Runs a `WorkerMachine`. It asserts that work runs only where and as often as it may."""

    def __init__(self, node: Node, name: str, job: Job, ticket_word: FetchAndAdd) -> None:
        super().__init__(node, name, job)
        router, gate = self.channels.router, WorkerGate(ticket_word)
        self.worker = WorkerMachine(self.owner, self.outbox, router, gate, self)
        if job.driver == CONTROL:
            host = SimulatedCommandHost(self, self._note_use)
            router.add(Supervisor(node.address, self.clock, self.owner.questions, gate, host))
        self.assignment_in_use: Assignment | None = None  # What its code is using at this moment.
        self.has_blocked = False  # If so, the task may for a while use a CPU that it has lent out.
        self.held_refs: list[ObjectRecord] = []  # What its code can still reach.
        self._retained_refs: list[ObjectRecord] = []
        self._last_call: dict[str, int] = {}  # The number of each caller's latest call.
        self._calls_run: Counter[int] = Counter()  # By `max_calls`, as each has its own function.
        self._items_sent: dict[WorkHistory, int] = {}  # Of the generators under the actor's limit.
        self._is_interruptible = False
        self.outbox[node.address].append(WorkerReady())
        self.begin(self._serve())

    def start(self, call: Invocation) -> None:
        raise AssertionError("simulated actors have no concurrency groups")

    def interrupt(self, call: Invocation) -> None:
        if self._is_interruptible:
            self.interrupt_code()

    def on_retiring(self) -> None:
        """`_serve` looks at the worker's state after every step."""

    def check(self) -> None:
        super().check()
        self.worker.check()

    def describe_waits(self, query: WaitQuery) -> WaitReport:
        return self.worker.waits.describe(query)

    def block(
        self, condition: Callable[[], object], awaited: ObjectRecord | None = None
    ) -> UserCode:
        if condition():
            yield condition
            return
        call = self.worker.waits.block() if self.worker.creation is None else None
        self.has_blocked = True
        stalls_at = self.world.now + STALL_S
        self.wake_after(STALL_S)
        stall = None
        try:
            yield lambda: condition() or self.world.now >= stalls_at
            if awaited is not None and not condition():
                stall = Wait(None, ([awaited], True), fail=lambda error: None)
                self.worker.waits.stall(stall)
            yield condition
        finally:
            if stall is not None and self.is_alive:
                self.worker.waits.end(stall)
            if call is not None and self.is_alive:
                self.worker.waits.unblock(call)

    def _note_use(self, assignment: Assignment | None) -> None:
        self.assignment_in_use = assignment

    def _serve(self) -> UserCode:
        """The worker's main loop."""
        worker = self.worker
        is_actor = False

        def has_something_to_do() -> bool:
            has_calls = bool(worker.queue) and worker.state is ServingState.SERVING
            must_construct = worker.creation is not None and not is_actor
            return has_calls or worker.may_exit or must_construct

        while True:
            yield has_something_to_do
            worker.callers.garbage.clear()
            if worker.may_exit:
                self.channels.flush()
                self.channels.ask_for_acknowledgements()
                yield lambda: not self.channels.has_unacknowledged()
                self.exit()
                return
            if worker.creation is not None and not is_actor:
                is_actor = True
                yield from self._construct(worker.creation)
            while (call := worker.next_call()) is not None:
                yield from self._run(call)
                self.channels.flush()

    def _construct(self, message: ConstructActor) -> UserCode:
        self.assignment_in_use = message.assignment
        if actor := self.world.history.actors.get(message.info.actor_id):
            actor.constructed_on.append(self.address)
            self._check_place(actor.zone, actor.group)
            if actor.max_restarts >= 0 and not actor.is_preemptible:
                restarts = len(actor.constructed_on) - 1
                assert restarts <= actor.max_restarts, "an actor was restarted too often"
        yield self.world.network.delay(is_local=True)
        self.outbox[self.node.address].append(ActorConstructed(message.lease))

    def _run(self, call: Invocation) -> UserCode:
        """Runs one task or call, and reports its end to the worker's machine."""
        work = self.world.history.by_arguments[call.caller, inline_bytes(call.arguments)]
        attempt = work.open_attempt(self.address, call.number, call.ticket)
        assert attempt is not None, "work that was sent once has run twice"
        attempt.began_at = self.world.now
        self.world.history.last_begun[self.address] = work
        values: list[Value] = []
        is_retriable = False
        if call.ticket:  # Only tasks have tickets; actor calls do not.
            assert call.assignment is not None, "a task does not know what it holds"
            self.assignment_in_use = call.assignment
            self.has_blocked = False
            self._check_place(work.script.zone, work.group)
        try:
            self._is_interruptible = bool(call.ticket) and not work.script.ignores_interrupts
            values = [(yield from self._follow_script(call, work))]
        except ArgumentLost as lost:
            call.lost_input = lost.stored
        except RayError as error:
            work.has_raised = True
            values = [PackedValue(pickle.dumps(error), [], FailureKind.USER)]
            is_retriable = isinstance(error, ScriptedError) and work.script.retries_errors
            if call.cancelled:
                values = call.cancellation_results()
                is_retriable = False
        except Interrupt:
            values = call.cancellation_results()
        self._is_interruptible = self._interrupt = False
        self.held_refs = list(self._retained_refs)
        if call.ticket:
            self.assignment_in_use = None
        _note_end(attempt, call)
        self.worker.finish(call, values, began=self.world.now, took_s=1e-4, retriable=is_retriable)

    def _follow_script(self, call: Invocation, work: WorkHistory) -> UserCode:
        """The task's own code. Returns its result as a `Value`."""
        script = work.script
        _, nested_refs = yield from self.unpack(call.arguments)
        self.held_refs = [*self._retained_refs, *nested_refs]
        inputs = []
        for _, value in call.inputs or ():
            if isinstance(value, PackedValue) and value.failure is FailureKind.SYSTEM:
                # It was lost while the call waited. A real worker wraps this error too.
                raise pickle.loads(as_argument_error(inline_bytes(value), call.name))
            content = yield from self.unpack(value)
            if content.nested_refs:
                inputs.append((yield from get_number(self, content.nested_refs[0])))
            else:
                inputs.append(content.value)
        run = self._note_run(call, work)
        if call.call_options.timeout_s:
            self.worker.start_time_limit(call)
        yield ENDLESS_S if run <= script.hangs else script.seconds
        if not script.fails_after_items:
            yield from self._fail_if_scripted(script, run)
        nested_values = []
        if script.retains_refs:
            self._retained_refs += nested_refs
            self.clock.after(0.5, self._drop_retained_refs)
        else:
            for record in nested_refs:
                nested_values.append((yield from get_number(self, record)))
        child_answer = 0
        if script.child is not None:
            task = yield from submit(self, script.child, [], nested_refs, parent=call)
            child_answer = yield from get_number(self, task.returns[0])
        answer = checksum(script.name, *inputs, *nested_values, child_answer)
        if script.size and not script.returns_ref:
            work.stored_on.add(self.node.node_key)
        if script.items:
            yield from self._generate(call, work, answer, run)
            return pickle.dumps(answer)
        if script.returns_ref:
            inner = yield from self.put(answer, script.size)
            return (yield from self.pack(None, [inner], 0, call.caller))
        return (yield from self.pack(answer, [], script.size, call.caller))

    def _fail_if_scripted(self, script: TaskScript, run: int) -> UserCode:
        if run <= script.crashes:
            self.crash()
            yield never
        if run <= script.raises:
            raise ScriptedError(script.name)

    def _generate(self, call: Invocation, work: WorkHistory, answer: int, run: int) -> UserCode:
        """Yields the items, and waits between them as a real worker does."""
        script, backpressure = work.script, self.worker.backpressure
        producer = backpressure.begin(call) if call.call_options.actor_backpressure else None
        try:
            if producer is not None:
                yield from self.block(producer.may_go_on)
            for index in range(script.items):
                if call.cancelled and not call.ticket:  # A task is interrupted instead.
                    raise Interrupt
                if script.item_seconds:
                    yield script.item_seconds
                item = yield from self.pack(answer + index, [], script.size, call.caller)
                self.worker.send_item(call, index, item)
                del item
                if producer is not None:
                    self._check_actors_limit(work, index + 1)
                    backpressure.ask_for_turn(producer, index + 1)
                    yield from self.block(producer.may_go_on)
                elif call.call_options.backpressure:
                    yield from self.block(partial(call.may_yield_after, index + 1))
                if script.fails_after_items == index + 1:
                    yield from self._fail_if_scripted(script, run)
        finally:
            if producer is not None and self.is_alive:
                backpressure.end(producer)

    def _check_actors_limit(self, work: WorkHistory, sent: int) -> None:
        """Goes by what the reader has really taken, and not by what this worker has heard."""
        self._items_sent[work] = sent
        unread = sum(max(0, count - each.items_taken) for each, count in self._items_sent.items())
        is_within_limit = unread <= work.script.actor_limit
        assert is_within_limit or self._may_ignore_limit(work.owner), (
            "an actor's generators are too far ahead"
        )

    def _may_ignore_limit(self, reader: str) -> bool:
        """It may if the reader seems to be lost, or if a rerun has had to get past."""
        history = self.world.history
        node_keys = {node_key_of(reader), self.node.node_key}
        if reader in history.crashed or node_keys & history.faulted_nodes:
            return True
        return any(
            attempt.worker == self.address and attempt.task != work.number
            for work in history.work.values()
            for attempt in work.attempts
        )

    def _drop_retained_refs(self) -> None:
        self._retained_refs.clear()
        self.held_refs = []

    def _check_place(self, zone: str, group: GroupHistory | None) -> None:
        assert is_in_zone(self.node.labels, zone), "work runs on a node that its selector rules out"
        if group is not None:
            assert self.node.node_key in group.node_keys, "work runs outside its group"

    def _note_run(self, call: Invocation, work: WorkHistory) -> int:
        """Counts a run of the work, and returns which one it is, from 1."""
        script = work.script
        work.runs += 1
        if work.actor is not None:
            assert self.address in work.actor.constructed_on, "a call has reached another actor"
        elif script.max_calls:
            self._calls_run[script.max_calls] += 1
            assert self._calls_run[script.max_calls] <= script.max_calls, (
                "a worker outlives max_calls"
            )
        is_preemptible = work.actor.is_preemptible if work.actor else script.grace_s is not None
        if script.retries >= 0 and not is_preemptible:
            name = f"object {work.number} of {work.owner}"
            assert work.runs <= script.retries + 1, f"work ran beyond its retries, from {name}"
        if script.retries == 0 and not call.ticket and not is_preemptible:
            assert call.number > self._last_call.get(call.caller, 0), "calls are out of order"
            self._last_call[call.caller] = call.number
        return work.runs


def _note_end(attempt: Attempt, call: Invocation) -> None:
    attempt.has_ended = True
    attempt.is_answered = call.lost_input is None and call.stopped_by is None
