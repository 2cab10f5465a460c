"""Paces the messages that the head passes on to one relayed node, over all its connections.

They share the buffers of one tunnel with the node's heartbeats, so they share one window too. What
confirms them is a *mark*: a line on the `LISTEN` connection, which goes through those buffers
behind them, and which the node's agent echoes however busy its driver is.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from shoal._runtime.net.connection import READ_BYTES
from shoal._runtime.net.pacing import Window

_QUEUE_S = 1.5  # More than a blob's transfer queues, or that would leave messages no room.
_MARKS_PER_WINDOW = 8
_PIECES_PER_WINDOW = 8
_GIVE_UP_S = 20.0


class Mark(NamedTuple):
    """How much had been sent, and when."""

    position: int
    time: float


class Link:
    """The way from the head to one relayed node. A position counts the bytes of all connections."""

    def __init__(self) -> None:
        self.ask_for_mark: Callable[[], None] = lambda: None
        self._changed = threading.Condition()
        self._window = Window(_QUEUE_S)
        self._reserved = self._sent = self._marked = self._confirmed = 0
        self._heard_at = time.monotonic()

    def piece_bytes(self) -> int:
        """How much a connection may send in one turn."""
        with self._changed:
            return min(self._window.size() // _PIECES_PER_WINDOW, READ_BYTES)

    def reserve(self, count: int) -> int:
        """Returns the position of a piece. `release` must follow, even if it is never sent."""
        with self._changed:
            self._reserved += count
            return self._reserved - count

    def wait_for_turn(self, position: int, timeout_s: float) -> bool:
        """Raises once the node has long been silent. If it is back, its peers connect anew."""
        with self._changed:
            if self._changed.wait_for(lambda: self._has_room_for(position), timeout_s):
                return True
            if time.monotonic() > self._heard_at + _GIVE_UP_S:
                raise ConnectionError("that driver's connection to the head is down")
            return False

    def release(self, count: int) -> None:
        with self._changed:
            self._sent += count
            if self.is_mark_due():
                self.ask_for_mark()

    def is_mark_due(self) -> bool:
        with self._changed:
            return self._sent - self._marked >= self._window.size() // _MARKS_PER_WINDOW

    def mark(self) -> Mark:
        """To be called just before a mark is sent."""
        with self._changed:
            self._marked = self._sent
            return Mark(self._marked, time.monotonic())

    def confirm(self, mark: Mark) -> None:
        with self._changed:
            self._heard_at = time.monotonic()
            if (count := mark.position - self._confirmed) > 0:
                # Late marks come in bursts, which would make the link seem faster than it is.
                lateness = max(1.0, (self._heard_at - mark.time) / _QUEUE_S)
                self._window.confirm(round(count / lateness))
                self._confirmed = mark.position
                self._changed.notify_all()

    def _has_room_for(self, position: int) -> bool:
        return position < self._confirmed + self._window.size()
