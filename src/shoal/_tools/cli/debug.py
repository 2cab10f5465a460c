"""The flags of `shoal debug`."""

import click

from shoal._tools.cli.flags import address_option


@click.command("debug")
@address_option
@click.argument("subject", required=False, metavar="[ID]")
@click.option("--list", "only_lists", is_flag=True, help="List what is paused, and exit.")
@click.option("--json", "as_json", is_flag=True, help="Print that list as JSON.")
def debug_command(
    address: str | None, subject: str | None, only_lists: bool, as_json: bool
) -> None:
    """Attach pdb to a task or an actor that is paused at a breakpoint.

    ID is the id or name of either, or a process id. Without one, you choose from a list.
    """
    from shoal._tools.cli.debug_actions import debug, show_pauses

    if only_lists or as_json:
        show_pauses(address, subject, as_json)
    else:
        debug(address, subject)
