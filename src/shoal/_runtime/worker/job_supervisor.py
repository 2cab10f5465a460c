"""The actor that runs a submitted job's command, ships its output, and ends all that it started.

It works in a thread with a loop of its own. If it is killed, the fork server ends what is left.
"""

import signal
import threading
import traceback
from collections.abc import Callable
from functools import partial

from shoal._core.protocol.messages import (
    LOG_BYTES_PER_JOB,
    AwaitDrain,
    AwaitSubmissionStop,
    BeginSubmission,
    EndSubmission,
    Question,
    ReplyT,
    RunAssignment,
    SubmissionError,
    SubmissionOutcome,
    SubmissionPrinted,
    SubmissionSpec,
    SubmissionStatus,
)
from shoal._runtime.client import current
from shoal._runtime.linux.this_process import adopt_orphans
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.worker.command import Command
from shoal._support.pickle_names import entry_point

# How long before a drain's deadline a signal is sent: a share of the time left, and most seconds.
_DRAIN_SIGTERM = (0.5, 120.0)
_DRAIN_SIGKILL = (0.1, 20.0)  # What remains is for saving the job's files.
_LEAST_DRAIN_GRACE_S = 1.0
_SHIPPING_INTERVAL_S = 0.05
_LONGEST_WAIT_S = 3600.0


@entry_point("JobSupervisor")
class JobSupervisor:
    """Has no remote methods: it asks the control service for its command, and reports back."""

    def __init__(self) -> None:
        client = current.client
        assert client is not None and client.worker is not None and client.worker.info is not None
        self._client = client
        self._id = client.worker.info.actor_id
        self._loop = EventLoop()
        self._unsent = bytearray()
        self._offset = 0  # Of what is unsent.
        self._is_shipping = False
        adopt_orphans()
        # The command shares this process's group, which a script may signal as a whole.
        for number in signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._supervise, name="shoal-job", daemon=True).start()

    def _supervise(self) -> None:
        try:
            if spec := self._client.ask(BeginSubmission(self._id)):
                outcome = self._run(spec)
                if self._unsent:
                    self._ship()
                self._client.tell(EndSubmission(self._id, outcome))
        except Exception:
            kind = SubmissionError.SUPERVISOR_RAISED
            outcome = SubmissionOutcome(SubmissionStatus.FAILED, traceback.format_exc(), kind)
            self._client.tell(EndSubmission(self._id, outcome))

    def _run(self, spec: SubmissionSpec) -> SubmissionOutcome:
        loop = self._loop
        outcomes: list[SubmissionOutcome] = []
        self._command = Command(
            loop, self._client.site, spec, RunAssignment(), self._printed, outcomes.append
        )
        stopped = SubmissionOutcome(SubmissionStatus.STOPPED, "It was stopped.")
        self._ask(AwaitSubmissionStop(self._id), lambda _: self._command.stop(stopped))
        self._ask(AwaitDrain(), self._on_drain, of_this_node=True)
        while not outcomes:
            loop.dispatch(loop.epoll.poll(min(loop.idle_s(), _LONGEST_WAIT_S)))
        return outcomes[0]

    def _on_drain(self, left_s: float | None) -> None:
        """The command may still finish by itself in the earlier part of the time."""
        if left_s is None:
            return
        sigterm_in_s = left_s - _margin_s(left_s, *_DRAIN_SIGTERM)
        sigkill_in_s = left_s - _margin_s(left_s, *_DRAIN_SIGKILL)
        grace_s = max(sigkill_in_s - sigterm_in_s, _LEAST_DRAIN_GRACE_S)
        text = f"Its node was drained. It got SIGTERM, and {grace_s:.3g} s to end."
        outcome = SubmissionOutcome(SubmissionStatus.FAILED, text, SubmissionError.NODE_DRAINED)
        self._loop.clock.after(sigterm_in_s, self._command.stop, outcome, grace_s)
        self._ask(AwaitDrain(), self._on_drain, of_this_node=True)

    def _printed(self, data: bytes) -> None:
        """Never holds the command up: what the control service cannot take in time is dropped."""
        self._unsent += data
        excess = max(0, len(self._unsent) - LOG_BYTES_PER_JOB)
        del self._unsent[:excess]
        self._offset += excess
        if self._unsent and not self._is_shipping:
            self._ship()

    def _ship(self) -> None:
        self._is_shipping = bool(self._unsent)
        if self._unsent:
            piece = SubmissionPrinted(self._id, self._offset, bytes(self._unsent))
            self._offset += len(self._unsent)
            self._unsent.clear()
            self._ask(piece, lambda _: self._loop.clock.after(_SHIPPING_INTERVAL_S, self._ship))

    def _ask(
        self,
        question: Question[ReplyT],
        then: Callable[[ReplyT | None], None],
        of_this_node: bool = False,
    ) -> None:
        """Calls back in this supervisor's own thread."""
        self._client.ask_later(question, partial(self._loop.post, then), of_this_node)


def _margin_s(left_s: float, share: float, most_s: float) -> float:
    return min(share * left_s, most_s)
