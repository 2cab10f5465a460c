"""Finds what tasks, actors and workers have printed, across the nodes."""

import dataclasses
from typing import TypeVar

from shoal._core.agent.workers.printouts import last_lines
from shoal._core.ids import (
    NO_ACTOR,
    OBJECT_ID_SIZE,
    PROCESS_ID_SIZE,
    TASK_ID_SIZE,
    ActorId,
    ObjectId,
    TaskId,
    task_of,
)
from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import LogQuery, StatePart, StateQuery
from shoal._core.protocol.questions import Ask
from shoal._state.fields import worker_id
from shoal._state.reader import Row, StateReader

T = TypeVar("T")

FOLLOW_INTERVAL_S = 0.25

_NO_WORKER = "none yet"  # A name that matches no worker, whereas no name at all matches every one.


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


class LogReader:
    """Reads the output that a filter selects, and then what has been added since."""

    def __init__(self, ask: Ask, wanted: LogFilter, tail: int = -1) -> None:
        self.notices: list[str] = []  # What was missing from the last `read`.
        self._ask = ask
        self._query = query = LogQuery(pid=wanted.pid or 0, is_stderr=wanted.is_stderr, tail=tail)
        cluster = StateReader(ask)
        self._node_id = find_node(cluster, wanted.node) if wanted.node else ""
        self._actor_id = _find_actor(cluster, wanted.actor) if wanted.actor else NO_ACTOR
        if wanted.job:
            query.job_id = _only("job", wanted.job, _job_ids(cluster, wanted.job))
        if wanted.worker:
            query.workers = [wanted.worker[: 2 * PROCESS_ID_SIZE]]
        if wanted.task:
            query.task = parse_task_id(wanted.task)

    def read(self) -> list[Row]:
        """What has been printed since the last call, in the order of time."""
        cluster, query = StateReader(self._ask), self._query
        if self._actor_id:  # It may have been restarted since.
            actor = cluster.actors.get(self._actor_id)
            workers = actor.workers if actor else []
            query.workers = [name_of(worker) for worker in workers] or [_NO_WORKER]
        nodes, _ = cluster.query(StateQuery(StatePart.LOGS, self._node_id, logs=query))
        node_ids = {piece.worker: node.node_id for node in nodes for piece in node.printouts}
        pieces = [piece for node in nodes for piece in node.printouts]
        pieces.sort(key=lambda piece: piece.time)
        pieces = last_lines(reversed(pieces), query.tail)
        dropped = sum(node.dropped_lines for node in nodes)
        line_count = sum(piece.printed.text.count("\n") for piece in pieces)
        has_whole_tail = 0 <= query.tail <= line_count
        self.notices = cluster.gaps
        if dropped and not has_whole_tail:
            self.notices.append(f"Logs are bounded, and {dropped:,} older lines have been dropped.")
        query.after |= {node.node_id: node.last_serial for node in nodes}
        query.tail = -1
        return [
            {
                "time": piece.time,
                "stream": "stderr" if piece.printed.is_stderr else "stdout",
                "text": piece.printed.text,
                "source": piece.printed.label,
                "pid": piece.printed.pid,
                "task_id": piece.printed.task.hex() or None,
                "worker_id": worker_id(piece.worker),
                "node_id": node_ids[piece.worker],
            }
            for piece in pieces
        ]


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


def _job_ids(cluster: StateReader, text: str) -> list[str]:
    """The text may also be a submitted job's id, which its programs use as their account."""
    jobs = cluster.jobs_by_driver.values()
    return [j.job_id for j in jobs if j.job_id.startswith(text) or j.job_policy.job == text]


def find_node(cluster: StateReader, text: str) -> str:
    """The id of the live node with this name, address or start of an id."""
    found = [
        record
        for record in cluster.nodes.values()
        if not record.view.is_guest
        and (text in (record.info.name, record.info.ip) or record.view.node_id.startswith(text))
    ]
    record = _only("node", text, [each for each in found if each.is_alive] or found)
    if not record.is_alive:
        raise ValueError(f"Node {text} is dead, and its logs ended with it.")
    return record.view.node_id


def _find_actor(cluster: StateReader, text: str) -> ActorId:
    named = [actor.info.actor_id for actor in cluster.actors.values() if actor.info.name == text]
    living = [actor_id for actor_id in named if not cluster.actors[actor_id].death]
    by_id = [actor_id for actor_id in cluster.actors if actor_id.hex().startswith(text)]
    return _only("actor", text, living or named[-1:] or by_id)


def _only(kind: str, text: str, found: list[T]) -> T:
    if not found:
        raise ValueError(f"The cluster knows of no {kind} {text!r:.100}. See `shoal list {kind}s`.")
    if len(found) > 1:
        raise ValueError(f"{text!r} could mean {len(found)} {kind}s. Give a whole id.")
    return found[0]
