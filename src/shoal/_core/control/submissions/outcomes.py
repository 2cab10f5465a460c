"""The outcomes that the control service gives to jobs by itself, and which of them are retried."""

import pickle

from msgspec.structs import replace

from shoal._core.control.submissions.states import ArrayRuns, SubmittedJob
from shoal._core.control.submissions.supervisors import RunStage
from shoal._core.ids import short_id
from shoal._core.protocol.messages import (
    NodeRecord,
    SubmissionError,
    SubmissionOutcome,
    SubmissionProgress,
    SubmissionStatus,
    WorkerExited,
)
from shoal._core.scheduling import phrases
from shoal.exceptions import OutOfMemoryError, RuntimeEnvSetupError

_FAILED, _STOPPED = SubmissionStatus.FAILED, SubmissionStatus.STOPPED
_DOUBTS = {
    RunStage.UNKNOWN: "It is not known whether its command ran, since no start was reported.",
    RunStage.ENDED: "Its command had ended by then, but it is not known how.",
}


def is_fault_of_node(outcome: SubmissionOutcome) -> bool:
    return outcome.is_node_lost or outcome.error_type is SubmissionError.NODE_DRAINED


def stopped(job: SubmittedJob) -> SubmissionOutcome:
    has_begun = job.progress.attempts > 0
    return SubmissionOutcome(
        _STOPPED, "It was stopped." if has_begun else "It was stopped before it began."
    )


def stopped_by_force() -> SubmissionOutcome:
    return SubmissionOutcome(_STOPPED, "It was stopped, and its supervisor was killed with it.")


def waiting_runs_stopped() -> SubmissionOutcome:
    return SubmissionOutcome(_STOPPED, "The runs that had yet to begin were stopped.")


def never_began(array: SubmittedJob) -> SubmissionOutcome:
    """For a run that was still waiting when its array was cut short."""
    return SubmissionOutcome(
        _STOPPED, f"It never began, because its array, {array.id}, was cut short."
    )


def cancelled(awaited: str, status: SubmissionStatus) -> SubmissionOutcome:
    how = "has failed" if status is _FAILED else "was stopped"
    return SubmissionOutcome(
        _STOPPED, f"It was cancelled, because it was to run after {awaited}, which {how}."
    )


def node_lost(node_id: str, record: NodeRecord | None) -> SubmissionOutcome:
    where = f"{short_id(node_id)} at {record.info.ip}" if record else short_id(node_id)
    ending = "has left the cluster" if record and record.has_left else "has died"
    text = f"Its node, {where}, {ending}. {record.death if record else ''}"
    return SubmissionOutcome(
        _FAILED, text.strip(), SubmissionError.SUPERVISOR_DIED, is_node_lost=True
    )


def drained_before_beginning() -> SubmissionOutcome:
    return SubmissionOutcome(_FAILED, "Its node was drained.", SubmissionError.NODE_DRAINED)


def without_retries(outcome: SubmissionOutcome, retries: int) -> SubmissionOutcome:
    """For a fault of a node, when no retry is left."""
    if not retries:
        return outcome
    return replace(outcome, message=f"{outcome.message} It has no retry left, of {retries}.")


def supervisor_died(message: WorkerExited) -> SubmissionOutcome:
    error = pickle.loads(message.exit.error) if message.exit.error else None
    if isinstance(error, OutOfMemoryError):
        return SubmissionOutcome(_FAILED, str(error), SubmissionError.OUT_OF_MEMORY)
    text = f"Its supervisor died. It {message.exit.describe()}."
    return SubmissionOutcome(_FAILED, text, SubmissionError.SUPERVISOR_DIED)


def with_doubt(loss: SubmissionOutcome, stage: RunStage) -> SubmissionOutcome:
    """For a run that was lost with its supervisor: adds what is not known of it, if anything."""
    return replace(loss, message=f"{loss.message} {_DOUBTS[stage]}") if stage in _DOUBTS else loss


def not_started(pickled: bytes) -> SubmissionOutcome:
    """For a job whose lease was refused with this pickled error."""
    error = pickle.loads(pickled)
    if isinstance(error, RuntimeEnvSetupError):
        return SubmissionOutcome(_FAILED, str(error), SubmissionError.ENVIRONMENT_FAILED)
    text = f"Its supervisor could not be started. {error}"
    return SubmissionOutcome(_FAILED, text, SubmissionError.SUPERVISOR_NOT_STARTED)


def of_rank(outcome: SubmissionOutcome, rank: int | None) -> SubmissionOutcome:
    """The outcome of a gang, from that of the first rank to fail."""
    if rank is None or outcome.status is not _FAILED:
        return outcome
    return replace(outcome, message=f"Rank {rank} has failed. {outcome.message}")


def of_array(runs: ArrayRuns, progress: SubmissionProgress) -> SubmissionOutcome:
    """For an array of which nothing runs any more."""
    failure, was_stopped = progress.failure, progress.is_stopping
    if failure is not None and (failure.status is _FAILED or progress.began_at is None):
        return failure
    succeeded = runs.ended[SubmissionStatus.SUCCEEDED]
    total = phrases.counted(runs.size, "run")
    if succeeded == runs.size:
        return SubmissionOutcome(SubmissionStatus.SUCCEEDED, f"Its {total} succeeded.", exit_code=0)
    sentences = ["It was stopped."] if was_stopped else []
    sentences.append(f"Of its {total}, {succeeded:,} succeeded.")
    failed = sorted(index for index, run in runs.by_index.items() if run.status is _FAILED)
    if failed:
        sentences.append(f"{len(failed):,} failed: {phrases.listing(list(map(str, failed)))}.")
    if stopped_count := runs.size - succeeded - len(failed):
        sentences.append(f"{stopped_count:,} {'was' if stopped_count == 1 else 'were'} stopped.")
    if was_stopped or not failed:
        return SubmissionOutcome(_STOPPED, " ".join(sentences))
    first = runs.by_index[failed[0]].progress.outcome
    assert first is not None
    return replace(first, message=f"{' '.join(sentences)} Run {failed[0]}: {first.message}")
