"""Reads the flags that say at which ports a node's processes may listen."""

import re

import click

from shoal._runtime.net.node_folder import PortRanges

RAY_FIRST_PORT = 10002
RAY_LAST_PORT = 19999

_LOWEST = 1024
_HIGHEST = 65535


def port_ranges(first: int | None, last: int | None, listed: str | None) -> PortRanges:
    """As in Ray, a list takes priority, and a bound that is not given has a default."""
    if listed is not None:
        return tuple(_parse_range(part) for part in listed.split(","))
    if not first and not last:
        return ()
    if first is None:
        first = RAY_FIRST_PORT if last and last >= RAY_FIRST_PORT else _LOWEST
    if last is None:
        last = RAY_LAST_PORT if first <= RAY_LAST_PORT else _HIGHEST
    first, last = first or _LOWEST, last or _HIGHEST
    if first > last:
        raise click.UsageError(f"--min-worker-port ({first}) is above --max-worker-port ({last}).")
    return ((first, last),)


def _parse_range(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", text, re.ASCII):
        first, last = int(found[1]), int(found[2] or found[1])
        if 0 < first <= last <= _HIGHEST:
            return first, last
    raise click.UsageError(
        f"--worker-port-list has {text.strip()!r}, which is not a port or a range of ports. "
        "Write it as in 20000,20005-20010."
    )
