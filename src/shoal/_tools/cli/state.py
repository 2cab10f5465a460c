"""The flags of `shoal list`, `summary`, `logs`, `memory` and `timeline`."""

from typing import Any

import click

from shoal._support.spelling import unknown
from shoal._tools.cli.flags import address_option, state_dir_option

KINDS = ("tasks", "actors", "nodes", "objects", "placement-groups", "jobs", "workers", "events")
_SAVED_KINDS = ("tasks", "actors", "nodes", "placement-groups")

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_limit_option = click.option(
    "--limit", type=click.IntRange(0), default=100, show_default=True, help="The most rows to show."
)
_internal_option = click.option(
    "--internal",
    "with_internal",
    is_flag=True,
    help="Include the libraries' own helper actors, and their calls.",
)


class Kind(click.Choice):  # type: ignore[type-arg]
    """A kind of record, which may also be singular, in capitals or with underscores."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        word = value.lower().replace("_", "-").removesuffix("s") + "s"
        if word == "cluster-events":  # Ray's name.
            word = "events"
        if word not in self.choices:
            self.fail(unknown("kind", value, self.choices), param, ctx)
        return str(word)


@click.command("list")
@address_option
@click.argument("kind", type=Kind(KINDS))
@click.option(
    "--filter",
    "-f",
    "filters",
    multiple=True,
    metavar="KEY=VALUE",
    help="Show only rows that match. Also KEY!=VALUE. May be repeated.",
)
@click.option("--search", metavar="TEXT", help="Find tasks, actors or events by name, id or error.")
@click.option(
    "--sort",
    "order",
    metavar="[-]KEY",
    help="Sort by a field. With a minus the largest is first, as in --sort=-duration_s.",
)
@_internal_option
@_limit_option
@click.option("--detail", is_flag=True, help="Show every field, errors among them.")
@click.option("--since", help="Of events: a time ago, such as 2h, or a date, as 2026-03-01T14:30.")
@click.option("--until", help="Of events: the end of the range, written like --since.")
@click.option("--follow", is_flag=True, help="Of events: keep printing new ones.")
@state_dir_option
@_json_option
def list_command(kind: str, **flags: Any) -> None:
    """List tasks, actors, nodes, objects, placement groups, jobs, workers or events."""
    if kind == "events":
        from shoal._tools.cli.events import show_events

        order, with_internal = flags.pop("order"), flags.pop("with_internal")
        if order is not None or with_internal:
            raise click.UsageError("Events come in order of time, with no --sort or --internal.")
        show_events(**flags)
        return
    for name in "since", "until", "follow":
        if flags.pop(name) not in (None, False):
            raise click.UsageError(f"--{name.replace('_', '-')} is only for `shoal list events`.")
    if flags["state_dir"] is not None and kind not in _SAVED_KINDS:
        kinds = ", ".join(_SAVED_KINDS)
        raise click.UsageError(f"--state-dir is only for {kinds}, events and `shoal job list`.")
    from shoal._tools.cli.state_actions import show_list

    show_list(kind=kind, **flags)


@click.command("summary")
@address_option
@click.argument("kind", type=Kind(("tasks", "actors", "objects")), required=False)
@_internal_option
@_json_option
def summary_command(**flags: Any) -> None:
    """Count tasks, actors and objects by state."""
    from shoal._tools.cli.state_actions import show_summary

    show_summary(**flags)


@click.command("logs")
@address_option
@state_dir_option
@click.argument("subject", required=False, metavar="[ID]")
@click.option("--task", help="A task's id, or that of its result.")
@click.option("--actor", help="An actor's name or id.")
@click.option("--node", help="A node's name or id, also if it is dead.")
@click.option("--job", help="A job's id. For its driver's output, see `shoal job logs`.")
@click.option("--pid", type=click.IntRange(1), help="A worker's process id.")
@click.option("--err/--out", "is_stderr", default=None, help="Show only stderr, or only stdout.")
@click.option(
    "--tail",
    type=click.IntRange(-1),
    help="How many lines to show, or -1 for all. Default: 1000.",
)
@click.option("--follow", "-f", is_flag=True, help="Keep printing new lines.")
@_json_option
def logs_command(**flags: Any) -> None:
    """Show what tasks and actors have printed: all of them, or just one.

    ID is a task's id, or the id or name of an actor.
    """
    from shoal._tools.cli.log_actions import show_logs

    show_logs(**flags)


@click.command("memory")
@address_option
@_limit_option
@_json_option
def memory_command(**flags: Any) -> None:
    """Show the largest objects, and who keeps each alive."""
    from shoal._tools.cli.state_actions import show_memory

    show_memory(**flags)


@click.command("timeline")
@address_option
@click.argument("path", required=False, type=click.Path(dir_okay=False))
@click.option("--output", "-o", type=click.Path(dir_okay=False), help="The same as PATH.")
@click.option("--json", "as_json", is_flag=True, help="Print the trace itself.")
def timeline_command(**flags: Any) -> None:
    """Write recent tasks as a trace that Perfetto opens, by default to timeline-TIME.json."""
    from shoal._tools.cli.state_actions import write_timeline

    write_timeline(**flags)
