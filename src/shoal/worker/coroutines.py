"""Runs an async actor: an event loop for each concurrency group, the first on the main thread.

That loop also watches the runtime's sockets, so a call reaches its coroutine without a thread hop.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from types import AsyncGeneratorType, CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn

from shoal.owner.records import Value
from shoal.session.session import concurrent_call
from shoal.wire.messages import STREAMING, Construct
from shoal.worker.calls import NOTHING, has_room
from shoal.worker.machine import Invocation

if TYPE_CHECKING:
    from shoal.worker.runner import MainRunner

_ITEMS_PER_TURN = 32
_BACKLOG_PAUSE_S = 0.001


class Coroutines:
    def __init__(self, runner: "MainRunner") -> None:
        self._runner = runner
        self._reactor = runner.reactor
        self._worker = runner.worker
        self._loops = {name: asyncio.new_event_loop() for name in runner.worker.lanes}
        self._arrived: dict[str, deque[Invocation]] = {name: deque() for name in self._loops}
        self._tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.

    def serve(self, order: Construct) -> NoReturn:
        for name, loop in self._loops.items():
            if name:
                threading.Thread(target=_run_loop, args=(loop,), daemon=True).start()
        loop = self._loops[""]
        loop.add_reader(self._runner.session.loop.epoll.fileno(), self._read_sockets)
        self._worker.when_retiring = partial(loop.call_soon_threadsafe, self._runner.leave)
        self._tasks.add(loop.create_task(self._construct(order)))
        try:
            _run_loop(loop)
        except SystemExit as error:  # From a task that the actor made itself.
            self._runner.leave_for(error)
        self._runner.leave(status=1)

    def start(self, call: Invocation) -> None:
        """A call that the loop has read itself must not overtake one that another thread has."""
        loop, arrived = self._loops[call.terms.lane], self._arrived[call.terms.lane]
        arrived.append(call)
        if asyncio._get_running_loop() is loop:
            self._spawn(loop, arrived)
        else:
            loop.call_soon_threadsafe(self._spawn, loop, arrived)

    def _spawn(self, loop: asyncio.AbstractEventLoop, arrived: deque[Invocation]) -> None:
        while arrived:
            self._tasks.add(loop.create_task(self._run(loop, arrived.popleft())))

    def _read_sockets(self) -> None:
        self._reactor.step(self._reactor.poll)

    async def _construct(self, order: Construct) -> None:
        self._runner.construct(order)
        if self._worker.is_retiring:  # It may have been told before `when_retiring` was set.
            self._runner.leave()

    async def _run(self, loop: asyncio.AbstractEventLoop, call: Invocation) -> None:
        runner, calls = self._runner, self._runner.calls
        task = asyncio.current_task(loop)
        assert task is not None
        concurrent_call.set(call)
        began = call.began = time.time()
        values: list[Value] = []
        try:
            call.notify = _canceller(loop, task, call)
            if call.cancelled:
                raise asyncio.CancelledError
            if call.inputs is None and type(call.arguments) is bytes:
                args, kwargs = calls.arguments(call.arguments, None)
            else:
                args, kwargs = await self._arguments(call)
            result = runner.method(call.name)(*args, **kwargs)
            if type(result) is CoroutineType:
                result = await result
            if call.terms.num_returns == STREAMING:
                await self._stream(loop, call, result)
                values.append(NOTHING)
            elif type(result) is AsyncGeneratorType:
                await self._collect(call, result, values)
            else:
                calls.collect(call, result, values)
        except BaseException as error:
            outcome = runner.conclude_failed(call, error, values, began)
        else:
            outcome = runner.conclude(call, values, began)
        self._tasks.discard(task)
        self._reactor.step(self._worker.finish, call, *outcome)

    async def _arguments(self, call: Invocation) -> tuple[Any, dict[str, Any]]:
        unpack = partial(self._runner.calls.arguments, call.arguments, call.inputs)
        values = [call.arguments, *[value for _, value in call.inputs or ()]]
        if all(map(self._runner.session.values.is_here, values)):
            return unpack()
        return await asyncio.to_thread(unpack)

    async def _collect(
        self, call: Invocation, items: AsyncGenerator[Any, None], values: list[Value]
    ) -> None:
        """For an async generator that fills a set number of references."""
        made, error = [], None
        try:
            async for item in items:
                made.append(item)
                if len(made) == call.terms.num_returns:
                    break
        except Exception as raised:
            error = raised

        def replay() -> Any:
            yield from made
            if error is not None:
                raise error

        self._runner.calls.collect(call, replay(), values)

    async def _stream(self, loop: asyncio.AbstractEventLoop, call: Invocation, items: Any) -> None:
        changed = asyncio.Event()
        cancel_if_asked = call.notify
        assert cancel_if_asked is not None

        def notify() -> None:
            cancel_if_asked()
            loop.call_soon_threadsafe(changed.set)

        call.notify = notify
        runner, index = self._runner, 0
        try:
            async for item in items if isinstance(items, AsyncIterator) else _as_async(items):
                value = runner.calls.pack(call, item)
                if runner.printing.held:
                    runner.printing.end_lines()
                self._reactor.step(self._worker.send_item, call, index, value)
                index += 1
                while runner.session.station.backlog(call.caller):
                    await asyncio.sleep(_BACKLOG_PAUSE_S)
                while call.terms.backpressure and not has_room(call, index):
                    await changed.wait()
                    changed.clear()
                # The generator may never await. This is also where a cancellation lands.
                if call.cancelled or index % _ITEMS_PER_TURN == 0:
                    await asyncio.sleep(0)
                if call.cancelled:
                    raise asyncio.CancelledError
        finally:
            if type(items) is AsyncGeneratorType:
                await items.aclose()


async def _as_async(items: Any) -> AsyncIterator[Any]:
    for item in items:
        yield item


def _canceller(
    loop: asyncio.AbstractEventLoop, task: "asyncio.Task[None]", call: Invocation
) -> Callable[[], None]:
    def cancel_once() -> None:  # A second cancellation would cut its cleanup short.
        if not task.cancelling():
            task.cancel()

    def notify() -> None:
        if call.cancelled:
            loop.call_soon_threadsafe(cancel_once)

    return notify


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
