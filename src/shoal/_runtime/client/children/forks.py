"""Keeps objects and actors alive for a forked child, until it has borrowed them or has ended.

The child inherits one end of a pipe, and need do nothing: the parent lets go when that end is
closed, by the child, by its `exec` or by its death.

Nobody can tell whether a child will use the handles that it only inherited. Most never do, so when
other work is stuck for want of resources, those handles stop keeping their actors alive.
"""

import contextlib
import gc
import os
import sys
import threading
from functools import partial
from typing import NamedTuple

from shoal._core.owner.records import ObjectRecord, published_records
from shoal._runtime.client.children.holders import living_holders, renew_marker
from shoal._runtime.client.holders import ActorTarget
from shoal._runtime.client.shell import OwnerShell
from shoal._support.referents import reachable_from
from shoal.exceptions import RayError

_ARGUMENT_DEPTH = 10  # From a `Process` to a handle in a list in the dataset that it was given.
_TIME_TO_JOIN_S = 3.0
_CHECK_INTERVAL_S = 1.0


class _Kept(NamedTuple):
    """What is kept for one child."""

    since: float
    records: list[ObjectRecord]
    inherited_actors: list[ObjectRecord]


class ForkedChildren:
    """The parent's side of a fork."""

    def __init__(self, shell: OwnerShell) -> None:
        self._shell = shell
        self._kept: dict[int, _Kept] = {}  # By the parent's end of the pipe.
        self._childs_ends: dict[int, int] = {}  # By the thread that is forking.
        self._was_collector_enabled = False
        # Each of its own records refers to the origin, so a higher count says that there are some.
        self._uses_without_records = sys.getrefcount(shell.references.origin)
        renew_marker()

    def before_fork(self) -> None:
        shell = self._shell
        self._was_collector_enabled = shell.reactor.is_collector_enabled()
        if shell.reactor.failure is not None or shell.reactor.is_mid_step:
            return
        has_own = sys.getrefcount(shell.references.origin) > self._uses_without_records
        if not has_own and published_records.is_empty():  # Borrowed records are all published.
            return
        holders = [
            (holder, record)
            for holder, record in living_holders()
            if record.origin.references is shell.references
        ]
        if not holders:
            return
        has_handles = any(isinstance(holder, ActorTarget) for holder, _ in holders)
        given = _given_to_child() if has_handles else set()
        kept = _Kept(shell.loop.clock.now(), [], [])
        for holder, record in holders:
            record.publish()
            is_inherited_actor = isinstance(holder, ActorTarget) and id(holder) not in given
            (kept.inherited_actors if is_inherited_actor else kept.records).append(record)
        own_end, self._childs_ends[threading.get_ident()] = os.pipe()
        try:
            shell.reactor.step(self._keep, own_end, kept)
        except RayError:
            os.close(own_end)

    def after_fork_in_parent(self) -> None:
        if (childs_end := self._childs_ends.pop(threading.get_ident(), None)) is not None:
            os.close(childs_end)

    def after_fork_in_child(self) -> int | None:
        """Returns the descriptor that the child must keep open until it has borrowed."""
        if self._was_collector_enabled:  # Another thread may have been in a step.
            gc.enable()
        childs_end = self._childs_ends.pop(threading.get_ident(), None)
        for descriptor in *self._childs_ends.values(), *self._kept:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        return childs_end

    def close(self) -> None:
        while self._kept:
            os.close(self._kept.popitem()[0])

    def _keep(self, own_end: int, kept: _Kept) -> None:
        os.set_blocking(own_end, False)
        self._kept[own_end] = kept
        self._shell.loop.watch(own_end, partial(self._release, own_end))
        self._release_actors_if_wanted(kept)

    def _release_actors_if_wanted(self, kept: _Kept) -> None:
        if self._shell.owner.work_stuck_at > kept.since + _TIME_TO_JOIN_S:
            kept.inherited_actors.clear()
        elif kept.inherited_actors:
            self._shell.loop.clock.after(_CHECK_INTERVAL_S, self._release_actors_if_wanted, kept)

    def _release(self, own_end: int, _: int) -> None:
        with contextlib.suppress(BlockingIOError):  # The event was about an earlier descriptor.
            os.read(own_end, 1)
            self._shell.loop.unwatch(own_end)
            kept = self._kept.pop(own_end)
            kept.records.clear()  # A timer may hold these lists a little longer.
            kept.inherited_actors.clear()
            os.close(own_end)


def _given_to_child() -> set[int]:
    """The ids of the objects that the `Process` which is being started leads to, if any is."""
    frame = sys._getframe()
    while frame.f_globals.get("__name__") != "multiprocessing.popen_fork":
        if frame.f_back is None:
            return set()
        frame = frame.f_back
    return set(map(id, reachable_from(frame.f_locals.get("process_obj"), _ARGUMENT_DEPTH)))
