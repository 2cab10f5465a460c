"""Questions about stacks are answered whatever the nodes do, and profiles are limited."""

from collections import defaultdict
from types import SimpleNamespace

from shoal._core.control.debugging import DebuggingRelay
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    MOST_PROFILES_AT_ONCE,
    DebugAction,
    DebugCommand,
    SampleOutcome,
    SampleStacks,
)
from shoal._core.protocol.questions import Questions


def test_frozen_and_dead_nodes_are_named_and_give_their_profiles_places_back():
    now, outbox = [0.0], defaultdict(list)
    clock = Clock(lambda: now[0])
    frozen = SimpleNamespace(view=SimpleNamespace(address="agent/frozen/"))
    relay = DebuggingRelay(outbox, clock, SimpleNamespace(alive={1: frozen}), Questions(outbox))

    def profile():
        relay.on_sample_stacks("tool", SampleStacks(["a/frozen/", "b/dead/"], 60, number=1))

    def outcomes():
        return [[each.outcome for each in answer.body] for answer in outbox.pop("tool", [])]

    for _ in range(MOST_PROFILES_AT_ONCE + 1):
        profile()
    assert outcomes() == [[SampleOutcome.TOO_MANY_PROFILES] * 2]
    now[0] = 3
    clock.run_due()
    assert outcomes() == [[SampleOutcome.NODE_SILENT, SampleOutcome.ENDED]] * MOST_PROFILES_AT_ONCE
    profile()
    assert outcomes() == []


def test_a_debugger_is_told_that_its_worker_does_not_answer():
    now, outbox = [0.0], defaultdict(list)
    clock = Clock(lambda: now[0])
    node = SimpleNamespace(view=SimpleNamespace(address="agent/node/"))
    relay = DebuggingRelay(outbox, clock, SimpleNamespace(alive={1: node}), Questions(outbox))
    relay.on_debug_command("tool", DebugCommand("a/node/", 1, "me", DebugAction.WAIT, number=1))
    now[0] = 3
    clock.run_due()
    (answer,) = outbox["tool"]
    assert answer.body.is_silent
