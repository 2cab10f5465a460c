"""Gives runs to supervisors, and takes their reports and the news of their leases."""

from msgspec.structs import replace

from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.submissions.leases import CommandLeaseRequester
from shoal._core.control.submissions.lifecycle import JobLifecycle
from shoal._core.control.submissions.outcomes import (
    node_lost,
    not_started,
    supervisor_died,
    with_doubt,
)
from shoal._core.control.submissions.states import SubmissionState
from shoal._core.control.submissions.supervisors import LeasedSupervisor, RunStage, SupervisorTable
from shoal._core.control.submissions.table import SubmissionTable
from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    LeaseGranted,
    LeaseRefused,
    NodeRecord,
    RegisterNode,
    RunAssignment,
    SubmissionOutcome,
    Supervise,
    SupervisorReport,
    SupervisorState,
    TasksRecalled,
    WorkerExited,
)
from shoal._core.scheduling.node_view import NodeView

# Of two equal jobs that get their leases together, the later may have its worker ready first. It
# then waits for the other, so that they begin in order, but for no longer than this. If the other
# turns out to have no lease, it gives its own up.
_WAIT_FOR_EQUALS_S = 1.0


class RunDispatcher:
    """Handles the messages of supervisors, and those of agents about their leases."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        table: SubmissionTable,
        supervisors: SupervisorTable,
        leases: CommandLeaseRequester,
        lifecycle: JobLifecycle,
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._table = table
        self._supervisors = supervisors
        self._leases = leases
        self._lifecycle = lifecycle
        self._early: dict[LeasedSupervisor, None] = {}  # Those that wait for their equals.

    def restore(self) -> None:
        for worker, saved in self._supervisors.saved().items():
            job = self._table.find(saved.submission_id)
            assert job is not None
            rank, now = saved.runs[0].rank, self._clock.now()
            supervisor = LeasedSupervisor(job, worker, saved.agent, saved.lease, rank, now)
            supervisor.serial = saved.serial
            supervisor.has_begun_first_run = len(saved.runs) == 1  # Unless it asks for it again.
            self._supervisors.add(supervisor)
            for assignment in saved.runs:
                self._supervisors.give(supervisor, assignment)

    # From agents

    def lease_granted(self, agent: str, grant: LeaseGranted) -> None:
        if (agent, grant.lease) in self._supervisors.by_lease or not self._nodes.is_alive(agent):
            return
        queue = self._leases.note_granted(grant)
        if queue is None:
            self._supervisors.kill(agent, grant.lease)
            return
        job, now = queue.job, self._clock.now()
        idle_ranks = [each.rank for each in self._supervisors.idle_of(job)]
        if idle_ranks.count(queue.rank) >= self._lifecycle.startable_count(job):
            self._supervisors.kill(agent, grant.lease)
        else:
            supervisor = LeasedSupervisor(job, grant.worker, agent, grant.lease, queue.rank, now)
            self._supervisors.add(supervisor)
            spec = replace(job.spec, submission_id=job.whole.id, key=job.key)
            order = Supervise(grant.lease, grant.ticket, grant.assignment, spec)
            self._outbox[grant.worker].append(order)
        self._lifecycle.update_demand(job)

    def lease_refused(self, refusal: LeaseRefused) -> None:
        queue = self._leases.by_number.get(refusal.queue)
        if queue is None:
            return
        if not refusal.error:
            self._leases.ask_again(queue.job)
        elif self._lifecycle.startable_count(queue.job):
            self._lifecycle.fail_to_start(queue.job, not_started(refusal.error))

    def on_tasks_recalled(self, peer: str, message: TasksRecalled) -> None:
        """A supervisor that has claimed a ticket finds out by itself, and reports it."""
        supervisor = self._supervisors.by_lease.get((peer, message.lease))
        if supervisor is None:
            return
        supervisor.final_ticket = message.begun
        if not message.begun:
            self._supervisors.remove(supervisor)
            self._leases.ask_again(supervisor.job)

    def worker_exited(self, message: WorkerExited) -> None:
        if supervisor := self._supervisors.by_worker.get(message.worker):
            self._lose(supervisor, supervisor_died(message))

    def node_died(self, node: NodeView, record: NodeRecord | None) -> None:
        for supervisor in list(self._supervisors.by_worker.values()):
            if supervisor.agent == node.address and self._is_leased(supervisor):
                self._lose(supervisor, node_lost(node.node_id, record))

    def node_returned(self, registration: RegisterNode) -> None:
        agent = registration.view.address
        for lease in registration.command_leases:
            if (agent, lease) not in self._supervisors.by_lease:
                self._supervisors.kill(agent, lease)

    # From supervisors

    def on_supervisor_report(self, peer: str, report: SupervisorReport) -> None:
        supervisor = self._supervisors.by_worker.get(peer)
        if supervisor is None or supervisor.lease != report.lease:
            self._outbox[peer].append(report.answer(None))
            return
        if report.serial < supervisor.serial:
            return
        supervisor.heard_at = self._clock.now()
        has_news = report.serial > supervisor.serial
        supervisor.serial = report.serial
        supervisor.ticket = report.ticket
        supervisor.has_begun_first_run = report.state is SupervisorState.BUSY
        if has_news:
            self._take_news(supervisor, report)
        if peer not in self._supervisors.by_worker:  # Its job has ended, or is placed anew.
            self._outbox[peer].append(report.answer(None))
        elif supervisor.runs:
            if has_news and (report.output or report.ended or report.returned):
                self._supervisors.save(supervisor)
            self._answer(supervisor, report)
        elif report.state is not SupervisorState.WANTS_RUNS:
            self._release(supervisor, report)
        elif supervisor.rank is not None:
            self._gather_gang(supervisor, report)
        elif self._leases.lines.is_behind_equal(supervisor.job):
            supervisor.open_report = report
            self._early[supervisor] = None
            self._clock.after(_WAIT_FOR_EQUALS_S, self._stop_waiting, supervisor)
        else:
            self._give_runs(supervisor, report)
            self._begin_early_ones()

    def _take_news(self, supervisor: LeasedSupervisor, report: SupervisorReport) -> None:
        for output in report.output:
            self._lifecycle.printed(supervisor.run_at(output.index), output)
        for ended in report.ended:
            run = self._supervisors.take(supervisor, ended.index)
            if run is not supervisor.job:  # It may have waited behind others of its batch.
                run.progress.began_at = self._clock.date() - ended.began_ago_s
            self._lifecycle.command_ended(run, supervisor.rank, ended.outcome, ended.ended_ago_s)
        for index in report.returned:
            self._lifecycle.take_back(self._supervisors.take(supervisor, index), supervisor.rank)

    def _begin_early_ones(self) -> None:
        for supervisor in sorted(self._early, key=lambda each: each.job.rank):
            if not self._leases.lines.is_behind_equal(supervisor.job):
                self._end_early_wait(supervisor)

    def _stop_waiting(self, supervisor: LeasedSupervisor) -> None:
        if supervisor not in self._early:
            return
        is_behind = self._leases.lines.is_behind_equal(supervisor.job)
        if is_behind and self._is_leased(supervisor) and self._leases.give_way(supervisor):
            del self._early[supervisor]
        else:
            self._end_early_wait(supervisor)
            self._begin_early_ones()

    def _end_early_wait(self, supervisor: LeasedSupervisor) -> None:
        del self._early[supervisor]
        report = supervisor.open_report
        if self._is_leased(supervisor) and report is not None:
            self._give_runs(supervisor, report)

    def _give_runs(self, supervisor: LeasedSupervisor, report: SupervisorReport) -> None:
        job = supervisor.job
        supervisor.open_report = None
        count = self._batch_size(supervisor, report.most_runs)
        if not count:
            self._release(supervisor, report)
            return
        node = self._node_of(supervisor)
        for run in self._lifecycle.begin(job, count, [node]):
            self._supervisors.give(supervisor, RunAssignment(run.index, run.progress.attempts - 1))
        self._supervisors.save(supervisor)
        self._answer(supervisor, report)

    def _batch_size(self, supervisor: LeasedSupervisor, most_runs: int) -> int:
        spec, startable = supervisor.job.spec, self._lifecycle.startable_count(supervisor.job)
        if spec.time_limit_s is not None:  # The agent counts on the lease's ending within that.
            return 0 if supervisor.has_had_runs else min(1, startable)
        if spec.array is None or spec.array.throttle:
            return min(1, startable)
        fair_part = startable // (2 * self._supervisors.count_of(supervisor.job))
        return min(max(1, fair_part), most_runs, startable)

    def _gather_gang(self, supervisor: LeasedSupervisor, report: SupervisorReport) -> None:
        """No rank begins before all can."""
        job = supervisor.job
        if job.state is not SubmissionState.QUEUED:
            self._release(supervisor, report)
            return
        supervisor.open_report = report
        members = sorted(self._supervisors.leased_for(job), key=lambda each: each.rank or 0)
        reports = [each.open_report for each in members if each.open_report]
        if len(reports) < job.spec.nodes:
            return
        nodes = [self._node_of(member) for member in members]
        self._lifecycle.begin(job, 1, nodes)
        peers, attempt = [node.info.ip for node in nodes], job.progress.attempts - 1
        for member, its_report in zip(members, reports, strict=True):
            member.open_report = None
            member.heard_at = self._clock.now()
            assignment = RunAssignment(job.index, attempt, member.rank, peers, reports[0].port)
            self._supervisors.give(member, assignment)
            self._supervisors.save(member)
            self._answer(member, its_report)

    def _answer(self, supervisor: LeasedSupervisor, report: SupervisorReport) -> None:
        wants_runs = report.state is SupervisorState.WANTS_RUNS
        runs = list(supervisor.runs.values()) if wants_runs else []
        self._outbox[supervisor.worker].append(report.answer(runs))
        for assignment in runs:  # An answer that is sent again may have been overtaken by a stop.
            run = supervisor.run_at(assignment.index)
            if run.is_cut_short:
                self._supervisors.stop(run)

    def _release(self, supervisor: LeasedSupervisor, report: SupervisorReport) -> None:
        job = supervisor.job
        self._outbox[supervisor.worker].append(report.answer([]))
        has_more = job.runs is not None and job.runs.waiting_count and not job.is_cut_short
        if has_more and report.is_reusable:
            self._supervisors.give_back(supervisor, report.ticket)
        else:
            self._supervisors.dismiss(supervisor)
        self._lifecycle.update_demand(job)

    def _lose(self, supervisor: LeasedSupervisor, outcome: SubmissionOutcome) -> None:
        runs = [self._supervisors.take(supervisor, index) for index in list(supervisor.runs)]
        self._supervisors.remove(supervisor)
        for position, run in enumerate(runs):
            stage = supervisor.stage_of(position)
            if stage is RunStage.NOT_BEGUN:
                self._lifecycle.take_back(run, supervisor.rank)
            else:
                loss = with_doubt(outcome, stage)
                self._lifecycle.command_lost(run, supervisor.rank, loss, supervisor.heard_at)
        self._lifecycle.update_demand(supervisor.job)

    def _is_leased(self, supervisor: LeasedSupervisor) -> bool:
        return self._supervisors.by_worker.get(supervisor.worker) is supervisor

    def _node_of(self, supervisor: LeasedSupervisor) -> NodeRecord:
        return self._nodes.by_key[node_key_of(supervisor.agent)]
