"""Ray's import path for asking things of the autoscaler."""

from shoal.autoscaler import sdk

__all__ = ["sdk"]
