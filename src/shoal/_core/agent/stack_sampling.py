"""Gets the stacks of a node's processes, even of one that cannot answer because of the GIL.

A process is asked first. Only if it then answers no ping is it made to dump its stacks from a
signal's handler. That handler reads the frames without the GIL, and can crash the process if Python
code is running. Many busy threads delay a ping too, so `is_gil_held_throughout` must agree.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    Ping,
    ProcessStacks,
    SampleOutcome,
    SampleProcess,
    SampleStacks,
)
from shoal._core.protocol.questions import PendingReply, Questions, ask_all

OBSERVATION_S = 0.5  # For how long the threads of a process are watched before a dump.

_PING_INTERVAL_S = 0.2
_PING_TIMEOUT_S = 0.5
_PROFILE_GRACE_S = 3.0  # For a call to let go of the GIL, since a dump would cost the profile.
_LONGEST_DELAY_S = 12.0  # For a process that runs Python code, but has not sent its stacks.

# A thread that waits for the GIL wakes every 5 ms, and at once goes back to sleep.
_FEWEST_SLEEPS = 10
_COSTLIEST_SLEEP_S = 50e-6
_SHORTEST_TURN_S = 0.001
_MOST_WAITERS = 100  # With more, their turns are too rare to be told from noise.


class ThreadActivity(NamedTuple):
    """What a thread has done during `OBSERVATION_S`."""

    cpu_s: float
    sleeps: int


def is_gil_held_throughout(threads: Collection[ThreadActivity]) -> bool:
    """Whether some threads have been waiting for the GIL, and it has not gone round among them."""
    sleepers = [thread for thread in threads if thread.sleeps >= _FEWEST_SLEEPS]
    if not 0 < len(sleepers) <= _MOST_WAITERS:
        return False
    sleep_cost_s = min(_COSTLIEST_SLEEP_S, *(each.cpu_s / each.sleeps for each in sleepers))
    working = [
        each for each in sleepers if each.cpu_s > 3 * sleep_cost_s * each.sleeps + _SHORTEST_TURN_S
    ]
    return len(working) <= 1 and len(working) < len(sleepers)  # The holder may sleep now and then.


class StackDumper(Protocol):
    """Makes a process write its stacks."""

    def dump(self, process: str, then: Callable[[ProcessStacks | None], None]) -> None:
        """Calls `then` within a few seconds. None means that Python code may be running."""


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
        processes = set(message.processes)

        def note(stacks: ProcessStacks) -> None:
            if stacks.process not in found:  # It may have answered while it was being dumped.
                found[stacks.process] = stacks
                if len(found) == len(processes):
                    self._outbox[peer].append(message.answer(list(found.values())))

        for process in sorted(processes):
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
                ask_all(questions, clock, {process: Ping()}, _PING_TIMEOUT_S, after_ping)

        def after_ping(replies: dict[str, None], silent: list[str]) -> None:
            if silent and not asked.settled:
                self._dumper.dump(process, finish_or_wait)
            else:
                finish_or_wait(None)

        def finish_or_wait(dumped: ProcessStacks | None) -> None:
            if dumped is None and clock.now() < until + _LONGEST_DELAY_S:
                clock.after(_PING_INTERVAL_S, ping)
            else:
                questions.abandon(asked)
                then(dumped or ProcessStacks(process, SampleOutcome.SILENT))

        asked = questions.ask(process, SampleProcess(until if duration_s else 0.0), hear)
        clock.after(duration_s + _PROFILE_GRACE_S if duration_s else _PING_INTERVAL_S, ping)
