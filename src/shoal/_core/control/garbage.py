"""Has every process collect its garbage when an agent, or a placement group, lacks resources."""

from shoal._core.control.nodes.states import NodeTable
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import CollectGarbage

_LEAST_PAUSE_S = 1.0


class GarbageCollections:
    """Passes `CollectGarbage` on to every agent, at most once a second."""

    def __init__(self, outbox: Outbox, clock: Clock, nodes: NodeTable) -> None:
        self._outbox = outbox
        self._nodes = nodes
        self._broadcast_soon = Debounce(clock, self._broadcast, _LEAST_PAUSE_S)
        self._is_work_stuck = False

    def on_collect_garbage(self, peer: str, message: CollectGarbage) -> None:
        self._is_work_stuck |= message.is_work_stuck
        self._broadcast_soon()

    def _broadcast(self) -> None:
        for record in self._nodes.alive.values():
            self._outbox[record.view.address].append(CollectGarbage(self._is_work_stuck))
        self._is_work_stuck = False
