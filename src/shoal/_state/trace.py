"""Attempts at tasks as events of Chrome's trace format."""

import heapq
from collections.abc import Iterable
from typing import Any

from shoal._core.ids import short_id
from shoal._core.protocol.addresses import name_of, node_key_of
from shoal._state.attempts import FINISHED, Attempt


def into_tracks(attempts: Iterable[Attempt]) -> dict[tuple[str, int], list[Attempt]]:
    """The attempts that ran, by worker and track number.

    A worker has one track, except that overlapping calls of a concurrent actor get further ones.
    """
    tracks: dict[tuple[str, int], list[Attempt]] = {}
    ends_by_worker: dict[str, list[tuple[float, int]]] = {}  # Heaps of when each track falls free.
    started = [attempt for attempt in attempts if attempt.began and attempt.took_s >= 0]
    for attempt in sorted(started, key=lambda each: each.began):
        ends = ends_by_worker.setdefault(attempt.worker, [])
        if ends and (ends[0][0] <= attempt.began or not attempt.actor_id):
            _, number = heapq.heappop(ends)
        else:
            number = len(ends)
        heapq.heappush(ends, (attempt.began + attempt.took_s, number))
        tracks.setdefault((attempt.worker, number), []).append(attempt)
    return tracks


def trace_events(attempts: Iterable[Attempt]) -> list[dict[str, Any]]:
    """A node is shown as a process, and each track of a worker as a thread."""
    events = []
    for (worker, number), track in into_tracks(attempts).items():
        process = f"node {node_key_of(worker)}"
        thread = f"worker {short_id(name_of(worker))}"
        if number:
            thread += f" ({number + 1})"
        events += [_event(attempt, process, thread) for attempt in track]
    return events


def _event(attempt: Attempt, process: str, thread: str) -> dict[str, Any]:
    return {
        "name": attempt.kind.name,
        "cat": f"task::{attempt.kind.name}",
        "ph": "X",
        "pid": process,
        "tid": thread,
        "ts": attempt.began * 1e6,
        "dur": attempt.took_s * 1e6,
        "args": {
            "task_id": attempt.task_id.hex(),
            "succeeded": attempt.state == FINISHED,
            "outcome": attempt.outcome,
            "is_estimate": attempt.is_estimate,
        },
    }
