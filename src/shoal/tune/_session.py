"""What code inside a trial can call."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from shoal.tune._checkpoint import Checkpoint

if TYPE_CHECKING:
    from shoal.tune._resources import PlacementGroupFactory


class TuneContext:
    """Says which trial this is. Outside one, the names are "default"."""

    def __init__(
        self,
        experiment_name: str = "default",
        trial_id: str = "default",
        trial_name: str = "default",
        resources: "PlacementGroupFactory | None" = None,
        folder: str | None = None,
    ) -> None:
        self._experiment_name = experiment_name
        self._trial_id = trial_id
        self._trial_name = trial_name
        self._resources = resources
        self._folder = folder
        self._checkpoint: Callable[[], Checkpoint | None] = lambda: None
        self._report: Callable[[Mapping[str, Any], Checkpoint | None], None] | None = None

    def get_experiment_name(self) -> str:
        return self._experiment_name

    def get_trial_id(self) -> str:
        return self._trial_id

    def get_trial_name(self) -> str:
        return self._trial_name

    def get_trial_resources(self) -> "PlacementGroupFactory | None":
        return self._resources

    def get_trial_dir(self) -> str:
        return self._folder or os.getcwd()


current: TuneContext | None = None  # A process runs one trial at a time.


def get_context() -> TuneContext:
    return current or TuneContext()


def get_checkpoint() -> Checkpoint | None:
    """The trial's latest checkpoint: what to go on from after a failure, a pause or an exploit."""
    return get_context()._checkpoint()


def report(metrics: Mapping[str, Any], *, checkpoint: Checkpoint | None = None) -> None:
    """Returns once the result is stored. If the trial is to stop, it raises `SystemExit`."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f'report takes a dict, as in report({{"loss": 0.5}}), not {metrics!r}')
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        raise TypeError(
            f"checkpoint must be a Checkpoint, such as Checkpoint.from_directory(folder), "
            f"not {checkpoint!r}"
        )
    if current is None:
        warnings.warn("tune.report records nothing outside a trial.", stacklevel=2)
    elif current._report is None:
        raise RuntimeError("A Trainable class returns its results from step(), not by tune.report")
    else:
        current._report(metrics, checkpoint)
