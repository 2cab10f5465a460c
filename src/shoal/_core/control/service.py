"""The control service's machines, wired together.

No machine knows of those that depend on it. When something happens that others must hear of, it
calls a method of `ControlService`, which tells them one after the other.
"""

import sys
from collections.abc import Callable

from shoal._core.control.accounts.manager import AccountManager
from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.accounts.usage import UsageRecorder
from shoal._core.control.actors.manager import ActorManager
from shoal._core.control.autoscaling import AutoscalerRelay
from shoal._core.control.debugging import DebuggingRelay
from shoal._core.control.events import EventStore
from shoal._core.control.garbage import GarbageCollections
from shoal._core.control.groups.manager import GroupManager
from shoal._core.control.head import HeadTracker
from shoal._core.control.history.interruptions import InterruptionRecorder
from shoal._core.control.history.store import TaskEventStore
from shoal._core.control.history.workers import WorkerHistory
from shoal._core.control.jobs import JobManager, JobShutdown
from shoal._core.control.key_value import KeyValueStore
from shoal._core.control.logs.store import LogStore
from shoal._core.control.metrics import MetricStore
from shoal._core.control.nodes.manager import NodeManager
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.packages import PackageStore
from shoal._core.control.quotas import QuotaManager
from shoal._core.control.records import Records, SavedCluster
from shoal._core.control.settings import ControlSettings
from shoal._core.control.state_queries import StateQueryRelay
from shoal._core.control.submissions.files import FileStore, MemoryFileStore
from shoal._core.control.submissions.wiring import Submissions
from shoal._core.events.recorder import EventSink, Subjects, discard
from shoal._core.protocol.addresses import node_key_from_id, node_key_of
from shoal._core.protocol.machine import Clock, Outbox, Router
from shoal._core.protocol.messages import (
    AskDurability,
    GetClusterId,
    GetHistoryGaps,
    HistoryGaps,
    LeaseGranted,
    LeaseRefused,
    RegisterNode,
    WorkerExited,
    WorkerRecord,
)
from shoal._core.protocol.questions import Questions
from shoal._core.scheduling.node_view import NodeView

_NUMBERS_PER_INCARNATION = 2**40


class ControlService:
    """All the machines of the control service, restored from `records`."""

    def __init__(
        self,
        cluster: SavedCluster,
        settings: ControlSettings,
        records: Records,
        outbox: Outbox,
        clock: Clock,
        fence: Callable[[str], None],
        job_files: FileStore | None = None,
        has_link_to: Callable[[str], bool] = lambda ip: True,
        free_bytes: Callable[[], int] = lambda: sys.maxsize,
        log_event: EventSink = discard,
    ) -> None:
        """`fence` cuts a dead node off, by its key. For `has_link_to`, see `HeartbeatMonitor`.

        `free_bytes` tells what the disk of the records can spare.
        """
        # Each start counts from a new number, so that late answers to an earlier one match nothing.
        first_number = cluster.incarnation * _NUMBERS_PER_INCARNATION
        self._cluster_id = cluster.cluster_id
        self._is_durable = settings.is_durable
        self._outbox = outbox
        self.questions = questions = Questions(outbox, first_number)
        self.events = EventStore(
            settings.head_id, outbox, clock, records, log_event, self._subjects_of_job
        )
        recorder = self.events.recorder
        self.head = HeadTracker(cluster, settings, clock, records, recorder)
        self.head.started()
        self.autoscaler = AutoscalerRelay(outbox, records)
        self.nodes = nodes = NodeTable(settings.head_id, self.head.earlier, clock, records)
        self.jobs = JobManager(outbox, clock, nodes, records)
        self.workers = WorkerHistory(outbox, nodes, records)
        self.logs = LogStore(outbox, clock, nodes, records, free_bytes, first_number)
        self.node_manager = NodeManager(
            settings, nodes, outbox, clock, questions, fence, has_link_to, recorder, events=self
        )
        self.actors = ActorManager(outbox, clock, nodes, questions, records, recorder, first_number)
        self.accounts = accounts = AccountTable(clock, nodes, records)
        self.account_manager = AccountManager(
            accounts,
            outbox,
            clock,
            nodes,
            questions,
            recorder,
            account_changed=self._account_changed,
        )
        self.usage = UsageRecorder(
            outbox,
            clock,
            nodes,
            questions,
            records,
            accounts.past_use,
            past_use_changed=self.account_manager.past_use_changed,
        )
        self.quotas = QuotaManager(
            outbox, clock, nodes, accounts, group_granted=self._group_quota_granted
        )
        self.groups = GroupManager(
            outbox,
            clock,
            nodes,
            accounts,
            self.quotas,
            records,
            recorder,
            update_view=self.node_manager.update_view,
            demand_changed=self.demand_changed,
        )
        self.job_shutdown = JobShutdown(outbox, clock, nodes, self.actors, questions)
        self.packages = PackageStore(outbox, records)
        self.key_values = KeyValueStore(outbox, records)
        self.submissions = Submissions(
            outbox,
            clock,
            questions,
            records,
            nodes=nodes,
            accounts=accounts,
            autoscaler=self.autoscaler,
            groups=self.groups.table,
            packages=self.packages,
            recorder=self.events.job_recorder,
            files=job_files or MemoryFileStore(),
            node_warning=self.node_manager.warning_about,
            # Agents take jobs' and actors' queues for those of one holder, so the numbers differ.
            first_number=first_number + _NUMBERS_PER_INCARNATION // 2,
        )
        self.task_events = TaskEventStore(
            outbox,
            clock,
            questions,
            records,
            first_number,
            is_restart=cluster.incarnation > 1,
            failures_added=InterruptionRecorder(recorder, nodes).record,
        )
        self.metrics = MetricStore(outbox)
        self.garbage = GarbageCollections(outbox, clock, nodes)
        self.debugging = DebuggingRelay(outbox, clock, nodes, questions)
        self.state_queries = StateQueryRelay(outbox, clock, nodes, questions)

    def join(self, router: Router) -> None:
        """Has each message go to the machine that handles it."""
        router.add(
            self.questions,
            self,
            self.node_manager,
            self.node_manager.reachability,
            self.actors,
            self.account_manager,
            self.usage,
            self.quotas,
            self.groups,
            self.groups.placer,
            self.autoscaler,
            self.jobs,
            self.job_shutdown,
            self.packages,
            self.key_values,
            self.task_events,
            self.workers,
            self.logs,
            self.metrics,
            self.state_queries,
            self.debugging,
            self.garbage,
            self.events,
        )
        self.submissions.join(router)

    def on_get_cluster_id(self, peer: str, message: GetClusterId) -> None:
        self._outbox[peer].append(message.answer(self._cluster_id))

    def on_ask_durability(self, peer: str, message: AskDurability) -> None:
        self._outbox[peer].append(message.answer(self._is_durable))

    def on_get_history_gaps(self, peer: str, message: GetHistoryGaps) -> None:
        gaps = HistoryGaps(
            unlisted_attempts=self.task_events.unlisted(),
            unlisted_at_restart=self.task_events.unlisted_at_restart,
            forgotten_actors=self.actors.dead.forgotten,
            forgotten_programs=self.jobs.forgotten,
            restarted_at=self.task_events.restarted_at,
            counted_since=self.task_events.counted_since,
        )
        self._outbox[peer].append(message.answer(gaps))

    # The service holds leases for actors and for submitted jobs. Each ignores those of the other.

    def on_lease_granted(self, peer: str, message: LeaseGranted) -> None:
        if message.assignment.request.is_command:
            self.submissions.dispatcher.lease_granted(peer, message)
        else:
            self.actors.lease_granted(peer, message)

    def on_lease_refused(self, peer: str, message: LeaseRefused) -> None:
        self.actors.lease_refused(message)
        self.submissions.dispatcher.lease_refused(message)

    def on_worker_exited(self, peer: str, message: WorkerExited) -> None:
        self.actors.worker_exited(message)
        self.submissions.dispatcher.worker_exited(message)

    def on_peer_lost(self, peer: str) -> None:
        """A process has died."""
        # Nodes first: if it was an agent, the others must not send anything more to its node.
        self.node_manager.peer_lost(peer)
        # Actors before groups: an actor in its owner's group is told to exit gracefully before its
        # agent hears that the group is removed.
        self.actors.peer_lost(peer)
        self.groups.peer_lost(peer)
        self.autoscaler.peer_lost(peer)
        self.jobs.peer_lost(peer)
        self.submissions.peer_lost(peer)
        self.packages.peer_lost(peer, self.submissions.packages_needed)
        self.metrics.peer_lost(peer)
        self.task_events.peer_lost(peer)

    # These seven are the `NodeEvents`.

    def node_joining(self, agent: str) -> None:
        self.account_manager.node_joining(agent)
        self.logs.node_joining(agent)

    def node_died(self, node: NodeView) -> None:
        self.demand_changed()
        self.usage.node_died(node)
        silent_s = self.node_manager.heartbeats.longest_silence_s(node_key_of(node.address))
        self.logs.node_died(node, silent_s)
        self.actors.node_died(node)
        # Quotas before groups: what the node held is free again when groups are next placed.
        self.quotas.node_died(node)
        self.groups.node_died(node)
        self.submissions.node_died(node)

    def heartbeat_heard(self, agent: str, workers: list[WorkerRecord]) -> None:
        self.workers.add(agent, workers)
        if self._is_durable and node_key_of(agent) == node_key_from_id(self.nodes.head_id):
            self.logs.head_heard(agent)

    def head_stopped(self) -> None:
        self.head.stopped()

    def node_returned(self, registration: RegisterNode) -> None:
        self.actors.node_returned(registration)
        self.groups.node_returned(registration)
        self.submissions.dispatcher.node_returned(registration)

    def capacity_grew(self) -> None:
        self.actors.capacity_grew()
        self.groups.placer.try_again()
        self.submissions.leases.nodes_changed()

    def demand_changed(self) -> None:
        self.autoscaler.wake()

    def _subjects_of_job(self, job_id: str) -> Subjects:
        return self.jobs.subjects_of(job_id)

    def _account_changed(self, account: str) -> None:
        self.groups.account_changed(account)
        self.quotas.settle_soon()
        self.demand_changed()

    def _group_quota_granted(self) -> None:
        self.groups.placer.try_again()

    def check(self) -> None:
        """Asserts the invariants of the machines."""
        self.nodes.check()
        self.actors.check()
        self.groups.table.check()
        self.submissions.check()
        self.logs.check()
        self.events.check()
        self.task_events.check()
