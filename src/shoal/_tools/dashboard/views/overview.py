"""The JSON behind the overview."""

import itertools
from collections.abc import Iterable

from shoal._state.progress import function_progress
from shoal._state.reader import Row, StateReader
from shoal._tools.dashboard.sampler import measure
from shoal._tools.dashboard.views.tasks import task_record
from shoal._tools.dashboard.views.waiting import find_waiting

_MOST_FUNCTIONS = 8
_MOST_FAILURES = 5


def overview(cluster: StateReader, samples: Iterable[Row]) -> Row:
    _, waiting = find_waiting(cluster)
    now = measure(cluster)  # This also brings the history up to date.
    failures = (attempt for attempt in cluster.history.newest_first() if attempt.is_failure)
    functions = function_progress(cluster)
    return {
        "now": now,
        "samples": list(samples),
        "waiting": waiting,
        "dead_nodes": sum(not record.is_alive for record in cluster.nodes.values()),
        "programs": sum(job.is_running for job in cluster.jobs_by_driver.values()),
        "functions": functions[:_MOST_FUNCTIONS],
        "failures": [task_record(a, cluster) for a in itertools.islice(failures, _MOST_FAILURES)],
    }
