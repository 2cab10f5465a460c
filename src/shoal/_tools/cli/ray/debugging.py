"""`ray stack` and `ray debug`."""

import click

from shoal._tools.cli.debug_actions import debug
from shoal._tools.cli.ray.flags import address_option, without_effect
from shoal._tools.cli.stacks import show_stacks


@click.command("stack")
@address_option
@click.argument("subject", required=False, metavar="[ID]")
def stack_command(address: str, subject: str | None) -> None:
    """Show where running code is: in every driver and busy worker, or in one."""
    show_stacks(address, subject, as_json=False)


@click.command("debug")
@address_option
@click.argument("subject", required=False, metavar="[ID]")
@without_effect("The list always has the ids.", "-v/--verbose", is_flag=True)
def debug_command(address: str, subject: str | None) -> None:
    """Attach pdb to a task or an actor that is paused at a breakpoint."""
    debug(address, subject)
