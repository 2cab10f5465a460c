"""Records the events of workers that end when nobody has asked them to, or have to be killed."""

from shoal._core.agent.leases.lease import Lease
from shoal._core.agent.workers.handle import WorkerHandle, WorkerPhase
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder, Subjects
from shoal._core.protocol.error_summaries import summarize_error
from shoal._core.protocol.messages import ExitReason, ExitStatus, WorkerExit

_KINDS = {
    ExitReason.SPAWN_FAILED: EventKind.WORKER_START_FAILED,
    ExitReason.OUT_OF_MEMORY: EventKind.OUT_OF_MEMORY,
    ExitReason.FORK_SERVER_DIED: EventKind.WORKER_CRASHED,
    ExitReason.INTERRUPT_IGNORED: EventKind.WORKER_KILLED,
    ExitReason.RETIRE_IGNORED: EventKind.WORKER_KILLED,
    ExitReason.EXIT_TIMED_OUT: EventKind.WORKER_KILLED,
    ExitReason.CALLER_DISCONNECTED: EventKind.WORKER_KILLED,
    ExitReason.AGENT_DISCONNECTED: EventKind.WORKER_KILLED,
}


def record_exit(
    recorder: EventRecorder, worker: WorkerHandle, lease: Lease | None, exit: WorkerExit, pid: int
) -> None:
    """Call it while the worker still has the phase and the lease that it ended with."""
    kind = _kind_of(worker, lease, exit)
    if kind is None:
        return
    subject = f"Worker {pid}" if pid else "A worker"
    if lease is not None and worker.has_connected:
        subject += f", which ran {lease.describe_work()},"
    if kind is EventKind.OUT_OF_MEMORY:
        killer = "the kernel" if exit.reason is ExitReason.UNKNOWN else "its agent"
        text = f"{subject} was killed by {killer} for lack of memory."
    else:
        text = f"{subject} {exit.describe()}."
    if exit.error:
        text += f" {summarize_error(exit.error).text}"
    subjects = lease.event_subjects() if lease else Subjects(job_id=worker.job.job_id)
    subjects["pid"] = str(pid or "")
    recorder.record(kind, text, **subjects)


def _kind_of(worker: WorkerHandle, lease: Lease | None, exit: WorkerExit) -> EventKind | None:
    if exit.reason is not ExitReason.UNKNOWN:
        return _KINDS.get(exit.reason)
    if exit.error:  # Only the kernel's kill for memory comes with one.
        return EventKind.OUT_OF_MEMORY
    if worker.was_killed or worker.phase in (WorkerPhase.ASKED_TO_EXIT, WorkerPhase.EXITING):
        return None
    if not worker.has_connected:
        return EventKind.WORKER_START_FAILED
    if exit.status == ExitStatus(code=0) and lease is None:
        return None
    return EventKind.WORKER_CRASHED
