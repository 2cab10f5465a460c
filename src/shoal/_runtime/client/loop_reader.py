"""Has an asyncio loop read the runtime's sockets, so that a result reaches a coroutine directly.

Otherwise the background thread reads it, and must hand it and the GIL over to the loop's thread.
Only speed depends on this: when the loop is blocked or gone, the background thread reads as before.
"""

import os
import select
import weakref
from typing import TYPE_CHECKING

from shoal._runtime.client.reactor import Reactor
from shoal.exceptions import RayError

if TYPE_CHECKING:  # It is slow to import.
    from asyncio import AbstractEventLoop


class LoopReader:
    """Reads while coroutines of its loop are waiting. Only they and the loop keep it alive."""

    def __init__(self, reactor: Reactor, epoll: select.epoll, loop: "AbstractEventLoop") -> None:
        self.loop = loop
        self.waits = 0
        self.is_reading = True
        self._reactor = reactor
        # A copy, since the loop may outlive the runtime, whose descriptor would then be reused.
        self._epoll = select.epoll.fromfd(os.dup(epoll.fileno()))
        loop.add_reader(self._epoll.fileno(), self._read)

    def _read(self) -> None:
        reactor = self._reactor
        if not self.waits or reactor.has_leader:
            self._stop()
            return
        try:
            reactor.step(reactor.poll)
        except RayError:  # The runtime has ended, and every wait with it.
            self._stop()

    def _stop(self) -> None:
        self.is_reading = False
        self.loop.remove_reader(self._epoll.fileno())
        self._epoll.close()


class LoopReaders:
    """Lets one loop read at a time, since all that did would wake for each message."""

    def __init__(self, reactor: Reactor, epoll: select.epoll) -> None:
        self.is_needed = True  # Not in an async actor, whose own loop always reads.
        self._reactor = reactor
        self._epoll = epoll
        self._current: weakref.ref[LoopReader] | None = None

    def reader_in(self, loop: "AbstractEventLoop") -> LoopReader | None:
        """The reader in the running loop, unless another loop or thread is reading."""
        if not self.is_needed:
            return None
        reader = self._current() if self._current is not None else None
        if reader is not None and reader.is_reading:
            if reader.loop is loop:
                return reader
            if reader.loop.is_running():
                return None
        if self._reactor.has_leader:
            return None
        try:
            reader = LoopReader(self._reactor, self._epoll, loop)
        except (OSError, ValueError, NotImplementedError):
            return None  # No descriptor is left, the runtime has ended, or the loop cannot read.
        self._current = weakref.ref(reader)
        return reader
