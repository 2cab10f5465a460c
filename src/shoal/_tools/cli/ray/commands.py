"""The top of the `ray` command: its list of commands, and the smallest of them."""

import click

from shoal._support.engine import ENGINE
from shoal._support.version import RAY_VERSION, __version__
from shoal._tools.cli.commands import CommandGroup
from shoal._tools.cli.ray.flags import PLAIN_OUTPUT, without_effect

_COMMAND_MODULES = {
    "debug": "shoal._tools.cli.ray.debugging",
    "get": "shoal._tools.cli.ray.state",
    "get-auth-token": "shoal._tools.cli.ray.auth_token",
    "health-check": "shoal._tools.cli.ray.status",
    "job": "shoal._tools.cli.ray.jobs",
    "kuberay-autoscaler": "shoal._tools.cli.ray.kuberay",
    "list": "shoal._tools.cli.ray.state",
    "memory": "shoal._tools.cli.ray.state",
    "stack": "shoal._tools.cli.ray.debugging",
    "start": "shoal._tools.cli.ray.nodes",
    "status": "shoal._tools.cli.ray.status",
    "stop": "shoal._tools.cli.ray.nodes",
    "summary": "shoal._tools.cli.ray.state",
    "timeline": "shoal._tools.cli.ray.state",
}

# Ray's commands that are not served, and Shoal's nearest.
_COUNTERPARTS = {
    "dashboard": "shoal dashboard",
    "down": "shoal down",
    "drain-node": "shoal node drain",
    "logs": "shoal logs",
    "symmetric-run": "shoal slurm",
    "up": "shoal up",
}


class _RayGroup(CommandGroup):
    """Says that it is Shoal when a script asks for a command that it lacks."""

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        command = super().get_command(context, name)
        if command is None and not context.resilient_parsing:
            advice = f"It has {', '.join(self.list_commands(context))}."
            if name in _COUNTERPARTS:
                advice = f"See `{_COUNTERPARTS[name]} --help`."
            context.fail(f"This `ray` is Shoal, which has no `ray {name}`. {advice}")
        return command


@click.group(cls=_RayGroup, modules=_COMMAND_MODULES)
@click.version_option(RAY_VERSION, message="ray, version %(version)s")
@without_effect(PLAIN_OUTPUT, "--logging-level", "--logging-format")
def ray() -> None:
    """Shoal, with the commands and flags of Ray."""
    if ENGINE == "ray":
        raise click.ClickException(
            f"This `ray` is Shoal {__version__}, and SHOAL_ENGINE=ray is set. For Ray's own "
            "command, write `shoal run ray`."
        )


@ray.command("disable-usage-stats")
def disable_usage_stats() -> None:
    """Has nothing to turn off."""
    click.echo("Shoal never reports usage.")
