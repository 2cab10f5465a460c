"""Reads the state of a cluster through its control service, for one list, page or command."""

from functools import cached_property, partial
from typing import Any

from shoal._core.ids import NO_TASK, ActorId, TaskId, owner_of, short_id, task_number_of
from shoal._core.protocol.addresses import name_of, node_key_from_id, node_key_of
from shoal._core.protocol.messages import (
    HISTORY_LIMIT,
    ActorProfile,
    GetHistoryGaps,
    GetTaskTotals,
    GroupRecord,
    HistoryGaps,
    JobRecord,
    ListGroups,
    ListJobs,
    ListNodes,
    ListSubmissions,
    ListTaskEvents,
    ListWorkersOfDeadNodes,
    NodeRecord,
    NodeReport,
    Pause,
    ProcessReport,
    ProfileActors,
    QueryCluster,
    Question,
    ReplyT,
    StatePart,
    StateQuery,
    SubmissionReport,
    TaskCounts,
    TaskOutcome,
    WorkerRecord,
)
from shoal._core.protocol.questions import Ask
from shoal._core.scheduling import phrases
from shoal._core.scheduling.node_view import NodeView
from shoal._runtime.client import current
from shoal._runtime.client.site_lookup import find_site
from shoal._runtime.net.client import ask_control
from shoal._state import history_notices
from shoal._state.attempts import Attempt, TaskEventCache, creation_of, unfinished

Row = dict[str, Any]


def connect(address: str | None, timeout_s: float = 30) -> Ask:
    """A way to ask the control service, which does not make this process part of the cluster."""
    site, client = find_site(address), current.client
    if client is not None and client.site.cluster_id == site.cluster_id:
        # Over the client's own connection, a question follows all that the program has done.
        return partial(client.ask, timeout_s=timeout_s)

    def ask(question: Question[ReplyT]) -> ReplyT:
        try:
            return ask_control(site, question, timeout_s)
        except (ConnectionRefusedError, FileNotFoundError) as error:
            text = f"Could not reach a cluster at {site.cluster_address}: {error}"
            raise ConnectionError(text) from None

    return ask


def silent_head_error(address: str, timeout_s: float) -> TimeoutError:
    return TimeoutError(
        f"The head at {address} did not answer in {timeout_s:g} s. It may be down, frozen or cut "
        "off. If it has a state folder, `shoal list events --state-dir FOLDER` reads that."
    )


class StateReader:
    """Asks for each table when it is first needed, and keeps it. Make a new one for fresh data."""

    def __init__(self, ask: Ask, history: TaskEventCache | None = None) -> None:
        self.gaps: list[str] = []  # Sentences on what is known to be missing.
        self.notices: list[str] = []  # Sentences on what may be missing, or has been dropped.
        self.silent_nodes: set[str] = set()  # The ids of those that left a query unanswered.
        self.silent_processes: set[str] = set()  # Likewise, by address.
        self.pauses: list[Pause] = []  # At breakpoints, on the nodes of the latest query.
        self._pids: dict[str, int] = {}  # By name, of the processes that queries have reported.
        self.ask = ask
        self._history = history or TaskEventCache()

    def query(self, query: StateQuery) -> tuple[list[NodeReport], dict[str, ProcessReport]]:
        """The nodes' reports, and the processes' by address. Who did not answer is noted."""
        report = self.ask(QueryCluster(query))
        processes = report.decode_processes()
        self.pauses = [pause for node in report.nodes for pause in node.pauses]
        for node in report.nodes:
            self._pids.update({worker.name: worker.pid for worker in node.workers})
        self._pids.update({name_of(address): each.pid for address, each in processes.items()})
        self.silent_nodes.update(report.silent_nodes)
        self.silent_processes.update(report.silent_processes())
        if report.silent_nodes:
            nodes = phrases.listing([short_id(node_id) for node_id in report.silent_nodes])
            self.gaps.append(
                f"Facts are missing or out of date for nodes that did not answer: {nodes}."
            )
        if silent := report.silent_processes():
            pids = phrases.listing([f"pid {self.pid_of(each) or 'unknown'}" for each in silent])
            self.notices.append(
                f"What these processes own may be missing, as they did not answer in time (a call "
                f"that holds the GIL does that): {pids}."
            )
        return report.nodes, processes

    @cached_property
    def nodes(self) -> dict[str, NodeRecord]:
        """By node key, guests and dead nodes included."""
        records = self.ask(ListNodes())
        if overdue := [each for each in records if each.silent_s and not each.view.is_guest]:
            nodes = [f"{short_id(each.view.node_id)} ({each.silent_s:.0f} s)" for each in overdue]
            self.notices.append(
                "The head has not heard from these nodes lately, so they and their work are shown "
                f"as they last reported: {phrases.listing(nodes)}."
            )
        return {node_key_from_id(record.view.node_id): record for record in records}

    @cached_property
    def actors(self) -> dict[ActorId, ActorProfile]:
        return {a.info.actor_id: a for a in self.ask(ProfileActors())}

    @cached_property
    def actors_by_worker(self) -> dict[str, ActorProfile]:
        return {name_of(w): actor for actor in self.actors.values() for w in actor.workers}

    @cached_property
    def workers_of_dead_nodes(self) -> dict[str, list[WorkerRecord]]:
        """By node id, as last reported."""
        return self.ask(ListWorkersOfDeadNodes())

    @cached_property
    def _pids_on_dead_nodes(self) -> dict[str, int]:
        by_node = self.workers_of_dead_nodes.values()
        return {worker.name: worker.pid for workers in by_node for worker in workers}

    @cached_property
    def groups(self) -> list[GroupRecord]:
        return self.ask(ListGroups())

    @cached_property
    def jobs_by_driver(self) -> dict[str, JobRecord]:
        """By the name of the driver."""
        return {name_of(job.driver): job for job in self.ask(ListJobs())}

    @cached_property
    def submissions(self) -> list[SubmissionReport]:
        return self.ask(ListSubmissions())

    @cached_property
    def history(self) -> TaskEventCache:
        """It is up to date if a query that asks every process came first."""
        cache = self._history
        cache.update(self.ask(ListTaskEvents(cache.next_serial, cache.next_older_serial)))
        return cache

    @cached_property
    def history_gaps(self) -> HistoryGaps:
        return self.ask(GetHistoryGaps())

    def task_counts(self) -> TaskCounts:
        """The attempts that have ended since the cluster's first start, listed or not."""
        return self.ask(GetTaskTotals()).of_cluster

    def live_nodes(self) -> list[NodeView]:
        """The nodes that are alive and run work."""
        records = self.nodes.values()
        return [each.view for each in records if each.is_alive and not each.view.is_guest]

    def ended_attempts(self) -> list[Attempt]:
        """The newest first."""
        self.query(StateQuery(StatePart.ACTIVITY))
        attempts = self.history.newest_first()
        self.notices += history_notices.about_attempts(self.history_gaps)
        return attempts

    def attempts(self, only: TaskId = NO_TASK, with_preempted: bool = False) -> list[Attempt]:
        """Those that run, then those that wait, then the ended ones from the newest.

        `only` narrows them to the attempts of one task. A run that was preempted is left out unless
        it is asked for, since it has the same attempt number as the run after it.
        """
        _, processes = self.query(StateQuery(StatePart.TASKS | StatePart.WORKERS, task=only))
        live = list(unfinished(processes))
        history = self.history.newest_first()
        preempted = TaskOutcome.PREEMPTED
        ended = [attempt for attempt in history if attempt.outcome is not preempted]
        if live:  # Some may have ended since their owner answered.
            numbers = {attempt.number for attempt in live}
            known = {(a.owner, a.number, a.attempt) for a in ended if a.number in numbers}
            live = [a for a in live if (a.owner, a.number, a.attempt) not in known]
        if in_doubt := sum(attempt.may_be_running for attempt in live):
            self.notices.append(
                f"Of the calls that are listed as waiting, {in_doubt:,} may be running: they are "
                "at actors that did not answer."
            )
        if with_preempted:
            ended = history
        creations = [creation_of(actor) for actor in self.actors.values()]
        live += [attempt for attempt in creations if not attempt.has_ended]
        ended += [attempt for attempt in creations if attempt.has_ended]
        live.sort(key=lambda attempt: attempt.state != "RUNNING")
        ended.sort(key=lambda attempt: attempt.began + max(0.0, attempt.took_s), reverse=True)
        if omitted := sum(each.omitted_tasks for each in processes.values()):
            self.gaps.append(
                f"A process lists its first {HISTORY_LIMIT:,} unfinished tasks, and there are "
                f"{omitted:,} more."
            )
        attempts = live + ended
        if only:
            number, owner = task_number_of(only), owner_of(only)
            attempts = [a for a in attempts if a.number == number and a.owner == owner]
        if not (only and _has_every_attempt(attempts)):
            self.notices += history_notices.about_attempts(self.history_gaps)
        return attempts

    def node_of(self, address: str) -> NodeRecord | None:
        return self.nodes.get(node_key_of(address))

    def node_id_of(self, address: str) -> str | None:
        """None for a driver outside the cluster, whose node no list shows."""
        node = self.node_of(address)
        return node.view.node_id if node and not node.view.is_guest else None

    def ip_of(self, address: str) -> str:
        node = self.node_of(address)
        return node.info.ip if node else ""

    def pid_of(self, address: str) -> int | None:
        """On a live node, a worker's is known only after a query that has asked for the workers."""
        name = name_of(address)
        if name in self._pids or not name:
            return self._pids.get(name)
        if name in self.jobs_by_driver:
            return self.jobs_by_driver[name].pid
        node = self.node_of(address)
        return self._pids_on_dead_nodes.get(name) if node and not node.is_alive else None

    def title_of(self, address: str) -> str:
        """For example "actor Trainer (pid 123)"."""
        name, pid = name_of(address), self.pid_of(address)
        role = "driver" if name in self.jobs_by_driver else "worker"
        if actor := self.actors_by_worker.get(name):
            role = f"actor {actor.info.class_name}"
        return f"{role} (pid {pid})" if pid else role


def _has_every_attempt(of_one_task: list[Attempt]) -> bool:
    numbers = {attempt.attempt for attempt in of_one_task}
    return bool(numbers) and len(numbers) > max(numbers)
