"""Flags that several commands take."""

import click

address_option = click.option(
    "--address", help="The head's host:port. By default, the cluster running on this machine."
)
