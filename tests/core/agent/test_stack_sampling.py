"""A dump is unsafe while Python code runs, so only a process that answers no ping gets one."""

from collections import defaultdict

import pytest

from shoal._core.agent.stack_sampling import StackSampler
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import Ping, ProcessStacks, SampleOutcome, SampleStacks
from shoal._core.protocol.questions import Questions


class Dumper:
    def thread_count(self, process):
        return 2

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
