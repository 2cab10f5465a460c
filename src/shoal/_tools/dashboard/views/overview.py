"""The JSON behind the overview. Each total comes from the same source as the page it links to."""

import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from shoal._core.protocol.messages import ActorState
from shoal._state.progress import constructor_counts, function_progress, total_progress
from shoal._state.reader import Row, StateReader
from shoal._state.utilization import cluster_utilization
from shoal._tools.dashboard.sampler import measure
from shoal._tools.dashboard.views.tasks import task_record
from shoal._tools.dashboard.views.waiting import find_waiting

_MOST_FUNCTIONS = 8
_MOST_FAILURES = 5


def overview(cluster: StateReader, samples: Iterable[Row]) -> Row:
    with ThreadPoolExecutor() as pool:  # Side by side, since each waits for any frozen node.
        search = pool.submit(find_waiting, cluster)
        sample = pool.submit(measure, cluster)
        utilization = pool.submit(cluster_utilization, cluster)
        functions = function_progress(cluster)  # This also brings the history up to date.
    _, waiting = search.result()
    live_actors = [each for each in cluster.actors.values() if each.state is ActorState.ALIVE]
    ended_nodes = [record for record in cluster.nodes.values() if not record.is_alive]
    failures = (attempt for attempt in cluster.history.newest_first() if attempt.is_failure)
    return {
        "now": sample.result(),
        "samples": list(samples),
        "live_nodes": len(cluster.live_nodes()),
        "silent_nodes": len(cluster.silent_nodes),
        "dead_nodes": sum(not record.has_left for record in ended_nodes),
        "left_nodes": sum(record.has_left for record in ended_nodes),
        "programs": sum(job.is_running for job in cluster.jobs_by_driver.values()),
        "actors": sum(not actor.info.is_internal for actor in live_actors),
        "tasks": total_progress(functions),
        "constructors": constructor_counts(cluster),
        "waiting": waiting,
        "utilization": utilization.result(),
        "functions": functions[:_MOST_FUNCTIONS],
        "function_count": len(functions),
        "failures": [task_record(a, cluster) for a in itertools.islice(failures, _MOST_FAILURES)],
    }
