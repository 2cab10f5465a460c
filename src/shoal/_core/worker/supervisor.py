"""A supervisor: a worker that runs a submitted job's command, run after run, under a task lease.

It takes short runs several at a time, and gives back those that are left waiting behind a slow one.
Each run has a ticket: the first is claimed before it asks, and each other just before it begins. So
its agent can end the lease between two runs, and can tell which never began if the supervisor dies.

A command that may be retried elsewhere is paused while the control service does not answer. The
service waits that long before it retries, so the command never runs twice at once.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    LOG_BYTES_PER_JOB,
    PAUSE_UNHEARD_AFTER_S,
    Assignment,
    AwaitDrain,
    EndedRun,
    RunAssignment,
    RunOutput,
    StopRun,
    SubmissionError,
    SubmissionOutcome,
    SubmissionSpec,
    SubmissionStatus,
    Supervise,
    SupervisorReport,
    SupervisorState,
)
from shoal._core.protocol.questions import PendingReply, Questions
from shoal._core.protocol.tickets import WorkerGate
from shoal._core.scheduling.commands import STOP_GRACE_S

_BATCH_S = 0.05  # About how long the runs that it takes at once should last.
_LARGEST_BATCH = 32
_REPORT_DELAY_S = 0.05
_HEARTBEAT_S = 2.0
# How long before a drain's deadline a signal is sent: a share of the time left, and most seconds.
_DRAIN_SIGTERM = (0.5, 120.0)
_DRAIN_SIGKILL = (0.1, 20.0)  # What remains is for saving the job's files.
_LEAST_DRAIN_GRACE_S = 1.0

TRANSITIONS = {
    SupervisorState.WANTS_RUNS: {SupervisorState.BUSY, SupervisorState.DONE},
    SupervisorState.BUSY: {SupervisorState.WANTS_RUNS, SupervisorState.DONE},
    SupervisorState.DONE: set(),
}


class RunningCommand(Protocol):
    """The processes of one run."""

    has_survivors: bool  # Of SIGKILL. They would be taken for processes of the next run.

    def stop(self, outcome: SubmissionOutcome, grace_s: float) -> None:
        """Asks them to end, and kills them after the grace. The run then has this outcome."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def kill(self) -> None: ...


class CommandHost(Protocol):
    """The machine, real or simulated, on which commands run."""

    def assign(self, assignment: Assignment) -> None:
        """Prepares for commands that have these resources."""

    def free_port(self) -> int: ...

    def start(
        self,
        spec: SubmissionSpec,
        run: RunAssignment,
        printed: Callable[[bytes], None],
        ended: Callable[[SubmissionOutcome], None],
    ) -> RunningCommand:
        """Neither callback is called before this has returned."""


class Supervisor:
    """Takes the messages for a supervisor, and passes them on to its present lease."""

    def __init__(
        self, agent: str, clock: Clock, questions: Questions, gate: WorkerGate, host: CommandHost
    ) -> None:
        self._agent = agent
        self._clock = clock
        self._questions = questions
        self._gate = gate
        self._host = host
        self._runner: _LeaseRunner | None = None

    def on_supervise(self, peer: str, message: Supervise) -> None:
        if not self._gate.claim(message.ticket):  # The agent tells the service of that.
            return
        if self._runner is None:
            self._questions.ask(self._agent, AwaitDrain(), self._on_drain)
        self._host.assign(message.assignment)
        self._runner = _LeaseRunner(message, self._clock, self._questions, self._gate, self._host)

    def on_stop_run(self, peer: str, message: StopRun) -> None:
        if self._runner is not None and self._runner.lease == message.lease:
            self._runner.stop(message.index)

    def on_peer_lost(self, peer: str) -> None:
        """The cluster counts this node as dead, and may run the job elsewhere."""
        if self._runner is not None and peer in (CONTROL, self._agent):
            self._runner.abandon()

    def _on_drain(self, asked: PendingReply[float]) -> None:
        """The command may still finish by itself in the earlier part of the time."""
        if not asked.answered or self._runner is None:
            return
        left_s = asked.reply
        sigterm_in_s = left_s - _margin_s(left_s, *_DRAIN_SIGTERM)
        sigkill_in_s = left_s - _margin_s(left_s, *_DRAIN_SIGKILL)
        grace_s = max(sigkill_in_s - sigterm_in_s, _LEAST_DRAIN_GRACE_S)
        self._clock.after(sigterm_in_s, self._runner.stop_for_drain, grace_s)
        self._questions.ask(self._agent, AwaitDrain(), self._on_drain)


class _LeaseRunner:
    """Asks for runs, runs them one after another and reports, for as long as one lease lasts."""

    def __init__(
        self,
        order: Supervise,
        clock: Clock,
        questions: Questions,
        gate: WorkerGate,
        host: CommandHost,
    ) -> None:
        self.lease = order.lease
        self._spec = order.spec
        self._clock = clock
        self._questions = questions
        self._gate = gate
        self._host = host
        self._state = SupervisorState.WANTS_RUNS
        self._ticket = order.ticket
        self._port = host.free_port() if order.spec.nodes else 0

        self._is_ticket_used = False  # Whether a run has begun with it.
        self._batch_number = 0
        self._waiting: deque[RunAssignment] = deque()
        self._command: RunningCommand | None = None
        self._index: int | None = None  # Of the run that has the command.
        self._is_stopping = False
        self._is_paused = False
        self._is_drained = False
        self._is_reusable = True
        self._batch_size = 1

        # The news for the next report. A run that has ended comes with when it began and ended.
        self._output: dict[int | None, tuple[int, bytearray]] = {}  # With how much was dropped.
        self._ended: list[tuple[int | None, SubmissionOutcome, float, float]] = []
        self._returned: list[int | None] = []

        self._serial = 0
        self._is_report_due = False
        self._is_report_open = False
        self._is_report_timer_set = False
        self._heard_at = clock.now()  # When the last report that was answered was sent.
        self._report()
        if self._spec.retries:
            clock.after(_HEARTBEAT_S, self._beat)

    def stop(self, index: int | None) -> None:
        if self._command is not None and self._index == index:
            if not self._is_stopping:
                stopped = SubmissionOutcome(SubmissionStatus.STOPPED, "It was stopped.")
                self._stop_command(stopped, STOP_GRACE_S)
        elif any(run.index == index for run in self._waiting):
            self._return_waiting()
            self._advance()

    def stop_for_drain(self, grace_s: float) -> None:
        text = f"Its node was drained. It got SIGTERM, and {grace_s:.3g} s to end."
        outcome = SubmissionOutcome(SubmissionStatus.FAILED, text, SubmissionError.NODE_DRAINED)
        self._is_drained = True
        self._stop_command(outcome, grace_s)

    def abandon(self) -> None:
        """Kills the command, and reports nothing more."""
        if self._state is not SupervisorState.DONE:
            self._transition(SupervisorState.DONE)
        self._is_report_open = True
        if self._command is not None:
            self._command.kill()

    def _transition(self, state: SupervisorState) -> None:
        assert state in TRANSITIONS[self._state], f"cannot go from {self._state} to {state}"
        self._state = state

    # Running

    def _advance(self) -> None:
        """Begins the next run if none is running, or asks for more if there is none."""
        if self._command is not None or self._state is not SupervisorState.BUSY:
            return
        if self._is_drained or not self._is_reusable:
            self._return_waiting()
        if not self._waiting:
            may_go_on = self._spec.array is not None and self._is_reusable
            goes_on = may_go_on and self._claim_next_ticket()
            self._transition(SupervisorState.WANTS_RUNS if goes_on else SupervisorState.DONE)
            self._report()
        elif not self._may_run():
            return
        elif not self._is_ticket_used or self._claim_next_ticket():
            self._begin(self._waiting.popleft())
        else:
            self._return_waiting()
            self._transition(SupervisorState.DONE)
            self._report()

    def _claim_next_ticket(self) -> bool:
        if not self._gate.claim(self._ticket + 1):
            return False
        self._ticket += 1
        self._is_ticket_used = False
        return True

    def _begin(self, run: RunAssignment) -> None:
        self._is_ticket_used = True
        self._index = run.index
        self._is_stopping = False
        printed = partial(self._on_printed, run.index)
        ended = partial(self._on_ended, self._clock.now())
        self._command = self._host.start(self._spec, run, printed, ended)

    def _on_printed(self, index: int | None, data: bytes) -> None:
        """Never holds the command up: what the control service cannot take in time is dropped."""
        dropped, unsent = self._output.get(index) or (0, bytearray())
        unsent += data
        excess = max(0, len(unsent) - LOG_BYTES_PER_JOB)
        del unsent[:excess]
        self._output[index] = dropped + excess, unsent
        self._report_later()

    def _on_ended(self, began_at: float, outcome: SubmissionOutcome) -> None:
        now = self._clock.now()
        self._ended.append((self._index, outcome, began_at, now))
        self._is_reusable = self._command is not None and not self._command.has_survivors
        self._command = None
        self._is_paused = False
        fitting = _BATCH_S // max(now - began_at, _BATCH_S / _LARGEST_BATCH)
        self._batch_size = max(1, min(int(fitting), 2 * self._batch_size))
        self._advance()

    def _stop_command(self, outcome: SubmissionOutcome, grace_s: float) -> None:
        if self._command is not None:
            self._is_stopping = True
            self._command.stop(outcome, grace_s)

    def _report_if_slow(self, batch_number: int) -> None:
        """The service so learns which run has begun, and gets back those behind it."""
        if batch_number == self._batch_number and self._state is SupervisorState.BUSY:
            self._return_waiting()
            self._advance()

    def _return_waiting(self) -> None:
        self._returned += [run.index for run in self._waiting]
        self._waiting.clear()
        if self._command is not None:  # Otherwise its next state is about to be reported.
            self._report()

    # Pausing

    def _may_run(self) -> bool:
        """Whether the service is sure not to retry elsewhere before the next heartbeat."""
        unheard_s = self._clock.now() - self._heard_at
        return not self._spec.retries or unheard_s < PAUSE_UNHEARD_AFTER_S - _HEARTBEAT_S

    def _beat(self) -> None:
        if self._state is SupervisorState.DONE:
            return
        self._clock.after(_HEARTBEAT_S, self._beat)
        if self._state is SupervisorState.BUSY:
            self._report()
        if self._command is not None and not self._is_paused and not self._may_run():
            self._is_paused = True
            self._command.pause()

    # Reporting

    def _report_later(self) -> None:
        if not self._is_report_timer_set:
            self._is_report_timer_set = True
            self._clock.after(_REPORT_DELAY_S, self._report_output)

    def _report_output(self) -> None:
        self._is_report_timer_set = False
        if self._output:
            self._report()

    def _report(self) -> None:
        """Sends the news now, or else when the last report has been answered."""
        self._is_report_due = self._is_report_open
        if self._is_report_open:
            return
        now = self._clock.now()
        self._serial += 1
        report = SupervisorReport(
            lease=self.lease,
            serial=self._serial,
            state=self._state,
            ticket=self._ticket,
            most_runs=self._batch_size,
            port=self._port,
            is_reusable=self._is_reusable,
            output=[
                RunOutput(index, dropped, bytes(unsent))
                for index, (dropped, unsent) in self._output.items()
            ],
            ended=[
                EndedRun(index, outcome, now - began_at, now - ended_at)
                for index, outcome, began_at, ended_at in self._ended
            ],
            returned=self._returned,
        )
        self._output, self._ended, self._returned = {}, [], []
        self._is_report_open = True
        self._questions.ask(CONTROL, report, partial(self._on_answer, report.state, now))

    def _on_answer(
        self,
        reported: SupervisorState,
        sent_at: float,
        asked: PendingReply[list[RunAssignment] | None],
    ) -> None:
        runs = asked.reply_or_none()
        has_asked = reported is SupervisorState.WANTS_RUNS
        if runs is None or reported is SupervisorState.DONE or (has_asked and not runs):
            self.abandon()
            return
        self._is_report_open = False
        self._heard_at = sent_at
        if has_asked and self._state is SupervisorState.WANTS_RUNS:
            self._transition(SupervisorState.BUSY)
            self._waiting += runs
            self._batch_number += 1
            self._clock.after(2 * _BATCH_S, self._report_if_slow, self._batch_number)
        if self._command is not None and self._is_paused and self._may_run():
            self._is_paused = False
            self._command.resume()
        self._advance()
        if not self._is_report_open and (self._is_report_due or not self._may_run()):
            self._report()


def _margin_s(left_s: float, share: float, most_s: float) -> float:
    return min(share * left_s, most_s)
