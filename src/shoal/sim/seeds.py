"""The run of one seed: a small cluster, random programs, faults, and then time to recover."""

import gc
from collections.abc import Callable

from shoal._core.scheduling.resources import UNIT
from shoal.sim.accounts import run_accounts
from shoal.sim.checks.invariants import InvariantChecker
from shoal.sim.cluster import Cluster
from shoal.sim.contention import run_contention
from shoal.sim.engine.world import World
from shoal.sim.faults import Faults
from shoal.sim.job_contention import run_job_contention
from shoal.sim.processes.worker import WorkerProcess
from shoal.sim.programs.driver import Driver
from shoal.sim.programs.features import find_detached_work
from shoal.sim.programs.job_client import JobClient
from shoal.sim.programs.random_driver import RandomDriver
from shoal.sim.resources import ACTOR_SLOT, GROUP_SLOT, LICENCE, SCARCE, TASK_SLOT
from shoal.sim.task_script import ZONE, ZONES

_NODE: dict[str, float] = {
    "CPU": 2,
    "GPU": 1,
    TASK_SLOT: 1,
    GROUP_SLOT: 1,
    ACTOR_SLOT: 3,
    "object_store_memory": 2**20,
}
_QUOTA = (("CPU", 2 * UNIT), ("GPU", UNIT), (GROUP_SLOT, 3 * UNIT), (TASK_SLOT, UNIT))
_GPU_SIZES = (24 * 2**30, 16 * 2**30, 40 * 2**30)  # Of the GPU of each node but the head.
_CONTENTION_EVERY = 20
_ACCOUNTS_EVERY = 40
_CONTENTION_RUNS = {1: run_contention, 16: run_job_contention}  # By the remainder.
_LIBRARY_FEATURES_EVERY = 5
_NODE_TIMEOUT_S = 2.0
_RECOVERY_S = 120.0


def has_contention(seed: int) -> bool:
    return seed % _CONTENTION_EVERY in _CONTENTION_RUNS


def has_accounts(seed: int) -> bool:
    return seed % _ACCOUNTS_EVERY == 31


def run_seed(seed: int, trace: Callable[[str], None] | None = None) -> World:
    """Raises if a check fails. The same seed always does the same."""
    was_gc_enabled = gc.isenabled()
    gc.disable()  # The timing of a collection is the one thing that a seed does not fix.
    try:
        world = World(seed, trace)
        if has_contention(seed):
            _CONTENTION_RUNS[seed % _CONTENTION_EVERY](world)
        elif has_accounts(seed):
            run_accounts(world)
        else:
            _run_with_faults(world, uses_library_features=seed % _LIBRARY_FEATURES_EVERY == 2)
        return world
    finally:
        if was_gc_enabled:
            gc.enable()


def _run_with_faults(world: World, uses_library_features: bool) -> None:
    random = world.workload_random
    cluster = _make_cluster(world)
    checker = InvariantChecker(cluster)
    world.observers.append(checker)
    assert world.run_until(lambda: all(n.agent.cluster.has_joined for n in cluster.nodes), 5)
    faults = Faults(cluster, may_kill=random.random() < 0.7)
    drivers = _start_drivers(cluster, faults, uses_library_features)

    for _ in range(random.randint(0, 6)):
        steps = world.steps + random.randint(1, 200)  # So that faults fall where things happen.
        world.run_until(lambda: world.steps >= steps, 1.0)  # noqa: B023
        faults.inject()
    if drivers[0].node is not cluster.head and random.random() < 0.4:
        drivers[0].crash()
    _finish(cluster, drivers, faults)

    if world.history.has_detached_work():
        for driver in drivers:
            driver.step(driver.exit)
        world.run_for(0.2)
        drivers = [Driver(cluster, cluster.head)]
        drivers[0].begin(find_detached_work(drivers[0]))
        _finish(cluster, drivers, faults)
    is_clean = world.run_until(lambda: not checker.leaks(), _RECOVERY_S, 0.05)
    assert is_clean, f"with every reference dropped, {checker.leaks()}"

    for driver in drivers:
        driver.step(driver.exit)

    def workers() -> list[str]:
        processes = world.processes.values()
        return [process.address for process in processes if isinstance(process, WorkerProcess)]

    is_empty = world.run_until(lambda: not workers() and not checker.leaks(), _RECOVERY_S, 0.05)
    assert is_empty, f"with every driver gone, {workers()} run and {checker.leaks()}"


def _make_cluster(world: World) -> Cluster:
    random = world.workload_random
    head = {**_NODE, "CPU": random.choice((0, 1, 2)), "GPU": 0}
    cluster = Cluster(world, head, _NODE_TIMEOUT_S, random.choice((0.0005, 0.005, 0.05)))
    extras = [{SCARCE: 1}, {LICENCE: 1}, {}]
    zones = [*ZONES, random.choice(ZONES)]
    for number in range(random.randint(2, 3)):
        cluster.add_node(
            {**_NODE, **extras[number]}, {ZONE: zones[number]}, gpu_sizes=(_GPU_SIZES[number],)
        )
    return cluster


def _start_drivers(cluster: Cluster, faults: Faults, uses_library_features: bool) -> list[Driver]:
    """Starts one on the head, and perhaps one on another node, which is then listed first."""
    random = cluster.world.workload_random
    nodes = cluster.nodes[: random.choice((1, 1, 2))]
    has_priorities, preempts = random.choice(((False, False), (True, False), (True, True)))
    drivers: list[Driver] = []
    for node in reversed(nodes):
        weight = random.choice((1, 3))
        quota = random.choice(((), (), _QUOTA))
        driver = RandomDriver(cluster, node, weight, quota, faults)
        if has_priorities:
            driver.priorities = (0, 0, -1, 5)
        if preempts:
            driver.graces_s = (None, None, 0.0, 1.0)
        if len(nodes) == 1:
            # Tasks that compete with its group. With two groups, they might never get to run.
            group_shape = ((GROUP_SLOT, UNIT),)
            driver.shapes += (group_shape, group_shape)
        driver.uses_library_features = uses_library_features
        driver.leaves_actors = random.random() < 0.5
        driver.leaves_group = len(nodes) == 1 and random.random() < 0.25
        driver.begin(driver.run(random.randint(5, 30) // len(nodes)))
        drivers.append(driver)
    if random.random() < 0.25:
        client = JobClient(cluster)
        client.begin(client.run())
        drivers.append(client)
    return drivers


def _finish(cluster: Cluster, drivers: list[Driver], faults: Faults) -> None:
    """Runs until every live driver is done and the faults are over."""
    world = cluster.world

    def all_are_done() -> bool:
        return all(d.is_done or not d.is_alive for d in drivers) and world.now > faults.quiet_at

    if not world.run_until(all_are_done, _RECOVERY_S, 0.01):
        waiting = {d.address: sorted(d.owner.tasks.pending) for d in drivers if d.is_alive}
        raise AssertionError(f"feasible work never finished; tasks pending: {waiting}")
    warnings = [text for driver in drivers for text in driver.warnings]
    assert not any("deadlock" in text for text in warnings), f"a false alarm: {warnings}"
