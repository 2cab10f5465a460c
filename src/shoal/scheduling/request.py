"""What work asks for, and what is known of a node."""

from msgspec import Struct
from msgspec.structs import replace

from shoal.scheduling.labels import Selector
from shoal.scheduling.resources import Ledger, Shape


class Affinity(Struct, frozen=True, array_like=True):
    node_id: str
    soft: bool
    spill_when_busy: bool = False
    fail_when_busy: bool = False


class Membership(Struct, frozen=True, array_like=True):
    """The placement group that work runs in. A bundle of -1 means any."""

    group: str
    bundle: int
    captures_children: bool


class Request(Struct, frozen=True, array_like=True, cache_hash=True):
    """All that decides where and when work runs. Tasks with equal requests share leases."""

    shape: Shape
    selectors: tuple[Selector, ...] = ((),)  # The first choice, then the fallbacks.
    preferred: Selector = ()
    spread: bool = False
    affinity: Affinity | None = None
    membership: Membership | None = None
    for_actor: bool = False
    needs_cpu_node: bool = False  # A default actor holds no CPU, but lives only where one is.
    depth: int = 0  # How many tasks wait above this one.
    environment: str = ""  # The runtime environment, as canonical JSON.
    priority: int = 0  # Higher goes first.
    grace_s: float | None = None  # If it may be preempted: how long it gets to stop.


class Entitlement(Struct, frozen=True, array_like=True, cache_hash=True):
    """A job's claim on the cluster. The programs of one submitted job share an account."""

    account: str = ""
    weight: float = 1.0
    quota: Shape = ()


class Room(Struct, array_like=True):
    """The resources of a node, or of one bundle on it."""

    total: Ledger
    free: Ledger
    unpinned: Ledger  # What would be free if every task ended: actors and bundles pin the rest.

    @classmethod
    def of(cls, total: Ledger) -> "Room":
        return cls(total, total.copy(), total.copy())

    def copy(self) -> "Room":
        return Room(self.total, self.free.copy(), self.unpinned.copy())


class NodeView(Struct, array_like=True):
    """A node as it last described itself. Everyone but its own agent may hold a stale one."""

    node_id: str
    address: str
    labels: dict[str, str]
    room: Room
    bundles: dict[str, dict[int, Room]] = {}
    actors: int = 0
    store_used: int = 0
    version: int = 0
    is_guest: bool = False  # It only lets a driver outside the cluster take part, and runs no work.
    is_draining: bool = False

    def copy(self) -> "NodeView":
        bundles = {
            group: {index: room.copy() for index, room in rooms.items()}
            for group, rooms in self.bundles.items()
        }
        return replace(self, room=self.room.copy(), bundles=bundles)
