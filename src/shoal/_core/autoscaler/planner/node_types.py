"""The node types that a plan may launch: the price of each, and how many more are allowed."""

import copy
import math
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from shoal._core.autoscaler.planner.model import Supply
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import ResourceSet, Shape

# A price is one number that ranks plans by cost, then by the number of nodes, then by their size,
# and last by their types' priority.
_COST_WEIGHT = 1e6
_SIZE_WEIGHT = 1e-3
_PRIORITY_WEIGHT = 1e-8

_SEARCH_STEPS = 8_000
_SMALLEST_SIZE = 1e-9  # Sizes are divided by, so none may be zero.


class PricedType:
    """A node type, with its price and a view of one of its nodes when empty."""

    __slots__ = ("name", "has_gpus", "empty_node", "price")

    def __init__(self, node_type: NodeType, price: float) -> None:
        self.name = node_type.name
        self.has_gpus = node_type.has_gpus
        self.empty_node = node_type.view()
        self.price = price

    def node_with(self, free: ResourceSet) -> NodeView:
        """A node of this type that has only `free` left."""
        total = self.empty_node.resource_pool.total
        return replace(self.empty_node, resource_pool=ResourcePool(total, free, total))


class SearchBudget:
    """The steps that a whole plan may spend on improving its greedy answer."""

    def __init__(self) -> None:
        self.steps_left = _SEARCH_STEPS


class NodeTypes:
    """The types that may be launched, cheapest first, and what `max_workers` leaves of each."""

    def __init__(self, supply: Supply, by_cost: bool = True) -> None:
        """Without `by_cost`, the types' costs are ignored, so that the fewest nodes win."""
        allowed = [node_type for node_type in supply.types if node_type.max_workers]
        prices = _prices(allowed, by_cost)
        self.all = [PricedType(node_type, prices[node_type.name]) for node_type in allowed]
        self.all.sort(key=lambda node_type: node_type.price)
        self.budget = SearchBudget()
        self.total_left = supply.max_workers - sum(supply.workers.values())
        self._left = {
            node_type.name: node_type.max_workers - supply.workers.get(node_type.name, 0)
            for node_type in supply.types
            if node_type.name not in supply.failing
        }
        self._unit_prices = _lowest_unit_prices(self.all)

    def copy(self) -> "NodeTypes":
        """A copy with its own counts. It shares the search budget."""
        duplicate = copy.copy(self)
        duplicate._left = dict(self._left)
        return duplicate

    def left(self, node_type: PricedType) -> int:
        """How many more nodes of the type may be launched."""
        return max(0, min(self._left.get(node_type.name, 0), self.total_left))

    def take(self, node_type: PricedType, count: int = 1) -> None:
        self._left[node_type.name] -= count
        self.total_left -= count

    def give_back(self, node_type: PricedType) -> None:
        self.take(node_type, -1)

    def size_of(self, shape: Shape) -> float:
        """One measure across resources: each is valued at the lowest price of any type."""
        size = sum([amount * self._unit_prices.get(name, 0) for name, amount in shape])
        return size or _SMALLEST_SIZE

    def least_price(self, shapes: Iterable[tuple[Shape, int]]) -> float:
        """A lower bound on the price of any nodes that hold so many copies of each shape."""
        total: Counter[str] = Counter()
        for shape, count in shapes:
            for name, amount in shape:
                total[name] += amount * count
        by_resource = [self.size_of((resource,)) for resource in total.items()]
        return max([self.all[0].price, *by_resource])

    def price_of(self, launch: Counter[str]) -> float:
        return sum(node_type.price * launch[node_type.name] for node_type in self.all)


def _prices(types: list[NodeType], by_cost: bool) -> dict[str, float]:
    """A type without a cost counts as the most expensive."""
    highest_cost = max((node_type.cost or 0 for node_type in types), default=0)
    largest: Counter[str] = Counter()
    for node_type in types:
        largest |= Counter(node_type.resources)
    priorities = sorted({node_type.priority for node_type in types}, reverse=True)
    prices = {}
    for node_type in types:
        if not (by_cost and highest_cost):
            cost = 0.0
        elif node_type.cost is None:
            cost = 1.0
        else:
            cost = node_type.cost / highest_cost
        size = sum(node_type.resources.get(name, 0) / most for name, most in largest.items())
        prices[node_type.name] = cost * _COST_WEIGHT + 1 + _SIZE_WEIGHT * size / (len(largest) or 1)
        prices[node_type.name] += _PRIORITY_WEIGHT * priorities.index(node_type.priority)
    return prices


def _lowest_unit_prices(types: list[PricedType]) -> dict[str, float]:
    lowest: dict[str, float] = {}
    for node_type in types:
        for name, amount in node_type.empty_node.resource_pool.total.amounts.items():
            if amount:
                lowest[name] = min(node_type.price / amount, lowest.get(name, math.inf))
    return lowest
