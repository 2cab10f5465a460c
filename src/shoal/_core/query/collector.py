"""Collects a `ClusterSnapshot` with state queries, for a process that is part of the cluster.

There are three steps. The control service is asked for its tables, and the agents for their leases.
Then the owners are asked what their tasks wait for, in rounds, since each answer may name the tasks
of further owners. Whoever does not answer in time is listed as silent and is not asked again, so a
frozen process delays a snapshot but cannot hang it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from shoal._core.ids import TaskId, first_result_of, owner_of, task_of
from shoal._core.protocol.addresses import CONTROL, name_of, node_key_of
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    SMALL_CLUSTER,
    AutoscalerState,
    ClusterReport,
    DescribeActors,
    DescribeAutoscaler,
    DescribeCommands,
    ListAccounts,
    ListGroups,
    ListJobs,
    ListNodes,
    ObjectAndOwner,
    StatePart,
    StateQuery,
    TaskStage,
    WaitQuery,
)
from shoal._core.protocol.questions import Questions, ask_all
from shoal._core.query.fanout import query_nodes
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.node_view import NodeView

_CONTROL_TIMEOUT_S = 1.0
_MOST_ROUNDS = 12
_MOST_OWNERS_PER_ROUND = 512

BacklogChoice = Callable[[ClusterSnapshot], Collection[str] | None]
"""Called once the leases are known. It returns the owners that are to list all their waiting tasks,
or None to end the snapshot there, without asking any owner."""


def leases_only(snapshot: ClusterSnapshot) -> None:
    return None


def no_backlogs(snapshot: ClusterSnapshot) -> Collection[str]:
    return ()


def waiting_owners(snapshot: ClusterSnapshot) -> Collection[str]:
    """Those that have asked for a lease and not yet got it."""
    return _processes(request.holder for request in snapshot.lease_requests)


def every_owner(snapshot: ClusterSnapshot) -> Collection[str]:
    drivers = [job.driver for job in snapshot.running_jobs]
    workers = [each.lease.worker for each in snapshot.leases]
    return _processes([*drivers, *waiting_owners(snapshot), *workers])


def _processes(addresses: Iterable[str]) -> Collection[str]:
    """Each driver or worker once, in order. The control service holds the other leases."""
    return dict.fromkeys(address for address in addresses if address not in ("", CONTROL))


class SnapshotCollector:
    """Collects snapshots on behalf of one process."""

    def __init__(
        self, questions: Questions, clock: Clock, known_nodes: Mapping[str, NodeView]
    ) -> None:
        """`known_nodes`, by address, are asked if the control service does not name any."""
        self._questions = questions
        self._clock = clock
        self._known_nodes = known_nodes

    def collect(
        self,
        then: Callable[[ClusterSnapshot], object],
        *,
        objects: Iterable[ObjectAndOwner] = (),
        actors: Iterable[str] = (),
        backlogs: BacklogChoice = no_backlogs,
    ) -> None:
        """Calls `then` with a snapshot that covers the tasks that make `objects`, and `actors`.

        An object's owner may be left empty. An actor is given by name, or by its id or the start
        of it. Actors that are not up are always covered. So are the submitted jobs that wait, and
        those whose ids are among `actors`.
        """
        snapshot = ClusterSnapshot(dict(self._known_nodes))
        collection = _Collection(self._questions, self._clock, snapshot, objects, backlogs, then)
        collection.ask_control(list(actors))


class _Collection:
    """One snapshot while it is being collected."""

    def __init__(
        self,
        questions: Questions,
        clock: Clock,
        snapshot: ClusterSnapshot,
        objects: Iterable[ObjectAndOwner],
        backlogs: BacklogChoice,
        then: Callable[[ClusterSnapshot], object],
    ) -> None:
        self._questions = questions
        self._clock = clock
        self._snapshot = snapshot
        self._objects = list(objects)
        self._backlogs = backlogs
        self._then = then
        self._asked_tasks: set[TaskId] = set()
        self._asked_owners: set[str] = set()
        self._rounds = 0

    def ask_control(self, actor_names: list[str]) -> None:
        questions, snapshot = self._questions, self._snapshot
        nodes = questions.ask(CONTROL, ListNodes())
        actors = questions.ask(CONTROL, DescribeActors(actor_names))
        groups = questions.ask(CONTROL, ListGroups(with_gangs=True))
        jobs = questions.ask(CONTROL, ListJobs())
        commands = questions.ask(CONTROL, DescribeCommands(actor_names))
        accounts = questions.ask(CONTROL, ListAccounts())

        def finish(replies: dict[str, AutoscalerState], silent: list[str]) -> None:
            if CONTROL in replies:  # It answers in order, so those above have come too.
                snapshot.add_tables(
                    nodes.reply,
                    actors.reply,
                    groups.reply,
                    jobs.reply,
                    accounts.reply,
                    commands.reply,
                    replies[CONTROL],
                )
            for pending_reply in (nodes, actors, groups, jobs, accounts, commands):
                questions.abandon(pending_reply)
            if silent:
                snapshot.silent.add(CONTROL)
                snapshot.waited_for_silent_s += _CONTROL_TIMEOUT_S
            self._ask_for_leases()

        ask_all(questions, self._clock, {CONTROL: DescribeAutoscaler()}, _CONTROL_TIMEOUT_S, finish)

    def _ask_for_leases(self) -> None:
        nodes = list(self._snapshot.nodes.values())
        if len(nodes) > SMALL_CLUSTER and CONTROL not in self._snapshot.silent:
            nodes = [node for node in nodes if node.waiting or node.usage or node.actors]
        self._query(nodes, StateQuery(StatePart.LEASES), self._ask_first_owners)

    def _ask_first_owners(self) -> None:
        snapshot = self._snapshot
        backlogs = self._backlogs(snapshot)
        if backlogs is None:
            self._then(snapshot)
            return
        leases = [each.lease for each in snapshot.leases]
        holders = _processes(lease.holder for lease in leases if lease.held)
        stalled = [lease.worker for lease in leases if lease.is_stalled]
        by_name = {name_of(address): address for address in (*every_owner(snapshot), *holders)}
        objects = [
            (object_id, owner or by_name.get(owner_of(object_id).hex(), ""))
            for object_id, owner in self._objects
        ]
        self._ask_owners(objects, [*stalled, *backlogs, *holders], backlogs)

    def _ask_further_owners(self) -> None:
        snapshot = self._snapshot
        awaited = [each for task in snapshot.tasks.values() for each in task.needs]
        for report in snapshot.waits.values():
            if report.stall is not None:
                awaited += report.stall.awaited
            for call in report.call_stalls:
                awaited += [(first_result_of(call.task), call.caller), *call.stall.awaited]
        known = self._asked_tasks.union(snapshot.tasks)
        objects = [
            (object_id, owner) for object_id, owner in awaited if task_of(object_id) not in known
        ]
        # Only an actor itself knows which of several callers' calls it is running.
        actors = [
            task.worker
            for task in snapshot.tasks.values()
            if task.actor_id
            and task.stage is TaskStage.SENT
            and task.worker not in self._asked_owners
        ]
        self._rounds += 1
        if (objects or actors) and self._rounds < _MOST_ROUNDS:
            self._ask_owners(objects, actors, backlogs=())
        else:
            self._then(snapshot)

    def _ask_owners(
        self, objects: list[ObjectAndOwner], other_owners: list[str], backlogs: Collection[str]
    ) -> None:
        snapshot = self._snapshot
        waits: dict[str, WaitQuery] = {}
        for object_id, owner in objects:
            waits.setdefault(owner, WaitQuery([], owner in backlogs)).objects.append(object_id)
            self._asked_tasks.add(task_of(object_id))
        for owner in other_owners:
            waits.setdefault(owner, WaitQuery([], owner in backlogs))
        self._asked_owners.update(waits)
        nodes = [node for node in snapshot.nodes.values() if node.node_id not in snapshot.silent]
        node_keys = {node_key_of(node.address) for node in nodes}
        owners = [
            each for each in waits if node_key_of(each) in node_keys and each not in snapshot.silent
        ]
        waits = {owner: waits[owner] for owner in owners[:_MOST_OWNERS_PER_ROUND]}
        self._query(nodes, StateQuery(StatePart.WAITS, waits=waits), self._ask_further_owners)

    def _query(self, nodes: list[NodeView], query: StateQuery, then: Callable[[], None]) -> None:
        note = partial(self._note_report, self._clock.now(), then)
        query_nodes(self._questions, self._clock, nodes, query, note)

    def _note_report(self, began: float, then: Callable[[], None], report: ClusterReport) -> None:
        self._snapshot.add_report(report)
        if report.silent_nodes or report.silent_processes():
            self._snapshot.waited_for_silent_s += self._clock.now() - began
        then()
