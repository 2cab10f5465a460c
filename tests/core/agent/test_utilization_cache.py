"""A node measures itself only when asked, once for all askers, and never keeps them waiting."""

import msgspec

from shoal._core.agent.utilization import UtilizationCache
from shoal._core.protocol.machine import Clock


class Rig:
    """Any value that can be encoded stands for a measurement."""

    def __init__(self):
        self.now = 100.0
        self.clock = Clock(lambda: self.now)
        self.started = []
        self.answers = []
        self.cache = UtilizationCache(self.clock, self.started.append)

    def ask(self):
        def note(encoded, age_s):
            self.answers.append((msgspec.msgpack.decode(encoded), age_s) if encoded else None)

        self.cache.get(note, timeout_s=2)

    def wait(self, seconds):
        self.now += seconds
        self.clock.run_due()


def test_askers_share_a_measurement_and_nothing_runs_afterwards():
    rig = Rig()
    rig.ask()
    rig.ask()
    rig.started.pop()("first", 0.001)
    rig.wait(0.5)
    rig.ask()
    rig.wait(60)
    assert rig.answers == [("first", 0), ("first", 0), ("first", 0.5)]
    assert not rig.started and not rig.clock.timers


def test_a_costly_measurement_is_reused_for_longer():
    rig = Rig()
    rig.ask()
    rig.started.pop()("costly", 0.5)
    rig.wait(9)
    rig.ask()
    assert rig.answers[-1] == ("costly", 9) and not rig.started
    rig.wait(2)
    rig.ask()
    assert len(rig.started) == 1


def test_a_measurement_that_hangs_or_fails_leaves_the_last_one_with_its_age():
    rig = Rig()
    rig.ask()
    rig.wait(2)
    assert rig.answers == [None]
    rig.started.pop()("late", 0)
    for _ in range(2):
        rig.wait(10)
        rig.ask()
        rig.wait(2)
    assert rig.answers[1:] == [("late", 12), ("late", 24)]
    (hung,) = rig.started
    rig.ask()
    hung(None, 0)
    assert rig.answers[3:] == [("late", 24)]
