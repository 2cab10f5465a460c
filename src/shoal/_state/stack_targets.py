"""Finds the processes whose stacks a user means: by a task, an actor, a job or a process id."""

import re
from typing import NamedTuple

from shoal._core.ids import (
    NO_TASK,
    OBJECT_ID_SIZE,
    TASK_ID_SIZE,
    TaskId,
    worker_id_of,
)
from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import (
    ActorProfile,
    Frame,
    JobRecord,
    LeaseRecord,
    SampleStacks,
    StatePart,
    StateQuery,
    SubmissionStatus,
    TaskOutcome,
)
from shoal._core.scheduling import phrases
from shoal._state.attempts import QUEUED_AT_ACTOR, RUNNING, Attempt, current_worker
from shoal._state.reader import StateReader
from shoal._state.search import SHORT_TASK_ID

_ID_PREFIX = re.compile("[0-9a-f]{4,}")
_PID = re.compile("[1-9][0-9]*")
_TASK_ID_START = "0" * 8  # It begins with a counter.


class Target(NamedTuple):
    """Something whose stacks are wanted."""

    title: str
    process: str = ""  # Its address. Empty if it runs nowhere.
    task: TaskId = NO_TASK  # If so, other calls of the process are left out.
    why_not: str = ""  # Why it runs nowhere, if it does not.
    only_if_busy: bool = False
    is_command: bool = False  # The process is a job's supervisor, whose subprocesses are meant.
    may_be_queued: bool = False  # A call that only its actor can tell to have started.


def every_process(cluster: StateReader) -> list[Target]:
    """The drivers, the workers that have a lease, and the commands of jobs that have no driver."""
    nodes, _ = cluster.query(StateQuery(StatePart.LEASES | StatePart.WORKERS))
    targets = [_driver(job) for job in cluster.jobs_by_driver.values() if job.is_running]
    for node in nodes:
        for lease in node.leases:
            if not lease.worker:
                continue
            if lease.request.is_command:
                if not _drivers_of(cluster, lease.job_policy.job):
                    targets.append(_command(lease))
            elif actor := cluster.actors.get(lease.actor_id):
                targets.append(_actor(actor)._replace(only_if_busy=bool(actor.constructed_at)))
            else:
                targets.append(Target("Worker", lease.worker, only_if_busy=True))
    return list(dict.fromkeys(targets))


def find_targets(cluster: StateReader, text: str) -> list[Target]:
    """A name may stand for several. An id may be cut short, if it then stands for one."""
    text = text.strip()
    if not text:
        raise ValueError("Name a task, an actor or a job.")
    by_name = _named_actors(cluster, text) or _named_jobs(cluster, text)
    if by_name:
        return by_name
    by_id = _processes_by_id(cluster, text) or _tasks_by_id(cluster, text)
    if len(by_id) > 1:
        choices = phrases.listing([each.title for each in by_id])
        raise ValueError(f"{text!r} could mean {choices}. Give more of the id.")
    if found := by_id or _named_tasks(cluster, text) or _actors_inside(cluster, text):
        return found
    doubts = "".join(f" {each}" for each in dict.fromkeys([*cluster.gaps, *cluster.notices]))
    raise ValueError(
        f"The cluster knows of no task, actor, job or process {text!r:.100}. "
        f"See `shoal list tasks` and `shoal list actors`.{doubts}"
    )


def means_task(text: str, task: TaskId) -> bool:
    """Whether the text is the task's id or its start, its short form, or the id of its result."""
    hex_id = task.hex()
    if (short := SHORT_TASK_ID.fullmatch(text)) and short["number"]:
        number = "f" * 16 if short["number"] == "init" else f"{int(short['number']):016x}"
        return hex_id.startswith(number + short["owner"])
    if len(text) == 2 * OBJECT_ID_SIZE:
        text = text[: 2 * TASK_ID_SIZE]
    return means_id(text, hex_id)


def means_id(text: str, hex_id: str) -> bool:
    return hex_id.startswith(text) and _ID_PREFIX.fullmatch(text) is not None


def class_names(actor: ActorProfile) -> tuple[str, str]:
    """A replica's class, `ServeReplica:application:deployment`, also goes by its last part."""
    return actor.info.class_name, actor.info.class_name.rpartition(":")[2]


def function_names(frame: Frame) -> tuple[str, str]:
    return frame.function, frame.function.rpartition(".")[2]


def _actors_inside(cluster: StateReader, function: str) -> list[Target]:
    """Ray's Tune and Train run the user's function in an actor that is not named after it."""
    actors = [_actor(each) for each in cluster.actors.values() if not each.info.is_internal]
    by_process = {each.process: each for each in actors if each.process}
    if not (by_process and function.rpartition(".")[2].isidentifier()):
        return []
    return [
        by_process[each.process]
        for each in cluster.ask(SampleStacks(list(by_process)))
        if any(function in function_names(frame) for stack in each.stacks for frame in stack.frames)
    ]


def _named_actors(cluster: StateReader, text: str) -> list[Target]:
    actors = sorted(cluster.actors.values(), key=lambda each: each.created_at)
    named = [each for each in actors if each.info.name == text]
    named = named or [each for each in actors if text in class_names(each)]
    return [_actor(each) for each in [each for each in named if not each.death] or named[-1:]]


def _named_jobs(cluster: StateReader, text: str) -> list[Target]:
    """The programs of a submitted job that have called `init()`, or else its command."""
    report = next((each for each in cluster.submissions if each.spec.submission_id == text), None)
    if report is None:
        return []
    title = f"Job {text}"
    if report.status is not SubmissionStatus.RUNNING:
        return [Target(title, why_not=f"It is not running: its status is {report.status.name}.")]
    if drivers := _drivers_of(cluster, text):
        return drivers
    nodes, _ = cluster.query(StateQuery(StatePart.LEASES))
    leases = [lease for node in nodes for lease in node.leases if lease.request.is_command]
    commands = [_command(each) for each in leases if each.worker and each.job_policy.job == text]
    why_not = " ".join(["No node reports its command. For an array, name a run.", *cluster.gaps])
    return commands or [Target(title, why_not=why_not)]


def _drivers_of(cluster: StateReader, submission_id: str) -> list[Target]:
    jobs = cluster.jobs_by_driver.values()
    return [_driver(job) for job in jobs if job.is_running and job.job_policy.job == submission_id]


def _command(lease: LeaseRecord) -> Target:
    return Target(f"Job {lease.job_policy.job}", lease.worker, is_command=True)


def _processes_by_id(cluster: StateReader, text: str) -> list[Target]:
    """By a process id, or else by the id of an actor, a job or a worker."""
    jobs = cluster.jobs_by_driver.values()
    by_pid = [_driver(job) for job in jobs if job.is_running and str(job.pid) == text]
    by_id = [_driver(job) for job in jobs if means_id(text, job.job_id)]
    by_id += [_actor(each) for key, each in cluster.actors.items() if means_id(text, key.hex())]
    may_be_worker = not by_id and _ID_PREFIX.fullmatch(text) and not text.startswith(_TASK_ID_START)
    if not (may_be_worker or _PID.fullmatch(text)):  # Spares a query, which a frozen node delays.
        return by_id
    nodes, _ = cluster.query(StateQuery(StatePart.LEASES | StatePart.WORKERS))
    for node in nodes:
        leased = {name_of(lease.worker): lease.worker for lease in node.leases}
        for worker in node.workers:
            target = Target("Worker", leased.get(worker.name, ""))
            if actor := cluster.actors_by_worker.get(worker.name):
                target = target._replace(title=_actor(actor).title)
            if not target.process:
                state = "has ended" if worker.exit else "is running no call"
                target = target._replace(why_not=f"Process {worker.pid} {state}.")
            if str(worker.pid) == text and not worker.exit:
                by_pid.append(target)
            elif means_id(text, worker_id_of(worker.name)):
                by_id.append(target)
    return by_pid or by_id


def _tasks_by_id(cluster: StateReader, text: str) -> list[Target]:
    if not (_ID_PREFIX.fullmatch(text) or SHORT_TASK_ID.fullmatch(text)):
        return []
    latest: dict[TaskId, Attempt] = {}
    for attempt in cluster.attempts():
        if means_task(text, attempt.task_id):
            latest.setdefault(attempt.task_id, attempt)
    running = [each for each in latest.values() if each.state == RUNNING]
    return [_task(each) for each in running or latest.values()]


def _named_tasks(cluster: StateReader, text: str) -> list[Target]:
    """All that run under this name. If none does, one that waits, or else the last to end."""
    named = [each for each in cluster.attempts() if text in (each.kind.name, each.kind.function)]
    return [_task(each) for each in [each for each in named if each.state == RUNNING] or named[:1]]


def _task(attempt: Attempt) -> Target:
    task_id = attempt.task_id.hex()
    title = f"Task {attempt.kind.name} ({task_id})"
    if attempt.state == RUNNING:
        return Target(title, attempt.worker, NO_TASK if attempt.is_creation else attempt.task_id)
    if attempt.has_ended:
        return Target(title, why_not=_how_it_ended(attempt))
    subject = attempt.actor_id.hex() if attempt.is_creation else task_id
    why_not = f"It has not started. `shoal explain {subject}` says why."
    if attempt.state == QUEUED_AT_ACTOR or attempt.may_be_running:
        return Target(title, attempt.worker, attempt.task_id, why_not, may_be_queued=True)
    return Target(title, why_not=why_not)


def _how_it_ended(attempt: Attempt) -> str:
    if attempt.outcome is TaskOutcome.CANCELLED:
        return "It was cancelled."
    return f"It has {attempt.state.lower()}."


def _actor(actor: ActorProfile) -> Target:
    info, actor_id = actor.info, actor.info.actor_id.hex()
    name = f" {info.name!r}" if info.name else ""
    title = f"Actor {info.class_name}{name} ({actor_id})"
    if actor.death is not None:
        return Target(title, why_not="It is dead.")
    if worker := current_worker(actor):
        return Target(title, worker)
    return Target(title, why_not=f"It has no process yet. `shoal explain {actor_id}` says why.")


def _driver(job: JobRecord) -> Target:
    title = f"Driver of job {job.job_id}"
    return Target(title, job.driver) if job.is_running else Target(title, why_not="It has ended.")
