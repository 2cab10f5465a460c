"""The questions of job clients: to submit, describe, list, stop, run again and delete."""

import itertools

from shoal._core.control.packages import PackageStore
from shoal._core.control.records import Records, SavedDeletion
from shoal._core.control.submissions.files import LIMIT_VARIABLE, uploads_of
from shoal._core.control.submissions.job_events import JobEvents
from shoal._core.control.submissions.lifecycle import JobLifecycle
from shoal._core.control.submissions.reports import JobReporter, is_of_wanted_owner
from shoal._core.control.submissions.requests import whole_shape
from shoal._core.control.submissions.states import ArrayRuns, SubmissionState, SubmittedJob
from shoal._core.control.submissions.table import SubmissionTable
from shoal._core.control.submissions.watchers import JobWatchers
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    MOST_RUNS_PER_ARRAY,
    DeleteSubmission,
    DescribeCommands,
    DescribeSubmission,
    JoinSubmission,
    ListSubmissions,
    ReadSubmissionLog,
    Refusal,
    RefusalReason,
    RerunSubmission,
    StopMatchingSubmissions,
    StopSubmission,
    SubmissionFilter,
    SubmissionSpec,
    SubmissionStatus,
    SubmitJob,
    run_name,
)
from shoal._core.scheduling import phrases
from shoal._core.scheduling.quotas import over_quota
from shoal._core.scheduling.resources import amount_in
from shoal._support.sizes import format_size
from shoal._support.spelling import suggestion

MOST_PENDING = 200_000

_DELETIONS_KEPT = 10_000

_Order = StopSubmission | StopMatchingSubmissions | RerunSubmission | DeleteSubmission


class SubmissionQueue:
    """Checks what clients ask for, and refuses it or has it done."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        records: Records,
        packages: PackageStore,
        table: SubmissionTable,
        lifecycle: JobLifecycle,
        reporter: JobReporter,
        watchers: JobWatchers,
        events: JobEvents,
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._records = records
        self._packages = packages
        self._table = table
        self._lifecycle = lifecycle
        self._reporter = reporter
        self._watchers = watchers
        self._events = events
        # Of jobs that someone other than their user has deleted, by id.
        self._deletions = records.restore("job deletion", SavedDeletion)

    def on_submit_job(self, peer: str, message: SubmitJob) -> None:
        spec = message.spec
        known = self._table.all.get(spec.submission_id)
        is_repeat = known is not None and known.spec.key == spec.key
        refusal = None if is_repeat else self._refusal_of(spec)
        if refusal is None and not is_repeat:
            self._packages.hand_over(filter(None, uploads_of(spec)))
            self._lifecycle.submit(spec, self._awaited_by(spec))
        self._outbox[peer].append(message.answer(refusal))

    def on_describe_submission(self, peer: str, message: DescribeSubmission) -> None:
        job = self._find(message.submission_id)
        if isinstance(job, Refusal):
            self._outbox[peer].append(message.answer(job))
        else:
            self._watchers.watch(peer, job, message)

    def on_read_submission_log(self, peer: str, message: ReadSubmissionLog) -> None:
        job = self._find(message.submission_id)
        if isinstance(job, Refusal):
            self._outbox[peer].append(message.answer(job))
        else:
            self._watchers.watch(peer, job, message)

    def on_list_submissions(self, peer: str, message: ListSubmissions) -> None:
        jobs = self._reporter.matching(message.wanted or SubmissionFilter(), message.start)
        reports = self._reporter.listing(itertools.islice(jobs, message.limit))
        self._outbox[peer].append(message.answer(reports))

    def on_describe_commands(self, peer: str, message: DescribeCommands) -> None:
        waiting = self._reporter.waiting_commands()
        jobs = filter(None, map(self._table.find, message.wanted))
        named = [self._reporter.command_record(job) for job in jobs]
        self._outbox[peer].append(message.answer((waiting, named)))

    def on_stop_submission(self, peer: str, message: StopSubmission) -> None:
        job = self._find_own(message)
        if isinstance(job, Refusal):
            self._outbox[peer].append(message.answer(job))
            return
        self._outbox[peer].append(message.answer(job.state is not SubmissionState.ENDED))
        self._events.stopping([job], message.user)
        self._lifecycle.stop(job, message.user)

    def on_stop_matching_submissions(self, peer: str, message: StopMatchingSubmissions) -> None:
        array = self._table.all.get(message.wanted.array)
        stopped = self._stop_jobs(message) if array is None else self._stop_runs(array, message)
        self._outbox[peer].append(message.answer(stopped))

    def on_rerun_submission(self, peer: str, message: RerunSubmission) -> None:
        job = self._find_own(message)
        answer: int | Refusal
        if isinstance(job, Refusal):
            answer = job
        elif job.progress.reruns > message.reruns:
            answer = job.runs.waiting_count + len(job.runs.active) if job.runs else 1
        elif refusal := self._refusal_to_rerun(job):
            answer = refusal
        else:
            self._events.rerun(job, message.user)
            answer = self._lifecycle.rerun(job, self._awaited_by(job.whole.spec))
        self._outbox[peer].append(message.answer(answer))

    def on_delete_submission(self, peer: str, message: DeleteSubmission) -> None:
        job = self._find_own(message)
        refusal = job if isinstance(job, Refusal) else _refusal_to_delete(job)
        if isinstance(job, SubmittedJob) and refusal is None:
            self._delete(job, message.user)
        self._outbox[peer].append(message.answer(refusal))

    def on_join_submission(self, peer: str, message: JoinSubmission) -> None:
        job = self._table.find(message.submission_id)
        if job is not None and job.state is SubmissionState.RUNNING and not job.progress.driver:
            job.progress.driver = (message.job_id, message.pid)
            self._table.save(job)

    def _stop_jobs(self, order: StopMatchingSubmissions) -> list[str] | Refusal:
        matching = self._reporter.matching(order.wanted, start=0)
        jobs = [job for _, job in matching if job.state is not SubmissionState.ENDED]
        for job in jobs:
            if refusal := _refuse_if_anothers(job, order):
                return refusal
        self._events.stopping(jobs, order.user)
        # The last first, or each would in turn come to the front of its line, and ask for a lease.
        for job in reversed(jobs):
            self._lifecycle.stop(job, order.user)
        return [job.id for job in jobs]

    def _stop_runs(
        self, array: SubmittedJob, order: StopMatchingSubmissions
    ) -> list[str] | Refusal:
        runs, statuses = array.runs, order.wanted.statuses or list(SubmissionStatus)
        if runs is None or not is_of_wanted_owner(array.spec, order.wanted):
            return []
        if refusal := _refuse_if_anothers(array, order):
            return refusal
        active = list(runs.active.values()) if SubmissionStatus.RUNNING in statuses else []
        names = [run.id for run in active]
        if SubmissionStatus.PENDING in statuses and runs.waiting_count and not array.is_cut_short:
            waiting = (i for i in runs.indexes() if i in runs.queued or i not in runs.by_index)
            names += [run_name(array.id, index) for index in waiting]
            self._lifecycle.stop_waiting_runs(array, order.user)
        for run in active:
            self._lifecycle.stop(run, order.user)
        if names:
            self._events.runs_stopped(array, len(names), order.user)
        return names

    def _delete(self, job: SubmittedJob, user: str) -> None:
        self._events.deleted(job, user)
        self._lifecycle.forget(job)
        unused = [each for each in uploads_of(job.spec) if each not in self._table.uploads]
        self._packages.discard(unused)
        self._forget_deletion(job.id)
        if job.spec.user not in ("", user):
            self._deletions[job.id] = SavedDeletion(job.spec.user, user, self._clock.date())
            self._records.save("job deletion", job.id, self._deletions[job.id])
        if len(self._deletions) > _DELETIONS_KEPT:
            self._forget_deletion(next(iter(self._deletions)))

    def _forget_deletion(self, name: str) -> None:
        if self._deletions.pop(name, None):
            self._records.erase("job deletion", name)

    def _find(self, name: str) -> SubmittedJob | Refusal:
        if job := self._table.find(name):
            return job
        if deletion := self._deletions.get(name):
            hint = f" It was {deletion.owner}'s. {deletion.deleted_by} deleted it, with --force."
        else:
            hint = suggestion(name[:200], itertools.islice(reversed(self._table.all), 200))
        return Refusal(RefusalReason.NO_SUCH_JOB, f"The job {name!r} does not exist.{hint}")

    def _find_own(
        self, order: StopSubmission | RerunSubmission | DeleteSubmission
    ) -> SubmittedJob | Refusal:
        job = self._find(order.submission_id)
        return job if isinstance(job, Refusal) else _refuse_if_anothers(job, order) or job

    def _awaited_by(self, spec: SubmissionSpec) -> list[SubmittedJob]:
        return list(filter(None, map(self._table.find, dict.fromkeys(spec.after))))

    def _refusal_of(self, spec: SubmissionSpec) -> Refusal | None:
        if spec.array is not None and not 0 < spec.array.size <= MOST_RUNS_PER_ARRAY:
            text = f"An array has from 1 to {MOST_RUNS_PER_ARRAY:,} runs, not {spec.array.size:,}."
            return Refusal(RefusalReason.ARRAY_TOO_LARGE, text)
        if taken := self._taken_id(spec):
            text = f"A job with the id {taken!r} already exists."
            if taken != spec.submission_id:
                text += " A run of this array would have the same."
            return Refusal(RefusalReason.JOB_ID_TAKEN, text)
        if self._table.unended_count >= MOST_PENDING:
            text = f"The queue is full: {MOST_PENDING:,} jobs have yet to end."
            return Refusal(RefusalReason.QUEUE_FULL, text)
        if resource := over_quota(whole_shape(spec), spec.quota, used={}):
            asked = phrases.amount_asked(whole_shape(spec), resource)
            limit = phrases.amount(resource, amount_in(spec.quota, resource))
            text = f"Its command asks for {asked}, and its quota, which covers that, is {limit}."
            return Refusal(RefusalReason.OVER_QUOTA, text)
        capacity = self._lifecycle.folders.capacity
        if (spec.max_kept_bytes or 0) > capacity:
            text = (
                f"The head keeps {format_size(capacity)} of all jobs' files at most. "
                f"Ask for less, or start it with a larger {LIMIT_VARIABLE}."
            )
            return Refusal(RefusalReason.KEPT_SIZE_TOO_LARGE, text)
        return self._refusal_of_dependencies(spec)

    def _refusal_of_dependencies(self, spec: SubmissionSpec) -> Refusal | None:
        for other in map(self._find, spec.after):
            if isinstance(other, Refusal):
                text = f"It is to run after a job that is unknown. {other.message}"
                return Refusal(other.reason, text)
        return None

    def _taken_id(self, spec: SubmissionSpec) -> str | None:
        """The job's id, or that of one of its runs, if another has it."""
        name, known = spec.submission_id, self._table.all
        if self._table.find(name):
            return name
        if spec.array is None:
            return None
        runs = ArrayRuns(spec.array)
        if runs.size < len(known):
            names = (run_name(name, index) for index in runs.indexes())
            return next((each for each in names if each in known), None)
        similar = (each for each in known if each.startswith(name))
        return next((each for each in similar if runs.index_named(name, each) is not None), None)

    def _refusal_to_rerun(self, job: SubmittedJob) -> Refusal | None:
        if job.status is SubmissionStatus.SUCCEEDED:
            text = f"The job {job.id!r} has succeeded, so there is nothing to run again."
            return Refusal(RefusalReason.NOTHING_TO_RUN_AGAIN, text)
        if refusal := _refuse_unless_ended(job) or _refuse_if_array_is_cut_short(job):
            return refusal
        for digest in filter(None, uploads_of(job.spec)):
            if digest not in self._packages:
                text = f"The head no longer has the code of the job {job.id!r}. Submit it anew."
                return Refusal(RefusalReason.FILES_DELETED, text)
        whole = job.whole
        for other in self._awaited_by(whole.spec):
            if other.status in (SubmissionStatus.FAILED, SubmissionStatus.STOPPED):
                text = (
                    f"The job {job.id!r} is to run after {other.id!r}, which is {other.status}. "
                    f"Rerun {other.id!r} first."
                )
                return Refusal(RefusalReason.DEPENDENCY_FAILED, text)
        # One that has begun has had all that it waited for.
        return None if whole.progress.attempts else self._refusal_of_dependencies(whole.spec)


def _refuse_if_anothers(job: SubmittedJob, order: _Order) -> Refusal | None:
    """Jobs of earlier versions have no user."""
    if order.force or job.spec.user in ("", order.user):
        return None
    text = f"The job {job.id!r} is {job.spec.user}'s. Acting on another user's job needs --force."
    return Refusal(RefusalReason.JOB_OF_ANOTHER_USER, text)


def _refusal_to_delete(job: SubmittedJob) -> Refusal | None:
    if job.array is not None:
        text = f"{job.id!r} is a run of an array. This can be done only to all of {job.array.id!r}."
        return Refusal(RefusalReason.RUN_OF_AN_ARRAY, text)
    return _refuse_unless_ended(job)


def _refuse_if_array_is_cut_short(job: SubmittedJob) -> Refusal | None:
    """Runs that never began have no records, so they would wait again along with their array."""
    array = job.array
    if array is None or array.runs is None or not array.is_cut_short:
        return None
    if array.state is not SubmissionState.ENDED:
        text = f"No more runs of {array.id!r} may begin. Wait until it has ended."
        return Refusal(RefusalReason.JOB_NOT_ENDED, text)
    if array.runs.unrecorded_count:
        text = f"Some runs of {array.id!r} never began, so it can be run again only as a whole."
        return Refusal(RefusalReason.RUN_OF_AN_ARRAY, text)
    return None


def _refuse_unless_ended(job: SubmittedJob) -> Refusal | None:
    if job.state is not SubmissionState.ENDED:
        text = f"The job {job.id!r} has not ended. Stop it first."
        return Refusal(RefusalReason.JOB_NOT_ENDED, text)
    return None
