"""The one hook by which a tool, such as `shoal run --advise`, watches what a program asks for.

The tool names a factory in an environment variable, which the program's local workers inherit.
Without it `current` is None, and each place that would call the observer only checks for that.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:  # So that a command can name the variable without loading the runtime.
    from shoal._core.owner.records import ObjectRecord
    from shoal._core.owner.task_events import TaskEvent
    from shoal._core.owner.tasks import Task
    from shoal._core.scheduling.node_view import NodeView
    from shoal._runtime.serialization.layout import Pickled

OBSERVER_VARIABLE = "_SHOAL_OBSERVER"
"""Its value is `module:name`, for a callable that takes no arguments and returns an `Observer`."""


class ClientState(NamedTuple):
    """Live views of a client, for reading only. Other threads may change them at any time."""

    pending_tasks: dict[int, Task]  # By number, in the order of submission.
    nodes: dict[str, NodeView]  # By the address of their agent.
    agent: str  # Of this process's node.
    current_call_name: Callable[[], str | None]


class Observer(Protocol):
    """Its methods run in the thread that uses the API, unless they say otherwise."""

    def on_connect(self, state: ClientState) -> None:
        """A client has been made. Its tasks are numbered from the beginning."""

    def on_decorate(self, target: object, took_s: float) -> None:
        """`remote` has been applied to a function or a class. There may be no client yet."""

    def on_register(self, target: object, size: int, took_s: float) -> None:
        """A remote function or an actor class has been pickled."""

    def on_large_arguments(self, name: str, arguments: Pickled) -> None:
        """The arguments of a call or a constructor are too large to travel in the call."""

    def on_submit(self, task: Task) -> None:
        """A task or an actor call is about to be submitted."""

    def on_attempt_ended(self, event: TaskEvent) -> None:
        """Called inside a step, in any thread. So it must be quick, and must not use the API."""

    def on_wait(self, task: Task) -> Callable[[], None] | None:
        """A `get` or `await` begins to wait for one task. Returns what to call at the end."""

    def on_get_many(self, records: list[ObjectRecord]) -> None:
        """A `get` of several objects has returned or raised."""


def _load() -> Observer | None:
    module, _, name = os.environ.get(OBSERVER_VARIABLE, "").partition(":")
    if not module:
        return None
    factory: Callable[[], Observer] = getattr(importlib.import_module(module), name)
    return factory()


current = _load()
