"""What is known of a node: its labels, its pools of resources, and what holds them.

An agent keeps the true view of its own node, and sends copies to everyone who places work.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import (
    GPU,
    GPU_MEMORY,
    UNIT,
    Devices,
    ResourceSet,
    Shape,
    amount_in,
    as_written,
)

BACKFILL_MARGIN_S = 1.0
"""What backfilled work is allowed for getting started, beyond its time limit."""


class Allocation(Struct, frozen=True, array_like=True):
    """What one lease holds. Only leases that are preemptible or stuck are listed in a view."""

    held: Shape
    devices: Devices
    priority: int
    is_preemptible: bool
    is_actor: bool
    is_stuck: bool  # It waits for other work, or has outlasted a reservation.

    def yields_to(self, preemption_priority: int) -> bool:
        return self.is_preemptible and self.priority < preemption_priority


class Reservation(Struct, frozen=True, array_like=True):
    """Keeps the resources that become free for one request, or for one placement group."""

    shape: Shape
    priority: int
    # Deeper work of the same priority is let through, as running tasks may be waiting for it.
    # None lets no such work through.
    depth: int | None
    request: Request | None = None
    group: str = ""
    # The submitted jobs whose commands must end first, here or on another node with a reservation.
    waits_for: tuple[str, ...] = ()
    # Set while it has long waited for a command without a time limit. Of its own priority it then
    # keeps out only commands.
    yields_to_equals: bool = False
    starts_by: float | None = None  # The Unix time by which time limits free enough, if they do.
    backfill_s: float = 0.0  # Work with a shorter time limit ends before that. `at` renews this.

    def at(self, date: float) -> "Reservation":
        """The reservation as it applies to work that would be granted at a Unix time."""
        left_s = 0.0 if self.starts_by is None else self.starts_by - date - BACKFILL_MARGIN_S
        return replace(self, backfill_s=max(0.0, left_s))

    def admits(self, request: Request, free: ResourceSet) -> bool:
        """Whether a request that fits in what is free may have it."""
        if request == self.request or self.lets_through(request):
            return True
        return not self.contested_resource(request, free)

    def lets_through(self, request: Request) -> bool:
        """Whether other work may have even the resources that are reserved."""
        if request.priority > self.priority:
            return True
        if request.time_limit_s is not None and request.time_limit_s <= self.backfill_s:
            return True
        if any(job in self.waits_for for job in request.awaited_by):
            return True
        if request.priority < self.priority:
            return False
        is_deeper = self.depth is not None and request.depth > self.depth
        return is_deeper or (self.yields_to_equals and not request.is_command)

    def contested_resource(self, request: Request, free: ResourceSet) -> str | None:
        """A resource of which the request would leave less than is reserved, if there is one."""
        for name, amount in request.shape:
            if name == GPU and amount_in(self.shape, GPU_MEMORY):  # It may need one certain device.
                if not self._keeps_gpu_memory(request, free):
                    return name
                continue
            if name == GPU:  # Only whole devices are of use to a large request.
                left = (free.gpus.count(UNIT) - math.ceil(amount / UNIT)) * UNIT
            else:
                left = free.amount(name) - amount
            reserved = amount_in(self.shape, name)
            if reserved and left < reserved:
                return name
        return None

    def _keeps_gpu_memory(self, request: Request, free: ResourceSet) -> bool:
        if amount_in(as_written(self.shape), GPU):  # Several bundles, whose devices are not known.
            return False
        after = free.copy()
        after.take(request.shape, free.devices_for(request.shape))
        return bool(after.devices_for(self.shape))


class Loan(Struct, frozen=True, array_like=True):
    """CPUs that a command holds, and that count as free. See `lending.py`."""

    cpus: int
    depth: int  # The command's.


class ResourcePool(Struct, array_like=True):
    """The resources of a node, or of one bundle on it."""

    total: ResourceSet
    free: ResourceSet
    free_after_tasks: ResourceSet  # If every task and command ended. Others may never end.
    allocations: tuple[Allocation, ...] = ()
    reservation: Reservation | None = None
    loans: tuple[Loan, ...] = ()

    @classmethod
    def of(cls, total: ResourceSet) -> "ResourcePool":
        """A pool in which everything is free."""
        return cls(total, total.copy(), total.copy())

    def copy(self) -> "ResourcePool":
        return replace(self, free=self.free.copy(), free_after_tasks=self.free_after_tasks.copy())

    def lent_beyond_reach(self, request: Request) -> int:
        """How many of the CPUs that count as free the request may not have."""
        if not request.is_command:
            return 0
        return sum(loan.cpus for loan in self.loans if loan.depth >= len(request.awaited_by))

    def has_preemptible(self, preemption_priority: int) -> bool:
        return any(each.yields_to(preemption_priority) for each in self.allocations)

    def free_after_preemption(self, preemption_priority: int) -> ResourceSet:
        """What would be free at once, if all that yields to this priority were preempted."""
        result = self.free.copy()
        for allocation in self.allocations:
            if allocation.yields_to(preemption_priority):
                result.give(allocation.held, allocation.devices)
        return result

    def expected_free(self, preemption_priority: int) -> ResourceSet:
        """What work can count on if it waits and preempts. The result must not be changed."""
        if not self.allocations:
            return self.free_after_tasks
        result = self.free_after_tasks.copy()
        for allocation in self.allocations:
            yields = allocation.yields_to(preemption_priority)
            if allocation.is_actor and yields:
                result.give(allocation.held, allocation.devices)
            elif allocation.is_stuck and not allocation.is_actor and not yields:
                result.take(allocation.held, allocation.devices)
        return result


class JobUsage(Struct, array_like=True):
    """What one job holds on one node, and the lowest priority among its work there."""

    account: str
    held: dict[str, int]
    lowest_priority: int


class Ending(Struct, frozen=True, array_like=True):
    """What a command, or a task with a time limit, holds of a node, and until when at most."""

    held: Shape
    devices: Devices
    ends_by: float | None  # A Unix time. None for a command that has no time limit.
    command_of: str = ""  # The job, if it is a command.

    @property
    def is_unlimited_command(self) -> bool:
        return self.ends_by is None


class NodeView(Struct, array_like=True):
    """A node as it last described itself. Everyone but its own agent may hold a stale view."""

    node_id: str
    address: str  # Of its agent.
    labels: dict[str, str]
    resource_pool: ResourcePool
    bundles: dict[str, dict[int, ResourcePool]] = {}  # By placement group and index.
    actors: int = 0
    store_used: int = 0  # In bytes.
    version: int = 0
    is_guest: bool = False  # It only lets a driver outside the cluster take part, and runs no work.
    is_draining: bool = False
    usage: dict[str, JobUsage] = {}  # By job.
    waiting: int = 0  # The number of lease requests in its agent's queue.
    lowest_waiting: int = 0  # The lowest priority among those.
    drain_deadline: float = 0.0  # The Unix time at which a draining node ends its work, if known.
    endings: list[Ending] = []
    # The accounts with work that waits for room and could run here. Each has the Unix time since
    # which its oldest has waited, or infinity if the end of no task or command would let that in.
    waiting_accounts: dict[str, float] = {}
    is_cordoned: bool = False  # It takes no new work, except in the bundles that it has.

    @property
    def takes_work(self) -> bool:
        return not (self.is_guest or self.is_draining or self.is_cordoned)

    def uncordoned(self) -> "NodeView":
        return replace(self, is_cordoned=False) if self.is_cordoned else self

    def copy(self) -> "NodeView":
        bundles = {
            group: {index: pool.copy() for index, pool in pools.items()}
            for group, pools in self.bundles.items()
        }
        return replace(self, resource_pool=self.resource_pool.copy(), bundles=bundles)

    def endings_in_the_way(self, shape: Shape) -> list[Ending]:
        """Those that hold any resource of the shape."""
        return [
            each for each in self.endings if any(amount_in(each.held, name) for name, _ in shape)
        ]
