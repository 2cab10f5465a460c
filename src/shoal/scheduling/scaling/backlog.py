"""Work that has no place yet, and how much of it one node would take.

Work that differs only in its amounts shares a lane, largest first. A node is filled lane by lane.
With many different shapes a lane is sampled, not scanned, so a node costs about what it takes.
"""

import operator
from collections.abc import Iterable
from typing import NamedTuple

from shoal.scheduling.fit import Fit, fit
from shoal.scheduling.labels import Selector
from shoal.scheduling.request import NodeView, Request
from shoal.scheduling.resources import CPU, GPU, UNIT, Ledger, Shape, amount_in
from shoal.scheduling.scaling.market import Market, Offer

FEW_SHAPES = 100
"""Up to this many, every shape is tried on every node."""

_SAMPLES = 8  # Of a lane.
_MISSES = 20  # On a node.


class Item:
    """Some copies of one request."""

    __slots__ = ("request", "shape", "count", "worth", "wants_gpus")

    def __init__(self, request: Request, count: int, market: Market) -> None:
        self.request = request
        self.shape = request.shape
        self.count = count
        self.worth = market.worth(request.shape)
        self.wants_gpus = bool(amount_in(request.shape, GPU))


class Share(NamedTuple):
    item: Item
    selector: Selector
    copies: int


class Filling(NamedTuple):
    shares: list[Share]
    free: Ledger  # What the node has left afterwards.

    @property
    def worth(self) -> float:
        return sum([item.worth * copies for item, _, copies in self.shares])


class _Lane:
    __slots__ = ("selector", "items", "least")

    def __init__(self, selector: Selector, items: list[Item]) -> None:
        self.selector = selector
        self.items = sorted(items, key=operator.attrgetter("worth"), reverse=True)
        least = tuple(map(min, zip(*[item.shape for item in items], strict=True)))
        self.least = Request(least, needs_cpu_node=items[0].request.needs_cpu_node)

    def may_use(self, node: NodeView) -> bool:
        return fit(self.least, node, self.selector).fit < Fit.TOO_LARGE


class Backlog:
    def __init__(self, items: Iterable[Item], rank: int, offers: list[Offer]) -> None:
        """Each item counts under its selector of that rank: 0 is the first choice."""
        alike: dict[tuple[object, ...], list[Item]] = {}
        for item in items:
            request = item.request
            if item.count and rank < len(request.selectors):
                traits = request.priority, request.selectors[rank], request.needs_cpu_node
                alike.setdefault((traits, *dict(item.shape)), []).append(item)
        lanes = [_Lane(same[0].request.selectors[rank], same) for same in alike.values()]
        self._offers = {lane: [o for o in offers if lane.may_use(o.blank)] for lane in lanes}
        self._lanes = sorted(lanes, key=self._urgency, reverse=True)  # Served from the end.
        self._lane_of = {item: lane for lane in lanes for item in lane.items}
        self._keys = sorted({constraint.key for lane in lanes for constraint in lane.selector})
        self._names = sorted({name for lane in lanes for name, _ in lane.least.shape} | {CPU})
        self._usable: dict[tuple[object, ...], list[_Lane]] = {}

    def __len__(self) -> int:
        return len(self._lane_of)

    def hardest(self) -> tuple[Item, Selector, list[Offer]]:
        """The next item to find a node for, and the types that may suit it."""
        while not self._lanes[-1].items:
            self._lanes.pop()
        lane = self._lanes[-1]
        return lane.items[0], lane.selector, self._offers[lane]

    def fill(self, node: NodeView) -> Filling:
        """Changes neither the node nor the backlog."""
        free, shares = node.room.free.copy(), []
        is_large = len(self._lane_of) > FEW_SHAPES
        misses_left = _MISSES if is_large else FEW_SHAPES
        for lane in self._lanes_for(node):
            items, index = lane.items, 0
            while index < len(items) and misses_left >= 0:
                item = items[index]
                if not free.lacks(item.shape):
                    copies = min(item.count, free.copies(item.shape)) if item.shape else item.count
                    take(free, item.shape, copies)
                    shares.append(Share(item, lane.selector, copies))
                    index += 1
                    continue
                misses_left -= 1
                if free.lacks(lane.least.shape):
                    break
                index += 1 + is_large * len(items) // _SAMPLES
            if misses_left < 0:
                break
        return Filling(shares, free)

    def remove(self, filling: Filling, times: int = 1) -> None:
        for item, _, copies in filling.shares:
            item.count -= copies * times
            if not item.count:
                self.give_up(item)

    def give_up(self, item: Item) -> None:
        lane = self._lane_of.pop(item)
        lane.items.remove(item)
        for lanes in self._usable.values() if not lane.items else ():
            if lane in lanes:
                lanes.remove(lane)

    def _urgency(self, lane: _Lane) -> tuple[float, ...]:
        first = lane.items[0]
        return -first.request.priority, len(self._offers[lane]), -first.worth

    def _lanes_for(self, node: NodeView) -> list[_Lane]:
        total = node.room.total.amounts
        likeness = *map(node.labels.get, self._keys), *(total.get(n, 0) for n in self._names)
        if likeness not in self._usable:
            lanes = reversed(self._lanes)
            self._usable[likeness] = [lane for lane in lanes if lane.items and lane.may_use(node)]
        return self._usable[likeness]


def take(free: Ledger, shape: Shape, copies: int) -> None:
    gpus = amount_in(shape, GPU)
    if 0 < gpus < UNIT:
        for _ in range(copies):
            free.take(shape, free.devices_for(shape))
    elif copies:
        if copies > 1:
            shape = tuple([(name, amount * copies) for name, amount in shape])
        free.take(shape, free.devices_for(shape) if gpus else ())
