"""Gets the stacks of a node's processes, even of one that cannot answer because of the GIL.

A process is asked first, since only it knows its calls and coroutines. If it answers no ping, its
stacks are dumped: read from its memory. While its threads still move, it gets more time to answer.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    Ping,
    ProcessStacks,
    SampleOutcome,
    SampleProcess,
    SampleStacks,
    Stack,
)
from shoal._core.protocol.questions import PendingReply, Questions, ask_all

_PING_INTERVAL_S = 0.2
_PING_TIMEOUT_S = 0.5
_PROFILE_GRACE_S = 3.0  # For a call to let go of the GIL, since a dump would cost the profile.
# For a process that runs Python code, but has not sent what it was asked for.
_STACKS_DELAY_S = 4.0
_PROFILE_DELAY_S = 12.0


class Dump(NamedTuple):
    """What was read from a process that did not answer."""

    stacks: ProcessStacks
    may_answer: bool = False  # It is running Python code.


class StackDumper(Protocol):
    """Reads the stacks of a process without its help."""

    def dump(self, process: str, then: Callable[[Dump], None]) -> None:
        """Calls `then` within a few seconds."""

    def sample_subprocesses(
        self, process: str, until: float, then: Callable[[list[Stack]], None]
    ) -> None:
        """Calls `then` soon after `until`, with the stacks of what a worker has started."""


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
        found: dict[str, ProcessStacks] = {}
        subprocesses: dict[str, list[Stack]] = {}
        processes = set(message.processes)

        def note(stacks: ProcessStacks) -> None:
            if stacks.process not in found:  # It may have answered while it was being dumped.
                found[stacks.process] = stacks
                answer_if_whole()

        def note_subprocesses(process: str, stacks: list[Stack]) -> None:
            subprocesses[process] = stacks
            answer_if_whole()

        def answer_if_whole() -> None:
            if len(found) == len(subprocesses) == len(processes):
                for process, stacks in subprocesses.items():
                    found[process].subprocess_stacks = stacks
                self._outbox[peer].append(message.answer(list(found.values())))

        until = self._clock.now() + message.duration_s if message.duration_s else 0.0
        for process in sorted(processes):
            self._dumper.sample_subprocesses(process, until, partial(note_subprocesses, process))
            self._sample(process, message.duration_s, note)

    def _sample(
        self, process: str, duration_s: float, then: Callable[[ProcessStacks], None]
    ) -> None:
        clock, questions = self._clock, self._questions
        until = clock.now() + duration_s
        deadline = until + (_PROFILE_DELAY_S if duration_s else _STACKS_DELAY_S)

        def hear(pending: PendingReply[ProcessStacks]) -> None:
            then(pending.reply_or_none() or ProcessStacks(process, SampleOutcome.ENDED))

        def ping() -> None:
            if not asked.settled:
                ask_all(questions, clock, {process: Ping()}, _PING_TIMEOUT_S, after_ping)

        def after_ping(replies: dict[str, None], silent: list[str]) -> None:
            if asked.settled:
                return
            if silent or clock.now() >= deadline:
                self._dumper.dump(process, after_dump)
            else:
                clock.after(_PING_INTERVAL_S, ping)

        def after_dump(dump: Dump) -> None:
            if dump.may_answer and clock.now() < deadline:
                clock.after(_PING_INTERVAL_S, ping)
            else:
                questions.abandon(asked)
                then(dump.stacks)

        asked = questions.ask(process, SampleProcess(until if duration_s else 0.0), hear)
        clock.after(duration_s + _PROFILE_GRACE_S if duration_s else _PING_INTERVAL_S, ping)
