"""The caller's end of a generator task."""

import time
from collections.abc import Generator
from types import coroutine
from typing import Any

from shoal._core.owner.records import ObjectRecord, ReleaseMessage
from shoal._core.owner.streams import Stream
from shoal._core.protocol.messages import CallOptions, StreamDropped
from shoal._runtime.client.awaiting import suspend
from shoal._runtime.client.shell import OwnerShell

_QUICK_ITEM_S = 0.00005
_NAP_S = 0.0002


class ResultStream:
    """The items of a generator task, in order. When this is dropped, so are all later items."""

    def __init__(
        self, shell: OwnerShell, stream: Stream, end: ObjectRecord, options: CallOptions
    ) -> None:
        self.end = end  # The object that is ready when the task has ended.
        self._shell = shell
        self._stream = stream
        self._last_wait = (0.0, 0)  # When it began, and how many items had been received.
        self._has_own_limit = options.backpressure > 0
        self._has_actor_limit = options.actor_backpressure > 0
        self._release_message = ReleaseMessage(
            shell.owner.release_queue, shell.address, StreamDropped(end.number)
        )

    @property
    def has_item(self) -> bool:
        return bool(self._stream.items)

    @property
    def has_ended(self) -> bool:
        """Whether all items have arrived. Some may still be there to take."""
        return self._stream.ended

    def take(self) -> ObjectRecord | None:
        """The next item, or None if none is here now."""
        stream = self._stream
        try:
            item = stream.items.popleft()
        except IndexError:
            return None
        if self._has_actor_limit or (self._has_own_limit and not stream.ended):
            stream.taken = item.index
            self._shell.reactor.step(self._shell.owner.tasks.report_taken, item.number)
        return item

    def peek(self, count: int) -> list[ObjectRecord]:
        """The next items, without taking them. Those that are still to be made have no value."""
        shell = self._shell
        return shell.reactor.step(shell.owner.tasks.peek, self._stream, self.end, count)

    def skip(self, count: int) -> bool:
        """Takes so many items, or all that are left. Takes none if some are still to be made."""
        # A step, since a peeked item gets its value a moment before it is in the stream.
        stream = self._stream
        if not self._shell.reactor.step(lambda: stream.ended or len(stream.items) >= count):
            return False
        for _ in range(count):
            self.take()
        return True

    def wait(self, timeout_s: float | None) -> bool:
        """Waits for an item or the end, and returns whether that came in time."""
        if timeout_s is None and self._is_flowing_quickly():
            time.sleep(_NAP_S)  # Waking this thread for each item would slow the generator by half.
        return self._shell.block(self._stream.has_news, timeout_s, ((self.end,), True))

    @coroutine
    def wait_async(self) -> Generator[Any, None, None]:
        yield from suspend(self._shell, self._stream.listen, ((self.end,), True))

    def _is_flowing_quickly(self) -> bool:
        """Whether items came quickly since the last wait, from a generator that nothing limits."""
        then, received_then = self._last_wait
        now, received = self._last_wait = time.monotonic(), self._stream.received
        if self._has_own_limit or self._has_actor_limit:
            return False
        return now - then < (received - received_then) * _QUICK_ITEM_S
