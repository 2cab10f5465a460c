"""Works out from time limits when waiting work will start.

The estimate supposes that all work runs until its limit, and that nothing more urgent arrives.
Work without a limit might never end, so whatever must wait for that has no estimate.
"""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.node_view import Ending, NodeView
from shoal._core.scheduling.placement import candidates_for
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import ResourceSet, Shape, amount_in

_NEGLIGIBLE_S = 0.1
_MOST_STEPS = 20_000  # Runs ahead times nodes. Beyond that, an estimate would take too long.


class WaitingRuns(NamedTuple):
    """Some equal runs that wait. Each needs the request's resources on `nodes` nodes at once."""

    request: Request
    runs: int = 1
    nodes: int = 1


def time_of_room(shapes: list[Shape], free: ResourceSet, endings: Iterable[Ending]) -> float | None:
    """By when one node has room for all the shapes, if nothing else starts.

    It is None if that is unknown, and 0 if there is room already.
    """
    free = free.copy()
    if free.holds_all(shapes):
        return 0.0
    timed = [(each.ends_by, each.held, each.devices) for each in endings if each.ends_by]
    for ends_by, held, devices in sorted(timed):
        free.give(held, devices)
        if free.holds_all(shapes):
            return ends_by
    return None


def keep_earlier(promised: float | None, found: float | None, now: float) -> float | None:
    """The time by which a reservation will be met, given what was found before and just now.

    It must not slip because of the backfilled work that it has let in.
    """
    if promised is None or found is None:
        return found
    if abs(found - promised) < _NEGLIGIBLE_S or now < promised < found:
        return promised
    return found


def estimate_start(
    wanted: WaitingRuns, ahead: Sequence[WaitingRuns], views: Iterable[NodeView], now: float
) -> float | None:
    """The Unix time at which the first of the wanted runs starts, or None if that is unknown.

    `ahead` has the work that goes first, in order. Quotas are not looked at.
    """
    nodes = list(views)
    suitable = _suitable(wanted.request, nodes)
    rivals = [each for each in ahead if _competes(each, wanted.request, suitable, nodes)]
    if sum(each.runs for each in rivals) * len(nodes) > _MOST_STEPS:
        return None
    plan = _Plan(nodes, now)
    if all(plan.start(each) for each in [*rivals, wanted._replace(runs=1)]):
        return plan.time
    return None


def _suitable(request: Request, nodes: list[NodeView]) -> list[NodeView]:
    candidates = candidates_for(request, {node.node_id: node for node in nodes})
    return [node for node in candidates if can_ever_run(request, node)]


def _competes(
    other: WaitingRuns, request: Request, suitable: list[NodeView], nodes: list[NodeView]
) -> bool:
    return (
        any(amount_in(other.request.shape, name) for name, _ in request.shape)
        and any(can_ever_run(other.request, node) for node in suitable)
        and sum(can_ever_run(other.request, node) for node in nodes) >= other.nodes
    )


class _Plan:
    """The cluster's free resources as time passes, and as waiting runs start one after another."""

    def __init__(self, nodes: list[NodeView], now: float) -> None:
        self.time = now
        self._nodes = nodes
        self._free = {node.node_id: node.resource_pool.free.copy() for node in nodes}
        self._ends: list[tuple[float, int, ResourceSet, Ending]] = []  # A heap.
        self._order = itertools.count()
        for node in nodes:
            for ending in node.endings:
                self._expect(ending, self._free[node.node_id])

    def start(self, waiting: WaitingRuns) -> bool:
        """Lets time pass until all have started. Returns False if the known ends are not enough."""
        shape, limit_s = waiting.request.shape, waiting.request.time_limit_s
        suitable = [self._free[node.node_id] for node in _suitable(waiting.request, self._nodes)]
        for _ in range(waiting.runs):
            while len(with_room := [f for f in suitable if not f.lacks(shape)]) < waiting.nodes:
                if not self._ends:
                    return False
                self._end_next()
            for free in with_room[: waiting.nodes]:
                devices = free.devices_for(shape)
                free.take(shape, devices)
                ends_by = None if limit_s is None else self.time + limit_s
                self._expect(Ending(shape, devices, ends_by), free)
        return True

    def _expect(self, ending: Ending, free: ResourceSet) -> None:
        if ending.ends_by is not None:
            heapq.heappush(self._ends, (ending.ends_by, next(self._order), free, ending))

    def _end_next(self) -> None:
        ends_by, _, free, ending = heapq.heappop(self._ends)
        free.give(ending.held, ending.devices)
        self.time = max(self.time, ends_by)
