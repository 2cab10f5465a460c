"""Who may type at a paused thread, and what each debugger is sent."""

from collections import defaultdict

import pytest

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    BreakpointReached,
    DebugAction,
    DebugCommand,
    DebugStatus,
    Frame,
    Pause,
    PausesChanged,
)
from shoal._core.worker.debug_sessions import DebugSessions

PAUSE = Pause("worker", 1, 7, "f", Frame("app.py", 3, "f"), since=0.0)


class Rig:
    def __init__(self):
        self.time, self.outbox = 0.0, defaultdict(list)
        self.clock = Clock(lambda: self.time)
        self.sessions = DebugSessions("agent", self.outbox, self.clock)
        self.session = self.sessions.begin(["driver"], interrupt=lambda: None)

    def stop(self):
        self.sessions.stop(self.session, PAUSE, "> app.py(3)\n")
        self.sessions.write(self.session, "> app.py(3)\n(Pdb) ")
        self.sessions.ask_for_line(self.session, "(Pdb) ")

    def send(self, debugger, action, received=0, line=""):
        command = DebugCommand("worker", 1, debugger, action, received, line, number=1)
        self.sessions.on_debug_command(debugger, command)
        self.sessions.check()
        return self.answer(debugger)

    def answer(self, debugger):
        return self.outbox[debugger].pop().body if self.outbox[debugger] else None

    def wait(self, seconds):
        self.time += seconds
        self.clock.run_due()


@pytest.fixture
def rig():
    rig = Rig()
    rig.stop()
    return rig


def test_the_driver_is_told_only_while_no_debugger_is_attached(rig):
    assert rig.outbox.pop("driver") == [BreakpointReached(PAUSE)]
    rig.send("a", DebugAction.ATTACH)
    rig.send("a", DebugAction.INPUT, line="next")
    rig.stop()
    assert not rig.outbox["driver"]
    rig.send("a", DebugAction.INPUT, line="next")
    rig.send("a", DebugAction.DETACH)
    rig.stop()
    assert rig.outbox["driver"] == [BreakpointReached(PAUSE)]


def test_a_second_debugger_takes_over_and_the_first_can_run_nothing(rig):
    rig.send("a", DebugAction.ATTACH)
    assert rig.send("b", DebugAction.ATTACH).text == "> app.py(3)\n(Pdb) "
    assert rig.send("a", DebugAction.INPUT, line="quit").status is DebugStatus.TAKEN_OVER
    assert rig.session.status is DebugStatus.PROMPTING


def test_output_whose_answer_was_lost_is_sent_again(rig):
    received = rig.send("a", DebugAction.ATTACH).end
    assert rig.send("a", DebugAction.INPUT, received, "slow()") is None
    rig.sessions.write(rig.session, "one\n")
    rig.wait(1)
    assert rig.answer("a").status is DebugStatus.RUNNING
    rig.sessions.write(rig.session, "two\n")
    rig.sessions.end(rig.session, DebugStatus.CONTINUED)
    output = rig.send("a", DebugAction.WAIT, received)
    assert (output.status, output.text) == (DebugStatus.CONTINUED, "one\ntwo\n")
    assert rig.outbox["agent"][-1] == PausesChanged([])
    rig.wait(60)
    assert rig.send("a", DebugAction.ATTACH).status is DebugStatus.CONTINUED


def test_a_flood_of_output_is_cut_with_a_notice(rig):
    received = rig.send("a", DebugAction.ATTACH).end
    rig.sessions.write(rig.session, "x" * 2**21)
    text = rig.send("a", DebugAction.WAIT, received).text
    assert text.startswith("[Only the last") and text.count("x") == 2**20
