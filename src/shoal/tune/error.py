"""The error of an experiment as a whole."""

__all__ = ["TuneError"]


class TuneError(Exception):
    """An experiment cannot go on. A trial's own error is in its `Result` instead."""
