"""Works out from a cluster snapshot why each task, actor or placement group is in its state."""

import dataclasses
import pickle
from collections import Counter
from collections.abc import Iterable

from shoal._core.explain import obstacles
from shoal._core.explain.cycles import describe_cycle
from shoal._core.explain.deadlocks import Deadlocks, Waiter
from shoal._core.explain.explanation import Explanation, Reason, State
from shoal._core.explain.findings import (
    ActorBusy,
    ActorDead,
    Behind,
    CallRunning,
    Dependency,
    DependencyKind,
    Detail,
    Finding,
    GroupNotPlaced,
    GroupPlaced,
    GroupRequest,
    JobStatusText,
    Obstacle,
    Paused,
    Started,
    Step,
    WorkerStarting,
)
from shoal._core.explain.locations import locate
from shoal._core.explain.render import to_explanation
from shoal._core.explain.subjects import identify
from shoal._core.ids import task_of
from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.messages import (
    ActorRecord,
    ActorState,
    CommandRecord,
    GroupRecord,
    GroupState,
    ObjectAndOwner,
    SubmissionStatus,
    TaskInfo,
    TaskStage,
)
from shoal._core.query.snapshot import ClusterSnapshot, Subject
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._support.redaction import redact_error
from shoal.exceptions import ActorDiedError

_LIKE_JOBS_NAMED = 10  # Of jobs that wait for the same reason, the others share one entry.
_JOB_STATES: dict[SubmissionStatus, State] = {
    SubmissionStatus.RUNNING: "running",
    SubmissionStatus.SUCCEEDED: "finished",
    SubmissionStatus.STOPPED: "finished",
    SubmissionStatus.FAILED: "failed",
}


class Explainer:
    """Answers any number of questions about one snapshot."""

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self._snapshot = snapshot
        self._deadlocks = Deadlocks(snapshot)
        self._obstacles: dict[tuple[Request, JobPolicy], Obstacle] = {}

    def explain(self, subject: Subject, count: int = 1) -> Explanation:
        """`count` is the number of subjects that this one stands for."""
        return to_explanation(self.find(subject), count, len(self._snapshot.silent))

    def explain_all(self) -> list[Explanation]:
        """One for each kind of work and reason. The snapshot must have the owners' backlogs."""
        silent = len(self._snapshot.silent)
        return [to_explanation(finding, count, silent) for finding, count in self.find_all()]

    def find_all(self) -> list[tuple[Finding, int]]:
        """What `explain_all` tells of: each finding, with how many subjects it stands for."""
        counts: Counter[object] = Counter()
        samples: dict[object, Finding] = {}
        like_jobs: Counter[object] = Counter()
        for subject in [*self.waiting(), *self._paused_calls(), *self._snapshot.waiting_commands]:
            finding = self.find(subject)
            if finding.reason is None:
                continue
            key, count = _grouping_key(finding), 1
            if isinstance(subject, CommandRecord):
                like_jobs[key] += 1
                key, count = (key, min(like_jobs[key], _LIKE_JOBS_NAMED)), subject.job_count
            elif isinstance(subject, TaskInfo):
                count = subject.count
            samples.setdefault(key, finding)
            counts[key] += count
        return [(samples[key], count) for key, count in counts.most_common()]

    def waiting(self) -> list[TaskInfo | ActorRecord | GroupRecord]:
        """The backlogs, deadlocked tasks, actors that are not dead, and groups without a place."""
        snapshot = self._snapshot
        in_backlog = {task.task_id for task in snapshot.backlog}
        deadlocked = [
            task
            for task in snapshot.tasks.values()
            if task.task_id in self._deadlocks and not task.group and task.task_id not in in_backlog
        ]
        actors = [each for each in snapshot.actors.values() if each.state is not ActorState.DEAD]
        groups = [
            g
            for g in snapshot.groups.values()
            if g.state in (GroupState.PENDING, GroupState.RESCHEDULING) and not g.spec.is_command
        ]
        return [*snapshot.backlog, *deadlocked, *actors, *groups]

    def find(self, subject: Subject) -> Finding:
        if isinstance(subject, CommandRecord):
            return self._command(subject)
        if isinstance(subject, GroupRecord):
            finding = self._group(subject)
        elif isinstance(subject, ActorRecord):
            finding = self._actor(subject)
        else:
            finding = self._task(subject)
        identity = bytes.fromhex(finding.subject.id)
        if (pause := self._snapshot.paused.get(identity)) and finding.state == "running":
            paused = Paused(f"{pause.frame.path}:{pause.frame.line}", pause.error)
            return dataclasses.replace(finding, reason="breakpoint", detail=paused)
        cycle = self._deadlocks.cycle_through(identity)
        if not cycle and finding.state == "running" and not isinstance(subject, GroupRecord):
            cycle = self._deadlocks.cycle_through(subject.worker)
        if cycle:
            deadlock = describe_cycle(self._snapshot, cycle)
            return dataclasses.replace(finding, reason="deadlock", detail=deadlock)
        if identity in self._deadlocks:
            return dataclasses.replace(finding, is_behind_deadlock=True)
        return finding

    def _paused_calls(self) -> list[TaskInfo]:
        return [
            TaskInfo(pause.task, "", TaskStage.SENT, pause.title, worker=pause.worker)
            for key, pause in self._snapshot.paused.items()
            if key == pause.task
        ]

    def _task(self, task: TaskInfo) -> Finding:
        snapshot = self._snapshot
        if task.group in snapshot.groups:
            group = self.find(snapshot.groups[task.group])
            return _pending(task, "placement_group", Behind(group))
        if task.stage in (TaskStage.FINISHED, TaskStage.UNKNOWN):
            return _not_waiting(task, "finished", Started(locate(snapshot, task.placement)))
        if task.stage is TaskStage.FAILED:
            return _not_waiting(task, "failed", Started(locate(snapshot, task.placement)))
        if task.is_lost:
            return self._dependency(task, DependencyKind.LOST_RESULT)
        if task.stage is TaskStage.DEPENDENCY:
            return self._dependency(task, DependencyKind.ARGUMENT)
        if task.request is None:
            return self._actor_call(task)
        if task.stage is TaskStage.QUEUED:
            return self._unplaced(task, task.request, snapshot.policy_of(task))
        if not task.is_first:
            return _pending(task, "busy", Step.NEXT_AT_WORKER)
        started = Started(locate(snapshot, task.placement), self._awaited_by(task.worker))
        return _not_waiting(task, "running", started)

    def _dependency(self, task: TaskInfo, kind: DependencyKind) -> Finding:
        # Follow the first of each task's needs, to the task at the end of the chain.
        root, seen = task, {task.task_id}
        while root.needs:
            first_needed, _ = root.needs[0]
            producer = self._snapshot.tasks.get(task_of(first_needed))
            if producer is None or producer.task_id in seen:
                break
            root = producer
            seen.add(root.task_id)
        is_found = root is not task and (root.name or root.group) and not root.needs
        dependency = Dependency(
            kind,
            producers=self._producers_of(task.needs),
            root=self.find(root) if is_found else None,
            is_root_indirect=len(seen) > 2,
        )
        return _pending(task, "dependency", dependency)

    def _actor_call(self, call: TaskInfo) -> Finding:
        if call.stage is TaskStage.SENT:
            report = self._snapshot.waits.get(call.worker)
            running = dict(report.running) if report else {}
            begun = set(running) or self._snapshot.running_calls.get(call.worker, set())
            if call.task_id in begun or (call.is_first and not begun):
                awaited = self._awaited_by(call.task_id, call.worker)
                return _not_waiting(call, "running", CallRunning(node_key_of(call.worker), awaited))
            names = tuple(dict.fromkeys(running.values()))
            busy = ActorBusy(names, is_paused=call.actor_id in self._snapshot.paused)
            return _pending(call, "actor_busy", busy)
        if call.needs:
            return self._dependency(call, DependencyKind.EARLIER_CALL)
        actor = self._snapshot.actors.get(call.actor_id)
        if actor is None or actor.worker:
            return _pending(call, "actor_busy", Step.ACTOR_STARTING)
        of_actor = self.find(actor)
        return _pending(call, of_actor.reason or "actor_busy", Behind(of_actor))

    def _actor(self, actor: ActorRecord) -> Finding:
        if actor.state is ActorState.DEAD:
            state: State = "finished" if actor.is_death_intended else "failed"
            return _not_waiting(actor, state, ActorDead(_cause_of_death(actor)))
        if actor.worker:
            started = Started(
                locate(self._snapshot, actor.placement),
                self._awaited_by(actor.worker),
                is_constructing=actor.state is not ActorState.ALIVE,
            )
            return _not_waiting(actor, "running", started)
        if actor.request is None:
            return _pending(actor, "dependency", Step.CONSTRUCTOR_LACKS_ARGUMENT)
        return self._unplaced(actor, actor.request, actor.job_policy)

    def _group(self, group: GroupRecord) -> Finding:
        if group.state is GroupState.REMOVED:
            return _not_waiting(group, "finished", Step.GROUP_REMOVED)
        if group.state is GroupState.CREATED:
            by_node = tuple(Counter(group.bundle_nodes).items())
            placed = GroupPlaced(group.spec.strategy, by_node, fallback=group.layout)
            return _not_waiting(group, "running", placed)
        obstacle = obstacles.of_group(self._snapshot, group)
        obstacle = obstacles.with_forecast(self._snapshot, obstacle, group, group.spec.job_policy)
        return _pending(group, obstacle.reason, obstacle)

    def _command(self, command: CommandRecord) -> Finding:
        status = JobStatusText(command.message)
        if command.is_held:
            return _pending(command, "dependency", status)
        if command.status is not SubmissionStatus.PENDING and not command.run_count:
            return _not_waiting(command, _JOB_STATES[command.status], status)
        if not command.gang_size:
            return self._unplaced(command, command.request, command.job_policy)
        group = self._snapshot.groups.get(command.group)
        if group is None or group.state is not GroupState.PENDING:
            return _pending(command, "busy", status)
        return self._group(group)

    def _unplaced(
        self,
        subject: TaskInfo | ActorRecord | CommandRecord,
        request: Request,
        job_policy: JobPolicy,
    ) -> Finding:
        snapshot = self._snapshot
        obstacle = self._obstacle(request, job_policy)
        group = snapshot.groups.get(request.membership.group) if request.membership else None
        leases = snapshot.leases_for(subject)
        if (
            group is not None
            and group.state is not GroupState.CREATED
            and obstacle.reason == "placement_group"
        ):
            obstacle = dataclasses.replace(obstacle, blocker=GroupNotPlaced(self.find(group)))
        elif leases and not any(lease.worker for lease in leases):
            reason: Reason = "runtime_env" if request.environment else "busy"
            starting = WorkerStarting(has_runtime_env=bool(request.environment))
            obstacle = Obstacle(reason, request, obstacle.nodes, starting)
        return _pending(subject, obstacle.reason, obstacle)

    def _obstacle(self, request: Request, job_policy: JobPolicy) -> Obstacle:
        if (request, job_policy) not in self._obstacles:
            obstacle = obstacles.of_request(self._snapshot, request, job_policy)
            obstacle = obstacles.with_forecast(self._snapshot, obstacle, request, job_policy)
            self._obstacles[request, job_policy] = obstacle
        return self._obstacles[request, job_policy]

    def _awaited_by(self, *waiters: Waiter) -> tuple[str, ...]:
        awaited = []
        for waiter in waiters:
            for _, stall in self._snapshot.stalls.get(waiter, ()):
                awaited += stall.awaited
        return self._producers_of(awaited)

    def _producers_of(self, objects: Iterable[ObjectAndOwner]) -> tuple[str, ...]:
        """The distinct names of the tasks that make these objects."""
        tasks = [self._snapshot.tasks.get(task_of(object_id)) for object_id, _ in objects]
        return tuple(dict.fromkeys(task.name for task in tasks if task and task.name))


def _pending(subject: Subject, reason: Reason, detail: Detail) -> Finding:
    nodes = {}
    if isinstance(detail, Obstacle):
        nodes = detail.nodes
    elif isinstance(detail, Behind):
        nodes = detail.other.nodes
    return Finding(identify(subject), "pending", reason, detail, nodes)


def _not_waiting(subject: Subject, state: State, detail: Detail) -> Finding:
    return Finding(identify(subject), state, reason=None, detail=detail, nodes={})


def _cause_of_death(actor: ActorRecord) -> str:
    error = pickle.loads(actor.error)
    cause = error.detail if isinstance(error, ActorDiedError) and error.detail else str(error)
    return redact_error(cause, actor.request.environment if actor.request else "")


def _grouping_key(finding: Finding) -> object:
    """Equal for subjects that are listed as one entry."""
    asked = finding.detail.asked if isinstance(finding.detail, Obstacle) else None
    subject = finding.subject
    name = "" if subject.kind == "job" else subject.name
    return subject.kind, name, finding.state, finding.reason, finding.cycle, _shown(asked)


def _shown(asked: Request | GroupRequest | None) -> object:
    """Leaves out what an explanation does not show, such as a task's depth or its group's id."""
    if not isinstance(asked, Request):
        return asked
    bundle = asked.membership.bundle if asked.membership else None
    return asked.shape, asked.selectors, asked.affinity, bundle, asked.priority
