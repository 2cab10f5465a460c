"""A simulated cluster: its nodes, its control service, and what can be done to them."""

from collections import Counter

from shoal.control.nodes import Settings
from shoal.control.records import Rows
from shoal.node.liveness import Ending
from shoal.sim.network import Network
from shoal.sim.nodes import ControlProcess, Node
from shoal.sim.work import WorkerProcess
from shoal.sim.world import World
from shoal.wire.gate import FetchAndAdd
from shoal.wire.messages import Job


class Cluster:
    """A node that ends, however, is followed by a new one like it, so all work stays feasible."""

    def __init__(
        self, world: World, head: dict[str, float], node_timeout_s: float, slowest_s: float
    ) -> None:
        self.world = world
        self.network = Network(world, slowest_s, patience_s=0.7 * node_timeout_s)
        self.nodes: list[Node] = []
        self.runs: Counter[int] = Counter()
        self.disk: Rows = {}
        self.settings = Settings(world.name(28), node_timeout_s)
        self.control = ControlProcess(world, self.settings, self.disk)
        self.head = self.add_node(head, "head", self.settings.head_id)

    def add_node(self, resources: dict[str, float], host: str = "", node_id: str = "") -> Node:
        host, node_id = host or self.world.name(3), node_id or self.world.name(28)
        node = Node(self.world, node_id, host, resources, self._start_worker, self._on_node_ended)
        self.nodes.append(node)
        return node

    def kill_node(self, node: Node) -> None:
        node.die()
        self._on_node_ended(node, Ending.STOPPED)

    def restart_control(self) -> None:
        if not self.control.is_alive:
            self.control = ControlProcess(self.world, self.settings, self.disk)

    def _start_worker(self, node: Node, name: str, job: Job, word: FetchAndAdd) -> WorkerProcess:
        return WorkerProcess(node, name, job, word, self.runs)

    def _on_node_ended(self, node: Node, ending: Ending) -> None:
        assert node is not self.head, f"the head has ended: {ending.value}"
        self.world.note(f"{node.address} has ended: {ending.value}")
        self.nodes.remove(node)
        self.world.after(self.world.random.choice((0.0, 0.5)), self.add_node, node.resources)
