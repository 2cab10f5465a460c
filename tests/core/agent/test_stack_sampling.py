"""A dump is unsafe while Python code runs, so only a process that answers no ping gets one."""

from collections import defaultdict

import pytest

from shoal._core.agent.stack_sampling import StackSampler, ThreadActivity, is_gil_held_throughout
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import Ping, ProcessStacks, SampleOutcome, SampleStacks
from shoal._core.protocol.questions import Questions


class Dumper:
    def dump(self, process, then):
        then(ProcessStacks(process, SampleOutcome.DUMPED))


@pytest.mark.parametrize(
    ("answers_pings", "outcome"), [(True, SampleOutcome.SILENT), (False, SampleOutcome.DUMPED)]
)
def test_a_process_that_sends_no_stacks(answers_pings, outcome):
    now, outbox = 0.0, defaultdict(list)
    clock, questions = Clock(lambda: now), Questions(outbox)
    sampler = StackSampler(outbox, clock, questions, Dumper())
    sampler.sample("control", SampleStacks(["worker"], number=1))
    for tick in range(200):
        now = tick / 10
        clock.run_due()
        for message in outbox.pop("worker", []):
            if answers_pings and isinstance(message, Ping):
                questions.on_answer("worker", message.answer(None))
    (answer,) = outbox["control"]
    assert answer.body == [ProcessStacks("worker", outcome)]


IDLE, WAITER = ThreadActivity(0, 0), ThreadActivity(0.0015, 98)
COMPUTING = ThreadActivity(0.5, 0)


@pytest.mark.parametrize(
    ("threads", "is_held"),
    [
        ([COMPUTING, WAITER], True),
        ([IDLE, WAITER], True),  # It sleeps with the GIL.
        ([COMPUTING] * 8 + [WAITER] * 40, True),
        ([COMPUTING, IDLE], False),  # Nobody wants the GIL: the runtime's lock is what is held.
        ([ThreadActivity(0.25, 50)] * 2, False),
        ([ThreadActivity(0.012, 96)] * 30 + [WAITER] * 10, False),  # They take turns.
        ([WAITER] * 500, False),
        ([], False),
    ],
)
def test_threads_that_take_turns_at_the_gil_are_told_from_one_that_keeps_it(threads, is_held):
    assert is_gil_held_throughout(threads) == is_held
