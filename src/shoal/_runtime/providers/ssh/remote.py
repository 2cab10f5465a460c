"""What is done to one machine: setting it up, and describing, starting and stopping its node.

Each is a script for bash. The user's commands are the only text in it that is not quoted as data.
"""

import hashlib
import importlib.resources
import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from shlex import quote
from typing import NamedTuple

import msgspec

from shoal._core.protocol.addresses import split_host_port
from shoal._runtime.providers.base import ProviderError
from shoal._runtime.providers.ssh.commands import Command, Commands
from shoal._runtime.providers.ssh.connection import Connection
from shoal._runtime.providers.ssh.mounts import under_home
from shoal._runtime.providers.ssh.records import (
    DESCRIPTION_FILE,
    ORDER_FILE,
    Description,
    Order,
)

_FUNCTIONS = importlib.resources.files(__package__).joinpath("machine.sh").read_text()
_NOT_INSTALLED = (
    "Shoal is not on the PATH there. Install it with setup_commands, or set provider.python."
)
FORGET_SETUP = 'rm -f "$folder/initialized" "$folder/set-up"'


class Setup(NamedTuple):
    """What a machine needs before its node can start."""

    commands: Commands
    files: Mapping[str, str]  # The local path, by the path on the machine.
    files_digest: str
    rsync_flags: list[str]
    python: str  # Empty for the `shoal` on the machine's PATH.


class RemoteMachine:
    """One cluster's part of a machine. `folder` is under the user's home there."""

    def __init__(self, connection: Connection, folder: str) -> None:
        self._connection = connection
        self._folder = f'"$HOME"/{quote(folder)}'

    def run(self, *lines: str) -> dict[str, str]:
        return self._connection.run("\n".join([f"folder={self._folder}", _FUNCTIONS, *lines]))

    def describe(self, setup: Setup, order: Order, may_have_node: bool) -> Description:
        """Sets the machine up, and finds out what its node has or would have."""
        self._copy_files(setup)
        order = msgspec.structs.replace(order, only_describe=True)
        results = self.run(
            "lock_folder",
            "" if may_have_node else "stop_node",
            *_setup_lines(setup),
            *self._start_lines(setup, order, setup.commands.until_start),
        )
        return self._description_in(results)

    def start(
        self, setup: Setup, order: Order, before: Iterable[str], after: Iterable[str] = ()
    ) -> tuple[Description, dict[str, str]]:
        """Sets the machine up, and starts a node unless one is running.

        `before` and `after` are lines to run around the start. Their results are returned too.
        """
        self._copy_files(setup)
        start = self._start_lines(setup, order, setup.commands.start)
        results = self.run("lock_folder", *_setup_lines(setup), *before, *start, *after)
        return self._description_in(results), results

    def stop(self, forget_setup: bool = False) -> bool:
        """Returns whether a node was running."""
        return "stopped" in self.run("stop_node", FORGET_SETUP if forget_setup else "")

    def _copy_files(self, setup: Setup) -> None:
        if not setup.files:
            return
        parents = [os.path.dirname(under_home(path, ".").rstrip("/")) for path in setup.files]
        make_parents = f"mkdir -p -- {' '.join(quote(path or '/') for path in parents)} || exit"
        home = self.run("step file_mounts", make_parents, 'result home "$HOME"')["home"]
        for target, source in setup.files.items():
            path = under_home(target, home)
            if PurePath(home).is_relative_to(os.path.normpath(path)):
                # The head passes on all that it has at that path, which would include its keys.
                raise ProviderError(f"{target} holds the whole home. Name a path under it.")
            self._connection.copy(source, path, setup.rsync_flags)

    def _start_lines(self, setup: Setup, order: Order, commands: list[Command]) -> list[str]:
        head_ip = split_host_port(order.head)[0] if order.head else order.head_ip
        ray = self._ray_function(setup.python, order.only_describe)
        stated = order.node_type
        offer = stated.resources, stated.labels, stated.gpu_sizes
        settings = _digest(offer, order.port, setup.commands.start, setup.python)
        return [
            "if ! node_is_running; then",
            write_file("started-with", settings),
            write_file(ORDER_FILE, msgspec.json.encode(order).decode()),
            f'rm -f "$folder/{DESCRIPTION_FILE}"',
            *_run_each(commands, f"export RAY_HEAD_IP={quote(head_ip)}; {ray}"),
            "fi",
            f"file_is started-with {settings} || result outdated yes",
            "send_description",
        ]

    def _description_in(self, results: dict[str, str]) -> Description:
        description = msgspec.json.decode(results["description"], type=Description)
        if "outdated" in results:
            description.warnings.append(
                f"The node on {self._connection.host} keeps the resources, labels and flags with "
                "which it was started. To restart it, drain a worker with `shoal node drain`, or "
                "run `shoal down` first."
            )
        return description

    def _ray_function(self, python: str, only_describe: bool) -> str:
        """Stands in for `ray` in the start commands."""
        if python:
            program = f"~/{quote(python[2:])}" if python.startswith("~/") else quote(python)
            shoal = f"{program} -P -m shoal"
        else:
            shoal = f"type -P shoal >/dev/null || {{ echo {quote(_NOT_INSTALLED)}; exit 127; }}; "
            shoal += "command shoal"
        # What follows `ray start` in a command counts on a running node.
        leave = '; status=$?; [ "$1" = start ] && exit $status; return $status'
        call = f'{shoal} ssh-node ray {self._folder} "$@"{leave if only_describe else ""}'
        return f"function ray {{ {call}; }}; "


def write_file(name: str, content: str) -> str:
    """The line of a script that writes a private file in the machine's folder."""
    return f"write_file {name} {quote(content)}"


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _setup_lines(setup: Setup) -> list[str]:
    """Commands run again when they or the files change, and initialization also after a reboot."""
    initialization, commands = setup.commands.initialization, setup.commands.setup
    digest = _digest(initialization, commands, setup.files_digest)
    return [
        *_once("initialized", f"{digest}-$boot_id", initialization),
        *_once("set-up", digest, commands),
    ]


def _once(file: str, stamp: str, commands: list[Command]) -> list[str]:
    return [
        f'if ! file_is {file} "{stamp}"; then',
        *_run_each(commands),
        f'write_file {file} "{stamp}"',
        "fi",
    ]


def _run_each(commands: list[Command], prelude: str = "") -> list[str]:
    return [
        f"run_command {quote(title)} {quote(f'{prelude}(eval {quote(text)})')}"
        for title, text in commands
    ]
