"""One seeded run: a small cluster, random programs, faults, and then a time to recover."""

import gc
from collections.abc import Callable

from shoal.scheduling.resources import UNIT
from shoal.sim.cluster import Cluster
from shoal.sim.contention import contend
from shoal.sim.driver import Driver
from shoal.sim.faults import Faults
from shoal.sim.invariants import Inspector
from shoal.sim.work import WorkerProcess
from shoal.sim.world import World
from shoal.wire.addresses import name_of

_NODE: dict[str, float] = {
    "CPU": 2,
    "GPU": 1,
    "slot": 1,
    "seat": 1,
    "desk": 3,
    "object_store_memory": 2**20,
}
_QUOTA = (("CPU", 2 * UNIT), ("GPU", UNIT), ("seat", 3 * UNIT), ("slot", UNIT))
_CONTENTION_EVERY = 20
_NODE_TIMEOUT_S = 2.0
_RECOVERY_S = 120.0


def run_seed(seed: int, trace: Callable[[str], None] | None = None) -> World:
    """Raises if an invariant is broken. The same seed always does the same."""
    collects = gc.isenabled()
    gc.disable()  # The timing of a collection is the one thing that a seed does not fix.
    try:
        world = World(seed, trace)
        (contend if seed % _CONTENTION_EVERY == 1 else _play)(world)
        return world
    finally:
        if collects:
            gc.enable()


def _play(world: World) -> None:
    random = world.random
    head = {**_NODE, "CPU": random.choice((0, 1, 2)), "GPU": 0}
    cluster = Cluster(world, head, _NODE_TIMEOUT_S, random.choice((0.0005, 0.005, 0.05)))
    for _ in range(random.randint(2, 3)):
        cluster.add_node(dict(_NODE))
    inspector = Inspector(cluster)
    world.after_step = inspector.after_step
    assert world.run_until(lambda: all(n.agent.cluster.has_joined for n in cluster.nodes), 5)

    drivers = [
        Driver(cluster, node, random.choice((1, 3)), random.choice(((), (), _QUOTA)))
        for node in cluster.nodes[: random.choice((1, 1, 2))]
    ]
    has_priorities, preempts = random.choice(((False, False), (True, False), (True, True)))
    for driver in drivers if has_priorities else ():
        driver.priorities = (0, 0, -1, 5)
        driver.graces_s = (None, None, 0.0, 1.0) if preempts else (None,)
        driver.errors_are_excused = preempts  # A worker that is killed takes its objects along.
    if len(drivers) == 1:  # Tasks that compete with its group. Two groups could shut them out.
        drivers[0].shapes += ((("seat", UNIT),),) * 2
    for driver in drivers:
        driver.begin(driver.run(random.randint(5, 30) // len(drivers)))

    def excuse() -> None:
        for driver in drivers:
            driver.errors_are_excused = True

    faults, may_kill = Faults(cluster, excuse), random.random() < 0.7
    for _ in range(random.randint(0, 6)):
        steps = world.steps + random.randint(1, 150)  # So that faults fall where things happen.
        world.run_until(lambda: world.steps >= steps, 1.0)  # noqa: B023
        faults.strike(may_kill)
    if may_kill and len(drivers) > 1 and random.random() < 0.3:
        drivers[1].node.end_tenant(name_of(drivers[1].address))

    def all_are_done() -> bool:
        return all(d.is_done or not d.is_alive for d in drivers) and world.now > faults.quiet_at

    assert world.run_until(all_are_done, _RECOVERY_S, 0.01), _describe_hang(drivers)
    warnings = [text for driver in drivers for text in driver.warnings]
    assert not any("deadlock" in text for text in warnings), f"a false alarm: {warnings}"
    is_clean = world.run_until(lambda: not inspector.leftovers(), _RECOVERY_S, 0.05)
    assert is_clean, f"with every reference dropped, {inspector.leftovers()}"

    for driver in drivers:
        driver.step(driver.exit)

    def workers() -> list[str]:
        return [a for a, p in world.processes.items() if isinstance(p, WorkerProcess)]

    is_empty = world.run_until(
        lambda: not workers() and not inspector.leftovers(), _RECOVERY_S, 0.05
    )
    assert is_empty, f"with every driver gone, {workers()} run and {inspector.leftovers()}"


def _describe_hang(drivers: list[Driver]) -> str:
    waiting = {d.address: sorted(d.owner.tasks.pending) for d in drivers if d.is_alive}
    return f"feasible work never finished; tasks pending: {waiting}"
