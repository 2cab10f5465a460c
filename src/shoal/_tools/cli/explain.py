"""`shoal explain`."""

import dataclasses
import json

import click

from shoal._tools.cli.flags import address_option


@click.command("explain")
@address_option
@click.argument("subject", required=False, metavar="[ID]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def explain_command(address: str | None, subject: str | None, as_json: bool) -> None:
    """Say why work waits: all of it, or one job, task, actor or placement group.

    ID is a job's, an object's or a task's id, or the id or name of an actor or a group.
    """
    from shoal._api.explain import explain, explain_all
    from shoal._api.lifecycle import init
    from shoal._core.scheduling.phrases import unseen_work

    with init(address or "auto", _is_listed=False):
        explanations, silent = explain_all() if subject is None else ([explain(subject)], 0)
    if silent and not explanations:
        raise click.ClickException(f"{unseen_work(silent)} Try again.")
    if as_json:
        records = list(map(dataclasses.asdict, explanations))
        click.echo(json.dumps(records if subject is None else records[0], indent=2))
    else:
        click.echo("\n\n".join(map(str, explanations)) or "Nothing is waiting.")
