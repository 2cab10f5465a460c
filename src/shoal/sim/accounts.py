"""The run of a seed that tests accounts: shares, quotas, reservations and usage, under faults."""

from typing import Any, TypeVar

import msgspec

from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import (
    ArraySpec,
    GetUsage,
    Question,
    SetAccount,
    StopSubmission,
    SubmissionSpec,
    SubmitJob,
)
from shoal._core.scheduling.resources import CPU, UNIT, Shape
from shoal.sim.checks.invariants import InvariantChecker
from shoal.sim.cluster import Cluster
from shoal.sim.engine.world import World
from shoal.sim.faults import Faults
from shoal.sim.history import CommandHistory
from shoal.sim.processes.job_supervisor import Command
from shoal.sim.programs.driver import Driver

Reply = TypeVar("Reply")

_NODE_TIMEOUT_S = 10.0
_RUNS_MEASURED = 60
_TOLERANCE = 0.1
_SLACK_S = 1.0


def cpus(count: int) -> Shape:
    return ((CPU, count * UNIT),)


class SharedCluster:
    """Equal nodes, and a client that sets accounts and submits their jobs."""

    def __init__(
        self, world: World, nodes: int, node_cpus: int, node_timeout_s: float = _NODE_TIMEOUT_S
    ) -> None:
        resources = {"CPU": float(node_cpus), "object_store_memory": 2.0**20}
        self.world = world
        self.cluster = Cluster(world, resources, node_timeout_s, max_delay_s=0.0005)
        for _ in range(nodes - 1):
            self.cluster.add_node(dict(resources))
        world.run_for(0.1)
        self.client = Driver(self.cluster, self.cluster.head)
        self._run_s: dict[str, float] = {}  # By job.

    def ask(self, question: Question[Reply]) -> Reply:
        asked = []
        self.client.step(lambda: asked.append(self.client.owner.questions.ask(CONTROL, question)))
        assert self.world.run_until(lambda: bool(asked) and asked[0].settled, 1000)
        return asked[0].reply

    def submit(self, name: str, run_s: float, size: int = 1, runs: int = 0, **fields: Any) -> None:
        """Submits a job of `size` CPUs or, given `runs`, an array of such."""
        self._run_s[name] = run_s
        command = [msgspec.json.encode(Command(run_s))]
        array = ArraySpec([(0, runs, 1)], 0) if runs else None
        key = self.world.random_hex(16)
        spec = SubmissionSpec(
            name, key, "command", command, shape=cpus(size), array=array, **fields
        )
        assert self.ask(SubmitJob(spec)) is None

    def starts(self, prefix: str) -> list[CommandHistory]:
        """Of the jobs whose names begin so."""
        commands = self.world.history.commands.values()
        return [start for starts in commands for start in starts if start.job.startswith(prefix)]

    def seconds_run(self, prefix: str, since: float = 0.0) -> float:
        """For how long those jobs' commands have run, if none was cut short."""
        spans = [
            (each.began_at, each.began_at + self._run_s[each.job]) for each in self.starts(prefix)
        ]
        return sum(max(0.0, min(end, self.world.now) - max(begin, since)) for begin, end in spans)


def run_accounts(world: World) -> None:
    random = world.workload_random
    nodes, node_cpus = random.randint(1, 3), random.choice((2, 4))
    shared = SharedCluster(world, nodes, node_cpus)
    world.observers.append(InvariantChecker(shared.cluster))
    faults = Faults(shared.cluster, may_kill=nodes > 1)
    _check_backfill(shared, nodes, node_cpus)
    _check_shares_and_usage(shared, faults, nodes * node_cpus, random.choice((5.0, 10.0)))
    _check_quota_and_urgent_work(shared, faults, nodes, node_cpus)


def _check_backfill(shared: SharedCluster, nodes: int, node_cpus: int) -> None:
    """A gang waits for a job with a time limit. Only work that ends in time may pass it."""
    world = shared.world
    shared.submit("holder", 30.0, time_limit_s=31.0)
    world.run_for(1.0)
    shared.submit("large", 1.0, node_cpus, nodes=nodes if nodes > 1 else 0)
    world.run_for(1.0)
    shared.submit("long", 60.0, time_limit_s=61.0)
    shared.submit("short", 6.0, runs=6 * nodes * node_cpus, time_limit_s=7.0)
    is_punctual = world.run_until(lambda: bool(shared.starts("large")), 33.0 + _SLACK_S, 0.1)
    assert is_punctual and not shared.starts("long"), "backfill has delayed a large job"
    assert shared.starts("short"), "nothing was backfilled"
    for job in "short", "long":
        shared.ask(StopSubmission(job))
    world.run_for(5.0)


def _check_shares_and_usage(
    shared: SharedCluster, faults: Faults, total: int, run_s: float
) -> None:
    """The heavier account comes late. Then the control service crashes."""
    world = shared.world
    shared.submit("early", run_s, runs=10_000, account="early")
    world.run_for(3.3 * run_s)
    shared.submit("late", 0.7 * run_s, runs=10_000, account="late")
    shared.ask(SetAccount("late", weight=3.0))
    world.run_for(run_s)
    since = world.now
    world.run_for(_RUNS_MEASURED * run_s / min(total, 4))
    early, late = (shared.seconds_run(job, since) for job in ("early", "late"))
    error = abs(late / (early + late) / 0.75 - 1)
    assert error < _TOLERANCE, f"accounts weighted 1:3 ran for {early:.0f} s and {late:.0f} s"

    crashed_at = world.now
    faults.crash_control()
    world.run_until(lambda: world.now > faults.quiet_at + _SLACK_S, 100.0, 0.5)
    for usage in shared.ask(GetUsage()).totals:
        if usage.account:
            ran_s = shared.seconds_run(usage.account)
            idle_s = total * (world.now - crashed_at)  # A lease may have waited for the service.
            assert ran_s - _SLACK_S < usage.cpu_s < 1.02 * ran_s + idle_s, f"wrong usage: {usage}"


def _check_quota_and_urgent_work(
    shared: SharedCluster, faults: Faults, nodes: int, node_cpus: int
) -> None:
    """`InvariantChecker` watches the quota. Urgent work must get past commands that run long."""
    world = shared.world
    shared.ask(SetAccount("capped", weight=100.0, quota=cpus(1)))
    world.history.account_quotas["capped"] = cpus(1)
    for job in "early", "late":  # Fewer and longer runs take fewer steps to simulate.
        shared.ask(StopSubmission(job))
        shared.submit(f"{job}-long", 24.0, runs=1000, account=job)
    for job in "capped-1", "capped-2":
        shared.submit(job, 25.0, runs=100, account="capped", retries=9)
    for _ in range(3):
        world.run_for(world.workload_random.uniform(0.0, 3.0))
        faults.inject()
    world.run_until(lambda: world.now > faults.quiet_at + 2 * _NODE_TIMEOUT_S, 1000.0, 1.0)
    known = len(shared.starts("capped"))
    has_begun = world.run_until(lambda: len(shared.starts("capped")) > known, 40.0, 0.1)
    assert has_begun, "an account was starved within its quota"

    due = world.now + _SLACK_S
    shared.submit("urgent", 1.0, node_cpus, nodes=nodes if nodes > 1 else 0, priority=100)
    has_begun = world.run_until(lambda: bool(shared.starts("urgent")), 25.0 + _SLACK_S, 0.1)
    assert has_begun, "an urgent job was starved"
    began_at = shared.starts("urgent")[0].began_at
    overtakers = [each for each in shared.starts("") if due < each.began_at < began_at - _SLACK_S]
    assert not overtakers, "an urgent job was overtaken"
