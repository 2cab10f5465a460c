"""Reads the shell commands of a cluster.yaml: those that set a machine up and start its node."""

import re
from typing import NamedTuple

from shoal._support.yamlfiles import Entry

COMMAND_KEYS = (
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
)

# Where the shell itself runs `ray`, and so calls the function that stands in for it.
_COMMAND_POSITION = r"""(^|[;&|({\n]|\b(then|else|do)\s)\s*(\w+=("[^"]*"|'[^']*'|[^\s"'])*\s+)*"""
_PLAIN_START = re.compile(_COMMAND_POSITION + r"ray\s+start\b")
_PLAIN_START_OR_STOP = re.compile(_COMMAND_POSITION + r"ray\s+(start|stop)\b")
_ANY_START_OR_STOP = re.compile(r"\b(ray|shoal)\s+(start|stop)\b")


class Command(NamedTuple):
    title: str  # Its place in the file, such as "setup_commands[0]".
    text: str


class Commands(NamedTuple):
    """The commands of the head, or those of a worker."""

    initialization: list[Command]
    setup: list[Command]
    start: list[Command]

    @property
    def until_start(self) -> list[Command]:
        """The start commands, without those that follow the last with `ray start`."""
        last = max(i for i, each in enumerate(self.start) if _PLAIN_START.search(each.text))
        return self.start[: last + 1]


def read_commands(fields: dict[str, Entry], role: str) -> Commands:
    """`role` is "head" or "worker"."""

    def listed(key: str) -> list[Command]:
        entries = fields[key].list() if key in fields else []
        return [Command(each.path, _text(each)) for each in entries if not each.is_empty]

    start_key = f"{role}_start_ray_commands"
    if start := listed(start_key):
        _check_start_commands(fields[start_key])
    return Commands(
        initialization=listed("initialization_commands"),
        setup=listed("setup_commands") + listed(f"{role}_setup_commands"),
        start=start or [Command("starting Shoal", "ray start")],
    )


def _text(entry: Entry) -> str:
    if entry.is_mapping:
        raise entry.error("A command that has ': ' in it must be in quotes.")
    if "\0" in entry.text():
        raise entry.error("A command cannot have a NUL character.")
    return entry.text()


def _check_start_commands(commands: Entry) -> None:
    """A `ray` that Shoal does not stand in for would start Ray, or stop other clusters' nodes."""
    for entry in commands.list():
        text = entry.text()
        if len(_ANY_START_OR_STOP.findall(text)) > len(_PLAIN_START_OR_STOP.findall(text)):
            raise entry.error(
                "Write plain `ray start` and `ray stop` here, with no path and no other command "
                "such as sudo or env before them, so that Shoal can stand in for them. To choose "
                "an environment, activate it first or set provider.python."
            )
    if not any(_PLAIN_START.search(entry.text()) for entry in commands.list()):
        raise commands.error("None of these commands is `ray start`. Add it, or remove this key.")
