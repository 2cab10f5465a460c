"""A worker's decisions: which call runs next, how each is answered, and when the worker ends.

Tasks, and the calls of a plain actor, wait in one queue that the main thread takes from with
`next_call`. A task begins only if its ticket can be claimed. The calls of a concurrent actor wait
in concurrency groups, each with a limit, and are handed to the runner as places fall free. The
runner reports each call's end with `finish`. `states.py` has the states in which a worker ends.
"""

from collections import Counter, deque
from typing import Protocol

from shoal._core.owner.owner import Owner
from shoal._core.owner.prefetch import prefetch
from shoal._core.owner.records import PackedValue, Value, system_failure
from shoal._core.protocol.machine import Outbox, Router
from shoal._core.protocol.messages import (
    ALL_ITEMS,
    SYSTEM_CONCURRENCY_GROUP,
    ActorExiting,
    BlobLocation,
    CancelTask,
    ConstructActor,
    ExitReason,
    InputLost,
    InterruptTask,
    ItemYielded,
    LastResult,
    MaxCallsReached,
    NotifyWhenIdle,
    Retire,
    Retiring,
    RunActorCall,
    RunDeposit,
    RunTask,
    TaskDone,
    TaskNeedsColdWorker,
    TaskPreempted,
    TaskTimeLimit,
    WireValue,
    WorkerExiting,
    WorkerIdle,
)
from shoal._core.protocol.tickets import WorkerGate
from shoal._core.worker.backpressure import Backpressure
from shoal._core.worker.callers import Callers
from shoal._core.worker.deadlines import CallDeadlines
from shoal._core.worker.invocations import ConcurrencyGroup, DefinedFunction, Invocation
from shoal._core.worker.running import RunningCalls
from shoal._core.worker.states import SERVING_TRANSITIONS, ServingState
from shoal._core.worker.waits import Waits

DRAIN_S = 20.0  # For running calls, after `exit_actor`. The hooks have the rest of `EXIT_GRACE_S`.

# Every call reads this, and a global is faster to look up than an enum's member.
_SERVING = ServingState.SERVING


class Runner(Protocol):
    """What runs the user's code. The machine calls it inside a step."""

    def start(self, call: Invocation) -> None:
        """Runs a call of a concurrency group, without waiting for it."""

    def interrupt(self, call: Invocation) -> None:
        """Stops the task that the main thread is running."""

    def on_retiring(self) -> None:
        """The worker has been told to exit, which a busy runner would not notice by itself."""


class WorkerMachine:
    """Runs a worker's queues. Its constructor wires all the worker's machines together."""

    def __init__(
        self, owner: Owner, outbox: Outbox, router: Router, gate: WorkerGate, runner: Runner
    ) -> None:
        self.state = _SERVING
        self.is_draining = False  # After `exit_actor`: it begins no call, and retires when idle.
        self.creation: ConstructActor | None = None  # Set if it is, or is to become, an actor.
        self.queue: deque[Invocation] = deque()  # For the main thread.
        self._agent = owner.members.agent
        self._owner = owner
        self.questions = owner.questions  # For a supervisor, if the worker becomes one.
        self._outbox = outbox
        self._gate = gate
        self._runner = runner
        # By name and `max_calls`, since a function is forgotten with the callers that defined it.
        self._call_counts: Counter[tuple[str, int]] = Counter()
        self._finished_ticket = 0
        self._watched_ticket = 0  # The agent wants to hear when the worker is idle after this one.

        self.callers = Callers(owner.references)
        self.running = RunningCalls(self.callers)
        self.waits = Waits(self._agent, outbox, owner.clock, self.running, owner.wait_reporter)
        self._deadlines = CallDeadlines(outbox, owner.clock, self.callers, self.running)
        self.backpressure = Backpressure(self.callers)
        router.add(self, self.callers, self.waits, self._deadlines, self.backpressure)

    @property
    def has_finished_a_task(self) -> bool:
        return self._finished_ticket > 0

    @property
    def may_exit(self) -> bool:
        """A task worker stays while others need its objects. An actor's objects die with it."""
        if self.state is ServingState.RETIRING:
            return self.creation is not None or not self._owner.is_needed
        return self.state is ServingState.STOPPING

    # Calls arrive

    def on_run_task(self, peer: str, message: RunTask) -> None:
        caller = self.callers.by_address[peer]
        function = caller.functions[message.function]
        call = self.callers.accept(peer, caller, message, message.ticket, function)
        if self.state is _SERVING:
            self.queue.append(call)
        else:  # Its ticket is never claimed, so the agent hands it back.
            del caller.calls[call.number]

    def on_run_deposit(self, peer: str, message: RunDeposit) -> None:
        """The owner's own messages come by another socket, so this relies on none of them."""
        owner, run = message.owner, message.run
        self._outbox[owner].append(message.notice)
        caller = self.callers.get_or_add(owner)
        function = self.callers.deposited_function(owner, message.define)
        other_attempt = caller.calls.get(run.task)
        call = self.callers.accept(owner, caller, run, run.ticket, function)
        call.assignment = message.notice.grant.assignment
        if other_attempt is not None and other_attempt.ticket > call.ticket:
            caller.calls[call.number] = other_attempt  # It has overtaken this recalled one.
        elif self.state is _SERVING:
            self.queue.append(call)
        else:
            del caller.calls[call.number]

    def on_run_actor_call(self, peer: str, message: RunActorCall) -> None:
        callers = self.callers
        caller = callers.by_address.get(peer) or callers.get_or_add(peer)
        call = callers.accept(peer, caller, message, 0, message.method)
        group_name = call.call_options.concurrency_group
        group = self.running.groups.get(group_name)
        if group is None and group_name == SYSTEM_CONCURRENCY_GROUP:
            group = self.running.system_group
        call.concurrency_group = group
        if caller.is_paused:
            del caller.calls[call.number]
        elif group is None:
            self.queue.append(call)
            if self.running.main is not None and len(self.queue) == 1:
                self._prefetch(call)
        else:
            group.waiting.append(call)
            self._fill(group)

    def on_construct_actor(self, peer: str, message: ConstructActor) -> None:
        self.creation = message
        self.running.become_actor(message)

    # Calls are stopped

    def on_cancel_task(self, peer: str, message: CancelTask) -> None:
        caller = self.callers.get_or_add(peer)
        call = caller.calls.get(message.task)
        if call is None:
            return
        call.cancelled = True
        if not call.started:
            del caller.calls[call.number]
            results = self._lend(call, call.cancellation_results())
            self._outbox[peer].append(TaskDone(call.number, results, began=0, took_s=0))
            return
        if message.recursive:
            self._owner.tasks.cancel_children(call)
        if call.ticket:
            self._runner.interrupt(call)
        elif call.listener is not None:
            call.listener()

    def on_interrupt_task(self, peer: str, message: InterruptTask) -> None:
        call = self.running.main
        if call is not None and call.ticket == message.ticket:
            call.stopped_by = message
            self._abort_task(call)

    def abandon_task(self, error: bytes, has_begun: bool) -> None:
        """For a stale import. The running task goes back to its owner, and this worker retires."""
        call = self.running.main
        if call is not None and not call.cancelled:
            call.stopped_by = TaskNeedsColdWorker(call.number, has_begun, error)
            call.spoils_process = True
            self._abort_task(call)

    def on_peer_lost(self, peer: str) -> None:
        """Ends a dead caller's tasks. An actor still does what it was asked to."""
        for call in self.callers.remove(peer):
            call.note_consumed(ALL_ITEMS)
            if call.ticket and call.started:
                self._abort_task(call)
            elif call.ticket:
                call.cancelled = True
        self.backpressure.forget_peer(peer)

    # The worker ends

    def on_notify_when_idle(self, peer: str, message: NotifyWhenIdle) -> None:
        self._watched_ticket = message.ticket
        self._report_if_idle()

    def on_retire(self, peer: str, message: Retire) -> None:
        self._retire(ServingState.STOPPING if message.interrupts else ServingState.RETIRING)

    def drain(self) -> None:
        """For `exit_actor`: has the actor exit once its running calls have ended."""
        if not self.is_draining:
            self.is_draining = True
            self._outbox[self._agent].append(WorkerExiting(ExitReason.EXIT_ACTOR_CALLED))
            self._owner.clock.after(DRAIN_S, self._stop_draining)
        self._retire_if_drained()

    # The runner runs calls

    def next_call(self) -> Invocation | None:
        """Begins the next call of the main thread, if there is one."""
        queue, deadlines = self.queue, self._deadlines
        while queue and self.state is _SERVING and not self.is_draining:
            call = queue.popleft()
            if call.cancelled or (deadlines.times.due and deadlines.expire_if_late(call)):
                continue
            if call.ticket and not self._gate.claim(call.ticket):
                if call.is_queued:  # Otherwise it has been sent again since.
                    del call.caller_state.calls[call.number]
                continue
            call.started = True
            self.running.main = call
            if queue and (queue[0].inputs or type(queue[0].arguments) is not bytes):
                self._prefetch(queue[0])
            return call
        if self._watched_ticket:
            self._report_if_idle()
        return None

    def start_time_limit(self, call: Invocation) -> None:
        """For a task with a time limit, once its code and arguments have been loaded."""
        timed = TaskTimeLimit(call.ticket, call.call_options.timeout_s, self.running.title(call))
        self._outbox[self._agent].append(timed)

    def send_item(self, call: Invocation, index: int, value: Value) -> None:
        item = value if type(value) is bytes else self._lend(call, [value])[0]
        self._outbox[call.caller].append(ItemYielded(call.number, index, item))

    def finish(
        self, call: Invocation, values: list[Value], began: float, took_s: float, retriable: bool
    ) -> None:
        """Answers a call that has ended, in whatever way, and frees its place."""
        call.caller_state.calls.pop(call.number, None)
        call.arguments = b""
        call.inputs = call.listener = None
        if call.ends_actor:
            self._finish_exit(call)
            return
        if call.lost_input is not None:
            self._hand_back(call, call.lost_input)
            return
        if call.stopped_by is not None:
            self._finish_stopped(call, call.stopped_by, began, took_s)
            return
        results: list[WireValue] = values  # type: ignore[assignment]
        if len(values) != 1 or type(values[0]) is not bytes:  # One plain pickle is sent as it is.
            results = self._lend(call, values)
        if call.concurrency_group is not None:
            call.concurrency_group.free += 1
            self._fill(call.concurrency_group)
        else:
            self.running.main = None
            if isinstance(call.target, DefinedFunction):
                self._finish_task(call, call.target)
        self._outbox[call.caller].append(TaskDone(call.number, results, began, took_s, retriable))
        if self.is_draining:
            self._retire_if_drained()

    def check(self) -> None:
        assert not any(call.started for call in self.queue)
        for group in self.running.groups.values():
            assert group.free >= 0
            assert self.is_draining or not (group.free and group.waiting)

    def _transition(self, state: ServingState) -> None:
        """A worker never goes back, so being told to retire when it is stopping changes nothing."""
        if state in SERVING_TRANSITIONS[self.state]:
            self.state = state

    def _prefetch(self, call: Invocation) -> None:
        """Has the next call's arguments brought to this node while the one before it runs."""
        if self._owner.members.has_other_nodes:
            inputs = [value for _, value in call.inputs or ()]
            prefetch(self._outbox, self._agent, [call.arguments, *inputs])

    def _retire(self, state: ServingState) -> None:
        self._transition(state)
        self._outbox[self._agent].append(Retiring(lingers=not self.may_exit))
        self._runner.on_retiring()

    def _retire_if_drained(self) -> None:
        if self.is_draining and self.state is _SERVING and not self.running.calls():
            self._retire(ServingState.RETIRING)

    def _stop_draining(self) -> None:
        if self.state is _SERVING:
            self._retire(ServingState.STOPPING)

    def _abort_task(self, call: Invocation) -> None:
        call.cancelled = True
        self._owner.tasks.cancel_children(call)
        self._runner.interrupt(call)

    def _fill(self, group: ConcurrencyGroup) -> None:
        deadlines = self._deadlines
        while group.free and group.waiting and not self.is_draining:
            call = group.waiting.popleft()
            if call.cancelled or (deadlines.times.due and deadlines.expire_if_late(call)):
                continue
            group.free -= 1
            call.started = True
            self._runner.start(call)

    def _finish_exit(self, call: Invocation) -> None:
        """The caller gets the actor's death for an answer, and so waits for the exit hooks."""
        if call is self.running.main:
            self.running.main = None
        self._outbox[call.caller].append(ActorExiting(call.number))
        self.drain()

    def _finish_stopped(
        self,
        call: Invocation,
        stop: InterruptTask | TaskNeedsColdWorker,
        began: float,
        took_s: float,
    ) -> None:
        """Whatever an interrupted task returned, that is not its result."""
        assert isinstance(call.target, DefinedFunction)
        self.running.main = None
        self._finish_task(call, call.target)
        if isinstance(stop, TaskNeedsColdWorker):
            self._outbox[call.caller].append(stop)
        elif stop.error:
            failures = self._lend(call, [system_failure(stop.error)] * call.result_count)
            self._outbox[call.caller].append(TaskDone(call.number, failures, began, took_s))
        else:
            self._outbox[call.caller].append(TaskPreempted(call.number))

    def _hand_back(self, call: Invocation, lost: BlobLocation) -> None:
        """The call does not wait here: making its input again may need its CPU, or this actor."""
        caller = call.caller_state
        # A plain actor runs each caller's calls in order, so the later ones go back too.
        drops_later = not (call.ticket or self.running.groups or call.concurrency_group)
        caller.is_paused = drops_later
        self._outbox[call.caller].append(InputLost(call.number, lost, drops_later))
        if drops_later:
            caller.calls.clear()
            of_others = [queued for queued in self.queue if queued.caller_state is not caller]
            self.queue.clear()
            self.queue += of_others
        if call.concurrency_group is not None:
            call.concurrency_group.free += 1
            self._fill(call.concurrency_group)
        else:
            self.running.main = None
            self._finished_ticket = call.ticket
        self._retire_if_drained()

    def _finish_task(self, call: Invocation, function: DefinedFunction) -> None:
        self._finished_ticket = call.ticket
        if call.call_options.timeout_s:
            self._outbox[self._agent].append(TaskTimeLimit(call.ticket, 0.0))
        self._owner.leases.park_idle()
        if call.spoils_process or (function.max_calls and self._has_reached_max_calls(function)):
            self._transition(ServingState.RETIRING)
            self._watched_ticket = 0
            self._outbox[self._agent].append(MaxCallsReached(self._owner.is_needed))
            self._outbox[call.caller].append(LastResult())
            for queued in self.queue:
                queued.caller_state.calls.pop(queued.number, None)
            self.queue.clear()

    def _has_reached_max_calls(self, function: DefinedFunction) -> bool:
        """Counts one more call of the function."""
        key = (function.name, function.max_calls)
        self._call_counts[key] += 1
        return self._call_counts[key] >= function.max_calls

    def _lend(self, call: Invocation, values: list[Value]) -> list[WireValue]:
        for value in values:
            if isinstance(value, PackedValue) and value.release_message is not None:
                value.release_message.cancel()  # The blob is the caller's now.
        return [self._owner.references.lend(call.caller, value) for value in values]

    def _report_if_idle(self) -> None:
        is_idle = self.running.main is None and not self.queue and self.state is _SERVING
        if is_idle and 0 < self._watched_ticket <= self._finished_ticket:
            self._watched_ticket = 0
            self._outbox[self._agent].append(WorkerIdle(self._finished_ticket))
