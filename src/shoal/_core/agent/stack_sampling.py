"""Gets the stacks of a node's processes, even of one that cannot answer because of the GIL.

A process is asked first. Only if it then answers no ping is it made to dump its stacks from a
signal's handler. That handler reads the frames without the GIL, which is safe only while no Python
code is running, and an unanswered ping is the evidence for that.
"""

from collections.abc import Callable
from typing import Protocol

from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    Ping,
    ProcessStacks,
    SampleOutcome,
    SampleProcess,
    SampleStacks,
)
from shoal._core.protocol.questions import PendingReply, Questions, ask_all

_PING_INTERVAL_S = 0.2
_PROFILE_GRACE_S = 3.0  # For a call to let go of the GIL, since a dump would cost the profile.
_LONGEST_DELAY_S = 5.0  # For a process that answers pings, but has not sent its stacks.
_SHORTEST_PING_TIMEOUT_S = 1.0
_LONGEST_PING_TIMEOUT_S = 10.0
_PING_TIMEOUT_PER_THREAD_S = 0.05  # Each may take its turn at the GIL several times meanwhile.


class StackDumper(Protocol):
    """What the operating system tells of a process, and can make it do."""

    def thread_count(self, process: str) -> int: ...

    def dump(self, process: str, then: Callable[[ProcessStacks], None]) -> None:
        """Calls `then` within a few seconds, with the stacks or with why there are none."""


class StackSampler:
    """Answers the control service's `SampleStacks` for one node."""

    def __init__(
        self, outbox: Outbox, clock: Clock, questions: Questions, dumper: StackDumper
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._questions = questions
        self._dumper = dumper

    def sample(self, peer: str, message: SampleStacks) -> None:
        found: list[ProcessStacks] = []

        def note(stacks: ProcessStacks) -> None:
            found.append(stacks)
            if len(found) == len(message.processes):
                self._outbox[peer].append(message.answer(found))

        for process in message.processes:
            self._sample(process, message.duration_s, note)

    def _sample(
        self, process: str, duration_s: float, then: Callable[[ProcessStacks], None]
    ) -> None:
        clock, questions = self._clock, self._questions
        until = clock.now() + duration_s

        def hear(pending: PendingReply[ProcessStacks]) -> None:
            then(pending.reply_or_none() or ProcessStacks(process, SampleOutcome.ENDED))

        def ping() -> None:
            if not asked.settled:
                timeout_s = self._ping_timeout_s(process)
                ask_all(questions, clock, {process: Ping()}, timeout_s, after_ping)

        def after_ping(replies: dict[str, None], silent: list[str]) -> None:
            if asked.settled:
                return
            if silent:
                questions.abandon(asked)
                self._dumper.dump(process, then)
            elif clock.now() > until + _LONGEST_DELAY_S:
                questions.abandon(asked)
                then(ProcessStacks(process, SampleOutcome.SILENT))
            else:
                clock.after(_PING_INTERVAL_S, ping)

        asked = questions.ask(process, SampleProcess(until if duration_s else 0.0), hear)
        clock.after(duration_s + _PROFILE_GRACE_S if duration_s else _PING_INTERVAL_S, ping)

    def _ping_timeout_s(self, process: str) -> float:
        for_threads_s = _PING_TIMEOUT_PER_THREAD_S * self._dumper.thread_count(process)
        return min(_SHORTEST_PING_TIMEOUT_S + for_threads_s, _LONGEST_PING_TIMEOUT_S)
