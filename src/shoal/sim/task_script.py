"""What a simulated task or actor call does, and the answer or error that it must give."""

import zlib
from typing import NamedTuple

from shoal._core.scheduling.labels import Selector, parse_selector
from shoal._core.scheduling.resources import Shape
from shoal.exceptions import RayError

ZONE = "zone"
ZONES = ("a", "b")
ENDLESS_S = 1e6


class TaskScript(NamedTuple):
    """Stands for a task's function and options. It is pickled as the task's argument."""

    name: int
    shape: Shape = ()
    seconds: float = 0.0
    size: int = 0  # Of its result in the store; 0 for a small one.
    retries: int = -1
    items: int = 0  # If not 0, it is a generator of so many.
    item_seconds: float = 0.0  # For each item.
    actor_limit: int = 0  # Of the unread items of all its actor's generators.
    fails_after_items: int = 0  # How many a generator yields before it `crashes` or `raises`.
    returns_ref: bool = False  # It puts its answer, and returns the reference.
    retains_refs: bool = False  # Its worker keeps its nested references a while, and gets none.
    max_calls: int = 0
    child: "TaskScript | None" = None  # It submits this with its own nested references, and waits.
    priority: int = 0
    grace_s: float | None = None  # It is preemptible, unless this is None.
    timeout_s: float = 0.0
    zone: str = ""  # See `selectors_for`.
    crashes: int = 0  # How many of its first runs end their process.
    raises: int = 0  # How many of its first runs raise.
    hangs: int = 0  # How many of its first runs go on until they are stopped.
    retries_errors: bool = False
    ignores_interrupts: bool = False  # It can only be killed.


class ScriptedError(RayError):
    """The error that a script tells its task to raise. The argument is the script's name."""


class GetFailed(RayError):
    """Wraps the error of a `get` with the object's key, so that the oracle can trace it."""

    def __init__(self, key: tuple[str, int], cause: RayError) -> None:
        super().__init__(key, cause)
        self.key = key
        self.cause = cause


def answer_of(script: TaskScript, inputs: list[int], nested_values: list[int]) -> int:
    """The result that a task must give. It depends on every value that the task reads."""
    child_answer = answer_of(script.child, [], nested_values) if script.child else 0
    values_read = inputs if script.retains_refs else inputs + nested_values
    return checksum(script.name, *values_read, child_answer)


def checksum(*numbers: int) -> int:
    return zlib.crc32(repr(numbers).encode())


def selectors_for(zone: str) -> tuple[Selector, ...]:
    """A zone is "a", "!a", "x,a" for a first choice and a fallback, or "" for anywhere."""
    return tuple(parse_selector({ZONE: choice} if choice else {}) for choice in zone.split(","))


def is_in_zone(labels: dict[str, str], zone: str) -> bool:
    """Worked out without the selectors, which are under test."""
    if zone.startswith("!"):
        return labels.get(ZONE) != zone[1:]
    return not zone or labels.get(ZONE) in zone.split(",")
