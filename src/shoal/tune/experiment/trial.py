"""A trial as the driver knows it."""

import os
import re
from typing import Any, NamedTuple

from shoal.tune._checkpoint import Checkpoint
from shoal.tune._checks import as_number
from shoal.tune._nested import flatten
from shoal.tune._resources import PlacementGroupFactory, as_factory

__all__ = ["Trial"]


class Stored(NamedTuple):
    """A checkpoint in a trial's folder. After an exploit, another trial's result led to it."""

    name: str
    trial_id: str
    position: int  # Of that result, in that trial's history.


class Exploit(NamedTuple):
    """From the result at `position` on, a trial continues the donor's at `donor_position`."""

    position: int
    donor_id: str
    donor_position: int


class Trial:
    """One config's run. Schedulers, stoppers and callbacks may read its public attributes."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    def __init__(
        self,
        trainable_name: str,
        config: dict[str, Any],
        trial_id: str,
        experiment_path: str,
        evaluated_params: dict[str, Any],
        number: int,
    ) -> None:
        self.trainable_name = trainable_name
        self.config = config
        self.trial_id = trial_id
        self.local_experiment_path = experiment_path
        self.evaluated_params = evaluated_params
        self.number = number
        self.name = f"{trainable_name}_{trial_id}"
        self.relative_logdir = self.name
        self.status = Trial.PENDING
        self.placement_group_factory: PlacementGroupFactory = _ONE_CPU
        self.num_failures = 0
        self._is_saving = False
        self.error: BaseException | None = None
        self.history: list[dict[str, Any]] = []  # Every result, oldest first.
        self._checkpoints: list[Stored] = []  # Its own, oldest first.
        self._checkpoints_made = 0
        self._latest_is_surplus = False  # Kept only to resume from: `num_to_keep` are better.
        self._resume_from: Stored | None = None
        self._exploits: list[Exploit] = []
        self._logged = 0  # How many results are in its text files.

    @property
    def last_result(self) -> dict[str, Any]:
        return self.history[-1] if self.history else {}

    @property
    def path(self) -> str:
        """Its folder on the driver's machine."""
        return os.path.join(self.local_experiment_path, self.relative_logdir)

    local_path = logdir = path

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Its latest."""
        return self._open(self._checkpoints[-1]) if self._checkpoints else None

    @property
    def experiment_tag(self) -> str:
        """Its number and the values that vary, in a form that suits a file's name."""
        names = sorted(self.evaluated_params)
        pairs = [
            f"{tidy(name.rpartition('/')[2])}={tidy(self.evaluated_params[name])}" for name in names
        ]
        return f"{self.number}_{','.join(pairs)}".rstrip("_")

    def is_finished(self) -> bool:
        return self.status in (Trial.TERMINATED, Trial.ERROR)

    def has_checkpoint(self) -> bool:
        return bool(self._checkpoints)

    def values_of(self, metric: str) -> list[float]:
        """The metric in each result that has it."""
        found = (metric_in(result, metric) for result in self.history)
        return [as_number(value) for value in found if value is not None]

    def _open(self, stored: Stored) -> Checkpoint:
        return Checkpoint(os.path.join(self.path, stored.name))

    def _is_saved(self) -> bool:
        """Whether it could go on from a checkpoint without losing a step."""
        is_latest = self._checkpoints and self._checkpoints[-1].position == len(self.history) - 1
        return bool(is_latest) or self._has_just_inherited()

    def _has_just_inherited(self) -> bool:
        return bool(self._exploits) and self._exploits[-1].position == len(self.history)

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


_ONE_CPU = as_factory(None)


def metric_in(result: dict[str, Any], metric: str) -> Any:
    """Also finds "a/b" in {"a": {"b": 1}}. None if it is missing."""
    if metric in result or "/" not in metric:
        return result.get(metric)
    return flatten(result).get(metric)


def tidy(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    text = getattr(value, "__name__", None) or str(value)
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text[:200]).strip("_")[:32]
