"""Decides which of the known losses of output concern a reader, and words them.

There are two kinds. A gap in a worker's log stands for lines that were dropped. A node that ended
suddenly may have had lines that the head never got, and nobody knows how many.
"""

import math
from functools import cached_property
from typing import NamedTuple

from shoal._core.ids import job_of
from shoal._core.logs.table import BYTES_PER_WORKER
from shoal._core.protocol.addresses import name_of, node_key_from_id, node_key_of
from shoal._core.protocol.messages import (
    GapCause,
    LogChunk,
    LogQuery,
    LogSource,
    NodeLogs,
    NodeLogState,
)
from shoal._core.scheduling import phrases
from shoal._state.reader import StateReader
from shoal._support.sizes import format_size
from shoal._support.times import format_time

_SLACK_S = 1.0  # An agent notes a line a little after it was printed.
_CAUSES = {
    GapCause.WORKER_BOUND: f"only the latest {format_size(BYTES_PER_WORKER)} of a worker are kept",
    GapCause.CLUSTER_BOUND: "the cluster's logs outgrew the room that the head has for them",
    GapCause.TOO_FAST: "they were printed faster than the head takes them",
    GapCause.HEAD_AWAY: "the head was down or its disk was full, and the node could hold no more",
    GapCause.HEAD_LOST: "the head had no room to keep them",
}


class Stay(NamedTuple):
    """Where and when the subject of a query may have printed. An empty name means any."""

    node_key: str = ""
    worker: str = ""
    began_at: float = 0.0
    ended_at: float = math.inf


class NodeGap(NamedTuple):
    """Output of a node that may be missing."""

    time: float
    node_id: str
    text: str


class GapFinder:
    """It asks the cluster where the subject ran only if something has been lost."""

    def __init__(self, cluster: StateReader, query: LogQuery) -> None:
        self._cluster = cluster
        self._query = query
        self._recorded: list[Stay] | None = None
        self._seen: dict[str, Stay] = {}  # The workers whose logs have lines of the subject.

    def refresh(self, cluster: StateReader) -> None:
        """For a reader that follows: the subject may have moved since the cluster was asked."""
        self._cluster = cluster
        self._recorded = None

    def note_lines(self, source: LogSource, began_at: float) -> None:
        node_key = node_key_from_id(source.node_id)
        self._seen.setdefault(source.worker, Stay(node_key, source.worker, began_at))

    def concerns(self, source: LogSource, gap: LogChunk) -> bool:
        if not self._query.task or gap.tasks is not None:
            return True  # The head has chosen it for certain.
        return any(
            stay.worker in ("", source.worker)
            and stay.began_at <= gap.ended_at
            and gap.began_at <= stay.ended_at + _SLACK_S
            for stay in self._stays()
        )

    def describe(self, gap: LogChunk, lines: int) -> str:
        causes = "; ".join(_CAUSES[cause] for cause in gap.gap or ())
        count = phrases.counted(lines, "line")
        if self._query.task and gap.tasks != [self._query.task]:
            return f"Dropped here: {count} of a worker, which may include this task's ({causes})."
        return f"Dropped here: {count} ({causes})."

    def node_gaps(self, incomplete: dict[str, NodeLogs]) -> list[NodeGap]:
        found = []
        wanted_node = node_key_from_id(self._query.node_id)
        for node_key, logs in incomplete.items():
            if wanted_node not in ("", node_key):
                continue
            stays = [stay for stay in self._stays() if stay.node_key in ("", node_key)]
            if any(stay.began_at < logs.forgotten_until for stay in stays):
                cause = _CAUSES[GapCause.CLUSTER_BOUND]
                text = (
                    f"The logs of some workers of node {self._name(node_key)} that last printed "
                    f"before {format_time(logs.forgotten_until)} were dropped ({cause})."
                )
                found.append(NodeGap(logs.forgotten_until, self._id(node_key), text))
            if (text := self._describe_end(node_key, logs)) and any(
                stay.ended_at > logs.complete_until
                and (stay.node_key or stay.began_at < logs.ended_at)
                for stay in stays
            ):
                found.append(NodeGap(logs.ended_at, self._id(node_key), text))
        return sorted(found)

    def _describe_end(self, node_key: str, logs: NodeLogs) -> str:
        node = f"Node {self._name(node_key)}"
        missing = f"What was printed there after {format_time(logs.complete_until)} may be missing."
        return {
            NodeLogState.LOST: f"{node} died. {missing}",
            NodeLogState.UNHEARD: f"{node} has sent nothing since the head was last up. {missing}",
            NodeLogState.NOT_KEPT: f"{node} ran an older release, which did not keep its logs.",
        }.get(logs.state, "")

    def _id(self, node_key: str) -> str:
        node = self._cluster.nodes.get(node_key)
        return node.view.node_id if node else node_key

    def _name(self, node_key: str) -> str:
        node = self._cluster.nodes.get(node_key)
        return node.title if node else node_key

    def _stays(self) -> list[Stay]:
        """Of a subject that the cluster has forgotten, only its lines tell where it ran."""
        if self._recorded is None:
            self._recorded = self._recorded_stays()
        query = self._query
        if not (query.task or query.actor_id or query.pid or query.worker):
            return self._lives_of_jobs
        recorded = {stay.worker for stay in self._recorded}
        others = [stay for worker, stay in self._seen.items() if worker not in recorded]
        return self._recorded + others or self._lives_of_jobs

    def _recorded_stays(self) -> list[Stay]:
        query, cluster = self._query, self._cluster
        if query.task:
            attempts = cluster.attempts(query.task, with_preempted=True)
            return [_stay_at(each.worker, each.start_time, each.end_time) for each in attempts]
        if query.actor_id and (actor := cluster.actors.get(query.actor_id)):
            life = Stay(began_at=actor.created_at, ended_at=actor.ended_at or math.inf)
            stays = [_stay_at(worker, life.began_at, life.ended_at) for worker in actor.workers]
            return stays or [life]
        return []

    @cached_property
    def _lives_of_jobs(self) -> list[Stay]:
        """For a subject of which no more is known than its job, if that."""
        job_ids = [job_of(self._query.task)] if self._query.task else self._query.job_ids
        if not job_ids:
            return [Stay()]
        jobs = [job for job in self._cluster.jobs_by_driver.values() if job.job_id in job_ids]
        lives = [Stay(began_at=job.began_at, ended_at=job.ended_at or math.inf) for job in jobs]
        return lives or [Stay()]


def _stay_at(address: str, began_at: float | None, ended_at: float | None) -> Stay:
    if not address:  # It has not had a worker, so it has printed nowhere.
        return Stay(began_at=math.inf, ended_at=0.0)
    return Stay(node_key_of(address), name_of(address), began_at or 0.0, ended_at or math.inf)
