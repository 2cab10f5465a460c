"""The JSON behind the timeline, and its download for Perfetto."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from shoal._core.protocol.addresses import node_key_of
from shoal._state.attempts import FAILED, FINISHED, RUNNING
from shoal._state.reader import Row, StateReader
from shoal._state.trace import into_tracks, trace_events
from shoal._tools.dashboard.views.base import Query, View

T = TypeVar("T")

_STATE_LETTERS = {FINISHED: "d", FAILED: "f", RUNNING: "r"}


def timeline(cluster: StateReader, query: Query) -> Row:
    """By column, and in whole microseconds, so that the page can hold and zoom all of it."""
    now = time.time()
    attempts = [
        each if each.has_ended else each._replace(took_s=max(0.0, now - each.began))
        for each in cluster.attempts()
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
                "states": "".join(_STATE_LETTERS[each.state] for each in track),
                "owners": [owners[each.owner] for each in track],
                "numbers": [-1 if each.is_creation else each.number for each in track],
            }
            for worker, track in tracks
        ],
    }


def _positions(values: Iterable[T]) -> dict[T, int]:
    """Numbers the distinct values in order."""
    return {value: position for position, value in enumerate(dict.fromkeys(values))}


def trace(cluster: StateReader, query: Query) -> list[Row]:
    return trace_events(cluster.ended_attempts())


VIEWS: dict[str, View] = {"timeline": timeline}
