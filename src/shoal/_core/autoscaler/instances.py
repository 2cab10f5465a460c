"""What the autoscaler needs of a provider, and what a provider says of its instances.

An instance is the pod, the job or the process in which one node runs.
"""

import enum
import re
import zlib
from typing import NamedTuple, Protocol

from shoal._core.scheduling.node_type import NodeType

POD_NAME_VARIABLE = "SHOAL_POD_NAME"

LabelChanges = dict[str, str | None]
"""New values of labels. None removes one."""


class Phase(enum.Enum):
    """Where an instance is in its life."""

    PENDING = "pending"  # It waits for a machine, or for an image.
    RUNNING = "running"
    ENDING = "ending"  # The provider is already removing it.
    ENDED = "ended"  # Or it will never start. What remains of it has to be removed.


class Instance(NamedTuple):
    """One entry of a provider's listing."""

    name: str  # Its node has the same name.
    type_name: str  # Empty for the head, which is listed only for its labels.
    phase: Phase
    detail: str = ""  # Why it waits, or why it ended.
    labels: dict[str, str] | None = None  # None if the provider keeps none.
    launched_as: str = ""  # The name that it was launched with, if the provider has chosen another.
    replica: str = ""  # Instances that share this can only be removed together.


class AsyncProvider(Protocol):
    """A provider whose calls do not block. It carries them out, and reports on them, in order."""

    poll_s: float  # The time between listings while nodes are launching.
    idle_poll_s: float  # The time between listings otherwise.
    launch_timeout_s: float

    def launch(self, node_type: NodeType, names: list[str]) -> None:
        """A call of `Autoscaler.launched` follows for each name."""

    def list(self) -> None:
        """A call of `Autoscaler.listed` follows."""

    def terminate(self, name: str) -> None: ...

    def relabel(self, name: str, changes: LabelChanges) -> None: ...

    def new_suffix(self) -> str:
        """Random letters and digits, to make an instance's name unique."""


def slug(name: str, longest: int) -> str:
    """The name in lower-case letters, digits and dashes. Different names stay different."""
    plain = re.sub("[^a-z0-9]+", "-", name.lower())
    if plain == name and len(name) <= longest:
        return name
    checksum = f"{zlib.crc32(name.encode()) % 16**6:06x}"
    return f"{plain[: longest - len(checksum) - 1].strip('-')}-{checksum}"
