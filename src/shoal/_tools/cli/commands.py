"""The top of the `shoal` command: its list of commands, and how errors are shown."""

import importlib
from typing import Any

import click

from shoal._support.engine import ENGINE
from shoal._support.version import __version__
from shoal._tools.cli.run import run_program

# The module that defines each command, as a function named `<command>_command`.
_COMMAND_MODULES = {
    "account": "shoal._tools.cli.accounts",
    "dashboard": "shoal._tools.cli.dashboard",
    "debug": "shoal._tools.cli.debug",
    "down": "shoal._tools.cli.scaling",
    "env": "shoal._tools.cli.env",
    "explain": "shoal._tools.cli.explain",
    "health": "shoal._tools.cli.scaling",
    "job": "shoal._tools.cli.jobs",
    "lint": "shoal._tools.cli.lint",
    "list": "shoal._tools.cli.state",
    "logs": "shoal._tools.cli.state",
    "memory": "shoal._tools.cli.state",
    "node": "shoal._tools.cli.nodes",
    "profile": "shoal._tools.cli.stacks",
    "rl": "shoal._tools.cli.rl",
    "simulate": "shoal._tools.cli.simulate",
    "slurm": "shoal._tools.cli.scaling",
    "ssh-node": "shoal._tools.cli.ssh_node",
    "stack": "shoal._tools.cli.stacks",
    "start": "shoal._tools.cli.cluster",
    "status": "shoal._tools.cli.cluster",
    "stop": "shoal._tools.cli.cluster",
    "summary": "shoal._tools.cli.state",
    "timeline": "shoal._tools.cli.state",
    "up": "shoal._tools.cli.scaling",
    "usage": "shoal._tools.cli.accounts",
}
_ON_EITHER_ENGINE = ("run", "env", "rl", "lint")


class CommandGroup(click.Group):
    """Imports a command when it is used, and shows expected errors without a traceback."""

    def __init__(self, *arguments: Any, modules: dict[str, str], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._modules = modules

    def list_commands(self, context: click.Context) -> list[str]:
        return sorted([*self.commands, *self._modules])

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in self._modules:
            return self.commands.get(name)
        module = importlib.import_module(self._modules[name])
        command: click.Command = getattr(module, f"{name}_command".replace("-", "_"))
        return command

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, ImportError) as error:
            raise click.ClickException(str(error)) from None
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception as error:
            # Imported late, because with SHOAL_ENGINE=ray this module imports Ray.
            from shoal.exceptions import RayError

            if isinstance(error, RayError):
                raise click.ClickException(str(error)) from None
            raise


@click.group(cls=CommandGroup, modules=_COMMAND_MODULES)
@click.version_option(__version__)
@click.pass_context
def shoal(context: click.Context) -> None:
    """Shoal: a distributed runtime for Python with Ray's API."""
    if ENGINE == "ray" and context.invoked_subcommand not in _ON_EITHER_ENGINE:
        raise click.ClickException(
            f"`shoal {context.invoked_subcommand}` is for Shoal's own runtime, and "
            "SHOAL_ENGINE=ray is set. Unset it, or use the `ray` command."
        )


@shoal.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--advise", is_flag=True, help="At the end, report what made the program slow.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, required=True, metavar="PROGRAM...")
def run(advise: bool, arguments: tuple[str, ...]) -> None:
    """Run a Ray program on Shoal.

    Takes what `python` takes: `shoal run app.py --flag`, or `shoal run -m module`. It also takes a
    shell script or a command, in which `ray` is then Shoal: `shoal run launch.sh`.
    """
    run_program(["--advise", *arguments] if advise else list(arguments))
