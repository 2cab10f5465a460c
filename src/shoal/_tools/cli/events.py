"""What `shoal list events` prints."""

import json
import math
import time

import click

from shoal._core.events.kinds import EventKind, EventSource, Severity
from shoal._core.protocol.messages import ClusterEvent
from shoal._runtime.node.node_log import event_line
from shoal._state.events import EventReader, event_row, mentions
from shoal._state.reader import Row, connect
from shoal._support.spelling import unknown
from shoal._tools.cli.parsing import parse_filter, parse_moment
from shoal._tools.cli.state_folders import folder_to_read
from shoal.util.state import _query

_FOLLOW_INTERVAL_S = 0.5
_LONGEST_OUTAGE_S = 900.0
_CHOICES = {
    "kind": [kind.name for kind in EventKind],
    "severity": [severity.value for severity in Severity],
    "source_type": [source.value for source in EventSource],
}


class _Selection:
    """The events that the flags ask for."""

    def __init__(
        self, filters: list[str], search: str | None, since: str | None, until: str | None
    ) -> None:
        self._search = search or ""
        self.since = 0.0 if since is None else parse_moment("--since", since)
        self._until = math.inf if until is None else parse_moment("--until", until)
        if self.since > self._until:
            raise click.UsageError("--since is later than --until.")
        self._conditions = list(map(parse_filter, filters))
        self._tests = list(map(_query.EVENTS.test, self._conditions))
        for column, _, value in self._conditions:
            choices = _CHOICES.get(column.lower())
            if choices and value.upper() not in choices:
                raise click.UsageError(unknown(column.lower(), value.upper(), choices))

    def of(self, events: list[ClusterEvent]) -> list[ClusterEvent]:
        return [
            each for each in events if self.since <= each.time <= self._until and self._passes(each)
        ]

    def _passes(self, event: ClusterEvent) -> bool:
        row = event_row(event)
        for column, _, value in self._conditions:  # Messages show only the start of a node's id.
            if column == "node_id" and value and row.get(column, "").startswith(value):
                row[column] = value
        return mentions(event, self._search) and all(test(row) for test in self._tests)


def show_events(
    address: str | None,
    state_dir: str | None,
    filters: list[str],
    search: str | None,
    since: str | None,
    until: str | None,
    limit: int,
    follow: bool,
    detail: bool,
    as_json: bool,
) -> None:
    if follow and until is not None:
        raise click.UsageError("Give --follow or --until, not both.")
    selection = _Selection(filters, search, since, until)
    folder = folder_to_read(address, state_dir, follow)
    # Each question finds the cluster anew, since a restarted head has another folder and token.
    ask = folder.ask if folder else lambda question: connect(address)(question)
    reader = EventReader(ask)
    events = selection.of(reader.read())
    latest = events[len(events) - min(limit, len(events)) :]
    if as_json and not follow:
        click.echo(json.dumps(list(map(_as_record, latest)), indent=2))
    else:
        _print(latest, detail, as_json)
    if folder is not None and not folder.has_events:
        click.echo("The version of Shoal that wrote this folder kept no events.", err=True)
    elif not (events or as_json or follow):
        click.echo("No events match." if filters or search or since or until else "No events.")
    if len(latest) < len(events):
        count = f"the latest {limit:,} of {len(events):,}"
        click.echo(f"Showing {count}. Raise --limit for more.", err=True)
    for notice in reader.notices(selection.since):
        click.echo(notice, err=True)
    while follow:
        time.sleep(_FOLLOW_INTERVAL_S)
        _print(selection.of(_read_when_reachable(reader)), detail, as_json)


def _read_when_reachable(reader: EventReader) -> list[ClusterEvent]:
    """Waits for a head that is being restarted."""
    deadline = math.inf
    while True:
        try:
            return reader.read()
        except OSError:
            if time.monotonic() > deadline:
                raise
            if deadline == math.inf:
                deadline = time.monotonic() + _LONGEST_OUTAGE_S
                text = f"The head does not answer. Waiting up to {_LONGEST_OUTAGE_S:g} s for it."
                click.echo(text, err=True)
        time.sleep(_FOLLOW_INTERVAL_S)


def _print(events: list[ClusterEvent], detail: bool, as_json: bool) -> None:
    for event in events:
        if as_json:
            click.echo(json.dumps(_as_record(event)))
            continue
        click.echo(event_line(event))
        if detail:
            fields = {"event_id": event.event_id, "source_type": event.source, **event.subjects}
            click.echo("    " + " ".join(f"{name}={value!r}" for name, value in fields.items()))


def _as_record(event: ClusterEvent) -> Row:
    return _query.EVENTS.record(event_row(event)).asdict()
