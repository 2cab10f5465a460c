"""Samples a few figures of the cluster at intervals, for the overview's charts."""

import contextlib
import time
from collections import Counter, deque

from shoal._core.protocol.messages import StatePart, StateQuery
from shoal._core.protocol.questions import Ask
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.resources import STORE, UNIT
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
    views = cluster.live_nodes()
    used: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for view in views:
        for name, amounts in resource_use(view).items():
            used[name] += amounts["used"]
            total[name] += amounts["total"]
    return {
        "time": time.time(),
        "nodes": len(views),
        "actors": sum(view.actors for view in views),
        "running": running,
        "waiting": max(0, sum(each.pending_count for each in processes.values()) - running),
        "finished": ended["finished"],
        "failed": ended["failed"],
        "resources": {name: {"used": used[name], "total": total[name]} for name in total},
    }


def resource_use(view: NodeView) -> dict[str, Row]:
    free = view.resource_pool.free.amounts
    return {
        name: {
            "used": view.store_used if name == STORE else (total - free[name]) / UNIT,
            "total": total / UNIT,
        }
        for name, total in view.resource_pool.total.amounts.items()
        if total and not name.startswith(("node:", "accelerator_type:"))
    }
