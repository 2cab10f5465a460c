"""What a cluster does and has done, under Ray's names. It needs no dashboard."""

from shoal.util.state.api import *  # noqa: F403
from shoal.util.state.api import __all__ as __all__
