"""The drivers and workers of a scenario. Their user code only lets time pass."""

import pickle

import msgspec

from shoal._core.ids import ACTOR_ID_SIZE, GROUP_ID_SIZE, ActorId
from shoal._core.owner.actor_creation import PendingActor
from shoal._core.owner.records import ObjectRecord
from shoal._core.owner.tasks import Function, Task, TaskSpec
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import (
    ActorInfo,
    AwaitGroup,
    CreateGroup,
    GroupRecord,
    GroupSpec,
    Job,
    KillActor,
    ListGroups,
    RegisterActor,
    RemoveGroup,
)
from shoal._core.protocol.tickets import FetchAndAdd
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import GPU, amount_in
from shoal._core.worker.invocations import Invocation
from shoal.sim.processes.node import Node
from shoal.sim.processes.owner import Interrupt, OwnerProcess, UserCode
from shoal.sim.processes.worker import WorkerProcess
from shoal.sim.programs.driver import make_actor_spec, make_job
from shoal.sim.whatif.record import WorkItem
from shoal.sim.whatif.recorder import Recorder
from shoal.sim.whatif.scenario import Batch

_NOTHING = pickle.dumps(None)


class ScenarioDriver(OwnerProcess):
    """The driver of one job on one node."""

    def __init__(self, recorder: Recorder, node: Node, job_policy: JobPolicy) -> None:
        name, job = make_job(node)
        super().__init__(node, name, msgspec.structs.replace(job, job_policy=job_policy))
        node.local_processes[name] = self
        self._recorder = recorder
        self._specs: dict[Batch, TaskSpec] = {}
        self._results: list[ObjectRecord] = []
        self.step()

    def submit(self, items: list[WorkItem]) -> None:
        submit_by_kind = {"tasks": self._task, "actors": self._actor, "groups": self._group}
        for item in items:
            submit_by_kind[item.batch.kind](item)
            self._recorder.note_arrival(item)

    def _task(self, item: WorkItem) -> None:
        batch = item.batch
        if batch not in self._specs:
            spec = self._specs[batch] = TaskSpec(
                batch.name, call_options=None, max_retries=3, is_recorded=False
            )
            # As in a real program, a worker that has run a GPU task exits.
            max_calls = 1 if amount_in(batch.request.shape, GPU) > 0 else 0
            spec.function = Function(len(self._specs), batch.name, b".", max_calls)
            spec.request = batch.request
        result = ObjectRecord(self.references.origin, self.references.next_number(), 0)
        item.handle = result.object_id
        self._results.append(result)
        task = Task(
            number=result.number,
            spec=self._specs[batch],
            route=self.owner.leases,
            arguments=item.handle,
            inputs=None,
            returns=[result],
            parent=None,
        )
        self.owner.tasks.submit(task)

    def _actor(self, item: WorkItem) -> None:
        item.handle = actor_id = ActorId(self.world.random.randbytes(ACTOR_ID_SIZE))
        info = ActorInfo(
            actor_id=actor_id,
            class_name=item.batch.name,
            name="",
            namespace=self.job.namespace,
            detached=False,
            max_restarts=0,
            interface=b"",
        )
        self.outbox[CONTROL].append(RegisterActor(info))
        pending_actor = PendingActor(
            item.batch.request,
            make_actor_spec(),
            code=b".",
            arguments=b".",
            inputs=None,
            may_restart=False,
        )
        self.owner.actor_connections.create(
            actor_id, pending_actor, is_ordered=True, detached=False
        )

    def _group(self, item: WorkItem) -> None:
        item.handle = self.world.random.randbytes(GROUP_ID_SIZE)
        batch = item.batch
        group = item.handle.hex()
        ask = self.owner.questions.ask
        assert batch.layout is not None
        spec = GroupSpec(
            group=group,
            name="",
            namespace=self.job.namespace,
            detached=False,
            strategy=batch.strategy,
            domain_label="",
            layouts=[batch.layout],
            creator=self.address,
            priority=batch.request.priority,
            job_policy=batch.job_policy,
        )

        def on_placed(_: object) -> None:
            ask(CONTROL, ListGroups(group), lambda answer: self._hold_group(item, answer.reply))

        ask(CONTROL, CreateGroup(spec))
        ask(CONTROL, AwaitGroup(group), on_placed)

    def _hold_group(self, item: WorkItem, records: list[GroupRecord]) -> None:
        (record,) = records

        def remove() -> None:
            self._recorder.note_end(item, is_finished=True)
            self.owner.questions.ask(CONTROL, RemoveGroup(record.spec.group))

        shapes = record.spec.layouts[0].shapes
        self._recorder.note_start(item, list(zip(record.bundle_nodes, shapes, strict=True)))
        if item.duration is not None:
            self.clock.after(item.duration, remove)


class SleepingWorker(WorkerProcess):
    """A worker whose tasks and actors only hold their resources for their duration."""

    def __init__(
        self, recorder: Recorder, node: Node, name: str, job: Job, ticket_word: FetchAndAdd
    ) -> None:
        super().__init__(node, name, job, ticket_word)
        self._recorder = recorder
        self._item: WorkItem | None = None
        self._is_actor = False

    def die(self) -> None:
        self._end(is_finished=False)
        super().die()

    def _send_messages(self) -> None:
        if self.worker.creation is not None and not self._is_actor:
            self._is_actor = True
            item = self._begin(self.worker.creation.info.actor_id)
            if item.duration is not None:
                self.clock.after(item.duration, self._exit_actor, item)
        super()._send_messages()

    def _exit_actor(self, item: WorkItem) -> None:
        self._end(is_finished=True)
        self.outbox[CONTROL].append(KillActor(ActorId(item.handle), "Its time is over."))

    def _run(self, call: Invocation) -> UserCode:
        assert isinstance(call.arguments, bytes)
        began = self.world.now
        item = self._begin(call.arguments)
        self._is_interruptible = True
        try:
            yield item.duration or 0.0
        except Interrupt:
            pass
        self._is_interruptible = self._interrupt = False
        self._end(is_finished=not call.cancelled)
        values = call.cancellation_results() if call.cancelled else [_NOTHING]
        self.worker.finish(call, [*values], began, self.world.now - began, retriable=False)

    def _begin(self, handle: bytes) -> WorkItem:
        item = self._item = self._recorder.arrived[handle]
        worker = self.node.agent.workers.find(self.address)
        holds = [(self.node.node_id, item.batch.request.shape)]
        self._recorder.note_start(item, holds, worker.key.devices if worker else ())
        return item

    def _end(self, is_finished: bool) -> None:
        if self._item is not None:
            self._recorder.note_end(self._item, is_finished)
            self._item = None
