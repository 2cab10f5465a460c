"""Runs a process's state machines from whichever thread needs them, one step at a time.

The locking rule: the machines, their outbox and their timers may be changed only inside a *step*,
which is a call of `Reactor.step`. A step holds the lock, defers signal handlers and garbage
collection, and sends what the machines wrote. It must not wait, or run the program's code.

A thread that waits (in `get`, say) reads the sockets itself, so a result does not have to wake a
second thread. Of several waiting threads, one is the leader and polls. The others are followers,
which are woken when their condition holds or the leader stops. A background thread polls only when
no other thread has done so for a tick, and sleeps without a timer when there is nothing to do.
"""

import copy
import gc
import select
import threading
import time
import traceback
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from shoal._core.owner.owner import Owner
from shoal._runtime.client.output import OutputPrinter
from shoal._runtime.client.signals import Handler, defer_signals, resume_signals
from shoal._runtime.net.busy_polling import BusyPoller
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop, Waker
from shoal.exceptions import RayError, RaySystemError

T = TypeVar("T")
Condition = Callable[[], object]

_FOREVER = float("inf")
_LONGEST_WAIT_S = 86_400.0
_SUBMITS_PER_POLL = 32
_QUICK_RESULTS_BEFORE_NAP = 2
_NAP_S = 0.0001
_EVENTS_PER_POLL = 64
_TICKS_PER_SLOWDOWN = 4
_MOST_SLOWDOWN = 4  # The longest tick, as a multiple of the shortest.


def _never() -> bool:
    return False


class Reactor:
    """The lock around one process's machines, and the threads' turns at reading the sockets."""

    def __init__(
        self,
        loop: EventLoop,
        endpoint: Endpoint,
        owner: Owner,
        printer: OutputPrinter,
        tick_s: float,
    ) -> None:
        # Where a signal handler may raise. A worker sets it only while user code is running.
        self.interruptible_thread = threading.main_thread().ident
        self.failure: RayError | None = None
        self.activity = 0  # It grows whenever a thread of the program has read the sockets.
        self._printer = printer
        self._loop = loop
        self._endpoint = endpoint
        self._owner = owner
        self._tick_s = tick_s
        self._outbox = endpoint.outbox
        self._release_queue = owner.release_queue.queue
        self._timers = loop.clock.timers
        self._pending = owner.tasks.pending
        self._busy_poller = BusyPoller(loop.epoll, _EVENTS_PER_POLL)
        self._lock = threading.Lock()
        self._holder = 0  # The thread that is in a step.
        self._holds_outbox = False  # Whether this step leaves its messages for a later batch.
        self._unpolled = 0  # Submissions since the sockets were last read.
        self._lead: dict[int, int] = {}  # The leader, at key 0. `setdefault` elects it atomically.
        self._leader_waits_for: Condition = _never
        self._leader_wakes_at = 0.0
        self._followers: dict[threading.Lock, Condition] = {}  # Each sleeps on its own lock.
        self._background_waker = Waker()
        self._background_sleeps = False
        self._background = threading.Thread(target=self._run_background, name="shoal", daemon=True)

    def start(self) -> None:
        self._background.start()

    @property
    def is_mid_step(self) -> bool:
        return self._holder == get_ident()

    @property
    def has_leader(self) -> bool:
        """Whether a waiting thread is reading the sockets."""
        return bool(self._lead)

    def step(self, action: Callable[..., T], *args: Any) -> T:
        """Runs an action on the machines, then sends what they wrote."""
        me = get_ident()
        if self._holder == me:
            raise RuntimeError("This signal handler interrupted the runtime, and so cannot use it")
        held: dict[int, Handler] | None = None
        try:
            if me == self.interruptible_thread:
                held = {}
                defer_signals(held)
            with self._lock:
                if self.failure is not None:
                    raise self._copy_of_failure()
                # A collection could run a `__del__` of the program's that calls back in.
                collects = gc.isenabled()
                gc.disable()
                self._holder = me
                try:
                    result = action(*args)
                    self._finish_step(me)
                finally:
                    self._holder = 0
                    if collects:
                        gc.enable()
        finally:
            if held:
                resume_signals(held)
        if self._printer.has_news:  # Not in the step, because streams are the program's code.
            self._printer.drain()
        return result

    def submit(self, action: Callable[[T], None], task: T, can_wait: bool) -> None:
        """Applies `action` to a new task. Call it inside a step.

        In a long run of submissions, this reads the sockets now and then. If the task `can_wait`,
        sending it is left to a later step, so that it goes out in a batch.
        """
        action(task)
        self._unpolled += 1
        if self._lead:
            return
        if self._unpolled >= _SUBMITS_PER_POLL:
            self.poll()
        elif can_wait and not self._background_sleeps:
            self._holds_outbox = True

    def poll(self) -> None:
        """Handles what has arrived, without waiting. Call it inside a step."""
        self.activity += 1
        self._dispatch(self._loop.epoll.poll(0, _EVENTS_PER_POLL))

    def wait_until(self, ready: Condition, timeout_s: float | None = None) -> bool:
        """Handles messages until `ready()` is true, and returns whether that was in time.

        `ready` must be quick and have no side effects, because other threads call it too.
        """
        me = get_ident()
        lead = self._lead
        deadline = _FOREVER if timeout_s is None else time.monotonic() + timeout_s
        quick_results = 0
        try:
            while not ready():
                if self.failure is not None:
                    raise self._copy_of_failure()
                if lead.setdefault(0, me) == me:
                    if quick_results > _QUICK_RESULTS_BEFORE_NAP:
                        # Waking for each of many tiny results would cost more than the tasks do.
                        time.sleep(_NAP_S)
                    quick_results = quick_results + 1 if self._lead_once(ready, deadline) else 0
                else:
                    self._follow(ready, deadline)
                if timeout_s is not None and time.monotonic() >= deadline:
                    return bool(ready())
            return True
        finally:
            try:
                self._resign(me)
            except BaseException:  # Ctrl-C here would leave nobody reading the sockets.
                self._resign(me)
                raise

    def fail(self, error: RayError) -> None:
        """Ends every wait, now and later, with this error. Call it inside a step."""
        if self.failure is None:
            self.failure = error
            self._owner.close(error)
            self._loop.waker.wake()
            self._background_waker.wake()
            while self._followers:
                self._promote_follower()

    def close(self) -> None:
        """Closes the sockets of a reactor that has failed."""
        if self._background.is_alive() and self._background.ident != get_ident():
            self._background.join(1.0)
        with self._lock:
            self._endpoint.close()
            self._loop.close()

    def is_collector_enabled(self) -> bool:
        """Whether the program lets the garbage collector run. A step disables it for a moment."""
        if self.is_mid_step:
            return True
        with self._lock:
            return gc.isenabled()

    def abandon(self, error: RayError) -> None:
        """For a forked child, which must not keep its parent's connections open."""
        self.failure = error
        self._lock = threading.Lock()
        self._endpoint.abandon()
        self._loop.close()

    def _resign(self, me: int) -> None:
        """Stops leading, and sees to it that another thread reads the sockets."""
        lead = self._lead
        if lead.get(0) == me:
            del lead[0]
            self.activity += 1
        if not lead:
            if self._background_sleeps:
                self._background_waker.wake()
            if self._followers:
                self._promote_follower()

    def _copy_of_failure(self) -> RayError:
        """A copy, so that tracebacks do not pile up on one exception."""
        assert self.failure is not None
        return copy.copy(self.failure)

    def _finish_step(self, me: int) -> None:
        """Sends what the step wrote, and wakes the threads that it concerns."""
        if self._release_queue:
            self._owner.post_release_messages()
        if self._holds_outbox:
            self._holds_outbox = False
        elif self._outbox:
            self._endpoint.flush()
        if self._followers:
            for lock, ready in self._followers.copy().items():
                if ready():
                    self._wake(lock)
        leader = self._lead.get(0)
        if leader is not None and leader != me:
            timers = self._timers
            if self._leader_waits_for() or (timers and timers[0][0] < self._leader_wakes_at):
                self._loop.waker.wake()
        elif leader is None and self._background_sleeps and me != self._background.ident:
            self._background_waker.wake()

    def _dispatch(self, events: list[tuple[int, int]]) -> bool:
        """Handles events and timers that are due. Returns whether there is something to send."""
        self._unpolled = 0
        try:
            self._loop.dispatch(events)
        except Exception as error:  # A bug of ours: an error is better than a hang.
            self.fail(RaySystemError(f"The runtime failed: {error!r}", traceback.format_exc()))
        return bool(self._outbox)

    def _lead_once(self, ready: Condition, deadline: float) -> bool:
        """Polls once. Returns whether a message came at once, and needed no reply."""
        self._leader_waits_for = ready
        self._leader_wakes_at = _FOREVER
        try:
            if self._outbox:
                self.step(_never)  # An empty step sends it.
            if ready():
                return False
            timers = self._timers[:1]  # A copy, because no lock is held here.
            now = time.monotonic()
            wakes_at = timers[0][0] if timers and timers[0][0] < deadline else deadline
            self._leader_wakes_at = wakes_at
            wait_s = -1 if wakes_at == _FOREVER else min(max(0.0, wakes_at - now), _LONGEST_WAIT_S)
            try:
                # With several tasks under way, their workers have a better use for this core.
                events = self._busy_poller.poll() if wait_s and len(self._pending) <= 1 else None
                if not events:
                    events = self._loop.epoll.poll(wait_s, _EVENTS_PER_POLL)
            except (ValueError, OSError):
                if self.failure is None:
                    raise
                return False
            came_at_once = time.monotonic() - now < _NAP_S
            return not self.step(self._dispatch, events) and came_at_once
        finally:
            self._leader_waits_for = _never  # The condition would keep objects alive.

    def _follow(self, ready: Condition, deadline: float) -> None:
        lock = threading.Lock()
        lock.acquire()
        try:
            self._followers[lock] = ready
            if self._lead and not ready() and self.failure is None:
                lock.acquire(timeout=min(max(0.0, deadline - time.monotonic()), _LONGEST_WAIT_S))
        finally:
            self._followers.pop(lock, None)

    def _promote_follower(self) -> None:
        """Wakes one follower, so that it can become the leader."""
        if followers := list(self._followers):
            self._wake(followers[-1])

    def _wake(self, follower: threading.Lock) -> None:
        """It is released before it is removed, so that a Ctrl-C here cannot leave it asleep."""
        try:
            follower.release()
        except RuntimeError:  # Another thread has woken it.
            pass
        self._followers.pop(follower, None)

    def _run_background(self) -> None:
        waker_only = select.poll()
        waker_only.register(self._background_waker.fd, select.POLLIN)
        everything = select.poll()
        everything.register(self._background_waker.fd, select.POLLIN)
        everything.register(self._loop.epoll.fileno(), select.POLLIN)
        seen = -1
        ticks = 0
        try:
            while self.failure is None:
                if self.activity != seen:  # The program is reading the sockets itself.
                    seen = self.activity
                    ticks += 1  # Each takes the GIL from a busy program, so they get rarer.
                    slowdown = min(ticks // _TICKS_PER_SLOWDOWN + 1, _MOST_SLOWDOWN)
                    if waker_only.poll(self._tick_s * 1000 * slowdown):
                        self._background_waker.reset()
                    if not self._lead and (self._outbox or self._loop.idle_s() == 0):
                        self.step(self._dispatch, [])
                    continue
                ticks = 0
                self._background_sleeps = True
                if self._lead:
                    waker_only.poll()
                else:
                    self.step(self._poll_quietly)
                    idle_s = self._loop.idle_s()
                    everything.poll(None if idle_s < 0 else idle_s * 1000)
                self._background_sleeps = False
                self._background_waker.reset()
        except RayError:
            if self.failure is None:
                raise

    def _poll_quietly(self) -> None:
        """Like `poll`, but it does not count as activity of the program."""
        self._dispatch(self._loop.epoll.poll(0, _EVENTS_PER_POLL))
