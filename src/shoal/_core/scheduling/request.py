"""What work asks for: its resources, where it may run, and how it ranks against other work."""

from msgspec import Struct

from shoal._core.scheduling.labels import Selector
from shoal._core.scheduling.resources import CPU, UNIT, Shape, amount_in

TIMEOUT_GRACE_S = 1.0
"""Between the interrupt of a task that has run over its `timeout_s`, and the kill."""


class NodeAffinity(Struct, frozen=True, array_like=True):
    """Ties work to one node, as `NodeAffinitySchedulingStrategy` does."""

    node_id: str
    soft: bool  # If that node can never run it, it runs elsewhere instead of failing.
    spill_when_busy: bool = False
    fail_when_busy: bool = False


class Membership(Struct, frozen=True, array_like=True):
    """The placement group that work runs in."""

    group: str
    bundle: int  # -1 means any.
    captures_children: bool

    def allows(self, bundle: int) -> bool:
        return self.bundle in (-1, bundle)


class Request(Struct, frozen=True, array_like=True, cache_hash=True):
    """All that decides where and when work runs. Tasks with equal requests share leases."""

    shape: Shape
    selectors: tuple[Selector, ...] = ((),)  # The first choice, then the fallbacks.
    preferred: Selector = ()  # Among nodes with room, those that match this come first.
    spread: bool = False
    affinity: NodeAffinity | None = None
    membership: Membership | None = None
    for_actor: bool = False
    needs_cpu_node: bool = False  # A default actor holds no CPU, but lives only where there is one.
    depth: int = 0  # How many tasks are waiting for this one: its parent, and so on up.
    environment: str = ""  # The runtime environment, as canonical JSON.
    priority: int = 0  # Higher goes first.
    grace_s: float | None = None  # Set if it may be preempted: how long it gets to stop.
    priority_ceiling: int | None = None  # The lowest priority among its preemptible ancestors.
    time_limit_s: float | None = None  # Each task or command ends within this, killed if need be.
    is_command: bool = False  # It runs a submitted job's command, which is counted on to end.
    awaited_by: tuple[str, ...] = ()  # The submitted jobs whose commands may be waiting for it.
    starts_cold: bool = False  # Its worker must not come with packages that were preloaded.

    @property
    def threads(self) -> int:
        """How many threads its numerical libraries get."""
        return max(1, amount_in(self.shape, CPU) // UNIT)

    @property
    def preemption_priority(self) -> int:
        """It may preempt work whose priority is below this.

        It must not preempt one of its own ancestors, since that would cancel it.
        """
        if self.priority_ceiling is None:
            return self.priority
        return min(self.priority, self.priority_ceiling)


class JobPolicy(Struct, frozen=True, array_like=True, cache_hash=True):
    """Whose work it is, and the job's own weight and quota, which hold within its account.

    The account's weight and quota are not here, because they may change while the work waits.
    """

    job: str = ""  # The id of a submitted job, for its command and all its programs, or a driver's.
    weight: float = 1.0
    quota: Shape = ()
    account: str = ""
    user: str = ""
    parent_jobs: tuple[str, ...] = ()  # The submitted jobs from within which it was submitted.

    @property
    def job_and_parents(self) -> tuple[str, ...]:
        return (*self.parent_jobs, self.job)
