"""The JSON behind the timeline, and its download for Perfetto."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.messages import TaskOutcome
from shoal._state.attempts import Attempt
from shoal._state.reader import Row, StateReader
from shoal._state.trace import into_tracks, trace_events
from shoal._tools.dashboard.views.base import Query, View
from shoal._tools.dashboard.views.scope import Scope

T = TypeVar("T")

# As `tracks.js` reads them. A capital means that the attempt's times are estimates.
_STATE_LETTERS = {
    None: "r",
    TaskOutcome.FINISHED: "d",
    TaskOutcome.FAILED: "f",
    TaskOutcome.CANCELLED: "c",
    TaskOutcome.LOST: "l",
    TaskOutcome.RETRIED: "a",
    TaskOutcome.PREEMPTED: "p",
}


def timeline(cluster: StateReader, query: Query) -> Row:
    """By column, and in whole microseconds, so that the page can hold and zoom all of it."""
    scope = Scope.of(cluster, query)
    in_scope = scope.without_internal(scope.narrow(cluster.attempts(with_preempted=True)))
    now = time.time()
    attempts = [
        each if each.has_ended else each._replace(took_s=max(0.0, now - each.began))
        for each in in_scope
        if each.began
    ]
    tracks = [(worker, track) for (worker, _), track in into_tracks(attempts).items()]
    tracks.sort(key=lambda each: node_key_of(each[0]))
    origin = min((track[0].began for _, track in tracks), default=now)
    name_counts = Counter(each.kind.name for each in attempts)
    names = _positions(name for name, _ in name_counts.most_common())
    owners = _positions(each.owner for each in attempts)
    return {
        "origin": origin,
        "names": list(names),
        "owners": [owner.hex() for owner in owners],
        "tracks": [
            {
                "node": node_key_of(worker),
                "title": cluster.title_of(worker),
                "starts": [int((each.began - origin) * 1e6) for each in track],
                "lengths": [int(each.took_s * 1e6) for each in track],
                "names": [names[each.kind.name] for each in track],
                "states": "".join(map(_letter_of, track)),
                "owners": [owners[each.owner] for each in track],
                "numbers": [-1 if each.is_creation else each.number for each in track],
            }
            for worker, track in tracks
        ],
    }


def _letter_of(attempt: Attempt) -> str:
    letter = _STATE_LETTERS[attempt.outcome]
    return letter.upper() if attempt.is_estimate else letter


def _positions(values: Iterable[T]) -> dict[T, int]:
    """Numbers the distinct values in order."""
    return {value: position for position, value in enumerate(dict.fromkeys(values))}


def trace(cluster: StateReader, query: Query) -> list[Row]:
    scope = Scope.of(cluster, query)
    return trace_events(scope.without_internal(scope.narrow(cluster.ended_attempts())))


VIEWS: dict[str, View] = {"timeline": timeline}
