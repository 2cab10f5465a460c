"""The nodes that a plan may still launch, and what it counts as their price."""

from collections import Counter
from collections.abc import Iterable
from copy import copy

from msgspec.structs import replace

from shoal.scheduling.request import NodeView, Room
from shoal.scheduling.resources import Ledger, Shape
from shoal.scheduling.scaling.model import NodeType, Supply

# A price puts cost first, then the number of nodes, then their size.
_COST_WEIGHT = 1e6
_SIZE_WEIGHT = 1e-3
_SEARCH_STEPS = 8_000


class Offer:
    __slots__ = ("name", "has_gpus", "blank", "price")

    def __init__(self, kind: NodeType, price: float) -> None:
        self.name = kind.name
        self.has_gpus = kind.has_gpus
        self.blank = kind.view()
        self.price = price

    def node(self, free: Ledger) -> NodeView:
        total = self.blank.room.total
        return replace(self.blank, room=Room(total, free, total))


class Effort:
    """What a whole plan may spend on looking for something better than the greedy answer."""

    def __init__(self) -> None:
        self.steps_left = _SEARCH_STEPS


class Market:
    def __init__(self, supply: Supply, by_cost: bool = True) -> None:
        prices = _prices([kind for kind in supply.types if kind.max_workers], by_cost)
        offers = [Offer(kind, prices[kind.name]) for kind in supply.types if kind.max_workers]
        self.offers = sorted(offers, key=lambda offer: offer.price)
        self.effort = Effort()
        self.total_left = supply.max_workers - sum(supply.workers.values())
        self._left = {
            kind.name: kind.max_workers - supply.workers.get(kind.name, 0)
            for kind in supply.types
            if kind.name not in supply.failing
        }
        self._unit_prices: dict[str, float] = {}
        for offer in self.offers:
            for name, amount in offer.blank.room.total.amounts.items():
                if amount and offer.price / amount < self._unit_prices.get(name, float("inf")):
                    self._unit_prices[name] = offer.price / amount

    def copy(self) -> "Market":
        twin = copy(self)
        twin._left = dict(self._left)
        return twin

    def left(self, offer: Offer) -> int:
        return max(0, min(self._left.get(offer.name, 0), self.total_left))

    def buy(self, offer: Offer, count: int = 1) -> None:
        self._left[offer.name] -= count
        self.total_left -= count

    def worth(self, shape: Shape) -> float:
        """A measure of size across resources: each at the lowest price that any type asks."""
        return sum([amount * self._unit_prices.get(name, 0) for name, amount in shape]) or 1e-9

    def least_price(self, shapes: Iterable[tuple[Shape, int]]) -> float:
        """No set of nodes that holds so many of each shape costs less."""
        total: Counter[str] = Counter()
        for shape, count in shapes:
            for name, amount in shape:
                total[name] += amount * count
        return max([self.offers[0].price, *(self.worth((item,)) for item in total.items())])

    def price_of(self, launch: Counter[str]) -> float:
        return sum(offer.price * launch[offer.name] for offer in self.offers)


def _prices(types: list[NodeType], by_cost: bool) -> dict[str, float]:
    """A type without a cost counts as the dearest."""
    dearest = max((kind.cost or 0 for kind in types), default=0) if by_cost else 0
    largest: Counter[str] = Counter()
    for kind in types:
        largest |= Counter(kind.resources)
    prices = {}
    for kind in types:
        size = sum(kind.resources.get(name, 0) / most for name, most in largest.items())
        cost = 1 if kind.cost is None or not dearest else kind.cost / dearest
        prices[kind.name] = (
            bool(dearest) * cost * _COST_WEIGHT + 1 + _SIZE_WEIGHT * size / (len(largest) or 1)
        )
    return prices
