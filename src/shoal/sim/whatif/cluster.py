"""The control service, nodes and drivers of a scenario. Nothing in this cluster fails."""

from functools import partial

from shoal._core.control.settings import ControlSettings
from shoal._core.ids import short_id
from shoal._core.scheduling.resources import STORE
from shoal.sim.processes.control import ControlProcess
from shoal.sim.processes.node import Node
from shoal.sim.whatif.processes import ScenarioDriver, SleepingWorker
from shoal.sim.whatif.record import WorkItem
from shoal.sim.whatif.recorder import Recorder
from shoal.sim.whatif.scenario import NodeSpec

_NODE_TIMEOUT_S = 1e13  # So long that no node sends heartbeats.


class ScenarioCluster:
    """The first node that is added is the head."""

    def __init__(self, recorder: Recorder, spills_back: bool) -> None:
        self.world = recorder.world
        self.nodes: dict[str, Node] = {}  # By name.
        self._drivers: dict[tuple[str, str], ScenarioDriver] = {}  # By job and node.
        self._recorder = recorder
        self._spills_back = spills_back
        self._settings = ControlSettings(self.world.random_hex(28), _NODE_TIMEOUT_S)
        self.control = ControlProcess(self.world, self._settings, disk={})

    def add_node(self, spec: NodeSpec) -> None:
        is_head = not self.nodes
        node_id = self._settings.head_id if is_head else self.world.random_hex(28)
        lifetime = self._recorder.note_node_joined(node_id, spec)
        node = self.nodes[spec.name] = Node(
            self.world,
            node_id,
            host="head" if is_head else short_id(node_id),
            resources={STORE: 2**30, **spec.resources},
            start_worker=partial(SleepingWorker, self._recorder),
            when_ended=lambda node, reason: self._recorder.note_node_left(lifetime),
            labels=spec.labels,
            name=spec.name,
            gpu_sizes=spec.gpu_sizes,
        )
        node.agent.scheduler.spills_back = self._spills_back

    def driver_for(self, item: WorkItem) -> ScenarioDriver:
        """The driver that submits the item. It is started when first asked for."""
        key = (item.batch.job, item.submitter)
        if key not in self._drivers:
            node = self.nodes[item.submitter]
            self._drivers[key] = ScenarioDriver(self._recorder, node, item.batch.job_policy)
        return self._drivers[key]
