"""Turns the tasks that a dead owner had last reported as unfinished into ended attempts."""

from collections import Counter

import msgspec

from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.messages import (
    NO_DURATION,
    AddTaskEvents,
    AttemptDetail,
    CountKey,
    ErrorSummary,
    TaskEventBatch,
    TaskOutcome,
    UnfinishedTasks,
)
from shoal.exceptions import OwnerDiedError


def lost_tasks(owner: str, unfinished: UnfinishedTasks, died_at: float) -> AddTaskEvents:
    """The batch that the owner would have sent, had it known that it was about to die."""
    tasks = unfinished.listed
    headline = f"The process that submitted it died, on node {node_key_of(owner)}."
    error = ErrorSummary(
        kind=OwnerDiedError.__name__,
        text=f"{headline} That process last reported it as unfinished. How it ended is not known.",
        exception=OwnerDiedError.__name__,
        headline=f"{OwnerDiedError.__name__}: {headline}",
    )
    positions = list(range(len(tasks)))
    batch = TaskEventBatch(
        all_kinds=unfinished.kinds,
        all_actors=[task.actor_id for task in tasks],
        all_workers=[task.worker for task in tasks],
        error_summaries=[error],
        numbers=[task.number for task in tasks],
        kinds=[task.kind for task in tasks],
        actors=positions,
        workers=positions,
        began=[task.began or died_at for task in tasks],
        took_s=[max(0.0, died_at - task.began) if task.began else NO_DURATION for task in tasks],
        details=[
            AttemptDetail(
                position, task.attempt, task.parent, 0, TaskOutcome.LOST, is_estimate=True
            )
            for position, task in enumerate(tasks)
        ],
    )
    counts = Counter(dict(enumerate(unfinished.counts))) | Counter(task.kind for task in tasks)
    return AddTaskEvents(
        serial=0,
        batch=msgspec.msgpack.encode(batch),
        listed={TaskOutcome.LOST: len(tasks)},
        has_failures=True,
        counts=[
            (CountKey.of(unfinished.kinds[kind], TaskOutcome.LOST), count)
            for kind, count in counts.items()
        ],
    )
