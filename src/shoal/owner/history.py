"""A bounded record of finished tasks, sent to the control service in batches."""

from collections import deque

import msgspec

from shoal.wire.addresses import CONTROL
from shoal.wire.machine import Clock, Outbox
from shoal.wire.messages import History

BATCH_LIMIT = 10_000
"""The most tasks kept of each interval. The earlier ones are counted as dropped."""

_INTERVAL_S = 1.0

Entry = tuple[int, str, str, float, float, bool]
"""An attempt's task number, name, worker, start, duration in seconds, and success."""


class Journal:
    def __init__(self, outbox: Outbox, clock: Clock) -> None:
        self._outbox = outbox
        self._clock = clock
        self._entries: deque[Entry] = deque(maxlen=BATCH_LIMIT)
        self._count = 0

    def add(self, entry: Entry) -> None:
        if not self._count:
            self._clock.after(_INTERVAL_S, self.ship)
        self._count += 1
        self._entries.append(entry)

    def ship(self) -> None:
        if self._count:
            kept = len(self._entries)
            batch = msgspec.msgpack.encode(list(self._entries))
            self._outbox[CONTROL].append(History(batch, kept, self._count - kept))
            self._entries.clear()
            self._count = 0
