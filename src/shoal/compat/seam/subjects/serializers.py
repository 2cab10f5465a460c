"""Ray's serialization context: how libraries register reducers, and measure a pickled value."""

from collections.abc import Callable
from typing import Any

import cloudpickle

from shoal._runtime.serialization import pickling
from shoal._runtime.serialization.layout import Pickled

__all__ = ["StandaloneSerializationContext"]

# Both `ray.cloudpickle` and Shoal's own pickler follow this table.
_REDUCERS = cloudpickle.Pickler.dispatch_table.maps[0]


class SerializedObject:
    """A value as Shoal would store it."""

    def __init__(self, pickled: bytes | Pickled) -> None:
        self._pickled = pickled

    @property
    def total_bytes(self) -> int:
        return len(self._pickled) if isinstance(self._pickled, bytes) else self._pickled.size

    def to_bytes(self) -> bytes:
        return self._pickled if isinstance(self._pickled, bytes) else self._pickled.to_bytes()


class StandaloneSerializationContext:
    """All instances share one table of reducers, which is the process's."""

    def serialize(self, value: object) -> SerializedObject:
        return SerializedObject(pickling.dumps(value))

    def _register_cloudpickle_reducer(self, cls: type, reducer: Callable[[Any], Any]) -> None:
        _REDUCERS[cls] = reducer

    def _unregister_cloudpickle_reducer(self, cls: type) -> None:
        _REDUCERS.pop(cls, None)

    def _register_cloudpickle_serializer(
        self,
        cls: type,
        custom_serializer: Callable[[Any], Any],
        custom_deserializer: Callable[[Any], Any],
    ) -> None:
        _REDUCERS[cls] = lambda value: (custom_deserializer, (custom_serializer(value),))
