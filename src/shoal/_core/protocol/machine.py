"""What every state machine is built from: an outbox, a clock, and the router that feeds it.

A machine does no I/O. It sends by appending to its outbox, and waits by setting timers on its
clock; both are given to it. It handles the message `FooBar` in its method
`on_foo_bar(peer, message)`, and may also have a method for any `NetworkEvent`. Messages between two
processes arrive in order; nothing is promised between different pairs.
"""

import enum
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from shoal._core.protocol.messages import MESSAGE_TYPES, Message

Outbox = defaultdict[str, list[Message]]
"""The messages that are to be sent, by the address of their receiver."""

_LONGEST_RUN_S = 0.002


class Clock:
    """Timers over a source of time, real or virtual. Its driver calls `run_due`."""

    def __init__(self, now: Callable[[], float], date: Callable[[], float] | None = None) -> None:
        self.now = now
        self.date = date or now  # Unix time, for records. It may jump.
        self.timers: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def after(self, delay_s: float, action: Callable[..., object], *args: Any) -> None:
        """Timers cannot be cancelled: an action checks whether it is still wanted."""
        heapq.heappush(self.timers, (self.now() + delay_s, next(self._order), action, args))

    def run_due(self) -> None:
        """Runs the timers that are due.

        Timers that fall due more than 2 ms after this began are left for the next call. Otherwise
        a chain of slow timers could keep the process from ever doing its I/O.
        """
        timers, now = self.timers, self.now()
        last = now + _LONGEST_RUN_S
        while timers and timers[0][0] <= now:
            _, _, action, args = heapq.heappop(timers)
            action(*args)
            now = min(self.now(), last)


class Debounce:
    """Runs an action soon after being asked, and at most once in each interval."""

    def __init__(self, clock: Clock, action: Callable[[], None], interval_s: float = 0.0) -> None:
        self._clock = clock
        self._action = action
        self._interval_s = interval_s
        self._not_before = float("-inf")
        self._armed = False

    def __call__(self) -> None:
        if not self._armed:
            self._armed = True
            self._clock.after(max(0.0, self._not_before - self._clock.now()), self._fire)

    def _fire(self) -> None:
        self._armed = False
        self._not_before = self._clock.now() + self._interval_s
        self._action()


_KINDS_BY_HANDLER = {
    "on" + re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), kind.__name__): kind
    for kind in MESSAGE_TYPES
}


class NetworkEvent(enum.StrEnum):
    """What a machine may be told besides messages. Each value names the method that is called."""

    PEER_LOST = "on_peer_lost"
    """(peer): the peer is dead. Writing to a dead peer always ends in this."""

    PEER_UNREACHABLE = "on_peer_unreachable"
    """(peer, was_refused): connecting has failed. Unless it was refused, it is tried again."""

    PEER_INCOMPATIBLE = "on_peer_incompatible"
    """(peer, versions): connecting has failed because the peer has other versions."""

    PEER_RESTARTED = "on_peer_restarted"
    """(peer): the control service has restarted, and has forgotten who subscribed to what."""

    BULK_CONNECTION = "on_bulk_connection"
    """(socket): a node has connected to fetch blobs. This one comes in a thread of its own."""

    RELAY_CONNECTION = "on_relay_connection"
    """(socket): a process has a request for the head's relay. It too has a thread of its own."""


class Router:
    """Hands the messages and events of one address to the machines that live there.

    Each kind of message goes to one machine. An event goes to every machine that has a method for
    it, and none may rely on being called before another. Where the order matters, one machine takes
    the event and calls the others itself, as `ControlService.on_peer_lost` does.
    """

    def __init__(self) -> None:
        self.handlers: dict[type, Callable[[str, Any], None]] = {}
        self._machines: list[object] = []

    def add(self, *machines: object) -> None:
        for machine in machines:
            for name in dir(machine):
                if kind := _KINDS_BY_HANDLER.get(name):
                    assert kind not in self.handlers, f"two machines handle {kind.__name__}"
                    self.handlers[kind] = getattr(machine, name)
            self._machines.append(machine)

    def announce(self, event: NetworkEvent, *details: object) -> bool:
        """Returns whether any machine took the event."""
        takers = [machine for machine in self._machines if hasattr(machine, event)]
        for machine in takers:
            getattr(machine, event)(*details)
        return bool(takers)
