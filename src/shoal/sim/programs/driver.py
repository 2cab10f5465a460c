"""A simulated driver: the API that test programs use, and how they check a result."""

import random
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoal._core.ids import ACTOR_ID_SIZE, ActorId, new_job_id, new_process_id
from shoal._core.owner.actor_connection import ActorConnection
from shoal._core.owner.actor_creation import PendingActor
from shoal._core.owner.records import ObjectRecord, ReleaseMessage
from shoal._core.owner.streams import Stream
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import (
    ActorInfo,
    ActorSpec,
    CreateGroup,
    GroupSpec,
    Job,
    KillActor,
    Layout,
    RegisterActor,
    RemoveGroup,
)
from shoal._core.scheduling.request import JobPolicy, Membership, Request
from shoal._core.scheduling.resources import Shape
from shoal.sim.checks.oracle import Oracle
from shoal.sim.cluster import Cluster
from shoal.sim.history import ActorHistory, GroupHistory, WorkHistory, key_of
from shoal.sim.processes.node import Node
from shoal.sim.processes.owner import OwnerProcess, UserCode
from shoal.sim.processes.submission import get_number, submit
from shoal.sim.task_script import GetFailed, TaskScript, answer_of, selectors_for

NAMESPACE = "simulated"
PATIENCE_S = 40.0  # Several times what all the faults of one seed can last.


class ExpectedResult(NamedTuple):
    """A reference, and the value that a `get` of it must give."""

    record: ObjectRecord
    answer: int
    # Reconstructing it needs no actor, no group, and no object that another process owns.
    is_self_contained: bool = False
    stream: Stream | None = None  # If the reference marks a generator's end.


class Actor(NamedTuple):
    """What a program holds of an actor."""

    history: ActorHistory
    handle: ObjectRecord | None  # The actor ends with it, unless it is detached.


def make_job(node: Node, weight: float = 1.0, quota: Shape = ()) -> tuple[str, Job]:
    """Starts a job. Returns its driver's process name, and the job."""
    job_id = new_job_id(node.world.random.randbytes)
    name = new_process_id(job_id, node.world.random.randbytes).hex()
    job = Job(
        job_id=job_id,
        driver=node.address_for(name),
        namespace=job_id,
        sys_path=(),
        cwd="/",
        log_to_driver=False,
        as_ray=False,
        job_policy=JobPolicy(job_id, weight, quota),
    )
    return name, job


def make_actor_spec() -> ActorSpec:
    """The spec of a plain actor. Simulated actors have no code."""
    return ActorSpec(
        code=b"",
        arguments=b"",
        inputs=None,
        interface=b"",
        is_async=False,
        concurrency_limits={"": 1},
    )


class Driver(OwnerProcess):
    """The driver of one job. It records in the history all that it asks for."""

    def __init__(
        self, cluster: Cluster, node: Node, weight: float = 1.0, quota: Shape = ()
    ) -> None:
        name, job = make_job(node, weight, quota)
        super().__init__(node, name, job)
        node.local_processes[name] = self
        self.cluster = cluster
        self.oracle = Oracle(cluster)
        self.history = node.world.history
        self.random = random.Random(node.world.workload_random.random())
        self.expected: list[ExpectedResult] = []
        self.actors: list[Actor] = []
        self.is_done = False

    @property
    def held_refs(self) -> list[ObjectRecord]:
        return [expected.record for expected in self.expected]

    @property
    def is_member(self) -> bool:
        """A program on a node that has been declared dead can expect nothing but errors."""
        return self.cluster.is_member(self.node.node_key)

    def work_of(self, expected: ExpectedResult) -> WorkHistory:
        return self.history.work[key_of(expected.record)]

    def new_script(self, shape: Shape = ()) -> TaskScript:
        return TaskScript(self.random.getrandbits(48), shape)

    def start(
        self,
        script: TaskScript,
        actor: Actor | None = None,
        group: str = "",
        bundle: int = -1,
        inputs: Sequence[ExpectedResult] = (),
    ) -> UserCode:
        """Submits a task or an actor call, and returns its `ExpectedResult`."""
        connection = self.connection_to(actor) if actor else None
        membership = Membership(group, bundle, captures_children=False) if group else None
        task = yield from submit(
            self, script, [item.record for item in inputs], [], connection, membership
        )
        task.keeps_alive = actor.handle if actor else None
        answer = answer_of(script, [item.answer for item in inputs], [])
        return ExpectedResult(task.returns[0], answer, stream=task.stream)

    def free(self, expected: ExpectedResult) -> None:
        self.work_of(expected).freed.add(expected.record.index)
        self.owner.objects.free(expected.record)

    def cancel(self, expected: ExpectedResult, force: bool) -> None:
        self.channels.flush()  # What has been sent already does not count as sent after this.
        if expected.record.value is None:
            self.work_of(expected).is_cancelled = True
        self.owner.tasks.cancel(expected.record, force, recursive=True)

    def create_actor(
        self,
        shape: Shape,
        max_restarts: int,
        *,
        name: str = "",
        is_detached: bool = False,
        priority: int = 0,
        grace_s: float | None = None,
        zone: str = "",
        group: str = "",
    ) -> Actor:
        actor_id = ActorId(self.random.randbytes(ACTOR_ID_SIZE))
        info = ActorInfo(
            actor_id=actor_id,
            class_name="Actor",
            name=name,
            namespace=NAMESPACE,
            detached=is_detached,
            max_restarts=max_restarts,
            interface=b"",
        )
        request = Request(
            shape,
            selectors_for(zone),
            membership=Membership(group, -1, captures_children=False) if group else None,
            for_actor=True,
            priority=priority,
            grace_s=grace_s,
        )
        handle = None
        if not is_detached:
            handle = ObjectRecord(self.references.origin, self.references.next_number(), 0, b"")
            drop = KillActor(actor_id, "dropped", gracefully=True)
            handle.release_message = ReleaseMessage(self.owner.release_queue, CONTROL, drop)
        history = self.history.actors[actor_id] = ActorHistory(
            actor_id=actor_id,
            creator=self.address,
            name=name,
            max_restarts=max_restarts,
            handle=weakref.ref(handle) if handle else None,
            zone=zone,
            group=self.history.groups.get(group),
            is_preemptible=grace_s is not None,
        )
        self.outbox[CONTROL].append(RegisterActor(info))
        pending_actor = PendingActor(
            request,
            make_actor_spec(),
            code=b".",
            arguments=b".",
            inputs=None,
            may_restart=max_restarts != 0,
        )
        self.owner.actor_connections.create(
            actor_id, pending_actor, is_ordered=True, detached=is_detached
        )
        return Actor(history, handle)

    def connection_to(self, actor: Actor) -> ActorConnection:
        return self.owner.actor_connections.connection_to(
            actor.history.actor_id, actor.history.creator, is_ordered=True
        )

    def kill(self, actor: Actor, may_restart: bool = False) -> UserCode:
        if may_restart:
            actor.history.restarts_ordered += 1
        else:
            actor.history.is_killed = True
        yield from self.ask(CONTROL, KillActor(actor.history.actor_id, "killed", may_restart))

    def create_group(
        self,
        shapes: list[Shape],
        strategy: str,
        *,
        priority: int = 0,
        zones: tuple[str, ...] = (),
        is_detached: bool = False,
    ) -> UserCode:
        """Returns the group's name. `zones` has one for each bundle, or is empty."""
        name = self.world.random_hex(8)
        zones = zones or ("",) * len(shapes)
        layouts = [Layout(shapes, [selectors_for(zone)[0] for zone in zones])]
        spec = GroupSpec(
            group=name,
            name="",
            namespace="",
            detached=is_detached,
            strategy=strategy,
            domain_label="",
            layouts=layouts,
            creator=self.address,
            priority=priority,
            job_policy=self.job.job_policy,
        )
        self.history.groups[name] = GroupHistory(name, strategy, zones, is_detached)
        yield from self.ask(CONTROL, CreateGroup(spec))
        return name

    def remove_group(self, name: str) -> UserCode:
        self.history.groups[name].is_removed = True
        yield from self.ask(CONTROL, RemoveGroup(name))

    def verify(self, expected: ExpectedResult) -> UserCode:
        """Gets a result, which must be the right value or a justified error.

        Returns whether it was a value.
        """
        work = self.work_of(expected)
        try:
            answer = yield from get_number(self, expected.record)
        except GetFailed as error:
            error.__traceback__ = None
            is_explained = not self.is_member or self.oracle.explains(work, error)
            assert is_explained, f"nothing explains the error of {_kind(work)}: {_describe(error)}"
            return False
        assert answer == expected.answer, f"object {expected.record.number} has a wrong value"
        assert expected.record.index not in work.freed, "a freed object has a value"
        return True

    def run_and_verify(self, script: TaskScript, actor: Actor | None = None) -> UserCode:
        """Does `start` and then `verify`."""
        expected = yield from self.start(script, actor)
        return (yield from self.verify(expected))

    def wait_for(self, condition: Callable[[], object], complaint: str) -> UserCode:
        """Polls for something that must happen whatever the faults, or fails with the complaint.

        The condition may look at other processes, whose steps do not wake this one.
        """
        deadline = self.world.now + PATIENCE_S
        pause_s = 0.002
        while not condition() and self.is_member:
            assert self.world.now < deadline, complaint
            yield pause_s
            pause_s = min(2 * pause_s, 0.25)

    def is_running(self, work: WorkHistory) -> bool:
        return any(
            self.cluster.is_live(attempt.worker)
            for attempt in work.attempts
            if attempt.began_at is not None and not attempt.has_ended
        )


def _kind(work: WorkHistory) -> str:
    if work.actor:
        return "an actor call"
    return "a group's task" if work.group else "a task"


def _describe(error: GetFailed) -> str:
    while isinstance(error.cause, GetFailed):
        error = error.cause
    return f"{error.cause!r}, from object {error.key[1]} of {error.key[0]}"
