"""What `shoal logs` prints. Notices and gaps go to standard error, each at its place."""

import itertools
import json
import re
from typing import Any

import click

from shoal._core.ids import TASK_ID_SIZE
from shoal._state.log_reader import LogReader, as_text
from shoal._state.logs import LogFilter, is_short_task_id
from shoal._state.reader import Row, connect
from shoal._tools.cli.columns import escape_controls
from shoal._tools.cli.state_folders import folder_to_read
from shoal.util.state._logs import connect_to_follow

_USUAL_TAIL = 1000
_LONG_TASK_ID = re.compile(f"[0-9a-f]{{{2 * TASK_ID_SIZE},}}")


def show_logs(
    address: str | None,
    state_dir: str | None,
    subject: str | None,
    tail: int | None,
    follow: bool,
    as_json: bool,
    **given: Any,
) -> None:
    wanted = LogFilter(**given)
    if subject and (_LONG_TASK_ID.fullmatch(subject) or is_short_task_id(subject)):
        wanted.task = subject
    elif subject:
        wanted.actor = subject
    if folder := folder_to_read(address, state_dir, follow):
        reader = LogReader(folder.ask, wanted)
    else:
        reader = LogReader(connect_to_follow(address) if follow else connect(address), wanted)
    for_json: list[Row] = []
    is_silent = True
    for rows in reader.read(_USUAL_TAIL if tail is None else tail, follow):
        notices = reader.take_notices()
        if reader.has_earlier and tail is None and is_silent:
            notices.append(f"These are the last {_USUAL_TAIL:,} lines. For all, give --tail -1.")
        is_silent = is_silent and not (rows or notices)
        for notice in notices:
            click.echo(notice, err=True)
        if not as_json:
            _print_rows(rows)
        elif follow:
            click.echo("".join(json.dumps(row) + "\n" for row in rows), nl=False)
        else:
            for_json += rows
    if as_json:
        click.echo(json.dumps(for_json, indent=2))
    elif is_silent and tail != 0:
        click.echo("Nothing has been printed.", err=True)
        if wanted.task:
            click.echo("For what C code or a subprocess wrote, give the worker's --pid.", err=True)
        elif not wanted.actor:
            click.echo("Drivers are left out. For a submitted job, see `shoal job logs`.", err=True)


def _print_rows(rows: list[Row]) -> None:
    for are_gaps, group in itertools.groupby(rows, key=lambda row: bool(row["gap"])):
        texts = (as_text(row | {"source": escape_controls(row["source"])}) for row in group)
        click.echo("".join(texts), nl=False, err=are_gaps)
