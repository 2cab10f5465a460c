"""Conditions that end a trial or a whole experiment."""

import datetime
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from shoal.tune._checks import as_number, as_score, check_count, check_mode, check_number

__all__ = [
    "CombinedStopper", "ExperimentPlateauStopper", "FunctionStopper", "MaximumIterationStopper",
    "NoopStopper", "Stopper", "TimeoutStopper", "TrialPlateauStopper",
]  # fmt: skip


class Stopper:
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether the trial ends with this result."""
        return False

    def stop_all(self) -> bool:
        """Whether the experiment ends now."""
        return False


class NoopStopper(Stopper):
    pass


class FunctionStopper(Stopper):
    def __init__(self, function: Callable[[str, dict[str, Any]], bool]) -> None:
        self._function = function

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._function(trial_id, result)


class CombinedStopper(Stopper):
    """Stops when any of its stoppers does."""

    def __init__(self, *stoppers: Stopper) -> None:
        self._stoppers = stoppers

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        verdicts = [stopper(trial_id, result) for stopper in self._stoppers]  # Each sees all.
        return any(verdicts)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self._stoppers)


class MaximumIterationStopper(Stopper):
    """Ends a trial at its `max_iter`th result."""

    def __init__(self, max_iter: int) -> None:
        check_number("max_iter", max_iter, 1)
        self._max_iter = max_iter
        self._counts: dict[str, int] = defaultdict(int)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._counts[trial_id] += 1
        return self._counts[trial_id] >= self._max_iter


class TimeoutStopper(Stopper):
    """Ends the experiment after it has run for so many seconds, over all its restores."""

    def __init__(self, timeout: float | datetime.timedelta) -> None:
        self._left_s = as_seconds("timeout", timeout)
        self._last_look: float | None = None

    def stop_all(self) -> bool:
        now = time.monotonic()
        if self._last_look is not None:
            self._left_s -= now - self._last_look
        self._last_look = now
        return self._left_s <= 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_look": None}


class TrialPlateauStopper(Stopper):
    """Ends a trial whose last `num_results` values have a standard deviation under `std`.

    That is only after `grace_period` results, and only beyond `metric_threshold` if one is given.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        check_number("std", std, 0)
        check_count("num_results", num_results, 1)
        check_mode("mode", mode)
        if metric_threshold is not None and mode is None:
            raise ValueError("metric_threshold needs a mode, 'min' or 'max'")
        self._metric, self._std, self._mode = metric, std, mode
        self._num_results, self._grace_period = num_results, grace_period
        self._threshold = as_score(metric_threshold, mode)
        self._counts: dict[str, int] = defaultdict(int)
        self._recent: dict[str, list[float]] = defaultdict(list)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        value = as_number(result.get(self._metric))
        recent = self._recent[trial_id] = [*self._recent[trial_id], value][-self._num_results :]
        self._counts[trial_id] += 1
        return (
            self._counts[trial_id] >= max(self._grace_period, self._num_results)
            and as_score(value, self._mode) >= self._threshold
            and _deviation(recent) < self._std
        )


class ExperimentPlateauStopper(Stopper):
    """Ends the experiment when the `top` best values have a standard deviation of `std` or less.

    That must have held for `patience` results in a row.
    """

    def __init__(
        self, metric: str, std: float = 0.001, top: int = 10, mode: str = "min", patience: int = 0
    ) -> None:
        check_number("std", std, 0, above=True)
        check_count("top", top, 2)
        check_mode("mode", mode)
        check_count("patience", patience, 0)
        self._metric, self._std, self._top, self._mode = metric, std, top, mode
        self._patience = patience
        self._best: list[float] = []
        self._results_on_plateau = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        score = as_score(result.get(self._metric), self._mode)
        self._best = sorted([*self._best, score])[-self._top :]
        self._results_on_plateau = self._results_on_plateau + 1 if self.has_plateaued() else 0
        return self.stop_all()

    def has_plateaued(self) -> bool:
        return len(self._best) == self._top and _deviation(self._best) <= self._std

    def stop_all(self) -> bool:
        return self._results_on_plateau >= max(self._patience, 1)


def as_seconds(name: str, duration: float | datetime.timedelta) -> float:
    seconds = duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration
    check_number(name, seconds, 0, above=True)
    return seconds


def _deviation(values: list[float]) -> float:
    return statistics.pstdev(values) if all(map(math.isfinite, values)) else math.inf
