"""Runs calls on threads: on the main thread, and on those of an actor's concurrency groups."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shoal._core.owner.records import Value
from shoal._core.protocol.messages import STREAMING
from shoal._core.worker.backpressure import Producer
from shoal._core.worker.invocations import Invocation
from shoal._core.worker.machine import WorkerMachine
from shoal._runtime.client.context import concurrent_call
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.debugging.call_table import CallTable
from shoal._runtime.limits import RETRY_S
from shoal._runtime.net.shortages import warn_of_shortage
from shoal._runtime.worker.actor import ActorInstance
from shoal._runtime.worker.arguments import load_arguments, load_function
from shoal._runtime.worker.cleanup import CallThread
from shoal._runtime.worker.context import CleanContext
from shoal._runtime.worker.interrupts import Interrupts
from shoal._runtime.worker.results import PICKLED_NONE, Outcome, Results
from shoal._runtime.worker.role import Role
from shoal._runtime.worker.yields import resume

_Inbox = queue.SimpleQueue[Invocation]


class ThreadRunner:
    """Runs a call in the calling thread, or starts it in a thread of a pool."""

    def __init__(
        self,
        shell: OwnerShell,
        worker: WorkerMachine,
        role: Role,
        actor: ActorInstance,
        results: Results,
        interrupts: Interrupts,
        clean_context: CleanContext,
        call_table: CallTable,
        check_function: Callable[[object], None] | None,
    ) -> None:
        """A warm worker has a `check_function`, which is given each task's function once."""
        self._shell = shell
        self._reactor = shell.reactor
        self._store = shell.values
        self._worker = worker
        self._role = role
        self._actor = actor
        self._results = results
        self._interrupts = interrupts
        self._clean_context = clean_context
        self._call_table = call_table
        self._check_function = check_function
        self._main_thread = threading.get_ident()
        self._idle_threads: list[_Inbox] = []

    def run(self, call: Invocation, on_main_thread: bool) -> Outcome:
        """Loads and runs a call. On the main thread, a signal may interrupt the user's code."""
        # Every call passes here, so this is one function and not several.
        began = call.began = time.time()
        reactor = self._reactor
        values: list[Value] = []
        try:
            target = call.target
            if isinstance(target, str):
                function = self._actor.method(target)
            else:
                if call.assignment is not self._role.assignment and call.assignment is not None:
                    self._role.assign(call.assignment)
                self._interrupts.restore_handler()
                if target.function is None:
                    target.function = load_function(self._store, target.code, target.name)
                    if self._check_function is not None:
                        self._check_function(target.function)
                    began = time.time()  # Loading does not count towards how quick it is.
                function = target.function
            args, kwargs = load_arguments(self._store, call.arguments, call.inputs)
            if call.call_options.timeout_s:
                reactor.step(self._worker.start_time_limit, call)
            try:
                if on_main_thread:
                    reactor.interruptible_thread = self._main_thread
                if call.cancelled:
                    raise KeyboardInterrupt
                result = function(*args, **kwargs)
                if call.call_options.num_returns == STREAMING:
                    self._stream(call, result, on_main_thread)
                    values.append(PICKLED_NONE)
                else:
                    self._results.collect(call, result, values)
            finally:
                if on_main_thread:
                    reactor.interruptible_thread = None
        except BaseException as error:
            return self._results.failed(call, error, values, began)
        return self._results.succeeded(call, values, began)

    def run_listed(self, call: Invocation, on_main_thread: bool) -> Outcome:
        """For a concurrent actor, whose callers cannot tell which of their calls it is running."""
        row = self._call_table.add(call.number, call.caller)
        try:
            return self.run(call, on_main_thread)
        finally:
            self._call_table.remove(row)

    def start(self, call: Invocation) -> None:
        """Runs a call in an idle thread, or in a new one. Call it inside a step."""
        if self._idle_threads:
            self._idle_threads.pop().put(call)
            return
        inbox = _Inbox()
        inbox.put(call)
        try:
            CallThread(target=self._serve, args=(inbox,)).start()
        except RuntimeError as error:  # No thread can be had, but one may fall idle meanwhile.
            warn_of_shortage(self._shell.loop, error, "Calls")
            self._shell.loop.clock.after(RETRY_S, self.start, call)

    def wait_until_sent(self, peer: str) -> None:
        endpoint = self._shell.endpoint
        self._reactor.wait_until(lambda: not endpoint.backlog(peer))

    def _serve(self, inbox: _Inbox) -> None:
        def finish(call: Invocation, outcome: Outcome) -> None:
            self._idle_threads.append(inbox)  # First, so that the next call can use this thread.
            self._worker.finish(call, *outcome)

        def run(call: Invocation) -> None:
            concurrent_call.set(call)
            self._reactor.step(finish, call, self.run_listed(call, on_main_thread=False))

        while True:
            self._clean_context.copy().run(run, inbox.get())

    def _stream(self, call: Invocation, items: Any, on_main_thread: bool) -> None:
        if not call.call_options.actor_backpressure:
            self._send_items(call, iter(items), None, on_main_thread)
            return
        backpressure = self._worker.backpressure
        producer = self._reactor.step(backpressure.begin, call)
        try:
            self._shell.block(producer.may_go_on, None)
            self._send_items(call, iter(items), producer, on_main_thread)
        finally:
            self._reactor.step(backpressure.end, producer)

    def _send_items(
        self,
        call: Invocation,
        items: Iterator[Any],
        producer: Producer | None,
        on_main_thread: bool,
    ) -> None:
        reactor, shell = self._reactor, self._shell
        index = 0
        stats = None
        while not call.cancelled:
            try:
                yielded = resume(items, stats)
            except StopIteration:
                return
            values, stats = self._results.pack_yield(call, yielded)
            del yielded  # Frees it before the generator makes the next.
            if on_main_thread:
                # Cheaper than shielding each step from signals. The loop sees a cancellation.
                reactor.interruptible_thread = None
            for value in values:
                reactor.step(self._worker.send_item, call, index, value)
                index += 1
            if shell.endpoint.backlog(call.caller):
                self.wait_until_sent(call.caller)
            if producer is not None:
                reactor.step(self._worker.backpressure.ask_for_turn, producer, index)
                shell.block(producer.may_go_on, None)
            elif call.call_options.backpressure and not call.may_yield_after(index):
                shell.block(partial(call.may_yield_after, index), None)
            if on_main_thread:
                reactor.interruptible_thread = self._main_thread
        raise KeyboardInterrupt
