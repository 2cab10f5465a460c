"""Hyperparameter tuning with Ray Tune's API. See docs/tune.md."""

from shoal.tune._checkpoint import Checkpoint
from shoal.tune._resources import PlacementGroupFactory
from shoal.tune._session import TuneContext, get_checkpoint, get_context, report
from shoal.tune.error import TuneError
from shoal.tune.trainable import Trainable

__all__ = [
    "Checkpoint", "PlacementGroupFactory", "Trainable", "TuneContext", "TuneError",
    "get_checkpoint", "get_context", "report",
]  # fmt: skip
