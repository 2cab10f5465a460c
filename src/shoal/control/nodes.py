"""The cluster's members, and the view of them that every agent is sent."""

from collections.abc import Callable
from functools import partial

from shoal.scheduling.request import NodeView
from shoal.wire.machine import Clock, Debounce, Outbox
from shoal.wire.messages import (
    Answer,
    ListNodes,
    NodeRecord,
    RegisterNode,
    Relabel,
    Report,
    Views,
)
from shoal.wire.questions import Inquiry, Questions

_BROADCAST_INTERVAL_S = 0.005
_DEAD_KEPT = 1000


class Nodes:
    def __init__(self, outbox: Outbox, clock: Clock, questions: Questions) -> None:
        self.alive: dict[str, NodeRecord] = {}
        self.when_changed: list[Callable[[], None]] = []
        self.when_dead: list[Callable[[NodeView], None]] = []
        self._outbox = outbox
        self._questions = questions
        self._dead: dict[str, NodeRecord] = {}
        self._by_agent: dict[str, NodeRecord] = {}
        self._unsent: dict[str, NodeView] = {}
        self._broadcast_soon = Debounce(clock, self._broadcast, _BROADCAST_INTERVAL_S)

    def agent_or_any(self, agent: str) -> str:
        return agent if agent in self._by_agent else next(iter(self._by_agent), agent)

    def update(self, view: NodeView) -> None:
        record = self.alive.get(view.node_id)
        if record is not None:
            record.view = view
            if len(self.alive) > 1:
                self._unsent[view.node_id] = view
                self._broadcast_soon()
            for listener in self.when_changed:
                listener()

    def on_register_node(self, peer: str, message: RegisterNode) -> None:
        view = message.view
        others = [record.view for record in self.alive.values()]
        for agent in self._by_agent:
            self._outbox[agent].append(Views([view], []))
        self.alive[view.node_id] = self._by_agent[peer] = NodeRecord(view, message.card)
        self._outbox[peer].append(Views(others, []))
        for listener in self.when_changed:
            listener()

    def on_report(self, peer: str, message: Report) -> None:
        self.update(message.view)

    def on_list_nodes(self, peer: str, message: ListNodes) -> None:
        records = [*self.alive.values(), *self._dead.values()]
        self._outbox[peer].append(Answer(message.number, records))

    def on_relabel(self, peer: str, message: Relabel) -> None:
        record = self.alive.get(message.node_id)
        if record is None:
            self._outbox[peer].append(Answer(message.number, False))
        else:
            answer = partial(self._on_relabelled, peer, message.number)
            self._questions.ask(record.view.address, message, answer)

    def on_peer_lost(self, peer: str) -> None:
        record = self._by_agent.pop(peer, None)
        if record is None:
            return
        node_id = record.view.node_id
        record.death = "Its agent's connection closed."
        del self.alive[node_id]
        if not record.view.is_guest:
            self._dead[node_id] = record
        if len(self._dead) > _DEAD_KEPT:
            del self._dead[next(iter(self._dead))]
        self._unsent.pop(node_id, None)
        for agent in self._by_agent:
            self._outbox[agent].append(Views([], [node_id]))
        for listener in self.when_dead:
            listener(record.view)

    def _on_relabelled(self, asker: str, number: int, inquiry: Inquiry) -> None:
        self._broadcast()
        self._outbox[asker].append(Answer(number, inquiry.answered))

    def _broadcast(self) -> None:
        views, self._unsent = list(self._unsent.values()), {}
        for agent in self._by_agent:
            if others := [view for view in views if view.address != agent]:
                self._outbox[agent].append(Views(others, []))
