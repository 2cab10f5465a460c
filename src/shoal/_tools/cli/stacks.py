"""`shoal stack` and `shoal profile`."""

import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from shoal._tools.cli.columns import escape_controls
from shoal._tools.cli.flags import address_option

if TYPE_CHECKING:
    from shoal._state.reader import Row

_SMALLEST_SHARE = 0.01  # Of a profile's call or thread. Less is left out of the printed tree.
_MOST_IDS_SHOWN = 3

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command("stack")
@address_option
@click.argument("subject", required=False, metavar="[ID]")
@_json_option
def stack_command(address: str | None, subject: str | None, as_json: bool) -> None:
    """Show where running code is: in every driver and busy worker, or in one.

    ID is the id or name of a task, an actor or a job, or a process id.
    """
    show_stacks(address, subject, as_json)


@click.command("profile")
@address_option
@click.argument("subject", required=False, metavar="[ID]")
@click.option(
    "--duration",
    "-d",
    "duration_s",
    type=float,
    default=5,
    show_default=True,
    help="Seconds to sample for, 60 at most.",
)
@click.option("--folded", is_flag=True, help="Print folded stacks, as flame graph tools read them.")
@_json_option
def profile_command(
    address: str | None, subject: str | None, duration_s: float, folded: bool, as_json: bool
) -> None:
    """Sample where running code spends its time. ID is as for `shoal stack`."""
    from shoal._core.protocol.messages import LONGEST_PROFILE_S

    if not 0 < duration_s <= LONGEST_PROFILE_S:
        raise click.UsageError(f"--duration must be above 0, and {LONGEST_PROFILE_S:g} at most.")
    if folded and as_json:
        raise click.UsageError("Give either --folded or --json.")
    rows = _read(address, subject, duration_s)
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif folded:
        for row in rows:
            if row["note"]:
                _echo(f"{row['title']}: {row['note']}", err=True)
            for line in _folded(row["tree"], [row["title"]]):
                _echo(line)
    else:
        _print_entries([[*_heading(row), *_profile_lines(row["tree"])] for row in rows])
    _fail_if_unanswered(subject, rows)


def show_stacks(address: str | None, subject: str | None, as_json: bool) -> None:
    rows = _read(address, subject, duration_s=0)
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        _print_entries([[*_heading(row), *_stack_lines(row["stacks"])] for row in rows])
    _fail_if_unanswered(subject, rows)


def _read(address: str | None, subject: str | None, duration_s: float) -> list["Row"]:
    from shoal._state.reader import StateReader, connect
    from shoal._state.stack_targets import every_process, find_targets
    from shoal._state.stacks import SAMPLING_TIMEOUT_S, profile_rows, stack_rows

    cluster = StateReader(connect(address, duration_s + SAMPLING_TIMEOUT_S))
    targets = every_process(cluster) if subject is None else find_targets(cluster, subject)
    rows = (
        profile_rows(cluster, targets, duration_s) if duration_s else stack_rows(cluster, targets)
    )
    if subject is None:
        for gap in dict.fromkeys(cluster.gaps):
            _echo(gap, err=True)
    return rows


def _fail_if_unanswered(subject: str | None, rows: list["Row"]) -> None:
    if subject is not None and not any(row["has_answered"] for row in rows):
        raise click.exceptions.Exit(1)


def _print_entries(entries: list[list[str]]) -> None:
    texts = ["\n".join(map(escape_controls, lines)) for lines in entries]
    click.echo("\n\n".join(texts) or "Nothing is running.")


def _heading(row: "Row") -> list[str]:
    from shoal._core.ids import short_id

    heading = row["title"]
    if row["pid"]:
        heading += f", pid {row['pid']}"
    if row["node_id"]:
        heading += f" on node {short_id(row['node_id'])}"
    return [heading, f"  {row['note']}"] if row["note"] else [heading]


def _stack_lines(stacks: list["Row"]) -> Iterator[str]:
    for stack in stacks:
        ids = stack["task_ids"][:_MOST_IDS_SHOWN]
        if more := len(stack["task_ids"]) - len(ids):
            ids.append(f"and {more:,} more")
        heading = f"{stack['title']} ({', '.join(ids)})" if ids else stack["title"]
        yield f"  {heading}:" if stack["frames"] else f"  {heading}"
        for frame in stack["frames"]:
            yield f'    File "{frame["path"]}", line {frame["line"]}, in {frame["function"]}'
            if frame["source"]:
                yield f"      {frame['source']}"


def _profile_lines(tree: list["Row"]) -> Iterator[str]:
    for root in tree:
        yield f"  {root['title']}, {root['seconds']:.2f} s:"
        yield from _share_lines(root["children"], root["seconds"], depth=0)


def _share_lines(nodes: list["Row"], total_s: float, depth: int) -> Iterator[str]:
    for node in nodes:
        if node["seconds"] >= _SMALLEST_SHARE * total_s > 0:
            share = f"{node['seconds'] / total_s:6.0%}"
            yield f"  {share}  {'  ' * depth}{_label(node)}  {node['source']}".rstrip()
            yield from _share_lines(node["children"], total_s, depth + 1)


def _folded(nodes: list["Row"], callers: list[str]) -> Iterator[str]:
    """One line for each stack, which ends with its milliseconds."""
    for node in nodes:
        stack = [*callers, node.get("title") or _label(node)]
        own_s = node["seconds"] - sum(child["seconds"] for child in node["children"])
        if milliseconds := round(1000 * own_s):
            yield f"{';'.join(each.replace(';', ',') for each in stack)} {milliseconds}"
        yield from _folded(node["children"], stack)


def _label(frame: "Row") -> str:
    return f"{frame['function']} ({os.path.basename(frame['path'])}:{frame['line']})"


def _echo(line: str, err: bool = False) -> None:
    """Names and source lines are the program's, and must not steer the terminal."""
    click.echo(escape_controls(line), err=err)
