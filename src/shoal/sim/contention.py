"""The run of a seed that tests fairness: two jobs flood a cluster, and other work must get in."""

from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import AwaitGroup, RemoveGroup
from shoal._core.scheduling.resources import CPU, UNIT, Shape
from shoal.sim.checks.invariants import InvariantChecker
from shoal.sim.cluster import Cluster
from shoal.sim.engine.world import World
from shoal.sim.processes.owner import UserCode
from shoal.sim.processes.submission import submit
from shoal.sim.programs.driver import Driver
from shoal.sim.resources import ONE_CPU
from shoal.sim.task_script import TaskScript

_SLACK_S = 0.1
_STARVED_AFTER_S = 10.0
_SHARE_TOLERANCE = 0.1  # Of the cluster.


class FloodingDriver(Driver):
    """Always has more tasks of one CPU waiting than the cluster can run."""

    done = 0  # How many of its tasks have finished.

    def flood(self, backlog: int, mean_s: float) -> UserCode:
        pending = self.owner.tasks.pending
        while True:
            for _ in range(backlog - len(pending)):
                seconds = mean_s * self.world.random.uniform(0.5, 1.5)
                yield from submit(self, TaskScript(0, ONE_CPU, seconds), [], [])
            yield lambda: len(pending) < backlog
            self.done += backlog - len(pending)


def start_equal_nodes(world: World, count: int, cpus: int) -> Cluster:
    """A cluster whose invariants are checked, once all its nodes have joined."""
    node = {"CPU": float(cpus), "object_store_memory": 2.0**20}
    cluster = Cluster(world, node, node_timeout_s=10.0, max_delay_s=0.0005)
    for _ in range(count - 1):
        cluster.add_node(dict(node))
    world.observers.append(InvariantChecker(cluster))
    assert world.run_until(lambda: all(n.agent.cluster.has_joined for n in cluster.nodes), 5)
    return cluster


def run_contention(world: World) -> None:
    random = world.workload_random
    count = random.randint(1, 3)
    cpus = random.choice((2, 4))
    mean_s = random.choice((0.1, 0.3, 2))
    cluster = start_equal_nodes(world, count, cpus)
    weights = 1.0, random.choice((1.0, 3.0))
    floods = [FloodingDriver(cluster, random.choice(cluster.nodes), weight) for weight in weights]
    for flood in floods:
        flood.begin(flood.flood(3 * count * cpus, mean_s))
        world.run_for(5 * mean_s)

    before = [flood.done for flood in floods]
    world.run_until(lambda: sum(flood.done for flood in floods) > sum(before) + 100, 1000, mean_s)
    first, second = (flood.done - start for flood, start in zip(floods, before, strict=True))
    error = abs(first / (first + second) - 1 / sum(weights))
    assert error < _SHARE_TOLERANCE, f"jobs weighted {weights} ran {first} and {second} tasks"

    newcomer = Driver(cluster, random.choice(cluster.nodes))
    whole_node = ((CPU, cpus * UNIT),)
    longest_s = 1.5 * mean_s + _SLACK_S
    for what, code, limit_s in (
        ("an urgent task", _task(newcomer, TaskScript(1, ONE_CPU, priority=1)), longest_s),
        ("an urgent large task", _task(newcomer, TaskScript(2, whole_node, priority=1)), longest_s),
        ("a large task", _task(newcomer, TaskScript(3, whole_node)), _STARVED_AFTER_S),
        ("a group", _group(newcomer, [whole_node] * count), _STARVED_AFTER_S),
    ):
        newcomer.is_done = False
        newcomer.begin(code)
        assert world.run_until(lambda: newcomer.is_done, limit_s), f"{what} was starved"


def _task(driver: Driver, script: TaskScript) -> UserCode:
    task = yield from submit(driver, script, [], [])
    yield from driver.get(task.returns[0])
    driver.is_done = True


def _group(driver: Driver, shapes: list[Shape]) -> UserCode:
    name = yield from driver.create_group(shapes, "SPREAD")
    yield from driver.ask(CONTROL, AwaitGroup(name))
    yield from driver.ask(CONTROL, RemoveGroup(name))
    driver.is_done = True
