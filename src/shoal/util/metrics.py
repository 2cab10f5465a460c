"""A program's own counters, gauges and histograms, which appear among the Prometheus metrics."""

import functools
import itertools
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from shoal._core.protocol.messages import MetricSeries
from shoal._runtime.client import current
from shoal._runtime.client.metrics import metric_buffer
from shoal._support.spelling import unknown

__all__ = ["Counter", "Gauge", "Histogram"]

_NAME = re.compile("[a-zA-Z_:][a-zA-Z0-9_:]*")
_TAG_KEY = re.compile("(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_MOST_SERIES_REMEMBERED = 1024

Tags = Mapping[str, str]


class Metric:
    """What the three kinds share: a name, a description, and the keys of their tags."""

    _kind: str
    _reserved_key = ""  # A label that is added to this kind, so no tag may have its name.
    _boundaries: tuple[float, ...] = ()

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        if name == "":
            raise ValueError("Empty name is not allowed: a metric needs one.")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f"Invalid metric name {name!r}: it has letters, digits, '_' and ':', and does not "
                "begin with a digit."
            )
        if not isinstance(description, str):
            raise TypeError(f"description must be a string, not {description!r}")
        if not isinstance(tag_keys, tuple | None) or not all(
            isinstance(key, str) for key in tag_keys or ()
        ):
            raise TypeError(
                f"tag_keys should be a tuple of strings, like ('route',), not {tag_keys!r}"
            )
        for key in tag_keys or ():
            if not _TAG_KEY.fullmatch(key) or key == self._reserved_key:
                raise ValueError(f"Prometheus would not take {key!r} as a tag key of {name}.")
        self._name = name
        self._description = _encodable(description)
        self._tag_keys = tag_keys or ()
        self._default_tags: dict[str, str] = {}

    @functools.cached_property
    def _series(self) -> dict[object, MetricSeries]:
        """By tags that have passed the checks, which take longer than the recording does."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_series"}

    @property
    def info(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "description": self._description,
            "tag_keys": self._tag_keys,
            "default_tags": self._default_tags,
        }

    def set_default_tags(self, default_tags: Tags) -> Self:
        """These are used for the keys that a call gives no value for."""
        self._default_tags = self._checked(default_tags)
        self._series.clear()
        return self

    def _checked(self, tags: Tags) -> dict[str, str]:
        for key, value in tags.items():
            if key not in self._tag_keys:
                hint = unknown(f"key of {self._name}", key, self._tag_keys)
                raise ValueError(f"Unrecognized tag key {key}. {hint}")
            if not isinstance(value, str):
                raise TypeError(f"Tag values must be str, and that of {key!r} is {value!r}")
        return {key: _encodable(value) for key, value in tags.items()}

    def _make_series(self, tags: Tags | None) -> MetricSeries:
        given = self._default_tags
        if tags:
            given = given | self._checked(tags)
        if missing := [key for key in self._tag_keys if key not in given]:
            raise ValueError(f"Missing value for tag key(s) of {self._name}: {', '.join(missing)}.")
        pairs = tuple(sorted(given.items()))
        return MetricSeries(self._kind, self._name, self._description, pairs, self._boundaries)

    def _record(self, value: float, tags: Tags | None) -> None:
        key = tuple(tags.items()) if tags else ()
        try:
            series = self._series[key]
        except (KeyError, TypeError):  # A tag that cannot be hashed is refused by the checks.
            if len(self._series) >= _MOST_SERIES_REMEMBERED:
                self._series.clear()
            series = self._series[key] = self._make_series(tags)
        is_first = metric_buffer.record(series, value)
        if is_first and (client := current.client) is not None:
            client.send_metrics_soon()


class Counter(Metric):
    """A total that only grows. It is added up over all processes, and outlasts them."""

    _kind = "counter"

    def inc(self, value: float = 1.0, tags: Tags | None = None) -> None:
        if not 0 < _number(value) < math.inf:
            raise ValueError(f"A counter's value must be >0, not {value!r}")
        self._record(float(value), tags)


class Gauge(Metric):
    """The last value that each live process has set."""

    _kind = "gauge"
    _reserved_key = "WorkerId"

    def set(self, value: float | None, tags: Tags | None = None) -> None:
        if value is not None:
            self._record(_number(value), tags)


class Histogram(Metric):
    """Counts values by bucket, over all processes."""

    _kind = "histogram"
    _reserved_key = "le"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(name, description, tag_keys)
        if boundaries is not None:
            self._boundaries = tuple(_number(boundary) for boundary in boundaries)
        edges = (0, *self._boundaries, math.inf)
        if not self._boundaries or not all(a < b for a, b in itertools.pairwise(edges)):
            raise ValueError(
                "Invalid `boundaries`: a histogram needs ones that are positive and rise, such as "
                f"boundaries=[0.1, 1, 10]; not {boundaries!r}"
            )

    @property
    def boundaries(self) -> list[float]:
        return list(self._boundaries)

    @property
    def info(self) -> dict[str, Any]:
        return super().info | {"boundaries": self.boundaries}

    def observe(self, value: float, tags: Tags | None = None) -> None:
        if math.isnan(_number(value)):
            raise ValueError("A histogram has no bucket for NaN")
        self._record(float(value), tags)


def _number(value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"A metric's value must be int or float, not {value!r:.100}")
    return float(value)


def _encodable(text: str) -> str:
    """Replaces lone surrogates, which cannot be sent as UTF-8."""
    return str(text) if text.isascii() else text.encode(errors="replace").decode()
