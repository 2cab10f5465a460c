"""How a child process knows its parent: a forked one from memory, a spawned one from a variable."""

import os
import sys
from typing import NamedTuple

import msgspec

from shoal._core.protocol.messages import ParentsJob
from shoal._runtime.net.node_folder import Site

_VARIABLE = "_SHOAL_PARENT"


class Parent(msgspec.Struct, frozen=True, array_like=True):
    """A process that is connected to a cluster, as its children reach it."""

    pid: int
    address: str
    agent: str
    site: Site


class Inheritance(NamedTuple):
    """What a child needs in order to join. The last two are known only to one that was forked."""

    parent: Parent
    job: ParentsJob | None = None
    references: object = None  # The parent's `References`, to which the copied records belong.


pending: Inheritance | None = None
"""Set in a child that has its parent's references, and has not joined."""


def announce(parent: Parent) -> None:
    """Tells the processes that this one spawns from now on.

    The variables of a running "forkserver" cannot be changed, so its children are told otherwise.
    """
    os.environ[_VARIABLE] = _process_config()[_VARIABLE] = msgspec.json.encode(parent).decode()


def withdraw() -> None:
    os.environ.pop(_VARIABLE, None)
    _process_config().pop(_VARIABLE, None)


def _process_config() -> dict[str, str]:
    """What `multiprocessing` passes on to each new process. Without that package, it is unused."""
    process = sys.modules.get("multiprocessing.process")
    return process.current_process()._config if process else {}


def is_multiprocessing_child() -> bool:
    """Also while a spawned child unpickles its arguments, before it knows its parent."""
    process = sys.modules.get("multiprocessing.process")
    if process is None:
        return False
    is_starting = getattr(process.current_process(), "_inheriting", False)
    return is_starting or process.parent_process() is not None


def find() -> Inheritance | None:
    """What this process could join. A program that was started as a command joins nothing."""
    if pending is not None:
        return pending
    process = sys.modules.get("multiprocessing.process")
    started_by = process.parent_process() if process else None
    if started_by is None:
        return None
    for announced in _process_config().get(_VARIABLE), os.environ.get(_VARIABLE):
        if (
            announced
            and (parent := msgspec.json.decode(announced, type=Parent)).pid == started_by.pid
        ):
            return Inheritance(parent)
    return None
