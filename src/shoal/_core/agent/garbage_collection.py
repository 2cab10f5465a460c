"""Asks for garbage collections in the cluster's processes when something runs short here.

A handle or a reference that is caught in a cycle keeps its actor or object alive until Python next
makes a full collection, which an idle process may never do. The request goes to the control
service, which passes it to every agent, which passes it to its processes.
"""

import math

from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import CollectGarbage

_SHORTEST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
_NEARLY_FULL = 0.8


class GarbageRequests:
    """Asks for collections at growing intervals, and passes on those that others ask for."""

    def __init__(self, cluster: ClusterView, outbox: Outbox, clock: Clock) -> None:
        self._cluster = cluster
        self._outbox = outbox
        self._clock = clock
        self._asked_at = -math.inf
        self._store_full_since: float | None = None

    def note_store_use(self, share_used: float) -> None:
        if share_used < _NEARLY_FULL:
            self._store_full_since = None
            return
        if self._store_full_since is None:
            self._store_full_since = self._clock.now()
        self.ask(self._store_full_since)

    def ask(self, short_since: float, *, is_work_stuck: bool = False) -> None:
        """The longer a shortage has lasted, the less likely it is that garbage is the cause."""
        now = self._clock.now()
        pause_s = min(max((now - short_since) / 2, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        if now - self._asked_at >= pause_s:
            self._asked_at = now
            self._outbox[CONTROL].append(CollectGarbage(is_work_stuck))

    def on_collect_garbage(self, peer: str, message: CollectGarbage) -> None:
        for process in self._cluster.local_processes:
            self._outbox[process].append(message)
