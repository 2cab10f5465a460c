"""Decides whether a command reads a running cluster or a state folder, and says which."""

from typing import TYPE_CHECKING

import click

from shoal._core.scheduling import phrases
from shoal._runtime.client.site_lookup import address_for_tools
from shoal._runtime.net.discovery import local_nodes

if TYPE_CHECKING:
    from shoal._state.state_folder import StateFolder


def folder_to_read(
    address: str | None, state_dir: str | None, follows: bool = False
) -> "StateFolder | None":
    """None if the command is to ask a cluster. Pass it `address_option` and `state_dir_option`."""
    if state_dir is not None and address is not None:
        raise click.UsageError("Give --address or --state-dir, not both.")
    if state_dir is not None and follows:
        raise click.UsageError(
            "--follow needs a running cluster, so it cannot go with --state-dir."
        )
    if state_dir is None and (follows or _means_a_cluster(address)):
        return None
    # It imports the whole control service, which a command that asks a cluster does without.
    from shoal._state.state_folder import StateFolder, default_folders

    if state_dir is not None:
        folder = StateFolder(state_dir)
        click.echo(folder.describe(), err=True)
        return folder
    paths = default_folders()
    if not paths:
        return None
    folder = StateFolder(paths[0])
    click.echo(f"No cluster is running on this machine. {folder.describe()}", err=True)
    if others := phrases.listing(paths[1:]):
        click.echo(f"With --state-dir, it can also read {others}.", err=True)
    return folder


def _means_a_cluster(address: str | None) -> bool:
    is_named = address is not None or address_for_tools() != "auto"
    return is_named or bool(local_nodes(also_rejoining=True))
