"""Decides when a node measures what it really uses: only when asked, and not too often."""

import math
from collections.abc import Callable

import msgspec

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages.utilization import NodeUtilization

WhenMeasured = Callable[[NodeUtilization | None, float], None]
"""Is given the measurement, or None if it failed, and the CPU seconds that it cost."""

Measure = Callable[[WhenMeasured], None]
"""Starts a measurement, and returns at once."""

_Asker = Callable[[bytes, float], None]

_SHORTEST_REUSE_S = 1.0
_REUSE_PER_COST = 20  # So that measuring takes a twentieth of a CPU at most.


class UtilizationCache:
    """Keeps the latest measurement. Those who ask while one is being taken share it."""

    def __init__(self, clock: Clock, measure: Measure) -> None:
        self._clock = clock
        self._measure = measure
        self._latest = b""
        self._measured_at = 0.0
        self._reuse_until = -math.inf
        self._is_measuring = False
        self._askers: list[_Asker] = []

    def get(self, then: _Asker, timeout_s: float) -> None:
        """`then` gets an encoded measurement and its age.

        If measuring takes too long or fails, that is the last one, or else no bytes.
        """
        if self._clock.now() < self._reuse_until:
            self._answer(then)
            return
        self._askers.append(then)
        self._clock.after(timeout_s, self._stop_waiting, then)
        if not self._is_measuring:
            self._is_measuring = True
            self._measure(self._measured)

    def _measured(self, measurement: NodeUtilization | None, cost_s: float) -> None:
        now = self._clock.now()
        self._is_measuring = False
        self._reuse_until = now + max(_SHORTEST_REUSE_S, _REUSE_PER_COST * cost_s)
        if measurement is not None:
            self._latest, self._measured_at = msgspec.msgpack.encode(measurement), now
        askers, self._askers = self._askers, []
        for then in askers:
            self._answer(then)

    def _stop_waiting(self, then: _Asker) -> None:
        if then in self._askers:
            self._askers.remove(then)
            self._answer(then)

    def _answer(self, then: _Asker) -> None:
        then(self._latest, self._clock.now() - self._measured_at)
