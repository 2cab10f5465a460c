"""Ray's debugger. Libraries ask whether to enter it when user code fails."""

from shoal._support.variables import is_post_mortem_enabled
from shoal.util.pdb import set_trace

__all__ = ["_is_ray_debugger_post_mortem_enabled", "_post_mortem", "set_trace"]

_is_ray_debugger_post_mortem_enabled = is_post_mortem_enabled


def _post_mortem() -> None:
    import pdb  # Slow to import.

    pdb.post_mortem()
