"""What follows from each event in a job's life: for the job, its array and those that wait for it.

An *attempt* is over when no supervisor has the job any more. If the job was lost with a node and
has retries left it is then queued again, and otherwise it ends.
"""

import itertools
from collections import deque

from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.submissions import outcomes
from shoal._core.control.submissions.files import FileStore
from shoal._core.control.submissions.folders import SubmissionFolders
from shoal._core.control.submissions.job_events import JobEvents
from shoal._core.control.submissions.leases import CommandLeaseRequester
from shoal._core.control.submissions.lines import FRONT_SIZE
from shoal._core.control.submissions.logs import SubmissionLogs
from shoal._core.control.submissions.requests import shares_supervisors
from shoal._core.control.submissions.states import SubmissionState, SubmittedJob
from shoal._core.control.submissions.status_text import describe_losses
from shoal._core.control.submissions.supervisors import SupervisorTable
from shoal._core.control.submissions.table import SubmissionTable
from shoal._core.control.submissions.watchers import JobWatchers
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    PAUSE_UNHEARD_AFTER_S,
    NodeRecord,
    RunOutput,
    SubmissionOutcome,
    SubmissionSpec,
    SubmissionStatus,
)

ENDED_KEPT = 10_000
ENDED_RUNS_KEPT = 300_000

_RETRY_AFTER_SILENCE_S = PAUSE_UNHEARD_AFTER_S + 2.0
_STOP_TIMEOUT_S = 30.0


class JobLifecycle:
    """Takes jobs from their submission to their end."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        files: FileStore,
        table: SubmissionTable,
        supervisors: SupervisorTable,
        leases: CommandLeaseRequester,
        logs: SubmissionLogs,
        watchers: JobWatchers,
        events: JobEvents,
    ) -> None:
        self.folders = SubmissionFolders(outbox, clock, files, nodes, self._on_folders_changed)
        self._clock = clock
        self._nodes = nodes
        self._table = table
        self._supervisors = supervisors
        self._leases = leases
        self._logs = logs
        self._watchers = watchers
        self._events = events
        self._dependents: dict[str, list[SubmittedJob]] = {}  # By the id that they wait for.
        self._newly_ended: deque[SubmittedJob] = deque()  # Their dependents have yet to hear.
        self._retry_at: dict[SubmittedJob, float] = {}  # By then, what was lost is sure to pause.
        self._unsupervised: list[SubmittedJob] = []  # Begun by a version without such records.
        self._trim_soon = Debounce(clock, self._forget_oldest)

    def restore(self) -> None:
        jobs = list(self._table.with_runs())
        self._leases.restore([job for job in jobs if self._supervisors.running(job)])
        for job in jobs:
            self.folders.add(job)
            self._await_others(job)
            if job.state is SubmissionState.ABORTING:
                self._retry_at[job] = self._clock.now() + _RETRY_AFTER_SILENCE_S
        for job in jobs:
            if job.state is SubmissionState.SAVING_FILES:
                self.folders.collect(job)
            elif job.state in (SubmissionState.STOPPING, SubmissionState.ABORTING):
                self._wind_down(job)
            elif job.state is SubmissionState.RUNNING and not job.runs:
                if not self._supervisors.running(job):
                    self._unsupervised.append(job)
            elif job.array is None:
                self.update_demand(job)

    def skip_waits_for_retries(self) -> None:
        """For a copy that is only read: a lost job does not run, and will be queued again."""
        for job in list(self._retry_at):
            failure = job.progress.failure
            if failure is not None and outcomes.is_fault_of_node(failure) and job.runs is None:
                del self._retry_at[job]
                self._finish_if_over(job)

    # What users do

    def submit(self, spec: SubmissionSpec, awaited: list[SubmittedJob]) -> None:
        """`awaited` has the jobs that it comes after."""
        job = self._table.submit(spec, _yet_to_succeed(awaited))
        self._events.submitted(job)
        self.folders.add(job)
        self._enqueue(job, awaited)

    def rerun(self, job: SubmittedJob, awaited: list[SubmittedJob]) -> int:
        """Returns how many runs are queued. The array of a single run need not have ended."""
        whole = job.whole
        has_ended = whole.state is SubmissionState.ENDED
        if has_ended:
            self._reopen(whole, _yet_to_succeed(awaited))
        if job.runs is not None:
            for index in sorted(job.runs.by_index):
                if (run := job.runs.by_index[index]).status is not SubmissionStatus.SUCCEEDED:
                    self._reopen(run, [])
        elif job is not whole:
            self._reopen(job, [])
        count = job.runs.waiting_count if job.runs else 1
        if has_ended:
            self._enqueue(whole, awaited)
        else:
            self.update_demand(whole)
        return count

    def stop(self, job: SubmittedJob, user: str) -> None:
        if not job.state.is_over and not job.progress.is_stopping:
            self._table.record(job)
            self._table.begin_stopping(job, user)
            self._wind_down(job)

    def stop_waiting_runs(self, array: SubmittedJob, user: str) -> None:
        """All at once, so that they need no records. Those that have begun may finish."""
        if not array.is_cut_short:
            array.progress.stopped_by = user
            self._table.abort(array, outcomes.waiting_runs_stopped())
            self._wind_down(array)

    def forget(self, job: SubmittedJob) -> None:
        for each in job, *(job.runs.by_index.values() if job.runs else ()):
            self.folders.forget(each)
            self._logs.erase(each.id)
        self._table.forget(job)

    # What waits for a lease

    def startable_count(self, job: SubmittedJob) -> int:
        """How many runs could begin under leases of this job."""
        if job.whole.is_cut_short or job.whole.state is SubmissionState.HELD:
            return 0
        if job.runs is not None:
            return job.runs.startable_count if shares_supervisors(job) else 0
        if job.state is not SubmissionState.QUEUED:
            return 0
        runs = job.whole.runs
        return 1 if runs is None or runs.startable_count else 0

    def update_demand(self, job: SubmittedJob) -> None:
        array = job.whole
        if array.runs is None or shares_supervisors(array):
            self._leases.update(array, self.startable_count(array))
            return
        if job is not array and not job.state.is_pending:
            self._leases.update(job, 0)
        if not array.is_cut_short and array.state is not SubmissionState.HELD:
            count = min(array.runs.startable_count, FRONT_SIZE)
            for run in self._next_runs(array, count):
                self.folders.add(run)
                self._leases.update(run, 1)

    def _next_runs(self, array: SubmittedJob, count: int) -> list[SubmittedJob]:
        assert array.runs is not None
        while len(array.runs.queued) < count:
            self._table.add_next_run(array)
        return list(itertools.islice(array.runs.queued.values(), count))

    # What supervisors do

    def begin(self, job: SubmittedJob, count: int, nodes: list[NodeRecord]) -> list[SubmittedJob]:
        """Begins so many runs under a lease of this job, and returns them."""
        runs = self._next_runs(job, count) if job.runs else [job]
        if job.whole.state is SubmissionState.QUEUED and job.whole.runs:
            self._begin(job.whole, nodes)
        for run in runs:
            self._begin(run, nodes)
        self.update_demand(job)
        return runs

    def printed(self, run: SubmittedJob, output: RunOutput) -> None:
        self._logs.write(run.id, output.data, output.dropped)
        self._watchers.wake(run)

    def command_ended(
        self, run: SubmittedJob, rank: int | None, outcome: SubmissionOutcome, ago_s: float = 0.0
    ) -> None:
        """The command has ended on one node. If it has failed, so has the rest of its gang."""
        failure = run.progress.failure
        # The other ranks often fail on their broken connections before the node is known as lost.
        is_cause = failure is None or (
            outcomes.is_fault_of_node(outcome) and not outcomes.is_fault_of_node(failure)
        )
        if outcome.status is not SubmissionStatus.SUCCEEDED and is_cause:
            self._table.abort(run, outcomes.of_rank(outcome, rank))
            self._stop_supervisors(run)
        self._finish_if_over(run, outcome, ago_s)

    def command_lost(
        self, run: SubmittedJob, rank: int | None, outcome: SubmissionOutcome, heard_at: float
    ) -> None:
        """Its supervisor, last heard from at that time, has died or is on a node that is lost."""
        if run.progress.is_stopping:
            outcome = outcomes.stopped_by_force()
        elif outcome.is_node_lost and run.spec.retries:
            retry_at = heard_at + _RETRY_AFTER_SILENCE_S
            self._retry_at[run] = max(retry_at, self._retry_at.get(run, retry_at))
        self.command_ended(run, rank, outcome)

    def take_back(self, run: SubmittedJob, rank: int | None) -> None:
        """A supervisor has given the run back without beginning it."""
        if run.is_cut_short:
            self._finish_if_over(run)
        elif rank is not None:
            self.command_ended(run, rank, outcomes.drained_before_beginning())
        else:
            self._table.take_back(run)
            self._requeue(run)

    def fail_to_start(self, job: SubmittedJob, failure: SubmissionOutcome) -> None:
        """No supervisor can be had for the job, nor then for the other runs of its array."""
        for each in dict.fromkeys([job.whole, job]):
            self._table.abort(each, failure)
        self._wind_down(job)
        self._wind_down(job.whole)

    def node_died(self, node_id: str, record: NodeRecord | None) -> None:
        for job in self._unsupervised:
            if job.state is SubmissionState.RUNNING and job.progress.node_id == node_id:
                self.command_ended(job, None, outcomes.node_lost(node_id, record))
        self.folders.write_off_dead_nodes()

    # Beginning

    def _enqueue(self, job: SubmittedJob, awaited: list[SubmittedJob]) -> None:
        for other in awaited:
            if other.status in (SubmissionStatus.FAILED, SubmissionStatus.STOPPED):
                self._cancel(job, other.id, other.status)
                return
        self._await_others(job)
        self.update_demand(job)

    def _await_others(self, job: SubmittedJob) -> None:
        for name in job.progress.awaited if job.state is SubmissionState.HELD else ():
            self._dependents.setdefault(name, []).append(job)

    def _begin(self, job: SubmittedJob, nodes: list[NodeRecord]) -> None:
        self._table.begin(job, nodes)
        self.folders.begin(job)

    def _reopen(self, job: SubmittedJob, awaited: list[str]) -> None:
        self._table.rerun(job, awaited)
        if self._logs.end_of(job.id):
            self._logs.write_line(job.id, "[It is run again.]")

    def _requeue(self, run: SubmittedJob) -> None:
        if run.array is not None and run.array.is_cut_short:
            self._end_command(run, outcomes.never_began(run.array))
        else:
            self.update_demand(run)

    # Ending

    def _cancel(self, job: SubmittedJob, awaited: str, status: SubmissionStatus) -> None:
        self._table.abort(job, outcomes.cancelled(awaited, status))
        self._wind_down(job)

    def _wind_down(self, job: SubmittedJob) -> None:
        """For a job that is stopping or aborting. An array that aborts lets its runs finish."""
        if job.runs is not None:
            for run in list(job.runs.queued.values()):
                self._end_command(run, outcomes.never_began(job))
            for run in list(job.runs.active.values()) if job.progress.is_stopping else ():
                self.stop(run, job.progress.stopped_by)
            # Its runs that have no record have ended with this.
            for name in [name for name in self._dependents if name.startswith(job.id)]:
                other = self._table.find(name)
                if other is not None and other.state is SubmissionState.ENDED:
                    self._tell_dependents(other)
        self.update_demand(job)
        self._stop_supervisors(job)
        self._finish_if_over(job)

    def _stop_supervisors(self, run: SubmittedJob) -> None:
        if self._supervisors.running(run):
            self._supervisors.stop(run)
            self._clock.after(_STOP_TIMEOUT_S, self._kill_supervisors, run, run.progress.attempts)

    def _kill_supervisors(self, run: SubmittedJob, attempts: int) -> None:
        """The run ends when their agents report their ends, or when their nodes are lost."""
        if run.progress.attempts == attempts:
            for supervisor in self._supervisors.running(run):
                self._supervisors.kill(supervisor.agent, supervisor.lease)

    def _finish_if_over(
        self, job: SubmittedJob, last: SubmissionOutcome | None = None, ago_s: float = 0.0
    ) -> None:
        """`last` is how its command has just ended on one node, if it has."""
        progress = job.progress
        if job.state.is_over or self._supervisors.running(job):
            return
        failure = progress.failure
        if job.runs is not None:
            has_more = job.runs.unrecorded_count and not job.is_cut_short
            if not (job.runs.active or job.runs.queued or has_more):
                self._end_command(job, outcomes.of_array(job.runs, progress))
        elif failure is None or not outcomes.is_fault_of_node(failure):
            self._end_command(job, failure or last or outcomes.stopped(job), ago_s)
        elif progress.is_stopping:
            self._end_command(job, outcomes.stopped(job))
        elif progress.retries_used < job.spec.retries:
            self._leases.release(job)
            self._retry_when_safe(job)
        else:
            self._end_command(job, outcomes.without_retries(failure, job.spec.retries))

    def _retry_when_safe(self, job: SubmittedJob) -> None:
        failure = job.progress.failure
        if job.state is not SubmissionState.ABORTING or self._supervisors.running(job):
            return
        if (wait_s := self._retry_at.get(job, 0.0) - self._clock.now()) > 0:
            self._clock.after(wait_s, self._retry_when_safe, job)
            return
        assert failure is not None
        self._retry_at.pop(job, None)
        self._table.retry(job)
        count = f"{job.progress.retries_used} of {job.spec.retries}"
        self._logs.write_line(job.id, f"[{failure.message} It is queued for retry {count}.]")
        self._events.retried(job, failure.message, count)
        self._watchers.wake(job)
        self._requeue(job)

    def _end_command(
        self, job: SubmittedJob, outcome: SubmissionOutcome, ago_s: float = 0.0
    ) -> None:
        """The job's command has ended for good, or will never begin."""
        self._retry_at.pop(job, None)
        self._leases.release(job)
        self.folders.collect(job)
        if self.folders.is_awaited(job):
            self._table.await_files(job, outcome)
            self.update_demand(job)
        else:
            self._end(job, outcome, ago_s)

    def _on_folders_changed(self, job: SubmittedJob) -> None:
        self._table.save(job)
        outcome = job.progress.pending_outcome
        if outcome is not None and not self.folders.is_awaited(job):
            self._end(job, outcome)

    def _end(self, job: SubmittedJob, outcome: SubmissionOutcome, ago_s: float = 0.0) -> None:
        if outcome.is_node_lost and job.runs is not None:  # Other runs may have gone on for long.
            ends = [run.progress.ended_at or 0.0 for run in job.runs.by_index.values()]
            ago_s = 0.0 if job.runs.unrecorded_count else self._clock.date() - max(ends)
        elif outcome.is_node_lost and (node := self._nodes.dead.get(job.progress.node_id)):
            # A head that went down is found dead only when the next one starts.
            ago_s = self._clock.date() - max(node.ended_at, job.progress.began_at or 0.0)
        self._table.end(job, outcome, ago_s)
        self._events.ended(job)
        if job.progress.folders:
            for line in describe_losses(job.progress.folders):
                self._logs.write_line(job.id, f"[{line}]")
        self.update_demand(job)
        self._watchers.wake(job)
        self._tell_dependents(job)
        if job.array is None:
            self._trim_soon()
        else:
            self._finish_if_over(job.array)

    def _tell_dependents(self, ended: SubmittedJob) -> None:
        """Without recursion, since a failure may cancel a chain of any length."""
        if ended.id not in self._dependents:
            return
        self._newly_ended.append(ended)
        if len(self._newly_ended) > 1:
            return
        while self._newly_ended:
            other = self._newly_ended[0]
            for job in self._dependents.pop(other.id, ()):
                if job.state is not SubmissionState.HELD or other.id not in job.progress.awaited:
                    continue
                if other.status is SubmissionStatus.SUCCEEDED:
                    self._table.note_succeeded(job, other.id)
                    self.update_demand(job)
                else:
                    self._cancel(job, other.id, other.status)
            self._newly_ended.popleft()

    def _forget_oldest(self) -> None:
        table = self._table
        while len(table.ended) > ENDED_KEPT:
            self.forget(next(iter(table.ended.values())))
        while table.ended_run_count > ENDED_RUNS_KEPT and len(table.ended_arrays) > 1:
            self.forget(next(iter(table.ended_arrays.values())))


def _yet_to_succeed(jobs: list[SubmittedJob]) -> list[str]:
    return [job.id for job in jobs if job.status is not SubmissionStatus.SUCCEEDED]
