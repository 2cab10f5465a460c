"""A simulated client of the job queue, which checks the order, outcome and log of its jobs."""

from typing import Any

import msgspec

from shoal._core.ids import job_id_for_submission, job_of_hex
from shoal._core.protocol.addresses import CONTROL, name_of, node_key_of
from shoal._core.protocol.messages import (
    ArraySpec,
    DescribeSubmission,
    ReadSubmissionLog,
    Refusal,
    StopSubmission,
    SubmissionError,
    SubmissionOutcome,
    SubmissionReport,
    SubmissionSpec,
    SubmissionStatus,
    SubmitJob,
    run_name,
)
from shoal._core.scheduling.resources import UNIT, Shape
from shoal.sim.cluster import Cluster
from shoal.sim.processes.job_supervisor import Command
from shoal.sim.processes.owner import UserCode
from shoal.sim.programs.driver import PATIENCE_S, Driver
from shoal.sim.resources import LICENCE, ONE_CPU
from shoal.sim.task_script import ENDLESS_S, ZONES, selectors_for

_ONE_LICENCE: Shape = ((LICENCE, UNIT),)
_NOTHING: Shape = ()
_SUCCEEDED, _STOPPED = SubmissionStatus.SUCCEEDED, SubmissionStatus.STOPPED


def submit_job(client: Driver, command: Command, shape: Shape, **fields: Any) -> UserCode:
    """Returns the job's spec, which also has the `fields`."""
    spec = SubmissionSpec(
        client.world.random_hex(4),
        client.world.random_hex(16),
        "command",
        [msgspec.json.encode(command)],
        shape=shape,
        selector=selectors_for(command.zone)[0],
        **fields,
    )
    problem = yield from client.ask(CONTROL, SubmitJob(spec))
    assert problem is None, f"a job was refused: {problem}"
    return spec


class JobClient(Driver):
    """Submits jobs that compete for one licence, and others of every kind."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, cluster.head)
        self._stopped: set[str] = set()
        self._reports: dict[str, SubmissionReport] = {}  # Of the jobs that have ended.

    def run(self) -> UserCode:
        """The first job holds the licence until it is stopped, so that the others queue."""
        choice = self.random.choice
        first = yield from submit_job(self, Command(ENDLESS_S), _ONE_LICENCE)
        others: list[SubmissionSpec] = []
        for _ in range(self.random.randint(0, 3)):
            others.append((yield from self._submit_any(others)))
        yield from self._read(first.submission_id, "a job that has room never began")
        queued = []
        for _ in range(self.random.randint(2, 5)):
            if self.random.random() < 0.7:
                command = Command(choice((0.0, 0.02, 0.3)), choice((0, 0, 3)))
                priority = choice((0, 0, 2))
                queued.append(
                    (yield from submit_job(self, command, _ONE_LICENCE, priority=priority))
                )
            else:
                others.append((yield from self._submit_any(others)))
            yield choice((0.0, 0.03))
        yield 0.3  # For the requests to reach the node that has the licence.
        starts = self.history.commands.get(first.submission_id, [])
        all_queued_together = any(self.cluster.is_live(each.worker) for each in starts)
        if self.random.random() < 0.3:
            yield from self._stop(choice((*queued, *others)))
        yield from self._stop(first)
        for spec in (first, *queued, *others):
            yield from self._verify(spec)
        if all_queued_together:
            self._check_order(queued)
        self.is_done = True

    def _submit_any(self, earlier: list[SubmissionSpec]) -> UserCode:
        """Submits a plain job, an array or a gang."""
        choice, chance = self.random.choice, self.random.random
        command = Command(choice((0.0, 0.0, 0.02, 0.3, 3.0)), choice((0, 0, 3)))
        fields: dict[str, Any] = {"retries": choice((0, 0, 2))}
        if chance() < 0.4:
            size = 12 if command.seconds < 0.1 else 3
            command = command._replace(throttle=choice((0, 0, 2)), failing_part=1)
            fields["array"] = ArraySpec([(0, size, 1)], command.throttle)
        if chance() < 0.3:
            command = command._replace(failing_part=1)
            fields["nodes"] = 2
        else:
            command = command._replace(zone=choice((*ZONES, "")))
        if earlier and chance() < 0.4:
            fields["after"] = [choice(earlier).submission_id]
        return (yield from submit_job(self, command, choice((_NOTHING, ONE_CPU)), **fields))

    def _stop(self, spec: SubmissionSpec) -> UserCode:
        self._stopped.add(spec.submission_id)
        yield from self.ask(CONTROL, StopSubmission(spec.submission_id))

    def _read(self, name: str, complaint: str, offset: int = 0) -> UserCode:
        """Waits for output or for the job's end, and returns the `LogPiece`."""
        deadline = self.world.now + 2 * PATIENCE_S  # Each retry waits out a partition.
        while True:
            piece = yield from self.ask(CONTROL, ReadSubmissionLog(name, offset, PATIENCE_S / 4))
            assert not isinstance(piece, Refusal), f"a job was forgotten: {piece.message}"
            if piece.data or piece.report.progress.outcome:
                return piece
            assert self.world.now < deadline, complaint

    def _read_to_end(self, name: str, complaint: str) -> UserCode:
        """Returns the whole log, and the last report."""
        log = b""
        while True:
            piece = yield from self._read(name, complaint, len(log))
            log += piece.data
            if piece.report.progress.outcome is not None:
                return log, piece.report

    def _verify(self, spec: SubmissionSpec) -> UserCode:
        name = spec.submission_id
        complaint = "a stopped job goes on" if name in self._stopped else "a job never ended"
        log, report = yield from self._read_to_end(name, complaint)
        self._reports[name] = report
        if spec.array is None:
            self._check_run(spec, name, log, report)
            return
        statuses = []
        for index in range(spec.array.size):
            run = run_name(name, index)
            described = yield from self.ask(CONTROL, DescribeSubmission(run))
            assert isinstance(described, SubmissionReport) and described.progress.outcome, (
                "an array has ended before one of its runs"
            )
            self._check_run(spec, run, *(yield from self._read_to_end(run, complaint)))
            statuses.append(described.status)
        has_succeeded = all(status is _SUCCEEDED for status in statuses)
        assert (report.status is _SUCCEEDED) == has_succeeded, "an array's outcome is wrong"

    def _check_run(
        self, spec: SubmissionSpec, name: str, log: bytes, report: SubmissionReport
    ) -> None:
        """Its outcome must be its command's, unless a fault, a stop or another job explains it."""
        outcome = report.progress.outcome
        assert outcome is not None
        starts = self.history.commands.get(name, [])
        last = [each for each in starts if each.attempt == report.progress.attempts - 1]
        outcomes = [each.outcome for each in last]
        assert len({each.attempt for each in starts}) <= 1 + spec.retries, "too many retries"
        if report.progress.retries_used:
            assert self._has_lost_a_supervisor(spec), "a job was retried without a fault"
        for awaited in (self._reports[other] for other in spec.after):
            if awaited.status is not _SUCCEEDED:
                assert not starts and outcome.status is _STOPPED, "a job ran after one that failed"
                return
            ended_at = awaited.progress.ended_at or 0.0
            assert all(each.began_at >= ended_at for each in starts), "a job began too soon"
        if outcome.status is _SUCCEEDED:
            assert outcomes == [outcome] * (spec.nodes or 1), "a job succeeded without its command"
            if len(starts) == len(last) == report.progress.attempts * len(last):
                assert log == name.encode() * len(last), "a job's log is wrong"
        elif outcome.status is _STOPPED:
            assert spec.submission_id in self._stopped, "a job was stopped unasked"
            was_told = all(each.outcome or self.oracle.is_lost(each.worker) for each in last)
            assert was_told, "a stopped job was killed without being told"
        else:
            self._check_failure(spec, report, outcome, outcomes)

    def _check_failure(
        self,
        spec: SubmissionSpec,
        report: SubmissionReport,
        outcome: SubmissionOutcome,
        of_ranks: list[SubmissionOutcome | None],
    ) -> None:
        if outcome.exit_code:
            codes = [each.exit_code for each in of_ranks if each]
            assert outcome.exit_code in codes, "a job failed without its command"
            return
        assert self._has_lost_a_supervisor(spec), (
            f"nothing explains the outcome of a job: {outcome}"
        )
        if outcome.is_node_lost or outcome.error_type is SubmissionError.NODE_DRAINED:
            assert report.progress.retries_used == spec.retries, "a job was not retried"

    def _has_lost_a_supervisor(self, spec: SubmissionSpec) -> bool:
        job_id = job_id_for_submission(spec.key)
        return any(
            self.oracle.is_lost(worker) or node_key_of(worker) in self.history.faulted_nodes
            for worker in self.history.supervisors
            if job_of_hex(name_of(worker)) == job_id
        )

    def _check_order(self, specs: list[SubmissionSpec]) -> None:
        """Jobs that queued together began by priority, and then in order of submission."""
        in_order = sorted(specs, key=lambda spec: -(spec.priority or 0))
        began = [self._reports[spec.submission_id].progress.began_at for spec in in_order]
        starts = [began_at for began_at in began if began_at is not None]
        assert starts == sorted(starts), "jobs began out of turn"
