"""The stacks and the profile of a running task, actor or job. Neither holds a variable's value."""

from shoal._state.reader import Row, StateReader, connect
from shoal._state.stack_targets import find_targets
from shoal._state.stacks import SAMPLING_TIMEOUT_S, profile_rows, stack_rows
from shoal._tools.dashboard.views.base import Query, View

_PROFILE_S = 3.0


def stacks(cluster: StateReader, query: Query) -> Row:
    return {"rows": stack_rows(_patient_reader(), find_targets(cluster, query.get("id", "")))}


def profile(cluster: StateReader, query: Query) -> Row:
    targets = find_targets(cluster, query.get("id", ""))
    return {"rows": profile_rows(_patient_reader(), targets, _PROFILE_S)}


def _patient_reader() -> StateReader:
    """Sampling may take longer than the dashboard waits for other answers."""
    return StateReader(connect(None, _PROFILE_S + SAMPLING_TIMEOUT_S))


VIEWS: dict[str, View] = {"stacks": stacks, "profile": profile}
