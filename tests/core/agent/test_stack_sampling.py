"""A process's own answer says more than a dump, so it is waited for while it may still come."""

from collections import defaultdict

import pytest

from shoal._core.agent.stack_sampling import Dump, StackSampler
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import Ping, ProcessStacks, SampleOutcome, SampleStacks
from shoal._core.protocol.questions import Questions

DUMPED = ProcessStacks("worker", SampleOutcome.DUMPED)


class Dumper:
    def __init__(self, may_answer):
        self.may_answer = may_answer

    def dump(self, process, then):
        then(Dump(DUMPED, self.may_answer))

    def sample_subprocesses(self, process, until, then):
        then([])


@pytest.mark.parametrize(
    ("answers_pings", "threads_move", "duration_s", "earliest_s"),
    [
        (False, False, 0, 0),
        (False, True, 0, 4),
        (True, True, 0, 4),
        (False, False, 2, 5),
        (False, True, 2, 14),
    ],
)
def test_a_process_that_sends_no_stacks(answers_pings, threads_move, duration_s, earliest_s):
    now, outbox = 0.0, defaultdict(list)
    clock, questions = Clock(lambda: now), Questions(outbox)
    sampler = StackSampler(outbox, clock, questions, Dumper(threads_move))
    sampler.sample("control", SampleStacks(["worker"], duration_s, number=1))
    while not outbox["control"] and now < 30:
        now += 0.1
        clock.run_due()
        for message in outbox.pop("worker", []):
            if answers_pings and isinstance(message, Ping):
                questions.on_answer("worker", message.answer(None))
    (answer,) = outbox["control"]
    assert answer.body == [DUMPED]
    assert earliest_s <= now < earliest_s + 1.5
