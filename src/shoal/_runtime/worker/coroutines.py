"""Runs an async actor: an event loop for each concurrency group, the first on the main thread.

That loop also watches the runtime's sockets, so a call reaches its coroutine without a thread hop.
"""

import asyncio
import inspect
import itertools
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from types import AsyncGeneratorType, CoroutineType
from typing import Any, NoReturn

from shoal._core.owner.records import Value
from shoal._core.protocol.messages import STREAMING, SYSTEM_CONCURRENCY_GROUP, ConstructActor
from shoal._core.worker.invocations import Invocation
from shoal._core.worker.machine import WorkerMachine
from shoal._core.worker.states import ServingState
from shoal._runtime.client.context import concurrent_call
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.debugging.call_table import CallTable
from shoal._runtime.worker.actor import ActorInstance
from shoal._runtime.worker.arguments import load_arguments
from shoal._runtime.worker.cleanup import CallThread
from shoal._runtime.worker.context import CleanContext
from shoal._runtime.worker.event_loop import new_event_loop
from shoal._runtime.worker.exiting import Exit
from shoal._runtime.worker.results import PICKLED_NONE, Results
from shoal._runtime.worker.yields import StreamingGeneratorStats, resume
from shoal.exceptions import RayError, TaskCancelledError

_YIELDS_PER_PAUSE = 32  # A stream lets other calls run at least this often.
_BACKLOG_PAUSE_S = 0.001


class _Retired(BaseException):
    """Stands for an end that the actor's own code did not ask for."""


class CoroutineRunner:
    """Runs each call of an async actor as an asyncio task."""

    def __init__(
        self,
        shell: OwnerShell,
        worker: WorkerMachine,
        actor: ActorInstance,
        results: Results,
        exit: Exit,
        clean_context: CleanContext,
        call_table: CallTable,
    ) -> None:
        self._shell = shell
        self._reactor = shell.reactor
        self._worker = worker
        self._actor = actor
        self._results = results
        self._exit = exit
        self._clean_context = clean_context
        self._call_table = call_table
        self._loops = {name: new_event_loop() for name in worker.running.groups}
        self._arrived: dict[str, deque[Invocation]] = {name: deque() for name in self._loops}
        self._tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.
        self._main_loop = self._loops[""]
        self._is_constructed = False
        self._stop_cause: BaseException | None = None  # Why the actor ends, once it does.

    def serve(self, creation: ConstructActor) -> NoReturn:
        """Constructs the actor, and gives the main thread to its loop until the process ends."""
        for name, loop in self._loops.items():
            if name:
                CallThread(target=self._run_loop, args=(loop,)).start()
        loop = self._main_loop
        self._loops.setdefault(SYSTEM_CONCURRENCY_GROUP, loop)
        self._arrived.setdefault(SYSTEM_CONCURRENCY_GROUP, deque())
        self._shell.loop_readers.is_needed = False
        loop.add_reader(self._shell.loop.epoll.fileno(), self._read_sockets)
        self._tasks.add(loop.create_task(self._construct(creation)))
        self._run_loop(loop)
        if self._stop_cause is None:  # The actor has stopped its own loop.
            self._exit.leave(status=1)
        if isinstance(self._stop_cause, _Retired):
            self._exit.leave()
        self._exit.leave_for(self._stop_cause)

    def start(self, call: Invocation) -> None:
        """Call it inside a step, from any thread."""
        group = call.call_options.concurrency_group
        loop, arrived = self._loops[group], self._arrived[group]
        # Through a queue, so that a call that the loop's own thread has read from the socket does
        # not overtake one that another thread has.
        arrived.append(call)
        if asyncio._get_running_loop() is loop:
            self._spawn(loop, arrived)
        else:
            loop.call_soon_threadsafe(self._spawn, loop, arrived)

    def retire(self) -> None:
        """Stops the loop. Unless the worker must stop now, the constructor may finish first."""
        if self._is_constructed or self._worker.state is ServingState.STOPPING:
            self._stop(_Retired())

    def run_hook(self, hook: Callable[[], object]) -> None:
        """Runs `__ray_shutdown__` in the actor's loop, which has been stopped."""
        loop = self._main_loop
        self._stop_cause = self._stop_cause or _Retired()
        if loop.is_running() or threading.current_thread() is not threading.main_thread():
            asyncio.run(_call_and_await(hook))  # A call is blocking the loop.
            return
        task = loop.create_task(_call_and_await(hook))
        task.add_done_callback(lambda _: loop.stop())
        while not task.done():
            loop.run_forever()
        task.result()

    def _run_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.set_event_loop(loop)
        while self._stop_cause is None:
            try:
                loop.run_forever()
                return
            except SystemExit as error:  # From a task that the actor made itself, or from a signal.
                _report_no_exits(loop)
                if self._exit.must_leave_for(error):
                    self._stop(error)
                else:  # The running calls still need the loop.
                    traceback.clear_frames(error.__traceback__)

    def _stop(self, cause: BaseException) -> None:
        """The exit hooks run after the loop has stopped, so that one of them can use it."""
        if self._stop_cause is None:
            self._stop_cause = cause
            self._main_loop.call_soon_threadsafe(self._main_loop.stop)

    def _spawn(self, loop: asyncio.AbstractEventLoop, arrived: deque[Invocation]) -> None:
        while arrived:
            coroutine = self._run(loop, arrived.popleft())
            self._tasks.add(loop.create_task(coroutine, context=self._clean_context.copy()))

    def _read_sockets(self) -> None:
        try:
            self._reactor.step(self._reactor.poll)
        except RayError:  # The cluster has ended.
            self._main_loop.remove_reader(self._shell.loop.epoll.fileno())
            self._stop(_Retired())

    async def _construct(self, creation: ConstructActor) -> None:
        with self._actor.constructing(creation) as (cls, args, kwargs):
            if inspect.iscoroutinefunction(cls.__init__):
                instance = cls.__new__(cls, *args, **kwargs)
                await instance.__init__(*args, **kwargs)
            else:
                instance = cls(*args, **kwargs)
            self._actor.keep(instance)
        self._is_constructed = True
        if self._worker.state is not ServingState.SERVING:
            self.retire()

    async def _run(self, loop: asyncio.AbstractEventLoop, call: Invocation) -> None:
        if self._stop_cause is not None:
            return
        task = asyncio.current_task(loop)
        assert task is not None
        concurrent_call.set(call)
        call.coroutine = weakref.ref(task)
        began = call.began = time.time()
        row = self._call_table.add(call.number, call.caller)
        values: list[Value] = []
        try:
            call.listen(_canceller(loop, task, call))
            if call.cancelled:
                raise asyncio.CancelledError
            if call.inputs is None and type(call.arguments) is bytes:
                args, kwargs = load_arguments(self._shell.values, call.arguments, None)
            else:
                args, kwargs = await self._arguments(call)
            result = self._actor.method(call.name)(*args, **kwargs)
            if type(result) is CoroutineType:
                result = await result
            if call.call_options.num_returns == STREAMING:
                await self._stream(loop, call, result)
                values.append(PICKLED_NONE)
            elif type(result) is AsyncGeneratorType:
                await self._collect(call, result, values)
            else:
                self._results.collect(call, result, values)
        except BaseException as error:
            if self._exit.must_leave_for(error):
                self._stop(error)
                return
            outcome = self._results.failed(call, _as_task_error(error), values, began)
        else:
            if self._exit.was_stopped:
                self._stop(SystemExit(0))
                return
            outcome = self._results.succeeded(call, values, began)
        finally:
            self._call_table.remove(row)
        self._tasks.discard(task)
        self._reactor.step(self._worker.finish, call, *outcome)

    async def _arguments(self, call: Invocation) -> tuple[Any, dict[str, Any]]:
        """Loads them in a thread if one has to come from another node."""
        unpack = partial(load_arguments, self._shell.values, call.arguments, call.inputs)
        values = [call.arguments, *[value for _, value in call.inputs or ()]]
        if all(map(self._shell.values.is_here, values)):
            return unpack()
        return await asyncio.to_thread(unpack)

    async def _collect(
        self, call: Invocation, items: AsyncGenerator[Any, None], values: list[Value]
    ) -> None:
        """For an async generator that fills a set number of references."""
        made = []
        error = None
        try:
            async for item in items:
                made.append(item)
                if 0 < call.call_options.num_returns < len(made):
                    await items.aclose()
        except Exception as raised:
            error = raised

        def replay() -> Any:
            yield from made
            if error is not None:
                raise error

        self._results.collect(call, replay(), values)

    async def _stream(self, loop: asyncio.AbstractEventLoop, call: Invocation, items: Any) -> None:
        changed = asyncio.Event()
        cancel_if_asked = call.listener
        assert cancel_if_asked is not None

        def notify() -> None:
            cancel_if_asked()
            loop.call_soon_threadsafe(changed.set)

        async def wait_until(condition: Callable[[], bool]) -> None:
            while not condition():
                await changed.wait()
                changed.clear()

        call.listen(notify)
        step, backpressure = self._reactor.step, self._worker.backpressure
        producer = step(backpressure.begin, call) if call.call_options.actor_backpressure else None
        iterator = items if isinstance(items, AsyncIterator) else _as_async(iter(items))
        index = 0
        stats = None
        try:
            if producer is not None:
                await wait_until(producer.may_go_on)
            for yields in itertools.count(1):
                try:
                    yielded = await _resume_async(iterator, stats)
                except StopAsyncIteration:
                    return
                values, stats = self._results.pack_yield(call, yielded)
                del yielded  # Frees it before the generator makes the next.
                for value in values:
                    step(self._worker.send_item, call, index, value)
                    index += 1
                if producer is not None:
                    step(backpressure.ask_for_turn, producer, index)
                    await wait_until(producer.may_go_on)
                elif call.call_options.backpressure:
                    await wait_until(partial(call.may_yield_after, index))
                while self._shell.endpoint.backlog(call.caller):
                    await asyncio.sleep(_BACKLOG_PAUSE_S)
                # The generator may never await. This is also where a cancellation lands.
                if call.cancelled or yields % _YIELDS_PER_PAUSE == 0:
                    await asyncio.sleep(0)
                if call.cancelled:
                    raise asyncio.CancelledError
        finally:
            if producer is not None:
                step(backpressure.end, producer)
            if type(items) is AsyncGeneratorType:
                await items.aclose()


async def _call_and_await(function: Callable[[], object]) -> None:
    if inspect.isawaitable(result := function()):
        await result


def _as_task_error(error: BaseException) -> BaseException:
    """Raised by `await ref`, a `CancelledError` would seem to cancel the caller."""
    if not isinstance(error, asyncio.CancelledError):
        return error
    message = "It raised CancelledError, as when something that it awaits is cancelled."
    return TaskCancelledError(error_message=message).with_traceback(error.__traceback__)


async def _as_async(items: Iterator[Any]) -> AsyncGenerator[Any, StreamingGeneratorStats | None]:
    stats = None
    while True:
        try:
            item = resume(items, stats)
        except StopIteration:
            return
        stats = yield item


def _resume_async(
    items: AsyncIterator[Any], stats: StreamingGeneratorStats | None
) -> Awaitable[Any]:
    return items.asend(stats) if type(items) is AsyncGeneratorType else anext(items)


def _canceller(
    loop: asyncio.AbstractEventLoop, task: "asyncio.Task[None]", call: Invocation
) -> Callable[[], None]:
    """A listener for the call, which cancels its asyncio task once the call is cancelled."""

    def cancel_once() -> None:  # A second cancellation would cut its cleanup short.
        if not task.cancelling():
            task.cancel()

    def notify() -> None:
        if call.cancelled:
            loop.call_soon_threadsafe(cancel_once)

    return notify


def _report_no_exits(loop: asyncio.AbstractEventLoop) -> None:
    """A task's `SystemExit` has had its effect, although nothing retrieves it."""
    usual = loop.get_exception_handler() or type(loop).default_exception_handler

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(context.get("exception"), SystemExit):
            usual(loop, context)

    loop.set_exception_handler(handle)
