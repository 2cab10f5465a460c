"""Polls for a moment before a thread goes to sleep, for as long as that pays.

Waking an idle core takes longer than a whole short call does, above all in a virtual machine. So
two processes that call and answer in turn are about twice as fast if neither sleeps. But polling
is wasted if the message is late, or if its sender needs this very core. After each miss, twice as
many waits as before go to sleep at once.
"""

import select
from time import monotonic

_LONGEST_POLL_S = 0.00012
_MOST_SKIPPED = 256  # So at worst, polling adds half a microsecond to the average wait.
_HITS_PER_MISS = 4  # With fewer, polling becomes rarer.


class BusyPoller:
    """Only one thread at a time may use it."""

    def __init__(self, epoll: select.epoll, most_events: int = -1) -> None:
        self._poll = epoll.poll
        self._most_events = most_events
        self._backoff = 0.0  # How many waits were skipped after the last miss.
        self._to_skip = 0.0

    def poll(self) -> list[tuple[int, int]]:
        """The events that come within a moment. If there are none, the caller should sleep."""
        if self._to_skip >= 1:
            self._to_skip -= 1
            return []
        deadline = monotonic() + _LONGEST_POLL_S
        while not (events := self._poll(0, self._most_events)):
            if monotonic() > deadline:
                self._to_skip = self._backoff = min(2 * self._backoff + 1, _MOST_SKIPPED)
                return events
        self._backoff *= 0.5 ** (1 / _HITS_PER_MISS)
        return events
