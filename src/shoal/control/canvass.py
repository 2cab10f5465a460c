"""Passes a canvass on to the agents, and gathers their answers."""

import copy
from typing import Any

from shoal.control.nodes import Nodes
from shoal.wire.machine import Clock, Outbox
from shoal.wire.messages import Answer, Canvass
from shoal.wire.questions import Questions, ask_all

_AGENTS_OWN_S = 1.5


class Canvasser:
    def __init__(self, outbox: Outbox, clock: Clock, nodes: Nodes, questions: Questions) -> None:
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._questions = questions

    def on_canvass(self, peer: str, message: Canvass) -> None:
        ids = {
            record.view.address: node_id
            for node_id, record in self._nodes.alive.items()
            if message.node_id in ("", node_id)
        }

        def answer(bodies: dict[str, Any], silent: list[str]) -> None:
            findings = list(bodies.values()), [ids[agent] for agent in silent]
            self._outbox[peer].append(Answer(message.number, findings))

        asked = {agent: copy.copy(message) for agent in ids}
        ask_all(self._questions, self._clock, asked, message.patience_s + _AGENTS_OWN_S, answer)
