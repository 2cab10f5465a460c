"""Builds the machines that deal with submitted jobs, and passes news on to them."""

from collections.abc import Callable

from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.autoscaling import AutoscalerRelay
from shoal._core.control.groups.states import GroupTable
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.packages import PackageStore
from shoal._core.control.records import Records
from shoal._core.control.submissions.dispatcher import RunDispatcher
from shoal._core.control.submissions.files import FileStore
from shoal._core.control.submissions.job_events import JobEvents
from shoal._core.control.submissions.leases import CommandLeaseRequester
from shoal._core.control.submissions.lifecycle import JobLifecycle
from shoal._core.control.submissions.logs import SubmissionLogs
from shoal._core.control.submissions.pages import JobPages
from shoal._core.control.submissions.queue import SubmissionQueue
from shoal._core.control.submissions.reports import JobReporter
from shoal._core.control.submissions.supervisors import SupervisorTable
from shoal._core.control.submissions.table import SubmissionTable
from shoal._core.control.submissions.watchers import JobWatchers
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.machine import Clock, Outbox, Router
from shoal._core.protocol.questions import Questions
from shoal._core.scheduling.node_view import NodeView


class Submissions:
    """All the machines of submitted jobs, restored from `records`."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        records: Records,
        *,
        nodes: NodeTable,
        accounts: AccountTable,
        autoscaler: AutoscalerRelay,
        groups: GroupTable,
        packages: PackageStore,
        recorder: EventRecorder,
        files: FileStore,
        node_warning: Callable[[str], str],
        first_number: int,
    ) -> None:
        """`node_warning` takes a node's id, and says what is wrong with the node, if anything."""
        self._nodes = nodes
        self.table = table = SubmissionTable(clock, records)
        table.restore()
        logs = SubmissionLogs(records, table.array_of)
        self.supervisors = supervisors = SupervisorTable(outbox, records)
        self.leases = leases = CommandLeaseRequester(
            outbox, clock, questions, nodes, groups, supervisors, first_number
        )
        reporter = JobReporter(
            clock, nodes, accounts, autoscaler, table, leases, logs, node_warning
        )
        self._watchers = watchers = JobWatchers(outbox, clock, table, logs, reporter.report)
        events = JobEvents(recorder)
        self._lifecycle = lifecycle = JobLifecycle(
            outbox, clock, nodes, files, table, supervisors, leases, logs, watchers, events
        )
        self.dispatcher = RunDispatcher(outbox, clock, nodes, table, supervisors, leases, lifecycle)
        self._queue = SubmissionQueue(
            outbox, clock, records, packages, table, lifecycle, reporter, watchers, events
        )
        self._pages = JobPages(outbox, clock, table, reporter)
        self.dispatcher.restore()
        lifecycle.restore()

    def join(self, router: Router) -> None:
        router.add(self._queue, self._pages, self.dispatcher, self._lifecycle.folders)

    def packages_needed(self) -> set[str]:
        """The digests of the uploads of the jobs that have yet to end."""
        return set(self.table.needed_uploads)

    def skip_waits_for_retries(self) -> None:
        self._lifecycle.skip_waits_for_retries()

    def peer_lost(self, peer: str) -> None:
        self._watchers.peer_lost(peer)

    def node_died(self, node: NodeView) -> None:
        record = self._nodes.dead.get(node.node_id)
        self.leases.node_died(node)
        self.dispatcher.node_died(node, record)
        self._lifecycle.node_died(node.node_id, record)

    def check(self) -> None:
        self.table.check()
        self.supervisors.check()
        self.leases.check()
