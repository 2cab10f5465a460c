"""Flags that several commands take."""

from typing import Any

import click

from shoal._support.sizes import SMALLEST_MEMORY, parse_size


class Size(click.ParamType):  # type: ignore[type-arg]  # Older clicks take no argument.
    """Whole bytes, from text such as 4G."""

    name = "size"

    def __init__(self, least_without_unit: int = 0) -> None:
        self._least_without_unit = least_without_unit

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return round(parse_size(str(value), self._least_without_unit))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Sizes(click.ParamType):  # type: ignore[type-arg]
    """Amounts of memory with commas between them, as in 24G,80G."""

    name = "sizes"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[int]:
        return [MEMORY.convert(each, param, ctx) for each in str(value).split(",")]


MEMORY = Size(SMALLEST_MEMORY)

address_option = click.option(
    "--address", help="The head's host:port. By default, the cluster running on this machine."
)
state_dir_option = click.option(
    "--state-dir", help="Read this state folder of a head, which need not be running."
)
