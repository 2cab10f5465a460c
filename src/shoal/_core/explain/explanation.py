"""The public answer to "why is this not running?"."""

from dataclasses import dataclass, field
from typing import Literal

from shoal._support.pickle_names import entry_point

State = Literal["pending", "running", "finished", "failed"]
Reason = Literal[
    "dependency",
    "busy",
    "too_large",
    "no_matching_node",
    "placement_group",
    "runtime_env",
    "actor_busy",
    "quota",
    "reserved",
    "cordoned",
    "deadlock",
    "breakpoint",
]


@entry_point("NodeVerdict")
@dataclass(frozen=True)
class NodeVerdict:
    """Whether one node could take a request, and if not, why.

    `reason` is "fits", "busy", "reserved", "too_large", "no_matching_node", "placement_group" (it
    has no suitable bundle), "has_bundle" (of the same STRICT_SPREAD group), "silent" (it did not
    answer), "draining" or "cordoned". `detail` is the resource or label in question.
    """

    reason: str
    detail: str = ""


@entry_point("Explanation")
@dataclass(frozen=True, repr=False)
class Explanation:
    """Why a task, actor, placement group or job is in its state. Print it to read the details."""

    kind: Literal["task", "actor", "placement group", "job"]
    id: str
    name: str
    state: State
    reason: Reason | None
    text: str
    nodes: dict[str, NodeVerdict] = field(default_factory=dict)  # By node id.
    cycle: list[str] = field(default_factory=list)  # In a deadlock, each waits for the next.
    count: int = 1  # How many subjects with the same explanation it stands for.

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text
