"""Stops tasks that run for longer than their `timeout_s`.

A worker reports when such a task begins and ends. The agent keeps the time, so the limit holds even
for a task that never lets go of the GIL.
"""

import math
import pickle

from shoal._core.agent.leases.lease import Lease, LeaseState
from shoal._core.agent.leases.revoking import LeaseRevoker
from shoal._core.agent.leases.table import LeaseTable
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import TaskTimeLimit
from shoal._core.scheduling.request import TIMEOUT_GRACE_S
from shoal.exceptions import TaskTimeoutError


class TimeLimits:
    """The deadlines of the running tasks that have one."""

    def __init__(
        self, leases: LeaseTable, revoker: LeaseRevoker, clock: Clock, recorder: EventRecorder
    ) -> None:
        self._leases = leases
        self._revoker = revoker
        self._clock = clock
        self._recorder = recorder
        self._deadlines: dict[Lease, tuple[float, TaskTimeLimit]] = {}
        self._timer_due_at = math.inf

    def on_task_time_limit(self, peer: str, message: TaskTimeLimit) -> None:
        lease = self._leases.of_address(peer)
        if lease is None or message.ticket < lease.first_ticket:
            return
        self._deadlines.pop(lease, None)
        if message.limit_s:
            deadline = self._clock.now() + message.limit_s
            self._deadlines[lease] = deadline, message
            self._set_timer(deadline)

    def end_of(self, lease: Lease) -> float | None:
        """By when the lease's running task has been stopped, if it is known to run one."""
        known = self._deadlines.get(lease)
        return known[0] + TIMEOUT_GRACE_S if known else None

    def lease_released(self, lease: Lease) -> None:
        self._deadlines.pop(lease, None)

    def _set_timer(self, deadline: float) -> None:
        """One timer serves all, since thousands of tasks a second may each have an hour."""
        if deadline < self._timer_due_at:
            self._timer_due_at = deadline
            self._clock.after(deadline - self._clock.now(), self._enforce, deadline)

    def _enforce(self, due_at: float) -> None:
        if due_at != self._timer_due_at:  # An earlier timer has replaced this one.
            return
        self._timer_due_at = math.inf
        for lease, (deadline, limit) in list(self._deadlines.items()):
            if deadline <= due_at:
                del self._deadlines[lease]
                self._time_out(lease, limit)
            else:
                self._set_timer(deadline)

    def _time_out(self, lease: Lease, limit: TaskTimeLimit) -> None:
        cause = "its task has timed out"
        # Only revoking tells for certain whether that task is still the one that is running.
        self._revoker.revoke(lease, cause=cause)
        if lease.state is LeaseState.REVOKED and lease.last_begun == limit.ticket:
            text = f"The task {limit.name} was stopped after its timeout_s of {limit.limit_s:g} s."
            self._recorder.record(EventKind.TIME_LIMIT, text, **lease.event_subjects())
            error = pickle.dumps(TaskTimeoutError(text))
            self._revoker.revoke(lease, cause=cause, error=error)
            self._revoker.interrupt_task(lease, TIMEOUT_GRACE_S, cause=cause, error=error)
