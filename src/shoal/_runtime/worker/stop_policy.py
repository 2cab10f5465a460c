"""How a job wants to be stopped, by Ray's variables in its `env_vars` or on its node."""

import os
import signal
from typing import NamedTuple

from shoal._core.scheduling.commands import STOP_GRACE_S
from shoal._support import variables
from shoal._support.value_checks import check_choice

_SIGNAL_VARIABLE = "RAY_JOB_STOP_SIGNAL"
_LONGEST_GRACE_S = 86_400.0


class StopPolicy(NamedTuple):
    """The first signal, and the time from it to SIGKILL."""

    first_signal: signal.Signals = signal.SIGTERM
    grace_s: float = STOP_GRACE_S


def read_stop_policy() -> StopPolicy:
    """Call it in the job's supervisor. Raises a `ValueError` if a variable is not valid."""
    name = os.environ.get(_SIGNAL_VARIABLE) or "SIGTERM"
    return StopPolicy(
        signal.Signals[check_choice(_SIGNAL_VARIABLE, name, ("SIGTERM", "SIGINT"))],
        variables.number("RAY_JOB_STOP_WAIT_TIME_S", STOP_GRACE_S, 0.0, _LONGEST_GRACE_S),
    )
