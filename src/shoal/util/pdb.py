"""Breakpoints, under Ray's import path. In a task or an actor, `shoal debug` attaches to them."""

import sys

from shoal._runtime.client import current

__all__ = ["set_trace"]


def set_trace(breakpoint_uuid: object = None) -> None:
    """Like `breakpoint()`, but whatever PYTHONBREAKPOINT says. Only Ray passes an argument."""
    import pdb  # Slow to import, and Ray's libraries import this module in any case.

    if current.client is not None and current.client.worker is not None:
        pdb.set_trace()
    else:
        pdb.Pdb().set_trace(sys._getframe(1))
