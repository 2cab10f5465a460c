"""Remote functions, under Ray's import path."""

from shoal.api.functions import RemoteFunction

__all__ = ["RemoteFunction"]
