"""What clients are told of submitted jobs: their statuses, and which wait for the scheduler."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator

from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.autoscaling import AutoscalerRelay
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.submissions import status_text
from shoal._core.control.submissions.leases import CommandLeaseRequester
from shoal._core.control.submissions.logs import SubmissionLogs
from shoal._core.control.submissions.new_nodes import NO_LAUNCH, describe_new_nodes
from shoal._core.control.submissions.requests import policy_of, request_of, whole_shape
from shoal._core.control.submissions.states import SubmissionState, SubmittedJob
from shoal._core.control.submissions.table import SubmissionTable
from shoal._core.ids import short_id
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    CommandRecord,
    SubmissionFilter,
    SubmissionReport,
    SubmissionSpec,
    SubmissionStatus,
)
from shoal._core.scheduling import phrases
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.start_estimate import WaitingRuns, estimate_start

_FURTHEST_ESTIMATED = 1000  # With more jobs ahead, an estimate would take too long.
_HELD_LISTED = 20
_EXPLAINED_IN_LIST = 20


class JobReporter:
    """Reads the table, and changes nothing."""

    def __init__(
        self,
        clock: Clock,
        nodes: NodeTable,
        accounts: AccountTable,
        autoscaler: AutoscalerRelay,
        table: SubmissionTable,
        leases: CommandLeaseRequester,
        logs: SubmissionLogs,
        node_warning: Callable[[str], str],
    ) -> None:
        self._clock = clock
        self._nodes = nodes
        self._accounts = accounts
        self._autoscaler = autoscaler
        self._table = table
        self._leases = leases
        self._logs = logs
        self._node_warning = node_warning

    def report(self, job: SubmittedJob) -> SubmissionReport:
        report = self.brief_report(job)
        if report.place is not None:
            self._explain_wait(job, report, estimates_start=True)
        return report

    def listing(self, jobs: Iterable[tuple[int, SubmittedJob]]) -> list[SubmissionReport]:
        """Reports on numbered jobs. Only the first few that wait say what they lack."""
        reports = []
        explained = 0
        for number, job in jobs:
            reports.append(report := self.brief_report(job, number))
            if report.place is not None and job.array is None and explained < _EXPLAINED_IN_LIST:
                explained += 1
                self._explain_wait(job, report, estimates_start=False)
        return reports

    def brief_report(self, job: SubmittedJob, number: int = 0) -> SubmissionReport:
        """It does not say what a queued job lacks, which takes longer to work out."""
        # A copy, because the job may end before the report is encoded and sent.
        progress = copy.copy(job.progress)
        report = SubmissionReport(
            job.spec, progress, job.status, "", number=number, index=job.index
        )
        report.log_bytes = self._logs.end_of(job.id)
        report.run_counts = _run_counts(job)
        files = status_text.describe_folders(job.spec, progress)
        if progress.outcome is not None:
            report.message = "\n".join([progress.outcome.message + _who_stopped(job), *files])
        elif not job.state.is_pending:
            remark = self._remark_on_running(job)
            usual = status_text.describe_runs(report.run_counts) if job.runs else "It is running."
            report.message = "\n".join([remark or usual, *files])
            report.notice = report.message if remark else "\n".join(files)
        elif job.whole.state is SubmissionState.HELD:
            report.message = report.notice = status_text.why_held(job.whole.progress.awaited)
        else:
            ahead = self._table.jobs_ahead_of(job)
            report.place = ahead + 1
            has_rivals = len(self._table.queued_accounts) > 1
            report.message = report.notice = status_text.place_in_queue(ahead, has_rivals)
            if (runs := job.whole.runs) is not None and not runs.startable_count:
                report.message = report.notice = status_text.why_throttled(len(runs.active))
        return report

    def matching(self, wanted: SubmissionFilter, start: int) -> Iterator[tuple[int, SubmittedJob]]:
        """The jobs from a position on, each with its own."""
        if wanted.array:
            jobs = self._runs_of(wanted, start)
        else:
            jobs = ((job.arrival, job) for job in self._table.all.values() if job.arrival >= start)
        for number, job in jobs:
            has_status = not wanted.statuses or job.status in wanted.statuses
            lacks_log = wanted.has_log and not self._logs.end_of(job.id)
            if has_status and not lacks_log and is_of_wanted_owner(job.spec, wanted):
                yield number, job

    def waiting_commands(self) -> list[CommandRecord]:
        """The jobs at the front of each line, one record for the rest of it, and some held jobs."""
        lines = self._leases.lines
        records = []
        for line in lines.all.values():
            front = line.front
            records += [self.command_record(job) for job in front]
            if rest := line.run_count - sum(lines.run_counts[job] for job in front):
                record = self.command_record(line.jobs[len(front)])
                record.run_count, record.job_count = rest, len(line.jobs) - len(front)
                records.append(record)
        held = self._table.held
        records += map(self.command_record, itertools.islice(held.values(), _HELD_LISTED))
        if len(held) > _HELD_LISTED:
            records[-1].job_count += len(held) - _HELD_LISTED
        return records + self._throttled_arrays()

    def _throttled_arrays(self) -> list[CommandRecord]:
        """They are in no line, since their waiting runs are held until earlier ones end."""
        records = []
        for job in self._table.queued:
            if job.runs is not None and not job.runs.startable_count:
                record = self.command_record(job)
                record.is_held = True
                record.message += f" {status_text.why_throttled(len(job.runs.active))}"
                records.append(record)
        return records

    def command_record(self, job: SubmittedJob) -> CommandRecord:
        is_held = job.whole.state is SubmissionState.HELD
        message = self.brief_report(job).message
        if job.state is SubmissionState.RUNNING and job.runs is None:
            nodes = [
                short_id(each) for each in job.progress.gang_node_ids or [job.progress.node_id]
            ]
            message += f" Its command is on node {phrases.listing(nodes)}."
        return CommandRecord(
            submission_id=job.id,
            status=job.status,
            message=message,
            is_held=is_held,
            job_policy=policy_of(job.whole.spec),
            request=request_of(job.spec, self._nodes),
            gang_size=job.spec.nodes,
            run_count=self._leases.lines.run_counts.get(job, 0),
            queues=self._leases.queues_of(job),
            group=self._leases.group_of(job),
        )

    def _runs_of(self, wanted: SubmissionFilter, start: int) -> Iterator[tuple[int, SubmittedJob]]:
        array = self._table.all.get(wanted.array)
        if array is None or array.runs is None:
            return
        wants_unrecorded = not wanted.statuses or _status_of_unrecorded(array) in wanted.statuses
        for number, index in itertools.islice(enumerate(array.runs.indexes()), start, None):
            if (wants_unrecorded and not wanted.has_log) or index in array.runs.by_index:
                yield number, self._table.run_of(array, index)

    def _remark_on_running(self, job: SubmittedJob) -> str:
        for node_id in job.progress.gang_node_ids or [job.progress.node_id]:
            if job.runs is None and (warning := self._node_warning(node_id)):
                return f"Its node, {short_id(node_id)}, is in trouble. {warning}"
        return status_text.how_running(job)

    def _explain_wait(
        self, job: SubmittedJob, report: SubmissionReport, estimates_start: bool
    ) -> None:
        views = [view for view in self._nodes.current_views() if not view.is_guest]
        records = [*self._nodes.alive.values(), *self._nodes.dead.values()]
        request = request_of(job.spec, self._nodes)
        runs = job.whole.runs
        job_policy = policy_of(job.whole.spec)
        quotas = self._accounts.quotas_of(job_policy)
        charge = whole_shape(job.spec, views)
        unfit = status_text.why_never(job.spec, request, views, records)
        new_nodes = describe_new_nodes(job.spec, request, views, self._autoscaler.status)
        if refusal := self._accounts.quota_refusal(job_policy, charge):
            text = refusal
        elif unfit and not new_nodes:
            text = unfit if self._autoscaler.status is None else f"{unfit} {NO_LAUNCH}"
        elif runs is not None and not runs.startable_count:
            text = status_text.why_throttled(len(runs.active))
        elif full := status_text.why_no_quota(charge, quotas, views):
            text = f"{full} {report.message}"
        elif unfit:
            text = f"{status_text.waits_for_nodes(job.spec)} {new_nodes}"
        elif lack := status_text.why_no_room(job.spec, request, views):
            text = f"{lack} {report.message} {new_nodes}".rstrip()
            if estimates_start and not quotas and not new_nodes:
                report.estimated_start = self._estimate_start(job, views)
        elif request.environment:
            text = "Its runtime environment is being set up."
        else:
            text = report.message
        if job.progress.retries_used:
            text = f"{status_text.why_requeued(job)} {text}"
        report.message = report.notice = text

    def _estimate_start(self, job: SubmittedJob, views: list[NodeView]) -> float | None:
        """None wherever more than the order and the time limits decides."""
        count = self._table.jobs_ahead_of(job)
        if count > _FURTHEST_ESTIMATED or job.array is not None or self._has_rivals(job):
            return None
        ahead = [self._waiting_runs(other) for other in self._table.queued[:count]]
        return estimate_start(self._waiting_runs(job), ahead, views, self._clock.date())

    def _has_rivals(self, job: SubmittedJob) -> bool:
        """Whether shares, and not arrival, may decide between it and another account's job."""
        queued, spec = self._table.queued, job.spec
        if len(self._table.queued_accounts) < 2:
            return False
        wanted = dict(request_of(spec, self._nodes).shape).keys()
        return len(queued) > _FURTHEST_ESTIMATED or any(
            other.spec.account != spec.account
            and (other.spec.priority or 0) == (spec.priority or 0)
            and not wanted.isdisjoint(dict(request_of(other.spec, self._nodes).shape))
            for other in queued
        )

    def _waiting_runs(self, job: SubmittedJob) -> WaitingRuns:
        count = job.runs.waiting_count if job.runs else 1
        return WaitingRuns(request_of(job.spec, self._nodes), count, job.spec.nodes or 1)


def is_of_wanted_owner(spec: SubmissionSpec, wanted: SubmissionFilter) -> bool:
    return wanted.user in ("", spec.user) and wanted.account in ("", spec.account)


def _status_of_unrecorded(array: SubmittedJob) -> SubmissionStatus:
    return SubmissionStatus.STOPPED if array.is_cut_short else SubmissionStatus.PENDING


def _run_counts(job: SubmittedJob) -> dict[SubmissionStatus, int]:
    runs = job.runs
    if runs is None:
        return {}
    counts = runs.ended.copy()
    counts[SubmissionStatus.PENDING] += len(runs.queued)
    counts[SubmissionStatus.RUNNING] += len(runs.active)
    counts[_status_of_unrecorded(job)] += runs.unrecorded_count
    return {status: counts[status] for status in SubmissionStatus if counts[status]}


def _who_stopped(job: SubmittedJob) -> str:
    user, owner = job.progress.stopped_by, job.spec.user
    return f" {user} stopped it, with --force." if owner and user not in ("", owner) else ""
