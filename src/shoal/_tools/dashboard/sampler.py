"""Samples a few figures of the cluster at intervals, for the overview's charts."""

import contextlib
import time
from collections import deque

from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import StatePart, StateQuery
from shoal._core.protocol.questions import Ask
from shoal._state.node_details import reserved_amounts, total_reserved
from shoal._state.progress import ended_totals
from shoal._state.reader import Row, StateReader
from shoal.exceptions import RayError

INTERVAL_S = 2.0
_SAMPLES_KEPT = 450  # Fifteen minutes.


class Sampler:
    """Keeps the latest samples. `run` takes them until the cluster has ended."""

    def __init__(self, ask: Ask) -> None:
        self.samples: deque[Row] = deque(maxlen=_SAMPLES_KEPT)
        self._ask = ask

    def run(self) -> None:
        with contextlib.suppress(RayError):
            while True:
                with contextlib.suppress(TimeoutError):
                    self.samples.append(measure(StateReader(self._ask)))
                time.sleep(INTERVAL_S)


def measure(cluster: StateReader) -> Row:
    """One sample. What it costs a process does not grow with the number of its tasks."""
    _, processes = cluster.query(StateQuery(StatePart.ACTIVITY))
    ended = ended_totals(cluster)
    running = sum(len(each.running) for each in processes.values())
    unfinished = sum(each.pending_count for each in processes.values())
    # As in the lists, a worker that does not answer counts as being in a call.
    running += min(len(cluster.silent_processes - processes.keys()), max(0, unfinished - running))
    # Without a node's or a driver's answer, a dip in the chart would be untrue.
    is_known = not cluster.silent_nodes and not any(
        name_of(address) in cluster.jobs_by_driver for address in cluster.silent_processes
    )
    return {
        "time": time.time(),
        "running": running if is_known else None,
        "not_begun": max(0, unfinished - running) if is_known else None,
        "finished": ended["finished"],
        "failed": ended["failed"],
        "resources": total_reserved(map(reserved_amounts, cluster.live_nodes())),
    }
