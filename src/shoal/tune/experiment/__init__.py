"""`Trial`, under Ray's import path."""

from shoal.tune.experiment.trial import Trial

__all__ = ["Trial"]
