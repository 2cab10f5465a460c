"""Gets one caller's calls to one actor, in order, and follows it through its restarts and death.

Calls go straight to the actor's process. The control service says where that is, in an
`ActorUpdate`. Two things tell of a process's end: the next update, and the socket closing. They may
come in either order, and calls in flight are retried or failed only after both, because results may
still be on their way. `states.py` has the states that this leads to.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import chain

from shoal._core.ids import ActorId
from shoal._core.owner.records import PackedValue, failure_of, system_failure
from shoal._core.owner.references import References
from shoal._core.owner.states import CONNECTION_TRANSITIONS, ConnectionState
from shoal._core.owner.task_manager import TaskManager
from shoal._core.owner.tasks import Task
from shoal._core.protocol.deadlines import Deadlines
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    ALL_ITEMS,
    ActorState,
    ActorUpdate,
    BeginWithin,
    ItemsConsumed,
    ResumeCalls,
    RunActorCall,
)
from shoal.exceptions import ActorUnavailableError

_RESTART_GRACE_S = 0.25  # Most restarts take less, so calls wait this long before they fail.
_BATCH_SIZE = 64
_QUICK_CALL_S = 0.001

# Every call reads this, and a global is faster to look up than an enum's member.
_OPEN = ConnectionState.OPEN


class ActorConnection:
    """The `Route` and the `WorkerConnection` of this process's calls to one actor."""

    def __init__(
        self,
        actor_id: ActorId,
        creator: str,
        is_ordered: bool,
        outbox: Outbox,
        clock: Clock,
        references: References,
        tasks: TaskManager,
        deadlines: Deadlines[int],
        on_transition: "Callable[[ActorConnection], None]",
    ) -> None:
        self.actor_id = actor_id
        self.creator = creator
        self.is_ordered = is_ordered  # Whether the actor runs one call at a time, in order.
        self.state = ConnectionState.WAITING
        self.update = ActorUpdate(actor_id, ActorState.PENDING, restarts=0)  # The latest.
        self.worker = ""  # The process that the calls in flight were sent to.
        self.runs_on = ""
        self.waiting: OrderedDict[int, Task] = OrderedDict()  # By number, in order.
        self.in_flight: dict[int, Task] = {}
        self.busy_since = 0.0
        self.exit_calls: set[int] = set()  # Those in flight that have called `exit_actor`.
        # Whether the first call without retries after each restart fails, however late it comes.
        self.announces_restarts = False
        self._outbox = outbox
        self._clock = clock
        self._references = references
        self._tasks = tasks
        self._deadlines = deadlines
        self._on_transition = on_transition
        self._was_preempted = False  # Whether the end of `worker` costs its calls no retry.
        self._is_restart_overdue = False  # It has been restarting for longer than calls wait.
        self._has_unannounced_restart = False
        self._last_call_s = _QUICK_CALL_S

    @property
    def pending_calls(self) -> int:
        return len(self.waiting) + len(self.in_flight)

    def transition(self, state: ConnectionState) -> None:
        allowed = CONNECTION_TRANSITIONS[self.state]
        assert state in allowed, f"an actor connection went from {self.state} to {state}"
        self.state = state
        self._on_transition(self)

    def can_wait_for_a_batch(self) -> bool:
        """Whether the next call may be held back, to be written to the socket with later ones.

        That is cheaper, but a batch that is not full stays here while the program holds the GIL.
        So it is done only when the actor is quick and has plenty to do.
        """
        return self._last_call_s < _QUICK_CALL_S and len(self.in_flight) >= _BATCH_SIZE

    def submit(self, task: Task) -> None:
        if task.stream is not None and (earlier := self._calls_to_wait_for(task)):
            self.waiting[task.number] = task
            self._tasks.submit_behind(task, earlier)
            return
        if task.inputs:  # It keeps its place in the order while it waits for them.
            self.waiting[task.number] = task
        self._tasks.submit(task)

    # As a `Route`

    def enqueue(self, task: Task) -> None:
        if task.spec.schedule_timeout_s and not task.is_rerun:
            self._deadlines.set(task.number, task.spec.schedule_timeout_s)
        if self._has_unannounced_restart and not task.spec.max_retries:
            self._has_unannounced_restart = False
            self._tasks.fail(task, self._unavailable("it has lost its state in a restart"))
        elif self.state is _OPEN and not self.waiting:
            self._send(task)
        elif self.update.state is ActorState.DEAD:
            self._tasks.fail(task, system_failure(self.update.error))
        elif self._is_restart_overdue and not task.spec.max_retries:
            self._tasks.fail(task, self._unavailable("it is restarting"))
        elif self.state is _OPEN and (not self.is_ordered or task.attempts):
            self._send(task)  # It need not wait for the calls before it.
            self.withdraw(task)
        else:
            self.waiting[task.number] = task
            self._send_ready()

    def withdraw(self, task: Task) -> None:
        if self.waiting.pop(task.number, None) is not None:
            self._send_ready()

    # As a `WorkerConnection`

    def on_answered(self, task: Task, took_s: float) -> None:
        del self.in_flight[task.number]
        self._last_call_s = took_s
        if self.state is not _OPEN:
            self._apply_update()

    def on_handed_back(self, task: Task, drops_later: bool) -> None:
        numbers = [task.number]
        if drops_later:
            in_flight = list(self.in_flight)
            numbers = in_flight[in_flight.index(task.number) :]
            self._outbox[self.worker].append(ResumeCalls())
        returned = {number: self.in_flight.pop(number) for number in numbers}
        self.waiting = OrderedDict(sorted((returned | self.waiting).items()))
        for call in returned.values():
            call.sent_to = None
        for call in [call for call in returned.values() if call.cancelled]:
            self._tasks.requeue(call)
        self._apply_update()
        self._send_ready(may_overtake=True)

    def interrupt(self, task: Task, force: bool) -> None:
        """Telling the worker is all that it takes."""

    # What becomes of the actor

    def on_update(self, update: ActorUpdate) -> None:
        if update == self.update:  # A restarted control service says it all again.
            return
        old, self.update = self.update, update
        self._is_restart_overdue = False
        if is_free_move(old, update):
            self._was_preempted = bool(self.worker or self.in_flight)
        elif update.state is ActorState.RESTARTING:
            self._clock.after(_RESTART_GRACE_S, self._stop_waiting_for_restart, update)
        if self.state is _OPEN and update.worker != self.worker:
            self.transition(ConnectionState.DRAINING)
        if update.state is ActorState.DEAD:
            self._has_unannounced_restart = False
        elif self.announces_restarts and old.worker and update.worker != old.worker:
            self._fail_waiting_without_retries()
            self._has_unannounced_restart = True
        self._apply_update()

    def on_disconnected(self) -> None:
        self.transition(ConnectionState.DISCONNECTED)
        if self.update.worker != self.worker:
            self._apply_update()

    def check(self) -> None:
        assert all(task.sent_to is self for task in self.in_flight.values())
        assert not any(task.ended or task.sent_to for task in self.waiting.values())
        if self.state is _OPEN and self.waiting:
            assert next(iter(self.waiting.values())).missing_inputs, "a ready call was not sent"

    def _calls_to_wait_for(self, generator: Task) -> list[Task]:
        """The earlier calls that may raise and be retried, if that could end in a deadlock.

        A retry queues behind the generator, which waits for its reader, who may wait for the retry.
        """
        if not (self.is_ordered and generator.waits_for_reader):
            return []
        calls = []
        for call in chain(reversed(self.waiting.values()), reversed(self.in_flight.values())):
            options = call.spec.call_options
            if options is not None and options.retry_on and call.may_retry:
                calls.append(call)
            if call.waits_for_reader:  # That one has waited for those before it.
                break
        return calls

    def _lift_backpressure(self) -> None:
        """Lets generators run to their end, since their reader may wait for a rerun behind them."""
        for call in self.in_flight.values():
            if call.waits_for_reader:
                self._outbox[self.worker].append(ItemsConsumed(call.number, ALL_ITEMS))

    def _apply_update(self) -> None:
        """Acts on the latest update, unless results may still come from the old process."""
        if self.state in (_OPEN, ConnectionState.DEAD):
            return
        if self.state is ConnectionState.DRAINING and self.in_flight:
            return
        if self.state is not ConnectionState.WAITING:
            self.transition(ConnectionState.WAITING)
        self._tasks.note_interruption(self)
        unanswered = list(self.in_flight.values())
        self.in_flight = {}
        update = self.update
        if update.state is ActorState.DEAD:
            self._fail_all(unanswered)
        else:
            self._send_again(unanswered)
        self.worker = ""  # Only now, so that the history says where those calls were.
        if update.state is ActorState.ALIVE:
            self.worker = update.worker
            self.runs_on = update.agent
            self.transition(_OPEN)
            self._send_ready(may_overtake=True)

    def _fail_all(self, unanswered: list[Task]) -> None:
        calls = [*unanswered, *self.waiting.values()]
        self.waiting = OrderedDict()
        self.transition(ConnectionState.DEAD)
        for task in calls:
            death = system_failure(self.update.error)
            self._tasks.fail(task, death, is_intended=task.number in self.exit_calls)

    def _send_again(self, unanswered: list[Task]) -> None:
        """Puts the calls that a lost process had back among those that wait, or fails them."""
        was_preempted, self._was_preempted = self._was_preempted, False
        for task in unanswered:
            if was_preempted:
                self._tasks.requeue_preempted(task)
            else:
                self._tasks.retry_or_fail(task, self._process_lost)
        self.waiting = OrderedDict(sorted(self.waiting.items()))

    def _stop_waiting_for_restart(self, update: ActorUpdate) -> None:
        if self.update is update:
            self._is_restart_overdue = True
            self._fail_waiting_without_retries()

    def _fail_waiting_without_retries(self) -> None:
        failure = self._unavailable("it is restarting")
        for task in [task for task in self.waiting.values() if not task.spec.max_retries]:
            self._tasks.fail(task, failure)

    def _send_ready(self, may_overtake: bool = False) -> None:
        """Sends the waiting calls whose inputs are ready, up to the first whose inputs are not."""
        if self.state is not _OPEN:
            return
        waiting = self.waiting
        if may_overtake:  # The first in line may be waiting for what a rerun makes.
            for task in [task for task in waiting.values() if not task.missing_inputs]:
                if task.is_rerun or not self.is_ordered:
                    self._send(waiting.pop(task.number))
        while waiting and not next(iter(waiting.values())).missing_inputs:
            _, task = waiting.popitem(last=False)
            self._send(task)

    def _send(self, task: Task) -> None:
        # Every call passes here, so plain arguments and absent inputs skip their calls.
        worker, spec, arguments = self.worker, task.spec, task.arguments
        if task.is_rerun and self.is_ordered:
            self._lift_backpressure()
        task.sent_to = self
        if not self.in_flight:
            self.busy_since = self._clock.date()
        self.in_flight[task.number] = task
        self._outbox[worker].append(
            RunActorCall(
                task.number,
                spec.method,
                arguments if type(arguments) is bytes else self._references.lend(worker, arguments),
                self._references.lend_inputs(worker, task.inputs) if task.inputs else None,
                spec.call_options,
            )
        )
        if spec.schedule_timeout_s and not task.is_rerun:
            due = self._deadlines.due.get(task.number, 0.0)
            left_s = max(0.0, due - self._clock.now())
            self._outbox[worker].append(BeginWithin(task.number, left_s))

    def _process_lost(self, task: Task) -> PackedValue:
        if not task.may_retry:
            return self._unavailable("its process was lost")
        text = (
            f"its process was lost. That was attempt {task.attempts + 1}, and the call is retried."
        )
        return failure_of(ActorUnavailableError(text, self.actor_id))

    def _unavailable(self, why: str) -> PackedValue:
        advice = "Set max_task_retries to have calls wait for it and run again."
        return failure_of(ActorUnavailableError(f"{why}. {advice}", self.actor_id))


def is_free_move(old: ActorUpdate, new: ActorUpdate) -> bool:
    """Whether the actor was preempted, which costs it no restart and its calls no retry."""
    if new.is_preempted:
        return True
    # The update that said so may have been lost with a control service. But only preemption moves
    # an actor without counting a restart.
    has_moved = old.state is new.state is ActorState.ALIVE and old.worker != new.worker
    return has_moved and old.restarts == new.restarts
