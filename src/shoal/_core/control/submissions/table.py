"""The table of submitted jobs, which alone changes their states, and saves each change."""

import bisect
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from operator import attrgetter

from shoal._core.control.records import Records
from shoal._core.control.submissions.files import uploads_of
from shoal._core.control.submissions.outcomes import never_began
from shoal._core.control.submissions.states import (
    TRANSITIONS,
    SubmissionState,
    SubmittedJob,
    state_of,
)
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    NodeRecord,
    SubmissionOutcome,
    SubmissionProgress,
    SubmissionSpec,
)

by_rank = attrgetter("rank")


class SubmissionTable:
    """Every submitted job. Its indexes count an array as one job, which holds its runs."""

    def __init__(self, clock: Clock, records: Records) -> None:
        self.all: dict[str, SubmittedJob] = {}  # By id, oldest first.
        self.held: dict[str, SubmittedJob] = {}
        self.running: dict[str, SubmittedJob] = {}  # They have begun, or are about to end.
        self.queued: list[SubmittedJob] = []  # By rank, with the arrays that have runs waiting.
        self.queued_accounts: Counter[str] = Counter()
        self.ended: OrderedDict[str, SubmittedJob] = OrderedDict()
        self.ended_arrays: dict[str, SubmittedJob] = {}
        self.ended_run_count = 0  # The records that those arrays hold.
        self.uploads: Counter[str] = Counter()  # How many jobs name each digest.
        self.needed_uploads: Counter[str] = Counter()  # How many of those have yet to end.
        self._clock = clock
        self._records = records
        self._arrivals = itertools.count()

    def restore(self) -> None:
        progress = self._records.restore("job progress", SubmissionProgress)
        for submission_id, spec in self._records.restore("job order", SubmissionSpec).items():
            job = SubmittedJob(spec, progress[submission_id], next(self._arrivals))
            self.all[job.id] = job
        for key, saved in self._records.restore("job run", SubmissionProgress).items():
            submission_id, _, index = key.rpartition("/")
            self._add_run(self.all[submission_id].new_run(int(index), saved))
        for job in self.all.values():
            self._add(job)

    # Finding

    def find(self, name: str) -> SubmittedJob | None:
        """A job, or a run of an array. A run that has no record is not given one."""
        if name in self.all:
            return self.all[name]
        array = self.all.get(name.rpartition("_")[0])
        if array is None or array.runs is None:
            return None
        index = array.runs.index_named(array.id, name)
        return None if index is None else self.run_of(array, index)

    def array_of(self, name: str) -> str:
        """For the id of a run, that of its array. A job's id is left as it is."""
        return name if name in self.all else name.rpartition("_")[0]

    def run_of(self, array: SubmittedJob, index: int) -> SubmittedJob:
        assert array.runs is not None
        if index in array.runs.by_index:
            return array.runs.by_index[index]
        progress = SubmissionProgress(array.progress.submitted_at)
        if array.is_cut_short:
            progress.outcome, progress.ended_at = never_began(array), array.progress.ended_at
        return array.new_run(index, progress)

    def with_runs(self) -> Iterator[SubmittedJob]:
        """Every job, and every run that has a record."""
        for job in self.all.values():
            yield job
            if job.runs is not None:
                yield from job.runs.by_index.values()

    def jobs_ahead_of(self, job: SubmittedJob) -> int:
        return bisect.bisect_left(self.queued, job.whole.rank, key=by_rank)

    @property
    def unended_count(self) -> int:
        return len(self.all) - len(self.ended)

    # Adding and forgetting

    def submit(self, spec: SubmissionSpec, awaited: list[str]) -> SubmittedJob:
        progress = SubmissionProgress(self._clock.date(), awaited=awaited)
        job = self.all[spec.submission_id] = SubmittedJob(spec, progress, next(self._arrivals))
        self._add(job)
        self._records.save("job order", job.id, spec)
        self.save(job)
        return job

    def record(self, job: SubmittedJob) -> None:
        """Gives a run that `find` has returned a record, if it has none."""
        runs = job.whole.runs
        if runs is not None and job.index is not None and job.index not in runs.by_index:
            self._add_run(job)

    def add_next_run(self, array: SubmittedJob) -> None:
        assert array.runs is not None
        self._add_run(self.run_of(array, array.runs.next_unrecorded()))

    def forget(self, job: SubmittedJob) -> None:
        self._unindex(job)
        del self.all[job.id]
        _count(self.uploads, uploads_of(job.spec), -1)
        self._records.erase("job order", job.id)
        self._records.erase("job progress", job.id)
        for index in job.runs.by_index if job.runs else ():
            self._records.erase("job run", f"{job.id}/{index}")

    # Changing states

    def note_succeeded(self, job: SubmittedJob, awaited: str) -> None:
        job.progress.awaited = [name for name in job.progress.awaited if name != awaited]
        self._transition(job)

    def begin(self, job: SubmittedJob, nodes: list[NodeRecord]) -> None:
        """`nodes` has one for each rank."""
        progress = job.progress
        progress.began_at = self._clock.date()
        progress.attempts += 1
        progress.node_id, progress.node_ip = nodes[0].view.node_id, nodes[0].info.ip
        if job.spec.nodes:
            progress.gang_node_ids = [node.view.node_id for node in nodes]
        self._transition(job)

    def take_back(self, job: SubmittedJob) -> None:
        """Its supervisor has not begun it after all."""
        job.progress.attempts -= 1
        _clear_attempt(job.progress)
        self._transition(job)

    def retry(self, job: SubmittedJob) -> None:
        job.progress.retries_used += 1
        _clear_attempt(job.progress)
        self._transition(job)

    def begin_stopping(self, job: SubmittedJob, user: str) -> None:
        job.progress.is_stopping = True
        job.progress.stopped_by = user
        self._transition(job)

    def abort(self, job: SubmittedJob, failure: SubmissionOutcome) -> None:
        job.progress.failure = failure
        self._transition(job)

    def await_files(self, job: SubmittedJob, outcome: SubmissionOutcome) -> None:
        job.progress.pending_outcome = outcome
        self._transition(job)

    def end(self, job: SubmittedJob, outcome: SubmissionOutcome, ago_s: float = 0.0) -> None:
        progress = job.progress
        progress.outcome = outcome
        progress.pending_outcome = progress.failure = None
        progress.awaited = []
        progress.ended_at = self._clock.date() - ago_s
        self._transition(job)

    def rerun(self, job: SubmittedJob, awaited: list[str]) -> None:
        """For an array that has ended, call this first, and then for the runs to run again."""
        self._unindex(job)
        old = job.progress
        job.progress = SubmissionProgress(
            old.submitted_at,
            folders=old.folders,
            attempts=old.attempts,
            reruns=old.reruns + 1,
            awaited=awaited,
        )
        self._enter_new_state(job)

    def save(self, job: SubmittedJob) -> None:
        if job.array is None:
            self._records.save("job progress", job.id, job.progress)
        else:
            self._records.save("job run", f"{job.array.id}/{job.index}", job.progress)

    def check(self) -> None:
        assert self.queued == sorted(filter(_is_queued, self.all.values()), key=by_rank)
        for job in self.with_runs():
            assert job.state is state_of(job.progress)
            assert (job.id in self.ended) == (job.state is SubmissionState.ENDED and not job.array)
            if runs := job.runs:
                assert (
                    len(runs.by_index) == len(runs.queued) + len(runs.active) + runs.ended.total()
                )

    def _add(self, job: SubmittedJob) -> None:
        _count(self.uploads, uploads_of(job.spec), +1)
        self._index(job)

    def _add_run(self, run: SubmittedJob) -> None:
        assert run.array is not None and run.array.runs is not None and run.index is not None
        run.array.runs.by_index[run.index] = run
        self._index(run)

    def _transition(self, job: SubmittedJob) -> None:
        """Moves a job to the state that follows from its progress, which has just been changed."""
        self._unindex(job)
        self._enter_new_state(job)

    def _enter_new_state(self, job: SubmittedJob) -> None:
        old, new = job.state, state_of(job.progress)
        assert new in TRANSITIONS[old], f"a job cannot go from {old.name} to {new.name}"
        job.state = new
        self._index(job)
        if job.array is not None:
            self._set_queued(job.array, _is_queued(job.array))
        self.save(job)

    def _index(self, job: SubmittedJob) -> None:
        has_ended = job.state is SubmissionState.ENDED
        if job.array is not None:
            runs = job.array.runs
            assert runs is not None and job.index is not None
            if has_ended:
                runs.ended[job.status] += 1
            else:
                (runs.queued if job.state.is_pending else runs.active)[job.index] = job
        elif has_ended:
            self.ended[job.id] = job
            if job.runs is not None:
                self.ended_arrays[job.id] = job
                self.ended_run_count += len(job.runs.by_index)
        else:
            _count(self.needed_uploads, uploads_of(job.spec), +1)
            self._set_queued(job, _is_queued(job))
            if job.state is SubmissionState.HELD:
                self.held[job.id] = job
            elif not job.state.is_pending:
                self.running[job.id] = job

    def _unindex(self, job: SubmittedJob) -> None:
        has_ended = job.state is SubmissionState.ENDED
        if job.array is not None:
            runs = job.array.runs
            assert runs is not None and job.index is not None
            if has_ended:
                runs.ended[job.status] -= 1
            else:
                del (runs.queued if job.state.is_pending else runs.active)[job.index]
        elif has_ended:
            del self.ended[job.id]
            if job.runs is not None:
                del self.ended_arrays[job.id]
                self.ended_run_count -= len(job.runs.by_index)
        else:
            _count(self.needed_uploads, uploads_of(job.spec), -1)
            self._set_queued(job, False)
            self.held.pop(job.id, None)
            self.running.pop(job.id, None)

    def _set_queued(self, job: SubmittedJob, is_queued: bool) -> None:
        if set_member(self.queued, job, is_queued) is not None:
            _count(self.queued_accounts, [job.spec.account], +1 if is_queued else -1)


def set_member(ranked: list[SubmittedJob], job: SubmittedJob, is_member: bool) -> int | None:
    """Adds a job to a list that is sorted by rank, or removes it. Returns where, if it did."""
    position = bisect.bisect_left(ranked, job.rank, key=by_rank)
    if is_member == (position < len(ranked) and ranked[position] is job):
        return None
    if is_member:
        ranked.insert(position, job)
    else:
        del ranked[position]
    return position


def _is_queued(job: SubmittedJob) -> bool:
    if job.runs is not None and job.state is SubmissionState.RUNNING:
        return job.runs.waiting_count > 0
    return job.state is SubmissionState.QUEUED


def _clear_attempt(progress: SubmissionProgress) -> None:
    progress.began_at = progress.failure = progress.driver = None
    progress.node_id = progress.node_ip = ""
    progress.gang_node_ids = []


def _count(counter: Counter[str], names: list[str], change: int) -> None:
    for name in filter(None, names):
        counter[name] += change
        if not counter[name]:
            del counter[name]
