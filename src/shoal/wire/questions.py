"""Matches answers to the questions that this process has asked."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from shoal.wire.machine import Clock, Outbox
from shoal.wire.messages import Answer, Ping, Question


class Inquiry:
    __slots__ = ("peer", "question", "callback", "settled", "answered", "body")

    def __init__(
        self, peer: str, question: Question, callback: Callable[["Inquiry"], object] | None
    ) -> None:
        self.peer = peer
        self.question = question
        self.callback = callback
        self.settled = False
        self.answered = False  # Stays false if the peer was lost first.
        self.body: Any = None


class Questions:
    def __init__(self, outbox: Outbox, first_number: int = 1) -> None:
        self._outbox = outbox
        self._numbers = itertools.count(first_number)
        self._open: dict[int, Inquiry] = {}

    def ask(
        self, peer: str, question: Question, callback: Callable[[Inquiry], object] | None = None
    ) -> Inquiry:
        question.number = next(self._numbers)
        inquiry = self._open[question.number] = Inquiry(peer, question, callback)
        self._outbox[peer].append(question)
        return inquiry

    def abandon(self, inquiry: Inquiry) -> None:
        self._open.pop(inquiry.question.number, None)

    def on_ping(self, peer: str, message: Ping) -> None:
        """Number 0 wants no answer, but is acknowledged."""
        self._outbox[peer] += [Answer(message.number)] if message.number else []

    def on_answer(self, peer: str, message: Answer) -> None:
        inquiry = self._open.pop(message.number, None)
        if inquiry is not None:
            inquiry.body, inquiry.answered = message.body, True
            self._settle(inquiry)

    def on_peer_lost(self, peer: str) -> None:
        for number in [n for n, inquiry in self._open.items() if inquiry.peer == peer]:
            self._settle(self._open.pop(number))

    def on_peer_restarted(self, peer: str) -> None:
        self._outbox[peer] += [i.question for i in self._open.values() if i.peer == peer]

    def close(self) -> None:
        while self._open:
            self._settle(self._open.popitem()[1])

    def _settle(self, inquiry: Inquiry) -> None:
        inquiry.settled = True
        callback, inquiry.callback = inquiry.callback, None
        if callback is not None:
            callback(inquiry)


def ask_all(
    questions: Questions,
    clock: Clock,
    asked: Mapping[str, Question],
    patience_s: float,
    then: Callable[[dict[str, Any], list[str]], object],
) -> None:
    """Calls back with the answers by peer, and those that live but did not answer in time."""
    bodies: dict[str, Any] = {}
    unanswered: dict[str, Inquiry] = {}

    def finish() -> None:
        answers, silent = bodies.copy(), list(unanswered)
        for inquiry in unanswered.values():
            questions.abandon(inquiry)
        bodies.clear()  # The timer outlives this.
        unanswered.clear()
        then(answers, silent)

    def hear(inquiry: Inquiry) -> None:
        del unanswered[inquiry.peer]
        if inquiry.answered:
            bodies[inquiry.peer] = inquiry.body
        if not unanswered:
            finish()

    unanswered.update({peer: questions.ask(peer, each, hear) for peer, each in asked.items()})
    if unanswered:
        clock.after(patience_s, lambda: finish() if unanswered else None)
    else:
        finish()
