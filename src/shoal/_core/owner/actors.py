"""The actors that an owner calls or has created.

This hands each message to the connection that it concerns (`actor_connection.py`), keeps what the
constructors of its own actors need (`actor_creation.py`), and watches the calls' deadlines.
"""

from collections import OrderedDict
from collections.abc import Callable

from shoal._core.ids import ActorId
from shoal._core.owner.actor_connection import ActorConnection, is_free_move
from shoal._core.owner.actor_creation import ActorCreator, PendingActor
from shoal._core.owner.references import References
from shoal._core.owner.states import ConnectionState
from shoal._core.owner.task_manager import TaskManager
from shoal._core.owner.tasks import Task
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.deadlines import Deadlines
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    ActorExiting,
    ActorState,
    ActorUpdate,
    BeginWithin,
    FollowActor,
)

_DEATHS_KEPT = 10_000


class ActorConnections:
    """This process's connections to the actors that it does not know to be dead."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        references: References,
        tasks: TaskManager,
        creator: ActorCreator,
        on_late_calls: Callable[[float, list[Task]], None],
    ) -> None:
        self.by_actor: dict[ActorId, ActorConnection] = {}
        self._by_worker: dict[str, ActorConnection] = {}  # Those with a socket.
        self._pending: dict[ActorId, PendingActor] = {}  # Those whose constructor may yet run.
        self._owned: set[ActorId] = set()  # Those that die with this process.
        self._dead: OrderedDict[ActorId, None] = OrderedDict()  # The latest to have died.
        self._outbox = outbox
        self._clock = clock
        self._references = references
        self._tasks = tasks
        self._creator = creator
        self._on_late_calls = on_late_calls
        self._deadlines = Deadlines(clock, tasks.pending.__contains__, self._on_deadlines)

    @property
    def has_dependants(self) -> bool:
        """Whether some actor would die, or never start, if this process ended."""
        if self._owned:
            return True
        return any(
            connection.update.state is ActorState.PENDING and actor_id in self._pending
            for actor_id, connection in list(self.by_actor.items())
        )

    def has_handed_over(self) -> bool:
        """Whether this process has sent all that the actors which outlive it need.

        It may be called outside a step.
        """
        for actor_id, connection in list(self.by_actor.items()):
            if actor_id not in self._owned:
                pending = self._pending.get(actor_id)
                has_unsent = pending.missing_inputs if pending else connection.waiting
                if has_unsent:
                    return False
        return True

    def connection_to(self, actor_id: ActorId, creator: str, is_ordered: bool) -> ActorConnection:
        connection = self.by_actor.get(actor_id)
        if connection is None:
            connection = self.by_actor[actor_id] = ActorConnection(
                actor_id=actor_id,
                creator=creator,
                is_ordered=is_ordered,
                outbox=self._outbox,
                clock=self._clock,
                references=self._references,
                tasks=self._tasks,
                deadlines=self._deadlines,
                on_transition=self._on_transition,
            )
            self._outbox[CONTROL].append(FollowActor(actor_id, creator))
        return connection

    def state_of(self, actor_id: ActorId, creator: str, is_ordered: bool) -> ActorState:
        """The state in the actor's latest update, or PENDING if none has come yet."""
        if actor_id in self._dead:
            return ActorState.DEAD
        return self.connection_to(actor_id, creator, is_ordered).update.state

    def create(
        self, actor_id: ActorId, actor: PendingActor, is_ordered: bool, detached: bool
    ) -> None:
        """Has an actor placed once its inputs are ready. It must have been registered."""
        connection = self.connection_to(actor_id, self._references.address, is_ordered)
        connection.announces_restarts = actor.announces_restarts
        self._pending[actor_id] = actor
        if not detached:
            self._owned.add(actor_id)
        self._creator.place_when_ready(actor_id, actor)

    def on_actor_update(self, peer: str, message: ActorUpdate) -> None:
        connection = self.by_actor.get(message.actor_id)
        if connection is None:
            return
        pending = self._pending.get(message.actor_id)
        if pending is not None and not _may_be_constructed_again(
            pending, connection.update, message
        ):
            del self._pending[message.actor_id]
        connection.on_update(message)

    def on_actor_exiting(self, peer: str, message: ActorExiting) -> None:
        connection = self._by_worker.get(peer)
        if connection is not None:
            connection.exit_calls.add(message.task)

    def forget_peer(self, peer: str) -> None:
        connection = self._by_worker.get(peer)
        if connection is not None:
            connection.on_disconnected()

    def follow_again(self, control: str) -> None:
        """Tells a restarted control service which actors this process wants updates on."""
        self._outbox[control] += [
            FollowActor(actor_id, connection.creator)
            for actor_id, connection in self.by_actor.items()
        ]

    def check(self) -> None:
        for connection in self.by_actor.values():
            connection.check()

    def _on_transition(self, connection: ActorConnection) -> None:
        """Keeps the tables in step with a connection's state."""
        if connection.state is ConnectionState.OPEN:
            self._by_worker[connection.worker] = connection
        elif connection.state in (ConnectionState.WAITING, ConnectionState.DISCONNECTED):
            self._by_worker.pop(connection.worker, None)
        elif connection.state is ConnectionState.DEAD:
            del self.by_actor[connection.actor_id]
            self._pending.pop(connection.actor_id, None)
            self._owned.discard(connection.actor_id)
            self._dead[connection.actor_id] = None
            if len(self._dead) > _DEATHS_KEPT:
                self._dead.popitem(last=False)

    def _on_deadlines(self, numbers: list[int]) -> None:
        unsent_by_limit: dict[float, list[Task]] = {}
        for number in numbers:
            task = self._tasks.pending[number]
            if task.sent_to is None:
                unsent_by_limit.setdefault(task.spec.schedule_timeout_s, []).append(task)
            else:  # The actor keeps the time too, but only from when it could read the call.
                self._outbox[task.sent_to.worker].append(BeginWithin(task.number, 0.0))
        for limit_s, tasks in unsent_by_limit.items():
            self._on_late_calls(limit_s, tasks)


def _may_be_constructed_again(actor: PendingActor, old: ActorUpdate, new: ActorUpdate) -> bool:
    if new == old or new.state is ActorState.RESTARTING or is_free_move(old, new):
        return True
    return actor.may_restart and new.state is not ActorState.DEAD
