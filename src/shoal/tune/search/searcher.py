"""The base of search algorithms that learn from results."""

import pickle
from pathlib import Path
from typing import Any

import cloudpickle

from shoal.tune._checks import check_count, check_kind, check_mode

__all__ = ["ConcurrencyLimiter", "Searcher"]


class Searcher:
    """Override `suggest` and `on_trial_complete`. It is pickled with the experiment."""

    FINISHED = "FINISHED"

    _metric: Any = None
    _mode: Any = None

    def __init__(
        self, metric: str | list[str] | None = None, mode: str | list[str] | None = None
    ) -> None:
        for one in mode if isinstance(mode, list) else [mode]:
            check_mode("mode", one)
        if metric and mode and _count(metric) != _count(mode):
            raise ValueError(f"Each metric needs one mode, unlike {metric!r} and {mode!r}")
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        return self._metric

    @property
    def mode(self) -> Any:
        return self._mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        """Is told the objective and `param_space`. Returns whether it will search that space."""
        self._metric, self._mode = self._metric or metric, self._mode or mode
        return False

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        """The next config, None for "not yet", or `Searcher.FINISHED`."""
        raise NotImplementedError(f"{type(self).__name__} must define suggest()")

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Is shown each result after which the trial goes on."""

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Is shown a trial's last result, or that it failed for good."""

    def save(self, checkpoint_path: str) -> None:
        """Pickles what it has learnt, so that another experiment can begin with it."""
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(vars(self)))

    def restore(self, checkpoint_path: str) -> None:
        vars(self).update(pickle.loads(Path(checkpoint_path).read_bytes()))


class ConcurrencyLimiter(Searcher):
    """Keeps a searcher to `max_concurrent` open trials. With `batch`, all end before more begin."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        check_kind(
            "searcher", searcher, Searcher, "a Searcher (else set max_concurrent_trials instead)"
        )
        check_count("max_concurrent", max_concurrent, 1)
        self.searcher = searcher
        self.max_concurrent = max_concurrent
        self.batch = batch
        self.live_trials: set[str] = set()
        self._in_batch = 0

    @property
    def metric(self) -> Any:
        return self.searcher.metric

    @property
    def mode(self) -> Any:
        return self.searcher.mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        return self.searcher.set_search_properties(metric, mode, config, **spec)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if not self.live_trials:
            self._in_batch = 0
        if (self._in_batch if self.batch else len(self.live_trials)) >= self.max_concurrent:
            return None
        suggestion = self.searcher.suggest(trial_id)
        if isinstance(suggestion, dict):
            self.live_trials.add(trial_id)
            self._in_batch += 1
        return suggestion

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self.live_trials.discard(trial_id)
        self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def save(self, checkpoint_path: str) -> None:
        self.searcher.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        self.searcher.restore(checkpoint_path)


def _count(value: str | list[str]) -> int | None:
    return len(value) if isinstance(value, list) else None
