"""The simulated autoscaler, and a cloud for it to launch nodes in."""

import math
from collections.abc import Callable

from shoal._core.autoscaler.instances import Instance, LabelChanges, Phase
from shoal._core.autoscaler.machine import Autoscaler
from shoal._core.scheduling.node_type import Limits, NodeType
from shoal.sim.engine.world import Process
from shoal.sim.processes.node import Node


class Cloud:
    """The instances that exist. They outlive the autoscaler that launched them."""

    def __init__(self, start: Callable[[str, NodeType], None], stop: Callable[[str], None]) -> None:
        """`start` arranges for a node of that name to join later, or raises OSError."""
        self.instances: dict[str, Instance] = {}
        self.start = start
        self.stop = stop


class AutoscalerProcess(Process):
    """Runs an `Autoscaler` on the head, and is its provider."""

    poll_s = idle_poll_s = launch_timeout_s = math.inf

    def __init__(self, head: Node, limits: Limits, cloud: Cloud) -> None:
        super().__init__(
            head.world, head.address_for(f"autoscaler{head.world.random_hex(4)}"), head.host
        )
        self._cloud = cloud
        self.machine = Autoscaler("sim", limits, self, self.outbox, self.clock, self.channels.fence)
        self.step(self.machine.join, self.channels.router)

    def launch(self, node_type: NodeType, names: list[str]) -> None:
        for name in names:
            try:
                self._cloud.start(name, node_type)
            except OSError as error:
                self.clock.after(0, self.machine.launched, name, str(error))
            else:
                self._cloud.instances[name] = Instance(name, node_type.name, Phase.PENDING)
                self.clock.after(0, self.machine.launched, name)

    def list(self) -> None:
        self.clock.after(0, self.machine.listed, [*self._cloud.instances.values()])

    def terminate(self, name: str) -> None:
        if self._cloud.instances.pop(name, None):
            self._cloud.stop(name)

    def relabel(self, name: str, changes: LabelChanges) -> None:
        raise AssertionError("these instances have no labels")

    def new_suffix(self) -> str:
        return self.world.random_hex(4)

    def check(self) -> None:
        self.machine.check()
