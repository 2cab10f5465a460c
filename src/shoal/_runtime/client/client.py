"""`Client`: everything that the API, the utilities and the tools can ask of the runtime.

Behind it are the owner's state machines, which may be changed only inside a step of the reactor
(see `reactor.py`). Only this package knows that. Callers may use any operation from any thread.

The operations say what is wanted, and not how it is done. They take values that are pickled
already, and give each object as a `ObjectRecord`, which keeps the object alive while it is held.
"""

import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from shoal._core.ids import TaskId, creation_task_id, worker_id_of
from shoal._core.owner.actor_connection import ActorConnection
from shoal._core.owner.records import ObjectRecord, Value
from shoal._core.owner.streams import Stream
from shoal._core.owner.tasks import Function, Route, Task, TaskSpec, pending_task_of
from shoal._core.protocol.addresses import CONTROL, name_of
from shoal._core.protocol.messages import (
    STREAMING,
    ActorState,
    ExpectedImports,
    Job,
    ListNodes,
    Message,
    ObjectAndOwner,
    Question,
    ReplyT,
)
from shoal._core.scheduling.node_view import NodeView
from shoal._runtime.client import actors, groups, objects, observer
from shoal._runtime.client.actors import ActorIdentity, NewActor
from shoal._runtime.client.awaiting import suspend
from shoal._runtime.client.context import InheritedOptions, RunningCall, WorkerContext
from shoal._runtime.client.definitions import FunctionRegistry, PickledDefinition, pickle_definition
from shoal._runtime.client.holders import ActorTarget, ObjectHolder
from shoal._runtime.client.objects import ReadyCounter
from shoal._runtime.client.scope import ScopeWatcher
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.client.streams import ResultStream
from shoal._runtime.client.subscriptions import (
    Deliver,
    Subscription,
    deliver_later,
    when_here,
    when_made,
)
from shoal._runtime.client.values import load
from shoal._runtime.client.waiting import Waiter
from shoal._runtime.environments.resolver import EnvironmentResolver
from shoal._runtime.serialization.layout import Pickled
from shoal._runtime.serialization.pickling import INLINE_LIMIT
from shoal.exceptions import (
    PendingCallsLimitExceeded,
    RayError,
)

if TYPE_CHECKING:  # These are imported when first used, to keep start-up quick.
    from concurrent.futures import Future

    from shoal._core.query.collector import BacklogChoice
    from shoal._core.query.snapshot import ClusterSnapshot
    from shoal._runtime.client.locations import Locator

H = TypeVar("H", bound=ObjectHolder)

_METRICS_DELAY_S = 1.0


class Client:
    """One process's connection to a cluster."""

    def __init__(self, shell: OwnerShell, inherited: InheritedOptions) -> None:
        self.site = shell.site
        self.address = shell.address
        self.inherited = inherited  # A worker replaces this when it is given other work.
        self.environments = EnvironmentResolver(self.ask)
        self.starts_actors_cold = False  # If so, they import all their packages themselves.
        self._shell = shell
        self._functions = FunctionRegistry(shell)
        self._waiter = Waiter(shell)
        self._head: NodeView | None = None
        # Every task needs these, so they are looked up once.
        self._reactor = shell.reactor
        self._references = shell.references
        self._owner = shell.owner
        self._connections = shell.owner.actor_connections.by_actor
        if observer.current is not None:
            state = observer.ClientState(
                pending_tasks=shell.owner.tasks.pending,
                nodes=shell.owner.members.nodes,
                agent=shell.agent,
                current_call_name=self.current_call_name,
            )
            observer.current.on_connect(state)

    # This process

    @property
    def job(self) -> Job:
        return self._shell.job

    @property
    def worker(self) -> WorkerContext | None:
        """None in a driver."""
        return self._shell.role

    @property
    def worker_id(self) -> str:
        return worker_id_of(name_of(self.address))

    @property
    def node_id(self) -> str:
        """For a driver outside the cluster it is the head's, as libraries place actors by it."""
        if not self.site.is_guest:
            return self.site.node_id
        if self._head is None or self._head.address not in self._owner.members.nodes:
            nodes = self.ask(ListNodes())
            self._head = next(node.view for node in nodes if node.is_alive and node.info.is_head)
        return self._head.node_id

    @property
    def is_connected(self) -> bool:
        """False once the node or the cluster has been lost. Operations then raise."""
        return self._reactor.failure is None

    def current_call(self) -> RunningCall | None:
        """The task or actor call that the calling thread or coroutine is part of."""
        return self._shell.current_call()

    def current_call_name(self) -> str | None:
        worker, call = self.worker, self.current_call()
        return worker.title(call) if worker and call else None

    def current_task_id(self) -> TaskId | None:
        """In an actor that is running no call, this is the id of its creation."""
        if call := self.current_call():
            return call.task_id
        worker = self.worker
        return creation_task_id(worker.info.actor_id) if worker and worker.info else None

    def node_labels(self) -> dict[str, str]:
        return dict(self._shell.wait_for_nodes()[self._shell.agent].labels)

    def serve_as_ray(self) -> None:
        """Makes `import ray` mean Shoal in the workers that this job starts from now on."""
        self._shell.serve_as_ray()

    # Objects

    def put(self, pickled: bytes | Pickled) -> ObjectRecord:
        """Makes an object of a value. A large one goes to the object store."""
        references = self._references
        value: Value
        if isinstance(pickled, bytes):
            value = pickled
        else:
            value = self._shell.values.place(pickled, self.address)
        return ObjectRecord(references.origin, references.next_number(), 0, value)

    def get(self, record: ObjectRecord, timeout_s: float | None) -> Any:
        """Waits for an object and returns its value, or raises its error or `GetTimeoutError`."""
        # This is on the path of every task, so the helpers of `objects` are written out here.
        shell = self._shell
        if record.origin.references is not self._references:
            raise objects.unknown_owner_error(record)
        if record.value is None:
            deadline = None if timeout_s is None else time.monotonic() + timeout_s
            end_wait = None
            if record.task is None:
                objects.request_values(shell, [record])
            elif observer.current is not None and (task := pending_task_of(record)):
                end_wait = observer.current.on_wait(task)
                del task  # It holds the task's arguments and its other results.
            try:
                if not shell.block(lambda: record.value is not None, timeout_s, ((record,), True)):
                    raise objects.timeout_error(1, 1, timeout_s)
            finally:
                if end_wait is not None:
                    end_wait()
            if deadline is not None:
                timeout_s = objects.time_left(deadline)
        if shell.printer.pending:  # What a task printed is shown before its result is used.
            shell.printer.drain()
        value = record.value
        return load(value) if type(value) is bytes else objects.read_value(shell, record, timeout_s)

    def get_many(self, records: list[ObjectRecord], timeout_s: float | None) -> list[Any]:
        """Like `get`. It raises as soon as any of the objects has failed."""
        if observer.current is None:
            return objects.get_many(self._shell, records, timeout_s)
        if len(records) == 1:
            return [self.get(records[0], timeout_s)]
        try:
            return objects.get_many(self._shell, records, timeout_s)
        finally:
            observer.current.on_get_many(records)

    def get_async(self, record: ObjectRecord) -> Generator[Any, None, Any]:
        """Like `get`, for a coroutine to await."""
        shell = self._shell
        self.check_owner(record)
        if record.value is None or not shell.values.is_here(record.value):
            end_wait = None
            if observer.current is not None and (task := pending_task_of(record)) is not None:
                end_wait = observer.current.on_wait(task)
            yield from suspend(shell, partial(when_here, shell, record), ((record,), True))
            if end_wait is not None:
                end_wait()
        return objects.read_value(shell, record)

    def get_future(self, ref: ObjectHolder, for_asyncio: bool = False) -> "Future[Any]":
        """Like `get`, as a future. Cancelling it only stops the wait."""
        from shoal._runtime.client.futures import AwaitedFuture, ObjectFuture  # Slow to import.

        self.check_owner(ref._record)
        return (AwaitedFuture if for_asyncio else ObjectFuture)(self._shell, ref)

    def get_later(self, record: ObjectRecord, deliver: Deliver) -> None:
        """Like `get`, but it calls back in another thread, with the value or with the error."""
        self.check_owner(record)
        deliver_later(self._shell, record, deliver)

    def wait_async(self, record: ObjectRecord) -> Generator[Any, None, None]:
        """Suspends a coroutine until an object exists or has failed. It is not fetched."""
        self.check_owner(record)
        if record.value is None:
            subscribe = partial(when_made, self._shell, record)
            yield from suspend(self._shell, subscribe, ((record,), True))

    def wait_later(self, record: ObjectRecord, then: Callable[[], None]) -> Callable[[], None]:
        """Like `wait_async`, but it calls back in another thread. The result cancels the wait."""
        self.check_owner(record)
        shell = self._shell
        subscription = Subscription(shell, partial(shell.run_in_callback_thread, then))
        self._reactor.step(subscription.begin, partial(when_made, shell, record))
        return subscription.cancel

    def wait(
        self,
        waitables: Sequence[H],
        wanted: int,
        timeout_s: float | None,
        fetch_local: bool,
        check: Callable[[Sequence[Any]], None],
    ) -> tuple[list[H], list[H]]:
        """Splits a list into `wanted` that are ready, or fewer after the timeout, and the rest.

        `check` raises if the list is not valid. It is skipped for the rest of the previous call.
        """
        return self._waiter.wait(waitables, wanted, timeout_s, fetch_local, check)

    def count_ready(self, records: list[ObjectRecord]) -> ReadyCounter:
        """Begins to count how many of these objects are ready."""
        return ReadyCounter(self._shell, records)

    def free(self, records: list[ObjectRecord]) -> None:
        """Drops the values of objects, although references to them remain."""
        objects.check_owners(self._shell, records)
        self._reactor.step(objects.for_each, self._owner.objects.free, records)

    def when_out_of_scope(self, record: ObjectRecord, callback: Callable[[], object]) -> None:
        """Calls back, in another thread, once no process needs an object of this one."""
        if record.origin is not self._references.origin:
            raise ValueError("Only the owner of an object can tell when it goes out of scope")
        self._scope_watcher.watch(record, callback)

    @cached_property
    def locator(self) -> "Locator":
        """Says where objects lie, and how full the stores are."""
        from shoal._runtime.client.locations import Locator

        return Locator(self._shell)

    def inline_object_bytes(self) -> int:
        from shoal._runtime.client.inventory import inline_bytes

        return inline_bytes(self._owner)

    def rerun_specs(self) -> list[TaskSpec]:
        """One for each task that is being run again to make a lost object."""
        return [task.spec for task in list(self._owner.reconstruction.reruns.values())]

    def check_owner(self, record: ObjectRecord) -> None:
        """Raises for an object from before the last `shutdown`, or made from an unknown id."""
        if record.origin.references is not self._references:
            raise objects.unknown_owner_error(record)

    # Tasks and actors

    def register_function(self, function: object, name: str, max_calls: int) -> Function:
        """Pickles a function, for the `TaskSpec` of its tasks."""
        return self._functions.register(function, name, max_calls)

    def register_class(self, cls: type[Any]) -> PickledDefinition:
        """Pickles a class, for `create_actor`."""
        return pickle_definition(self._shell, cls, f"the actor class {cls.__name__}")

    def create_actor(self, actor: NewActor) -> ActorIdentity:
        """Starts an actor. If its name is taken, this returns the actor that has the name."""
        for _, record in actor.inputs or ():
            self.check_owner(record)
        if self.starts_actors_cold:
            code = actor.code._replace(imports=ExpectedImports(starts_cold=True))
            actor = actor._replace(code=code, request=replace(actor.request, starts_cold=True))
        return actors.create_actor(self._shell, actor)

    def submit(
        self,
        spec: TaskSpec,
        actor: ActorTarget | None,
        pickled: bytes | Pickled,
        inputs: list[tuple[int | str, ObjectRecord]] | None,
        pack_items: Callable[[list[ObjectRecord]], Value],
    ) -> list[ObjectRecord] | ResultStream:
        """Submits a task, or a call to `actor`, and returns its future results at once.

        `inputs` are the arguments that are references, by position or keyword. With
        `num_returns="dynamic"`, `pack_items` makes the one result out of all that was yielded.
        """
        # This is one function, and not several, because every task passes through it.
        shell = self._shell
        references = self._references
        reactor = self._reactor
        route: Route
        if actor is not None:
            connection = route = self._connections.get(actor.actor_id) or self._connect(actor)
            if 0 < actor.max_pending_calls <= connection.pending_calls:
                self._check_pending_calls(spec, connection, actor.max_pending_calls)
        elif spec.schedule_timeout_s:
            route = shell.wait_watcher.timeouts
        else:
            route = self._owner.leases
        if inputs is not None:
            for _, record in inputs:
                self.check_owner(record)
        arguments = pickled if isinstance(pickled, bytes) else self._place_arguments(spec, pickled)
        number = references.next_number()
        returns = [ObjectRecord(references.origin, number, 0)]
        parent = None if shell.role is None else shell.current_call()
        task = Task(number, spec, route, arguments, inputs, returns, parent)
        results = returns if spec.call_options is None else self._prepare_results(task, pack_items)
        if observer.current is not None:
            observer.current.on_submit(task)
        if actor is None:
            reactor.step(reactor.submit, self._owner.tasks.submit, task, False)
        else:
            task.keeps_alive = actor.keepalive
            reactor.step(reactor.submit, connection.submit, task, connection.can_wait_for_a_batch())
        return results

    def actor_state(self, actor: ActorTarget) -> ActorState:
        """What this process last heard. From the first call on, it hears of every change."""
        state_of = self._owner.actor_connections.state_of
        return self._reactor.step(state_of, actor.actor_id, actor.creator, actor.is_ordered)

    def cancel(self, record: ObjectRecord, force: bool, recursive: bool) -> None:
        """Cancels the task that makes an object. It does nothing if the task has ended."""
        self.check_owner(record)
        task = pending_task_of(record)
        if force and task is not None and task.route.actor_id:
            raise ValueError(
                "force=True is not supported for actor tasks. Use kill() to end the actor."
            )
        self._reactor.step(self._owner.tasks.cancel, record, force, recursive)

    # The cluster

    def ask(self, question: Question[ReplyT], timeout_s: float | None = None) -> ReplyT:
        """Asks the control service for something, such as the nodes, or to kill an actor."""
        return self._shell.ask(CONTROL, question, timeout_s)

    def ask_later(
        self,
        question: Question[ReplyT],
        then: Callable[[ReplyT | None], object],
        of_this_node: bool = False,
    ) -> None:
        """Asks the control service, or this node's agent, without waiting.

        `then` gets the reply, or None if none will come. It must be quick, and not use the client.
        """
        peer = self._shell.agent if of_this_node else CONTROL
        ask = self._owner.questions.ask
        self._reactor.step(ask, peer, question, lambda pending: then(pending.reply_or_none()))

    def tell(self, message: Message) -> None:
        """Sends the control service a message that has no reply."""
        self._shell.tell(CONTROL, message)

    def when_group_ready(self, group_id: str, value: bytes) -> ObjectRecord:
        """An object that gets this value once a placement group has all its bundles."""
        return groups.when_group_ready(self._shell, group_id, value)

    def snapshot(
        self,
        *,
        objects: Iterable[ObjectAndOwner] = (),
        actors: Iterable[str] = (),
        backlogs: "BacklogChoice | None" = None,
    ) -> "ClusterSnapshot":
        """What is running and waiting in the cluster now. See `SnapshotCollector.collect`."""
        from shoal._core.query.collector import SnapshotCollector, no_backlogs

        owner = self._owner
        collector = SnapshotCollector(owner.questions, owner.clock, owner.members.nodes)
        results: list[ClusterSnapshot] = []
        self._reactor.step(
            lambda: collector.collect(
                results.append, objects=objects, actors=actors, backlogs=backlogs or no_backlogs
            )
        )
        self._reactor.wait_until(lambda: results)
        return results[0]

    def send_metrics_soon(self) -> None:
        """Schedules the sending of this process's metrics to the control service."""
        shell = self._shell
        if self._reactor.is_mid_step:
            return  # This is a signal handler. The next scrape fetches the values anyway.
        with contextlib.suppress(RayError):
            self._reactor.step(shell.loop.clock.after, _METRICS_DELAY_S, shell.flush_reports)

    @cached_property
    def _scope_watcher(self) -> ScopeWatcher:
        return ScopeWatcher(self._shell)

    def _connect(self, actor: ActorTarget) -> ActorConnection:
        connection_to = self._owner.actor_connections.connection_to
        return self._reactor.step(connection_to, actor.actor_id, actor.creator, actor.is_ordered)

    def _check_pending_calls(self, spec: TaskSpec, connection: ActorConnection, limit: int) -> None:
        self._reactor.step(self._reactor.poll)  # Some results may have arrived.
        if connection.pending_calls >= limit:
            raise PendingCallsLimitExceeded(
                f"{spec.name} was not submitted: {connection.pending_calls} tasks are queued "
                "on the actor, which is its max_pending_calls."
            )

    def _place_arguments(self, spec: TaskSpec, pickled: Pickled) -> Value:
        if observer.current is not None and pickled.size > INLINE_LIMIT:
            observer.current.on_large_arguments(spec.name, pickled)
        return self._shell.values.place(pickled, self.address)

    def _prepare_results(
        self, task: Task, pack_items: Callable[[list[ObjectRecord]], Value]
    ) -> list[ObjectRecord] | ResultStream:
        """For a task that may have other results than the usual single one."""
        spec, first = task.spec, task.returns[0]
        assert spec.call_options is not None
        if spec.is_dynamic:
            task.stream = Stream(pack_items)
        elif spec.call_options.num_returns == STREAMING:
            task.stream = Stream()
            return ResultStream(self._shell, task.stream, first, spec.call_options)
        else:
            indexes = range(1, spec.call_options.num_returns)
            task.returns += [ObjectRecord(first.origin, task.number, index) for index in indexes]
        return task.returns
