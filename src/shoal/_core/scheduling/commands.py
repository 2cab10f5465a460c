"""What the command of a submitted job asks the scheduler for, when it names no resources.

Such a command is most often a driver, which leaves the work to its tasks. It holds no CPU, but it
takes a *slot*, so that a thousand of them do not start at once. Slots are parts of an implicit
resource, so commands wait for them in the same queue as for anything else. Each depth of steps has
its own, or jobs that wait for their steps could hold them all.
"""

from shoal._core.scheduling.resources import IMPLICIT_PREFIX, UNIT, Shape

_SLOT_PREFIX = IMPLICIT_PREFIX + "command_slot_"
_FEWEST_SLOTS = 8
_MOST_SLOTS = 64


def slot_shape(head_cpus: int, depth: int) -> Shape:
    """One slot. A node has as many as the head has CPUs, within bounds."""
    slots = max(_FEWEST_SLOTS, min(head_cpus, _MOST_SLOTS))
    return ((f"{_SLOT_PREFIX}{depth}", UNIT // slots),)


def is_command_slot(name: str) -> bool:
    return name.startswith(_SLOT_PREFIX)
