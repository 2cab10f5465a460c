"""A simulated cluster: its nodes, its control service, and what can be done to them."""

from functools import partial

from shoal._core.agent.membership.liveness import NodeExitReason
from shoal._core.control.settings import ControlSettings
from shoal._core.protocol.addresses import node_key_of
from shoal._core.scheduling.resources import GpuSizes
from shoal._formats.control_records import Rows
from shoal.sim.engine.world import World
from shoal.sim.processes.control import ControlProcess
from shoal.sim.processes.node import Node
from shoal.sim.processes.worker import WorkerProcess


class Cluster:
    """A head and other nodes.

    Whenever a node ends, a new one like it joins. So all work stays feasible, whatever the faults.
    """

    def __init__(
        self,
        world: World,
        head: dict[str, float],
        node_timeout_s: float,
        max_delay_s: float,
    ) -> None:
        self.world = world
        self.network = world.network
        self.network.max_delay_s = max_delay_s
        self.network.timeout_s = 0.7 * node_timeout_s
        self.nodes: list[Node] = []
        self.drained_early: set[str] = set()  # Nodes that left before their drain's deadline.
        self.disk: Rows = {}
        self.settings = ControlSettings(world.random_hex(28), node_timeout_s)
        self.control_outage_s: float | None = None  # If set, the service is restarted after this.
        self.control_back_at = 0.0
        self.control = self._start_control()
        self._controls = [self.control]
        self.head = self.add_node(head, host="head", node_id=self.settings.head_id)

    def add_node(
        self,
        resources: dict[str, float],
        labels: dict[str, str] | None = None,
        host: str = "",
        node_id: str = "",
        gpu_sizes: GpuSizes = (),
    ) -> Node:
        host = host or self.world.random_hex(3)
        node_id = node_id or self.world.random_hex(28)
        node = Node(
            self.world,
            node_id,
            host,
            resources,
            start_worker=WorkerProcess,
            when_ended=self._on_node_ended,
            labels=labels,
            gpu_sizes=gpu_sizes,
        )
        self.nodes.append(node)
        return node

    def kill_node(self, node: Node) -> None:
        node.die()
        self._on_node_ended(node, NodeExitReason.STOPPED)

    def restart_control(self) -> None:
        if not self.control.is_alive:
            self.control = self._start_control()
            self._controls.append(self.control)

    def is_member(self, node_key: str) -> bool:
        """Whether a node runs, and has not been declared dead."""
        for node in self.nodes:
            if node.node_key == node_key:
                return self.control.control.nodes.is_alive(node.address)
        return False

    def is_live(self, address: str) -> bool:
        return address in self.world.processes and self.is_member(node_key_of(address))

    def workers_given_to(self, actor: bytes) -> set[str]:
        """Every worker that was leased for an actor.

        That includes workers that were lost before they could construct it.
        """
        workers: set[str] = set()
        for process in self._controls:
            for profile in process.control.actors.profiles():
                if actor == profile.info.actor_id:
                    workers.update(profile.workers)
        return workers

    def _start_control(self) -> ControlProcess:
        return ControlProcess(self.world, self.settings, self.disk, when_dead=self._on_control_died)

    def _on_control_died(self) -> None:
        if self.control_outage_s is not None:
            self.control_back_at = self.world.now + self.control_outage_s
            self.world.after(self.control_outage_s, self.restart_control)

    def _on_node_ended(self, node: Node, reason: NodeExitReason) -> None:
        assert node is not self.head, f"the head has ended: {reason.value}"
        self.world.note(f"{node.address} has ended: {reason.value}")
        self.nodes.remove(node)
        if reason is NodeExitReason.DRAINED and self.world.now < node.drained_by:
            self.drained_early.add(node.node_key)
        for observer in self.world.observers:
            observer.after_node_end(node, reason)
        delay_s = self.world.random.choice((0.0, 0.5))
        self.world.after(
            delay_s, partial(self.add_node, gpu_sizes=node.gpu_sizes), node.resources, node.labels
        )
