"""The base of schedulers: they decide which trials go on."""

from typing import TYPE_CHECKING, Any

from shoal.tune._checks import as_score, check_kind, check_mode
from shoal.tune.experiment.trial import Trial

if TYPE_CHECKING:
    from shoal.tune._experiment import Experiment

__all__ = ["FIFOScheduler", "TrialScheduler"]


class TrialScheduler:
    """Runs every trial to its end, in order. Override `on_trial_result` to do otherwise.

    `tune_controller` has `get_trials()`, `get_live_trials()` and `stop_trial(trial)`. A scheduler
    is pickled with the experiment, so it should remember trials by their `trial_id`.
    """

    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    STOP = "STOP"

    _metric: str | None = None
    _mode: str | None = None
    _needs_population = False  # All trials must exist before any can be judged.
    _requires_metric = True

    @property
    def metric(self) -> str | None:
        return self._metric

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Is told the objective in `TuneConfig`. Returns whether that agrees with its own."""
        self._metric, self._mode = self._metric or metric, self._mode or mode
        return metric in (None, self._metric) and mode in (None, self._mode)

    def on_trial_add(self, tune_controller: "Experiment", trial: Trial) -> None:
        """Is shown each new trial."""

    def on_trial_result(
        self, tune_controller: "Experiment", trial: Trial, result: dict[str, Any]
    ) -> str:
        """Returns CONTINUE, PAUSE or STOP. Nested metrics have names such as "a/b"."""
        return self.CONTINUE

    def on_trial_complete(
        self, tune_controller: "Experiment", trial: Trial, result: dict[str, Any]
    ) -> None:
        """Is shown the last result of a trial that has ended without an error."""

    def on_trial_error(self, tune_controller: "Experiment", trial: Trial) -> None:
        """Is told of each failure."""

    def choose_trial_to_run(self, tune_controller: "Experiment") -> Trial | None:
        """One of the waiting trials, if any may run."""
        return next(iter(self._ranked(tune_controller)), None)

    def debug_string(self) -> str:
        """A line for the progress table."""
        return ""

    def _queue(self, experiment: "Experiment") -> list[Trial]:
        """With the whole ranking, many trials can start at once."""
        if type(self).choose_trial_to_run is TrialScheduler.choose_trial_to_run:
            return self._ranked(experiment)
        chosen = self.choose_trial_to_run(experiment)
        return [] if chosen is None else [chosen]

    def _ranked(self, experiment: "Experiment") -> list[Trial]:
        """The waiting trials that may run now, the most urgent first."""
        waiting = experiment.get_waiting_trials()
        return sorted(waiting, key=lambda trial: (trial.status != Trial.PENDING, trial.number))

    def _wants_checkpoint(self, trial: Trial, result: dict[str, Any]) -> bool:
        """Whether a `Trainable` class must save before this result is judged."""
        return False


class FIFOScheduler(TrialScheduler):
    """The default."""


class RankingScheduler(FIFOScheduler):
    """One that compares trials by a metric."""

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        check_kind("time_attr", time_attr, str, "the name of a metric")
        check_kind("metric", metric, str, "the name of a metric")
        check_mode("mode", mode)
        self._time_attr, self._metric, self._mode = time_attr, metric, mode

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        agrees = super().set_search_properties(metric, mode)
        if not self._metric or not self._mode:
            raise ValueError(
                f"{type(self).__name__} needs a metric and a mode: give them to it or to TuneConfig"
            )
        return agrees

    def _can_judge(self, result: dict[str, Any]) -> bool:
        return self._time_attr in result and self._metric in result

    def _score(self, result: dict[str, Any]) -> float:
        return as_score(result[str(self._metric)], self._mode)
