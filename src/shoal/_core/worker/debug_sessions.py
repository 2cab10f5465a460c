"""One thread's stay in the debugger: what pdb has written, and which debugger may type at it.

A debugger holds no connection. It asks for the output, and each question is answered at the next
prompt or after a short wait. The one that attached last is in control, so a debugger that has been
killed is in nobody's way.
"""

from collections.abc import Callable

from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    BreakpointReached,
    DebugAction,
    DebugCommand,
    DebugOutput,
    DebugStatus,
    Pause,
    PausesChanged,
)

_ANSWER_WITHIN_S = 0.5
_ENDED_KEPT_S = 30.0  # For its debugger to fetch the last output.
_LONGEST_OUTPUT = 2**20

_ENDS = {DebugStatus.CONTINUED, DebugStatus.ABORTED, DebugStatus.CANCELLED}
SESSION_TRANSITIONS: dict[DebugStatus, set[DebugStatus]] = {
    DebugStatus.RUNNING: {DebugStatus.PROMPTING, *_ENDS},
    DebugStatus.PROMPTING: {DebugStatus.RUNNING, *_ENDS},
    **{end: set() for end in _ENDS},
}


class DebugSession:
    """It is read-only to everyone but `DebugSessions`."""

    def __init__(self, number: int, listeners: list[str], interrupt: Callable[[], None]) -> None:
        self.number = number
        self.listeners = listeners  # Who is told when it pauses and no debugger is attached.
        self.interrupt = interrupt
        self.status = DebugStatus.RUNNING
        self.pause: Pause | None = None  # None while the program runs, from one step to the next.
        self.location = ""  # What pdb says of where it has stopped.
        self.prompt = ""
        self.line = ""  # The latest input.
        self.debugger = ""
        self.output = ""  # What the debugger is not known to have received.
        self.output_end = 0
        self.question: tuple[str, DebugCommand] | None = None  # Unanswered, with its asker.


class DebugSessions:
    """The sessions of one worker. It tells the agent which of them are paused."""

    def __init__(self, agent: str, outbox: Outbox, clock: Clock) -> None:
        self._agent = agent
        self._outbox = outbox
        self._clock = clock
        self._sessions: dict[int, DebugSession] = {}
        self._last_number = 0

    # From the thread that is being debugged

    def begin(self, listeners: list[str], interrupt: Callable[[], None]) -> DebugSession:
        self._last_number += 1
        session = DebugSession(self._last_number, listeners, interrupt)
        self._sessions[session.number] = session
        return session

    def stop(self, session: DebugSession, pause: Pause, location: str) -> None:
        session.pause = pause
        session.location = location
        self._report_pauses()
        if not session.debugger:
            for listener in session.listeners:
                self._outbox[listener].append(BreakpointReached(pause))

    def write(self, session: DebugSession, text: str) -> None:
        session.output = (session.output + text)[-_LONGEST_OUTPUT:]
        session.output_end += len(text)

    def ask_for_line(self, session: DebugSession, prompt: str) -> None:
        """`session.line` is the reply, once the session is no longer `PROMPTING`."""
        session.prompt = prompt
        self._transition(session, DebugStatus.PROMPTING)
        self._answer(session)

    def resume(self, session: DebugSession) -> None:
        session.pause = None
        self._report_pauses()

    def end(self, session: DebugSession, status: DebugStatus) -> None:
        self._transition(session, status)
        self.resume(session)
        self._answer(session)
        self._clock.after(_ENDED_KEPT_S, self._sessions.pop, session.number, None)

    # From a debugger

    def on_debug_command(self, peer: str, message: DebugCommand) -> None:
        session = self._sessions.get(message.session)
        if session is None:
            self._outbox[peer].append(message.answer(DebugOutput(DebugStatus.CONTINUED)))
            return
        if message.action is DebugAction.ATTACH:
            self._attach(session, message.debugger)
        if message.debugger != session.debugger:
            self._outbox[peer].append(message.answer(DebugOutput(DebugStatus.TAKEN_OVER)))
            return
        self._answer(session)  # An earlier question, which its asker has given up.
        session.question = peer, message
        if message.action is DebugAction.INPUT and session.status is DebugStatus.PROMPTING:
            session.line = message.line
            self._transition(session, DebugStatus.RUNNING)
        elif message.action is DebugAction.INTERRUPT and session.status is DebugStatus.RUNNING:
            session.interrupt()
        if message.action is DebugAction.DETACH:
            self._answer(session)
            session.debugger = ""
        elif session.status is DebugStatus.RUNNING:
            self._clock.after(_ANSWER_WITHIN_S, self._answer_if_open, session, message)
        else:
            self._answer(session)

    def check(self) -> None:
        for session in self._sessions.values():
            assert session.question is None or session.status is DebugStatus.RUNNING
            assert session.pause is None or session.status not in _ENDS
            assert len(session.output) <= min(session.output_end, _LONGEST_OUTPUT)

    def _transition(self, session: DebugSession, status: DebugStatus) -> None:
        """A Ctrl-C or a cancellation can make pdb prompt twice, which changes nothing."""
        if status in SESSION_TRANSITIONS[session.status]:
            session.status = status

    def _attach(self, session: DebugSession, debugger: str) -> None:
        if session.question is not None:
            asker, question = session.question
            session.question = None
            self._outbox[asker].append(question.answer(DebugOutput(DebugStatus.TAKEN_OVER)))
        session.debugger = debugger
        if session.status is DebugStatus.PROMPTING:
            session.output = ""
            self.write(session, session.location + session.prompt)

    def _answer_if_open(self, session: DebugSession, question: DebugCommand) -> None:
        if session.question is not None and session.question[1] is question:
            self._answer(session)

    def _answer(self, session: DebugSession) -> None:
        if session.question is None:
            return
        asker, question = session.question
        session.question = None
        unread = session.output_end - question.received
        # It is kept until the next question shows that it has arrived.
        text = session.output = session.output[max(0, len(session.output) - unread) :]
        if unread > len(text) == _LONGEST_OUTPUT:
            text = f"[Only the last {_LONGEST_OUTPUT:,} characters are shown.]\n{text}"
        output = DebugOutput(session.status, text, session.output_end)
        self._outbox[asker].append(question.answer(output))

    def _report_pauses(self) -> None:
        pauses = [each.pause for each in self._sessions.values() if each.pause is not None]
        self._outbox[self._agent].append(PausesChanged(pauses))
