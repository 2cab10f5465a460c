"""The cluster events of submitted jobs. Of an array's runs, only failures and stops have any."""

from shoal._core.control.submissions.states import SubmittedJob
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.messages import SubmissionStatus
from shoal._core.scheduling import phrases

_MOST_STOPS_APART = 100  # More jobs that are stopped at once share one event.
_LONGEST_COMMAND = 200


class JobEvents:
    """Puts into words what users do to jobs, and how jobs end."""

    def __init__(self, recorder: EventRecorder) -> None:
        self._recorder = recorder

    def submitted(self, job: SubmittedJob) -> None:
        command, user = job.spec.entrypoint, job.spec.user
        if len(command) > _LONGEST_COMMAND:
            command = command[:_LONGEST_COMMAND] + "..."
        size = f", an array of {phrases.counted(job.runs.size, 'run')}" if job.runs else ""
        text = f"Job {job.id} was submitted{_by(user)}{size}: {command}"
        self._record(EventKind.JOB_SUBMITTED, job, text, user)

    def stopping(self, jobs: list[SubmittedJob], user: str) -> None:
        """Call it before they are stopped."""
        jobs = [job for job in jobs if not (job.state.is_over or job.progress.is_stopping)]
        if len(jobs) > _MOST_STOPS_APART:
            names = phrases.listing([job.id for job in jobs], most=20)
            text = f"{len(jobs):,} jobs were stopped{_by(user)}: {names}."
            self._recorder.record(EventKind.JOB_STOPPED, text, user=user)
            return
        for job in jobs:
            when = "before it began" if job.state.is_pending else "while it ran"
            whose = f" It is {job.spec.user}'s." if job.spec.user not in ("", user) else ""
            text = f"Job {job.id} was stopped{_by(user)} {when}.{whose}"
            self._record(EventKind.JOB_STOPPED, job, text, user)

    def runs_stopped(self, array: SubmittedJob, count: int, user: str) -> None:
        verb = "was" if count == 1 else "were"
        text = f"{phrases.counted(count, 'run')} of job {array.id} {verb} stopped{_by(user)}."
        self._record(EventKind.JOB_STOPPED, array, text, user)

    def rerun(self, job: SubmittedJob, user: str) -> None:
        self._record(EventKind.JOB_RERUN, job, f"Job {job.id} was queued again{_by(user)}.", user)

    def deleted(self, job: SubmittedJob, user: str) -> None:
        self._record(EventKind.JOB_DELETED, job, f"Job {job.id} was deleted{_by(user)}.", user)

    def retried(self, job: SubmittedJob, cause: str, count: str) -> None:
        text = f"Job {job.id} is queued for retry {count}. {cause}"
        self._record(EventKind.JOB_RETRIED, job, text)

    def ended(self, job: SubmittedJob) -> None:
        outcome, is_run = job.progress.outcome, job.array is not None
        assert outcome is not None
        if outcome.status is SubmissionStatus.FAILED:
            kind = EventKind.JOB_RUN_FAILED if is_run else EventKind.JOB_FAILED
            self._record(kind, job, f"Job {job.id} has failed. {outcome.message}")
        elif is_run:
            return
        elif outcome.status is SubmissionStatus.SUCCEEDED:
            self._record(EventKind.JOB_SUCCEEDED, job, f"Job {job.id} has succeeded.")
        elif not (job.progress.is_stopping or job.progress.stopped_by):
            self._record(EventKind.JOB_CANCELLED, job, f"Job {job.id} has ended. {outcome.message}")

    def _record(self, kind: EventKind, job: SubmittedJob, text: str, user: str = "") -> None:
        self._recorder.record(
            kind,
            text,
            submission_id=job.whole.id,
            account=job.spec.account,
            node_id="" if job.runs else job.progress.node_id,
            user=user,
        )


def _by(user: str) -> str:
    return f" by {user}" if user else ""
