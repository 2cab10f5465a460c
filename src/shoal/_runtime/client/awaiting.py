"""Suspends a coroutine until an object, or a generator's next item, is here."""

import contextlib
import pickle
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any

from shoal._core.owner.wait_reports import Awaited
from shoal._runtime.client.asyncio_internals import blocks_call
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.client.subscriptions import Subscribe, Subscription

if TYPE_CHECKING:
    from asyncio import Future


def suspend(
    shell: OwnerShell, subscribe: Subscribe, awaited: Awaited
) -> Generator[Any, None, None]:
    """Suspends a coroutine until the callback that `subscribe` registers is called."""
    import asyncio  # Slow to import. If a coroutine is running, it has been imported already.

    loop = asyncio.get_running_loop()
    future: asyncio.Future[None] = loop.create_future()
    reader = shell.loop_readers.reader_in(loop)

    def wake(error: bytes = b"") -> None:
        if not error and asyncio._get_running_loop() is loop:
            _resolve(future, error)
            return
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(_resolve, future, error)

    def begin() -> None:
        subscription.begin(subscribe)
        if reader is not None:
            shell.reactor.activity += 1  # So the background thread leaves the sockets to the loop.
        if shell.role is not None:
            is_binding = partial(blocks_call, asyncio.current_task(loop), shell.current_call())
            subscription.count_as_wait(awaited, is_binding)

    subscription = Subscription(shell, wake)
    if reader is not None:
        reader.waits += 1
    try:
        shell.reactor.step(begin)
        yield from future
    finally:
        if reader is not None:
            reader.waits -= 1
        if not subscription.is_over:
            subscription.cancel()


def _resolve(future: "Future[None]", error: bytes) -> None:
    if future.done():
        return
    if error:
        future.set_exception(pickle.loads(error))
    else:
        future.set_result(None)
