"""Turns what a user gives for the subject of a log, such as an actor's name, into a query."""

import dataclasses
from typing import TypeVar

from shoal._core.ids import (
    OBJECT_ID_SIZE,
    PROCESS_ID_SIZE,
    TASK_ID_SIZE,
    ActorId,
    ObjectId,
    TaskId,
    job_of_hex,
    task_of,
)
from shoal._core.protocol.messages import (
    DescribeSubmission,
    ListLogSources,
    LogQuery,
    SubmissionReport,
)
from shoal._state.reader import StateReader
from shoal._state.search import SHORT_TASK_ID, task_search

T = TypeVar("T")


@dataclasses.dataclass
class LogFilter:
    """Whose output to read. Any id but a task's may be cut short. An actor may be given by name."""

    task: str | None = None
    actor: str | None = None
    node: str | None = None  # Its id, name or address.
    worker: str | None = None
    job: str | None = None
    pid: int | None = None
    is_stderr: bool | None = None
    text: str = ""  # Only the lines that have it, in any case.


def log_query(cluster: StateReader, wanted: LogFilter) -> LogQuery:
    query = LogQuery(pid=wanted.pid or 0, text=wanted.text.lower())
    if wanted.node:
        query.node_id = find_node(cluster, wanted.node)
    if wanted.actor:
        query.actor_id = _find_actor(cluster, wanted.actor)
    if wanted.job:
        query.job_ids = _job_ids(cluster, wanted.job)
    if wanted.worker:
        query.worker = wanted.worker[: 2 * PROCESS_ID_SIZE]
    if wanted.task:
        query.task = _find_task(cluster, wanted.task)
    return query


def parse_task_id(text: str) -> TaskId:
    """Takes the id of a task, or of an object that it makes."""
    try:
        task = bytes.fromhex(text)
    except ValueError:
        task = b""
    if len(task) not in (TASK_ID_SIZE, OBJECT_ID_SIZE):
        raise ValueError(
            f"{text!r:.100} is not a task's id, which is {2 * TASK_ID_SIZE} hex digits."
        )
    return task_of(ObjectId(task))


def _find_task(cluster: StateReader, text: str) -> TaskId:
    """The text may also be the short form of an id that the dashboard shows."""
    if not is_short_task_id(text):
        return parse_task_id(text)
    attempts = filter(task_search(cluster, text), cluster.attempts())
    return _only("task", text, list({attempt.task_id for attempt in attempts}))


def is_short_task_id(text: str) -> bool:
    """Only with its own dot, since an actor's name may look like the other spellings."""
    return "·" in text and SHORT_TASK_ID.fullmatch(text) is not None


def _job_ids(cluster: StateReader, text: str) -> list[str]:
    """The text may also be a submitted job's id, which may have run several programs."""
    jobs = cluster.jobs_by_driver.values()
    if submitted := [job.job_id for job in jobs if job.job_policy.job == text]:
        return submitted
    found = {job.job_id for job in jobs if job.job_id.startswith(text)}
    if not found:  # Logs may outlast the record of their job.
        job_ids = (job_of_hex(source.worker) for source in cluster.ask(ListLogSources(LogQuery())))
        found = {job_id for job_id in job_ids if job_id.startswith(text)}
    if not found:
        _refuse_submitted_job(cluster, text, "The cluster knows of no program that it ran.")
    return [_only("job", text, list(found))]


def _refuse_submitted_job(cluster: StateReader, text: str, remark: str) -> None:
    """Does nothing unless the text is the id of a submitted job."""
    if isinstance(cluster.ask(DescribeSubmission(text)), SubmissionReport):
        advice = f"For what its command printed, see `shoal job logs {text}`."
        raise ValueError(f"{text!r} is a submitted job. {remark} {advice}")


def find_node(cluster: StateReader, text: str) -> str:
    """The id of the node with this name, address or start of an id.

    A live one is preferred. Of several dead ones with one name, it is the latest.
    """
    nodes = [record for record in cluster.nodes.values() if not record.view.is_guest]
    named = [record for record in nodes if text in (record.info.name, record.info.ip)]
    named.sort(key=lambda record: record.began_at)
    by_id = [record for record in nodes if record.view.node_id.startswith(text)]
    alive = [record for record in named or by_id if record.is_alive]
    return _only("node", text, alive or named[-1:] or by_id).view.node_id


def _find_actor(cluster: StateReader, text: str) -> ActorId:
    named = [actor.info.actor_id for actor in cluster.actors.values() if actor.info.name == text]
    living = [actor_id for actor_id in named if not cluster.actors[actor_id].death]
    by_id = [actor_id for actor_id in cluster.actors if actor_id.hex().startswith(text)]
    if not (named or by_id):  # Logs may outlast the record of their actor.
        sources = [each for each in cluster.ask(ListLogSources(LogQuery())) if each.actor_id]
        named = [source.actor_id for source in sources if source.actor_name == text]
        by_id = list({each.actor_id for each in sources if each.actor_id.hex().startswith(text)})
    if not (named or by_id):
        _refuse_submitted_job(cluster, text, "For its tasks and actors, give --job.")
    return _only("actor", text, living or named[-1:] or by_id)


def _only(kind: str, text: str, found: list[T]) -> T:
    if not found:
        raise ValueError(f"The cluster knows of no {kind} {text!r:.100}. See `shoal list {kind}s`.")
    if len(found) > 1:
        raise ValueError(f"{text!r} could mean {len(found)} {kind}s. Give a whole id.")
    return found[0]
