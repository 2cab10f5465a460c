"""What the command of a submitted job holds, when it asks for no CPU or GPU.

Such a command is most often a driver, which leaves the work to its tasks. It takes a *slot*, so
that a thousand of them do not start at once. Slots are parts of an implicit resource, so commands
wait for them in the same queue as for anything else. Each depth of steps has its own, or jobs that
wait for their steps could hold them all.
"""

from collections.abc import Iterable

from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.resources import CPU, GPU, GPU_MEMORY, IMPLICIT_PREFIX, UNIT, Shape

STOP_GRACE_S = 3.0
"""From SIGTERM to SIGKILL, when a command is stopped or reaches its time limit."""

_SLOT_PREFIX = IMPLICIT_PREFIX + "command_slot_"
_MOST_SLOTS = 64  # Such commands mostly run on the head, however large the cluster is.


def needs_slot(shape: Shape) -> bool:
    """Whether what it asks for would let a great many such commands share one node."""
    return not any(
        name in (CPU, GPU, GPU_MEMORY) or (name != "memory" and amount >= UNIT)
        for name, amount in shape
    )


def slot_size(nodes: Iterable[NodeView]) -> int:
    """In units. A node has as many slots as the whole cluster has CPUs, within bounds."""
    cpus = 0
    for node in nodes:
        cpus += node.resource_pool.total.amount(CPU)
        if cpus >= _MOST_SLOTS * UNIT:
            return UNIT // _MOST_SLOTS
    return UNIT // max(1, cpus // UNIT)


def slot_name(depth: int) -> str:
    return f"{_SLOT_PREFIX}{depth}"


def is_command_slot(name: str) -> bool:
    return name.startswith(_SLOT_PREFIX)
