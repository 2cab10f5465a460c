"""Matches answers to the questions that this process has asked."""

import itertools
from collections.abc import Callable
from typing import Any

from shoal.wire.machine import Outbox
from shoal.wire.messages import Answer, Ping, Question


class Inquiry:
    __slots__ = ("peer", "callback", "settled", "answered", "body")

    def __init__(self, peer: str, callback: Callable[["Inquiry"], object] | None) -> None:
        self.peer = peer
        self.callback = callback
        self.settled = False
        self.answered = False  # Stays false if the peer was lost first.
        self.body: Any = None


class Questions:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._numbers = itertools.count(1)
        self._open: dict[int, Inquiry] = {}

    def ask(
        self, peer: str, question: Question, callback: Callable[[Inquiry], object] | None = None
    ) -> Inquiry:
        question.number = next(self._numbers)
        inquiry = self._open[question.number] = Inquiry(peer, callback)
        self._outbox[peer].append(question)
        return inquiry

    def on_ping(self, peer: str, message: Ping) -> None:
        self._outbox[peer].append(Answer(message.number))

    def on_answer(self, peer: str, message: Answer) -> None:
        inquiry = self._open.pop(message.number, None)
        if inquiry is not None:
            inquiry.body, inquiry.answered = message.body, True
            self._settle(inquiry)

    def on_peer_lost(self, peer: str) -> None:
        for number in [n for n, inquiry in self._open.items() if inquiry.peer == peer]:
            self._settle(self._open.pop(number))

    def close(self) -> None:
        while self._open:
            self._settle(self._open.popitem()[1])

    def _settle(self, inquiry: Inquiry) -> None:
        inquiry.settled = True
        callback, inquiry.callback = inquiry.callback, None
        if callback is not None:
            callback(inquiry)
