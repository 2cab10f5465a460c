"""The cluster events that name the tasks whose workers died or were preempted.

An agent records what became of a worker, but only a task's owner knows what was running there.
"""

from collections import defaultdict

from shoal._core.control.nodes.states import NodeTable
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.ids import job_of, make_task_id
from shoal._core.protocol.messages import KeptAttempt, TaskOutcome
from shoal._support.redaction import redact_error

_WORKER_DEATHS = ("WorkerCrashedError", "WorkerLostWithNodeError", "OutOfMemoryError")


class InterruptionRecorder:
    """Attempts that arrive together, and ended alike on one worker, share an event."""

    def __init__(self, recorder: EventRecorder, nodes: NodeTable) -> None:
        self._recorder = recorder
        self._nodes = nodes

    def record(self, attempts: list[KeptAttempt]) -> None:
        alike: defaultdict[tuple[str, str, TaskOutcome], list[KeptAttempt]] = defaultdict(list)
        for attempt in filter(_was_interrupted, attempts):
            alike[attempt.worker, attempt.kind.name, attempt.outcome].append(attempt)
        for first, *others in alike.values():
            self._record(first, len(others))

    def _record(self, attempt: KeptAttempt, others: int) -> None:
        task_id = make_task_id(attempt.number, attempt.owner).hex()
        node = self._nodes.node_of(attempt.worker)
        text = f"Task {attempt.kind.name} ({task_id})"
        text += " was preempted" if attempt.error is None else " lost its worker"
        text += f" on node {node.title}." if node else "."
        if attempt.error is not None:
            request = attempt.kind.request
            cause = attempt.error.headline.removeprefix(f"{attempt.error.exception}: ")
            text += f" {redact_error(cause, request.environment if request else '')}"
        if others:
            text += f" The same goes for {others:,} more of that name."
        self._recorder.record(
            EventKind.TASK_INTERRUPTED,
            text,
            task_id=task_id,
            job_id=job_of(attempt.owner),
            node_id=node.view.node_id if node else "",
        )


def _was_interrupted(attempt: KeptAttempt) -> bool:
    """Actors have events of their own. A task that only inherited an error has had no worker."""
    if attempt.actor_id or not attempt.worker:
        return False
    if attempt.outcome is TaskOutcome.PREEMPTED:
        return True
    return attempt.error is not None and attempt.error.kind in _WORKER_DEATHS
