"""The supervisors that the control service has leased, and the runs that each has been given.

A supervisor is saved only while it has runs. A restarted service ends the leases of all others.
The supervisor's own side is in `_core/worker/supervisor.py`.
"""

import enum

from shoal._core.control.records import Records, SavedSupervisor
from shoal._core.control.submissions.states import SubmittedJob
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    EndLease,
    ParkLease,
    RunAssignment,
    StopRun,
    SupervisorReport,
)

_KIND = "job supervisor"


class RunStage(enum.Enum):
    """How far a supervisor has got with a run whose end it has not reported."""

    NOT_BEGUN = enum.auto()
    BEGUN = enum.auto()
    ENDED = enum.auto()
    UNKNOWN = enum.auto()


class LeasedSupervisor:
    """A worker that is leased for a job or, if an array's runs share supervisors, for an array."""

    def __init__(
        self, job: SubmittedJob, worker: str, agent: str, lease: int, rank: int | None, now: float
    ) -> None:
        self.job = job
        self.worker = worker
        self.agent = agent
        self.lease = lease
        self.rank = rank
        self.runs: dict[int | None, RunAssignment] = {}  # By index, in the order of running.
        self.has_had_runs = False
        self.serial = 0  # Of its last report.
        self.ticket: int | None = None  # Of the first of its runs. Each next run has one more.
        self.final_ticket: int | None = None  # The last that it claimed, once it can claim no more.
        self.has_begun_first_run = False
        self.heard_at = now
        self.open_report: SupervisorReport | None = None  # While it waits for others to be ready.

    def run_at(self, index: int | None) -> SubmittedJob:
        runs = self.job.runs
        return self.job if runs is None or index is None else runs.by_index[index]

    def stage_of(self, position: int) -> RunStage:
        """What is known of the run at this position in `runs`, once the supervisor is lost."""
        if self.ticket is not None and self.final_ticket is not None:
            if self.ticket + position > self.final_ticket:
                return RunStage.NOT_BEGUN
            if self.ticket + position < self.final_ticket:
                return RunStage.ENDED
        return RunStage.BEGUN if position == 0 and self.has_begun_first_run else RunStage.UNKNOWN


class SupervisorTable:
    """Finds supervisors, saves them, and ends their leases."""

    def __init__(self, outbox: Outbox, records: Records) -> None:
        self.by_worker: dict[str, LeasedSupervisor] = {}
        self.by_lease: dict[tuple[str, int], LeasedSupervisor] = {}  # By agent and number.
        self._outbox = outbox
        self._records = records
        self._by_job: dict[SubmittedJob, dict[str, LeasedSupervisor]] = {}
        self._by_run: dict[SubmittedJob, dict[str, LeasedSupervisor]] = {}

    def saved(self) -> dict[str, SavedSupervisor]:
        """Those of the service's last incarnation, by worker."""
        return self._records.restore(_KIND, SavedSupervisor)

    def count_of(self, job: SubmittedJob) -> int:
        return len(self._by_job.get(job, ()))

    def leased_for(self, job: SubmittedJob) -> list[LeasedSupervisor]:
        return list(self._by_job.get(job, {}).values())

    def idle_of(self, job: SubmittedJob) -> list[LeasedSupervisor]:
        return [each for each in self._by_job.get(job, {}).values() if not each.runs]

    def running(self, run: SubmittedJob) -> list[LeasedSupervisor]:
        """Those that have been given the run: one, or one for each rank."""
        return list(self._by_run.get(run, {}).values())

    def add(self, supervisor: LeasedSupervisor) -> None:
        self.by_worker[supervisor.worker] = supervisor
        self.by_lease[supervisor.agent, supervisor.lease] = supervisor
        self._by_job.setdefault(supervisor.job, {})[supervisor.worker] = supervisor

    def give(self, supervisor: LeasedSupervisor, assignment: RunAssignment) -> None:
        supervisor.runs[assignment.index] = assignment
        supervisor.has_had_runs = True
        run = supervisor.run_at(assignment.index)
        self._by_run.setdefault(run, {})[supervisor.worker] = supervisor

    def take(self, supervisor: LeasedSupervisor, index: int | None) -> SubmittedJob:
        """The supervisor no longer has the run, which is returned."""
        del supervisor.runs[index]
        run = supervisor.run_at(index)
        _discard(self._by_run, run, supervisor.worker)
        return run

    def save(self, supervisor: LeasedSupervisor) -> None:
        saved = SavedSupervisor(
            submission_id=supervisor.job.id,
            agent=supervisor.agent,
            lease=supervisor.lease,
            serial=supervisor.serial,
            runs=list(supervisor.runs.values()),
        )
        self._records.save(_KIND, supervisor.worker, saved)

    def stop(self, run: SubmittedJob) -> None:
        for supervisor in self.running(run):
            self._outbox[supervisor.worker].append(StopRun(supervisor.lease, run.index))

    def remove(self, supervisor: LeasedSupervisor) -> None:
        del self.by_worker[supervisor.worker], self.by_lease[supervisor.agent, supervisor.lease]
        _discard(self._by_job, supervisor.job, supervisor.worker)
        if supervisor.has_had_runs:
            self._records.erase(_KIND, supervisor.worker)

    def give_back(self, supervisor: LeasedSupervisor, ticket: int) -> None:
        """Ends its lease, and leaves its worker for the next lease of the same job."""
        self._outbox[supervisor.agent].append(ParkLease(supervisor.lease, ticket, is_final=True))
        self.remove(supervisor)

    def kill(self, agent: str, lease: int) -> None:
        """Ends a lease with its worker, and with all that the worker has started."""
        self._outbox[agent].append(EndLease(lease, gracefully=False))

    def dismiss(self, supervisor: LeasedSupervisor) -> None:
        self.kill(supervisor.agent, supervisor.lease)
        self.remove(supervisor)

    def dismiss_idle(self, job: SubmittedJob) -> None:
        for supervisor in self.idle_of(job):
            self.dismiss(supervisor)

    def check(self) -> None:
        assert len(self.by_worker) == len(self.by_lease) == sum(map(len, self._by_job.values()))
        for run, supervisors in self._by_run.items():
            assert not run.state.is_pending and not run.state.is_over
            assert len(supervisors) <= max(1, run.spec.nodes), "a run has been given out twice"


def _discard(
    index: dict[SubmittedJob, dict[str, LeasedSupervisor]], job: SubmittedJob, worker: str
) -> None:
    del index[job][worker]
    if not index[job]:
        del index[job]
