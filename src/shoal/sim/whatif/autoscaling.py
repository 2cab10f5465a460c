"""Lets the production autoscaler add nodes to a scenario's cluster, and take them away."""

from collections import Counter

from shoal._core.scheduling.node_type import Limits, NodeType
from shoal._core.scheduling.resources import GPU_MEMORY, to_floats
from shoal.sim.processes.autoscaler import AutoscalerProcess, Cloud
from shoal.sim.whatif.cluster import ScenarioCluster
from shoal.sim.whatif.record import BillingPeriod
from shoal.sim.whatif.recorder import Recorder
from shoal.sim.whatif.scenario import NodeSpec


class ScenarioAutoscaler:
    """Starts an autoscaler on the head, carries out its launches, and records what they cost."""

    def __init__(
        self,
        recorder: Recorder,
        cluster: ScenarioCluster,
        limits: Limits,
        startups: dict[str, float],
    ) -> None:
        """`startups` has the seconds from launch to joining, by node type."""
        self._recorder = recorder
        self._cluster = cluster
        self._limits = limits
        self._startups = startups
        self._launched: dict[str, BillingPeriod] = {}  # By name, until it is terminated.
        self.longest_idle_s = max(kind.idle_timeout_s for kind in limits.types)
        head = next(iter(cluster.nodes.values()))
        process = AutoscalerProcess(head, limits, Cloud(self._start, self._stop))
        self._instance_table = process.machine.instance_table

    @property
    def has_spare_nodes(self) -> bool:
        """Whether some type has more nodes than its `min_workers`."""
        counts = Counter(period.kind for period in self._launched.values())
        return any(counts[kind.name] > kind.min_workers for kind in self._limits.types)

    @property
    def is_changing(self) -> bool:
        """Whether a node is leaving. That takes short timers, which the clock must not skip."""
        now = self._cluster.world.now
        instances = self._instance_table.workers.values()
        if any(now - 1 < instance.idle_check_at <= now for instance in instances):
            return True
        nodes = self._cluster.nodes
        agents = [nodes[name].agent for name in self._launched if name in nodes]
        return any(
            agent.idle_shutdown.is_retiring_workers or agent.cluster.here.is_draining
            for agent in agents
        )

    def _start(self, name: str, kind: NodeType) -> None:
        """A node that is launched before the workload starts joins at once."""
        now = self._recorder.now
        period = self._launched[name] = BillingPeriod(kind.name, kind.cost, max(0.0, now))
        self._recorder.record.billing_periods.append(period)
        startup_s = self._startups[kind.name] if now >= 0 else 0
        self._cluster.world.at(self._recorder.expect(now + startup_s), self._join, name, kind)

    def _join(self, name: str, kind: NodeType) -> None:
        if name in self._launched:
            view = kind.view()
            resources = to_floats(view.resource_pool.total.amounts)
            resources.pop(GPU_MEMORY, None)  # It follows from the sizes.
            self._cluster.add_node(NodeSpec(name, resources, view.labels, gpu_sizes=kind.gpu_sizes))

    def _stop(self, name: str) -> None:
        self._launched.pop(name).ended = self._recorder.now
        if name in self._cluster.nodes:
            self._cluster.nodes[name].die()
