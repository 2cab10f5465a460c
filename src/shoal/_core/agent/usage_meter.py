"""Measures for how long each user holds this node's CPUs and GPUs, and tells the control service.

A report goes out within a second of a change. While nothing changes, reports grow rarer. So a node
that dies takes with it a second of use, or a hundredth of a long steady spell, and 10 s at most.
"""

from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import NodeUsage, ReportUsage, Usage
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import CPU, GPU, UNIT, Shape, amount_in

_SHORTEST_INTERVAL_S = 1.0
_LONGEST_INTERVAL_S = 10.0
_UNREPORTED_PART = 0.01


class _Meter:
    """What one user holds under one account, and has held."""

    __slots__ = ("cpus", "gpus", "cpu_s", "gpu_s", "read_at")

    def __init__(self) -> None:
        self.cpus = self.gpus = 0  # In units.
        self.cpu_s = self.gpu_s = self.read_at = 0.0

    def advance(self, now: float) -> None:
        self.cpu_s += self.cpus * (now - self.read_at) / UNIT
        self.gpu_s += self.gpus * (now - self.read_at) / UNIT
        self.read_at = now


class UsageMeter:
    """Adds up what leases and bundles hold."""

    def __init__(self, outbox: Outbox, clock: Clock) -> None:
        self._outbox = outbox
        self._clock = clock
        self._meters: dict[tuple[str, str], _Meter] = {}  # By account and user.
        self._busy_since: float | None = None  # None once a report has found nothing held.
        self._changed_at = 0.0
        self._is_repeat_timer_set = False
        self._report_soon = Debounce(clock, self._report, _SHORTEST_INTERVAL_S)

    def holding_changed(self, job_policy: JobPolicy, before: Shape, after: Shape) -> None:
        key = job_policy.account, job_policy.user
        meter = self._meters.get(key) or self._meters.setdefault(key, _Meter())
        now = self._changed_at = self._clock.now()
        meter.advance(now)
        meter.cpus += amount_in(after, CPU) - amount_in(before, CPU)
        meter.gpus += amount_in(after, GPU) - amount_in(before, GPU)
        if self._busy_since is None:
            self._busy_since = now
        self._report_soon()

    def on_report_usage(self, peer: str, message: ReportUsage) -> None:
        if self._busy_since is not None:
            self._report()
        self._outbox[peer].append(message.answer(None))

    def peer_restarted(self, peer: str) -> None:
        """The control service may have ended before it had saved the last reports."""
        if self._meters:
            self._report()

    def _report(self) -> None:
        now = self._clock.now()
        totals = []
        for (account, user), meter in self._meters.items():
            meter.advance(now)
            totals.append(Usage(account, user, meter.cpu_s, meter.gpu_s))
        # When nothing is new, the service may lack use from any time since the last that it saved.
        self._outbox[CONTROL].append(NodeUsage(totals, busy_s=now - (self._busy_since or 0.0)))
        if not any(meter.cpus or meter.gpus for meter in self._meters.values()):
            self._busy_since = None
        elif not self._is_repeat_timer_set:
            self._is_repeat_timer_set = True
            delay_s = max(_SHORTEST_INTERVAL_S, _UNREPORTED_PART * (now - self._changed_at))
            self._clock.after(min(delay_s, _LONGEST_INTERVAL_S), self._repeat)

    def _repeat(self) -> None:
        self._is_repeat_timer_set = False
        if self._busy_since is not None:
            self._report_soon()
