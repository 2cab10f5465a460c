"""The run of a seed that tests starvation: small jobs flood a cluster, and large ones must get in.

Meanwhile connections are reset, and the control service is killed.
"""

from typing import Any

from shoal._core.protocol.messages import ArraySpec
from shoal._core.scheduling.resources import CPU, UNIT, Shape
from shoal.sim.cluster import Cluster
from shoal.sim.contention import start_equal_nodes
from shoal.sim.engine.world import World
from shoal.sim.faults import Faults
from shoal.sim.processes.job_supervisor import Command
from shoal.sim.processes.owner import UserCode
from shoal.sim.programs.driver import Driver
from shoal.sim.programs.job_client import submit_job
from shoal.sim.resources import ONE_CPU

_FLOOD = "flood"  # The account of the small jobs.
_STARVED_AFTER_RUNS = 8  # So many of the small runs' lengths.
_SLACK_S = 10.0


def run_job_contention(world: World) -> None:
    random = world.workload_random
    count, cpus = random.randint(1, 3), random.choice((2, 4))
    seconds = random.choice((0.3, 2.0, 30.0))
    cluster = start_equal_nodes(world, count, cpus)
    faults = Faults(cluster, may_kill=False)
    client = Driver(cluster, cluster.head)
    if random.random() < 0.5:
        client.begin(_flood_with_arrays(client, seconds))
        accounts = ["other"]  # Within its account, a job may have to wait for an earlier array.
    else:
        client.begin(_flood_with_jobs(client, seconds, backlog=count * cpus))
        accounts = ["other", _FLOOD]
    world.run_for(3 * seconds)

    whole_node = ((CPU, cpus * UNIT),)
    for what, size in ("a large job", 0), ("a gang", count):
        fields = {"nodes": size, "account": random.choice(accounts)}
        _check_not_starved(cluster, faults, what, _STARVED_AFTER_RUNS * seconds, whole_node, fields)


def _flood_with_arrays(client: Driver, seconds: float) -> UserCode:
    """Their runs differ in length, so that a node never falls empty by itself."""
    endless = ArraySpec([(0, 100_000, 1)])
    for share in 0.7, 1.0, 1.3:
        command = Command(share * seconds)
        yield from submit_job(client, command, ONE_CPU, array=endless, account=_FLOOD)


def _flood_with_jobs(client: Driver, seconds: float, backlog: int) -> UserCode:
    begun = client.history.commands
    waiting: list[str] = []
    while True:
        waiting = [name for name in waiting if name not in begun]
        for _ in range(backlog - len(waiting)):
            command = Command(seconds * client.random.uniform(0.5, 1.5))
            spec = yield from submit_job(client, command, ONE_CPU, account=_FLOOD)
            waiting.append(spec.submission_id)
        yield seconds / 4


def _check_not_starved(
    cluster: Cluster,
    faults: Faults,
    what: str,
    limit_s: float,
    shape: Shape,
    fields: dict[str, Any],
) -> None:
    world, client = cluster.world, Driver(cluster, cluster.head)
    names: list[str] = []

    def submit() -> UserCode:
        spec = yield from submit_job(client, Command(0.1), shape, **fields)
        names.append(spec.submission_id)

    client.begin(submit())
    for _ in range(world.workload_random.randint(0, 2)):
        world.run_for(limit_s / 16)
        faults.inject()
    deadline_s = max(0.0, faults.quiet_at - world.now) + limit_s + _SLACK_S
    has_begun = world.run_until(
        lambda: any(name in world.history.commands for name in names), deadline_s, 0.1
    )
    assert has_begun, f"{what} was starved"
