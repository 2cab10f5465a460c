"""Follows the progress of a run: writes its record, and knows what is still to come."""

import heapq

from shoal._core.protocol.questions import stop_waiting
from shoal._core.scheduling.resources import GPU_MEMORY, Devices, Shape, with_gpu_share
from shoal.sim.engine.timeline import Action
from shoal.sim.engine.world import World
from shoal.sim.whatif.record import Execution, NodeLifetime, RunRecord, WorkItem
from shoal.sim.whatif.scenario import NodeSpec

WARM_UP_S = 2.0
"""How long the first nodes are given to join before the workload starts."""

_LONG_TIMER_S = 1.0


class Recorder:
    """It makes the run's `world`, since it must hear of each message and timer there.

    Its times are seconds since the workload's start, which is `WARM_UP_S` after the world's.
    """

    def __init__(self, seed: int, items: list[WorkItem]) -> None:
        self.world = World(seed, on_timer_set=self._note_timer, on_delivery=self._note_delivery)
        self.record = RunRecord(items)
        self.arrived: dict[bytes, WorkItem] = {}  # By handle.
        self.unsettled = len(items)  # How many are neither finished nor running for good.
        self.last_event = 0.0  # When work or a node last came or went.
        self.last_delivery = 0.0  # When a message last arrived.
        self.last_expected = 0.0  # The time of the last thing that is known to be coming.
        self._expected_times: list[float] = []  # A heap, in the world's time.
        self._nodes: dict[str, NodeSpec] = {}  # By node id.

    @property
    def now(self) -> float:
        return self.world.now - WARM_UP_S

    def expect(self, time: float) -> float:
        """Has the run go on until this time, and not skip past it. Returns it as a world time."""
        heapq.heappush(self._expected_times, WARM_UP_S + time)
        self.last_expected = max(self.last_expected, time)
        return WARM_UP_S + time

    def next_expected(self, since: float) -> float:
        """The first world time from `since` on that must not be skipped. Forgets earlier ones."""
        while self._expected_times and self._expected_times[0] < since:
            heapq.heappop(self._expected_times)
        return self._expected_times[0] if self._expected_times else float("inf")

    def note_node_joined(self, node_id: str, spec: NodeSpec) -> NodeLifetime:
        self._nodes[node_id] = spec
        self.last_event = max(0.0, self.now)
        lifetime = NodeLifetime(spec, joined=self.last_event)
        self.record.nodes.append(lifetime)
        return lifetime

    def note_node_left(self, lifetime: NodeLifetime) -> None:
        lifetime.left = self.last_event = self.now

    def note_arrival(self, item: WorkItem) -> None:
        self.arrived[item.handle] = item
        self.last_event = self.now

    def note_start(
        self, item: WorkItem, holds: list[tuple[str, Shape]], devices: Devices = ()
    ) -> None:
        """`holds` is what the work now holds on each node, by node id.

        GPU memory is recorded as a share of its device or, for a group, as a quota counts it.
        """
        by_name = []
        for node_id, shape in holds:
            node = self._nodes[node_id]
            sizes = [
                size
                for device, size in enumerate(node.gpu_sizes)
                if not devices or device in devices
            ]
            held = tuple(item for item in with_gpu_share(shape, sizes) if item[0] != GPU_MEMORY)
            by_name.append((node.name, held))
        item.executions.append(Execution(by_name, self.now))
        self.last_event = self.now
        if item.duration is None:
            self.unsettled -= 1
        else:
            self.expect(self.now + item.duration)

    def note_end(self, item: WorkItem, is_finished: bool) -> None:
        """Work that ends unfinished was preempted, and will start over."""
        item.executions[-1].ended = self.last_event = self.now
        item.is_finished = is_finished
        if item.duration is None:
            self.unsettled += 1  # It had been counted as running for good.
        if is_finished:
            self.unsettled -= 1

    def _note_delivery(self, *_: object) -> None:
        self.last_delivery = self.now

    def _note_timer(self, delay_s: float, action: Action) -> None:
        # Every process answers here, so the time limit of a question is nothing to wait for.
        if delay_s >= _LONG_TIMER_S and action is not stop_waiting:
            heapq.heappush(self._expected_times, self.world.now + delay_s)
