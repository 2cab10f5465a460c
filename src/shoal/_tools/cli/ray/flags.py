"""Flags that several `ray` commands take, and those of Ray's that Shoal does not honour."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from shoal._tools.cli.ray.addresses import dashboard_or_head

F = TypeVar("F", bound=Callable[..., Any])

PLAIN_OUTPUT = "This command has one style of output, without colour."


def note_no_effect(flag: str, reason: str) -> None:
    click.echo(f"{flag} has no effect in Shoal. {reason}", err=True)


def without_effect(reason: str, *flags: str, **settings: Any) -> Callable[[F], F]:
    """Accepts these flags, and says of each one that is given why it does nothing."""
    return _unhonoured(flags, lambda flag: note_no_effect(flag, reason), settings)


def refused(reason: str, *flags: str, **settings: Any) -> Callable[[F], F]:
    """For flags without which the command would not do what was asked."""

    def refuse(flag: str) -> None:
        raise click.ClickException(f"Shoal does not support {flag}. {reason}")

    return _unhonoured(flags, refuse, settings)


def _unhonoured(
    flags: tuple[str, ...], on_given: Callable[[str], None], settings: dict[str, Any]
) -> Callable[[F], F]:
    def check(context: click.Context, flag: click.Parameter, value: object) -> None:
        if context.get_parameter_source(flag.name or "") is click.core.ParameterSource.COMMANDLINE:
            on_given(max(flag.opts, key=len))

    def decorate(command: F) -> F:
        for flag in flags:
            names = flag.split("/")  # As in "-v/--verbose".
            add = click.option(*names, hidden=True, expose_value=False, callback=check, **settings)
            command = add(command)
        return command

    return decorate


def logging_options(command: F) -> F:
    command = without_effect(PLAIN_OUTPUT, "--log-style", "--log-color")(command)
    return without_effect(PLAIN_OUTPUT, "-v/--verbose", count=True)(command)


address_option = click.option(
    "--address",
    callback=lambda context, flag, given: dashboard_or_head(given),
    help="The head's host:port, or its dashboard's URL. By default, the cluster on this machine.",
)

timeout_option = click.option(
    "--timeout",
    "timeout_s",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=30,
    show_default=True,
    help="Seconds to wait for the cluster's answer.",
)
