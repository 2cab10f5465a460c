"""A first-in, first-out queue that any task or actor can use."""

import asyncio
import collections
import contextlib
import operator
import os
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import shoal
from shoal._support.pickle_names import entry_point
from shoal.exceptions import RayError

__all__ = ["Empty", "Full", "Queue"]

# With an async actor's default limit, a thousand waiting `get` calls would block every `put`.
_MAX_CONCURRENCY = 1_000_000


class Empty(queue.Empty):
    """The queue had no item, or too few, in the time allowed."""


class Full(queue.Full):
    """The queue had no room in the time allowed."""


class Queue:
    """Its items are in an actor, which `actor_options` can place, name or detach.

    A `maxsize` of 0 means no limit.
    """

    def __init__(self, maxsize: int = 0, actor_options: Mapping[str, Any] | None = None) -> None:
        self.maxsize = operator.index(maxsize)
        options = {"max_concurrency": _MAX_CONCURRENCY, **(actor_options or {})}
        self.actor: Any = shoal.remote(_QueueActor).options(**options).remote(self.maxsize)

    def __len__(self) -> int:
        return self.size()

    def size(self) -> int:
        return int(shoal.get(self._actor.qsize.remote()))

    qsize = size

    def empty(self) -> bool:
        return self.size() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Raises `Full` if there is no room within the time. A reference becomes its value."""
        with self._putting(item, block, timeout) as ref:
            accepted = shoal.get(ref)
        if not accepted:
            raise Full

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        with self._putting(item, block, timeout) as ref:
            accepted = await ref
        if not accepted:
            raise Full

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Raises `Empty` if there is no item within the time."""
        with self._getting(block, timeout) as ref:
            return _item_or_raise(shoal.get(ref))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        with self._getting(block, timeout) as ref:
            return _item_or_raise(await ref)

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Adds all of the items, or raises `Full` and adds none."""
        if not isinstance(items, Iterable):
            raise TypeError(f"Argument 'items' must be an Iterable, not {type(items).__name__}")
        batch = list(items)
        if not shoal.get(self._actor.put_batch.remote(batch)):
            raise _too_many(len(batch), self.maxsize)

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Takes that many items, or raises `Empty` and takes none."""
        if not isinstance(num_items, int):
            raise TypeError(f"Argument 'num_items' must be an int, not {num_items!r}")
        if num_items < 0:
            raise ValueError(f"'num_items' must be nonnegative, not {num_items}")
        items: list[Any] = shoal.get(self._actor.get_batch.remote(num_items))
        if len(items) < num_items:
            raise _too_few(num_items)
        return items

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """Ends the queue's actor: at once by force, or else after the calls before this one."""
        actor, self.actor = self.actor, None
        if actor is None:
            return
        if not force:
            shoal.wait([actor.__ray_terminate__.remote()], timeout=grace_period_s)
        shoal.kill(actor)

    @property
    def _actor(self) -> Any:
        if self.actor is None:
            raise ValueError("The queue has been shut down")
        return self.actor

    def _putting(self, item: Any, block: bool, timeout: float | None) -> Any:
        call_id = os.urandom(8)
        ref = self._actor.put.remote(item, _effective_timeout(block, timeout), call_id)
        return self._withdrawn_if_interrupted(ref, call_id, is_get=False)

    def _getting(self, block: bool, timeout: float | None) -> Any:
        call_id = os.urandom(8)
        ref = self._actor.get.remote(_effective_timeout(block, timeout), call_id)
        return self._withdrawn_if_interrupted(ref, call_id, is_get=True)

    @contextlib.contextmanager
    def _withdrawn_if_interrupted(self, ref: Any, call_id: bytes, is_get: bool) -> Iterator[Any]:
        """Otherwise a `get` that nobody waits for any more would take the next item and lose it."""
        actor = self._actor
        try:
            yield ref
        except (Empty, RayError):
            raise
        except BaseException:
            with contextlib.suppress(RayError):
                actor.withdraw.remote(call_id, [ref] if is_get else [])
            raise


def _effective_timeout(block: bool, timeout: float | None) -> float | None:
    if block and timeout is not None and not timeout >= 0:
        raise ValueError(f"'timeout' must be a non-negative number, not {timeout!r}")
    return timeout if block else 0


def _item_or_raise(items: list[Any]) -> Any:
    if not items:
        raise Empty
    return items[0]


def _too_many(count: int, maxsize: int) -> Full:
    return Full(f"Cannot add {count} items: the queue's maxsize is {maxsize}.")


def _too_few(count: int) -> Empty:
    return Empty(f"Cannot get {count} items: the queue has fewer.")


class _Waiters:
    """Calls that wait for an item, or for room, in the order in which they came."""

    def __init__(self) -> None:
        self.waiting: collections.OrderedDict[bytes, tuple[asyncio.Future[Any], Any]]
        self.waiting = collections.OrderedDict()

    async def wait(self, call_id: bytes, timeout: float | None, item: Any = None) -> Any:
        """What the call is answered with, or None if its time ran out or it was withdrawn."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self.waiting[call_id] = (future, item)
        timer = None if timeout is None else loop.call_later(timeout, self.cancel_wait, call_id)
        try:
            return await future
        finally:
            self.waiting.pop(call_id, None)
            if timer is not None:
                timer.cancel()

    def cancel_wait(self, call_id: bytes) -> None:
        future, _ = self.waiting.pop(call_id, (None, None))
        if future is not None and not future.done():
            future.set_result(None)

    def serve(self, may_go_on: Callable[[], bool], answer: Callable[[Any], Any]) -> None:
        """Answers the oldest calls, for as long as `may_go_on` says so."""
        while self.waiting and may_go_on():
            _, (future, item) = self.waiting.popitem(last=False)
            if not future.done():  # Or it has been cancelled.
                future.set_result(answer(item))


@entry_point("QueueActor")
class _QueueActor:
    """Holds a queue's items.

    Tune and others call Ray's methods on `Queue.actor`, which raise `Full` or `Empty`. `Queue`
    gives each `put` and `get` a `call_id`, and is told instead whether, or what, it moved.
    Stored handles name the methods that `Queue` calls, so those cannot be renamed.
    """

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize
        self._items: collections.deque[Any] = collections.deque()
        self._getters = _Waiters()
        self._putters = _Waiters()

    def qsize(self) -> int:
        return len(self._items)

    def empty(self) -> bool:
        return not self._items

    def full(self) -> bool:
        return 0 < self._maxsize <= len(self._items)

    async def put(self, item: Any, timeout: float | None = None, call_id: bytes = b"") -> Any:
        is_accepted = await self._offer(item, timeout, call_id or os.urandom(8))
        if call_id:
            return is_accepted
        if not is_accepted:
            raise Full
        return None

    async def get(self, timeout: float | None = None, call_id: bytes = b"") -> Any:
        items = await self._take(timeout, call_id or os.urandom(8))
        return items if call_id else _item_or_raise(items)

    def put_nowait(self, item: Any) -> None:
        self.put_nowait_batch([item])

    def get_nowait(self) -> Any:
        return _item_or_raise(self.get_batch(1))

    def put_nowait_batch(self, items: list[Any]) -> None:
        if not self.put_batch(items):
            raise _too_many(len(items), self._maxsize)

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        if num_items > len(self._items):
            raise _too_few(num_items)
        return self.get_batch(num_items)

    async def _offer(self, item: Any, timeout: float | None, call_id: bytes) -> bool:
        if self.put_batch([item]):
            return True
        if timeout == 0:
            return False
        return bool(await self._putters.wait(call_id, timeout, item))

    async def _take(self, timeout: float | None, call_id: bytes) -> list[Any]:
        if self._items or timeout == 0:
            return self.get_batch(1)
        return await self._getters.wait(call_id, timeout) or []

    def put_batch(self, items: list[Any]) -> bool:
        if 0 < self._maxsize < len(self._items) + len(items):
            return False
        self._items.extend(items)
        self._serve_getters()
        return True

    def get_batch(self, count: int) -> list[Any]:
        if count > len(self._items):
            return []
        items = [self._items.popleft() for _ in range(count)]
        self._putters.serve(lambda: len(self._items) < self._maxsize, self._admit)
        return items

    async def withdraw(self, call_id: bytes, answers: list[Any]) -> None:
        """Takes back an interrupted call. If a `get` had its item already, that is put back."""
        self._getters.cancel_wait(call_id)
        self._putters.cancel_wait(call_id)
        for answer in answers:
            with contextlib.suppress(RayError):
                self._items.extendleft(await answer)
        self._serve_getters()

    def _admit(self, item: Any) -> bool:
        self._items.append(item)
        return True

    def _serve_getters(self) -> None:
        self._getters.serve(lambda: bool(self._items), lambda _: [self._items.popleft()])
