"""What this process has recorded for users' metrics since it last told the control service."""

import bisect
import os
import threading

from shoal._core.protocol.messages import MetricReadings, MetricSeries


class MetricBuffer:
    """Each series has a list: a count for each bucket of a histogram, then the total or value."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which must neither send its parent's values nor wait for it."""
        self.is_used = False
        self._lock = threading.RLock()
        self._values: dict[MetricSeries, list[float]] = {}

    def record(self, series: MetricSeries, value: float) -> bool:
        """Returns whether this is the first value since `take`."""
        with self._lock:
            self.is_used = True
            is_first = not self._values
            values = self._values.get(series)
            if values is None:
                size = len(series.boundaries) + 2 if series.boundaries else 1
                values = self._values[series] = [0.0] * size
            values[-1] = value if series.kind == "gauge" else values[-1] + value
            if series.boundaries:
                values[bisect.bisect_left(series.boundaries, value)] += 1
        return is_first

    def take(self) -> MetricReadings:
        with self._lock:
            values, self._values = self._values, {}
        return list(values.items())


metric_buffer = MetricBuffer()
os.register_at_fork(after_in_child=metric_buffer.reset)
