"""An agent's tie to the cluster: heartbeats, and what it does when it or another is cut off."""

import enum
from collections.abc import Callable
from functools import partial

from shoal.node.cluster import ClusterView
from shoal.wire.addresses import CONTROL, site_of
from shoal.wire.machine import Clock, Outbox
from shoal.wire.messages import BEATS_PER_TIMEOUT, Heartbeat, Ping, Suspect, Welcome
from shoal.wire.questions import Inquiry, Questions

# In node timeouts. After one the control service has written this node off, unless it is down.
_PATIENCE = 3
_PATIENCE_WITH_A_DURABLE_HEAD = 30


class Ending(enum.Enum):
    FENCED = "The cluster has declared this node dead."
    CUT_OFF = "The control service has not answered for too long."
    HEAD_GONE = "The cluster's head has ended."
    DRAINED = "It was drained."
    STOPPED = "It was stopped."


class Liveness:
    def __init__(
        self,
        cluster: ClusterView,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        is_head: bool,
        end: Callable[[Ending], None],
    ) -> None:
        self._cluster = cluster
        self._outbox = outbox
        self._clock = clock
        self._questions = questions
        self._is_head = is_head
        self._end = end
        self._welcome: Welcome | None = None
        self._silent_beats = 0
        self._doubted: set[str] = set()

    def on_welcome(self, peer: str, message: Welcome) -> None:
        self._cluster.replace_all(message.views)
        is_first, self._welcome = self._welcome is None, message
        message.views = []
        if is_first:
            self._beat()

    def on_heartbeat(self, peer: str, message: Heartbeat) -> None:
        self._silent_beats = 0

    def on_suspect(self, peer: str, message: Suspect) -> None:
        """A process may be silent because it is busy. Its agent never is for long."""
        site, agent = message.site, self._cluster.agent_at(message.site)
        if agent is None:
            self._outbox[CONTROL].append(Suspect(site))
        elif site not in self._doubted and self._welcome is not None:
            self._doubted.add(site)
            ping = self._questions.ask(agent, Ping(0))
            self._clock.after(self._welcome.node_timeout_s, partial(self._judge, site, ping))

    def on_peer_unreachable(self, peer: str, was_refused: bool) -> None:
        if peer != CONTROL:
            self.on_suspect(peer, Suspect(site_of(peer)))
        elif was_refused and not (self._welcome and self._welcome.is_durable):
            self._end(Ending.HEAD_GONE)

    def on_peer_lost(self, peer: str) -> None:
        if peer == CONTROL:
            self._end(Ending.FENCED)

    def _judge(self, site: str, ping: Inquiry) -> None:
        self._doubted.discard(site)
        if not ping.settled:
            self._outbox[CONTROL].append(Suspect(site, is_confirmed=True))

    def _beat(self) -> None:
        welcome = self._welcome
        assert welcome is not None
        patience = _PATIENCE_WITH_A_DURABLE_HEAD if welcome.is_durable else _PATIENCE
        self._silent_beats += 1
        if self._silent_beats > patience * BEATS_PER_TIMEOUT and not self._is_head:
            self._end(Ending.CUT_OFF)
            return
        if len(self._cluster.nodes) > 1 or not self._is_head:
            self._outbox[CONTROL].append(Heartbeat(self._cluster.needs_loads()))
        self._clock.after(welcome.node_timeout_s / BEATS_PER_TIMEOUT, self._beat)
