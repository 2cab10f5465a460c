"""`Trial`, under Ray's import path."""

from shoal.tune._trial import Trial

__all__ = ["Trial"]
