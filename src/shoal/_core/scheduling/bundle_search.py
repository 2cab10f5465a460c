"""The two algorithms that assign bundles to nodes. Both know a node only by its index.

`BundleSearch` goes depth first, hardest bundle first. Its first descent is the greedy answer. After
that it may undo `SEARCH_STEPS` choices, and within that bound it finds a fit if there is one.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal._core.scheduling.resources import (
    GPU,
    GPU_MEMORY,
    UNIT,
    Devices,
    ResourceSet,
    Shape,
    amount_in,
)

SEARCH_STEPS = 20_000
_FULL_SEARCH_NODES = 10  # A step looks at every node, so more nodes get fewer steps.

Options = list[list[int]]
"""For each bundle, the nodes that it may use, in order of preference."""


class BundleChoice(NamedTuple):
    """The node and the GPUs that are chosen for one bundle."""

    node: int
    devices: Devices


def match_to_distinct_nodes(options: Options) -> list[int] | None:
    """A different node for each bundle, found by augmenting paths. None if there is no such way."""
    bundle_on: dict[int, int] = {}
    node_of: dict[int, int] = {}
    for new_bundle in range(len(options)):
        reached_from: dict[int, int] = {}
        vacant = _find_vacant_node(new_bundle, options, bundle_on, reached_from)
        if vacant is None:
            return None
        # Each bundle on the path moves up one, which leaves its old node to the one before it.
        while vacant is not None:
            bundle = reached_from[vacant]
            vacated = node_of.get(bundle)
            bundle_on[vacant] = bundle
            node_of[bundle] = vacant
            vacant = vacated
    return [node_of[bundle] for bundle in range(len(options))]


def _find_vacant_node(
    start: int, options: Options, bundle_on: dict[int, int], reached_from: dict[int, int]
) -> int | None:
    """Searches breadth first, and notes in `reached_from` which bundle led to each node."""
    frontier = deque([start])
    while frontier:
        bundle = frontier.popleft()
        for node in options[bundle]:
            if node not in reached_from:
                reached_from[node] = bundle
                if node not in bundle_on:
                    return node
                frontier.append(bundle_on[node])
    return None


class BundleSearch:
    """A backtracking search. All its runs share one budget of steps."""

    def __init__(self, shapes: Sequence[Shape], free: Sequence[ResourceSet]) -> None:
        self._shapes = shapes
        self._free = free
        self._steps_left: float = SEARCH_STEPS

    @property
    def has_given_up(self) -> bool:
        return self._steps_left < 0

    def run(self, options: Options, *, spreads: bool) -> list[BundleChoice] | None:
        """A choice for each bundle, or None. To spread is to try the least used nodes first."""
        nodes = _Nodes(self._free, options, self._shapes)
        order = self._hardest_first(options, nodes.supply())
        if order is None:
            return None

        def choices_at(depth: int) -> Iterator[BundleChoice]:
            bundle = order[depth]
            return nodes.choices_for(self._shapes[bundle], options[bundle], spreads)

        chosen: list[BundleChoice] = []  # For the first bundles of `order`.
        untried = [choices_at(0)]  # For each of those, and for the next.
        dead_ends: set[object] = set()
        while True:
            choice = next(untried[-1], None)
            if choice is not None:
                nodes.put(self._shapes[order[len(chosen)]], choice)
                chosen.append(choice)
                if len(chosen) == len(order):
                    return [choice for _, choice in sorted(zip(order, chosen, strict=True))]
                if dead_ends and (len(chosen), nodes.state()) in dead_ends:
                    untried.append(iter(()))
                else:
                    untried.append(choices_at(len(chosen)))
                continue
            self._steps_left -= max(1, len(nodes.free) / _FULL_SEARCH_NODES)
            if not chosen or self.has_given_up:
                return None
            dead_ends.add((len(chosen), nodes.state()))
            untried.pop()
            undone = chosen.pop()
            nodes.remove(self._shapes[order[len(chosen)]], undone)

    def _hardest_first(self, options: Options, supply: Counter[str]) -> list[int] | None:
        """The order in which to place the bundles, or None if they need more than there is."""
        demand: Counter[str] = Counter()
        for shape in self._shapes:
            demand.update(dict(shape))
        if any(amount > supply[name] for name, amount in demand.items()):
            return None

        def ease(bundle: int) -> tuple[int, float]:
            shares = (amount / supply[name] for name, amount in self._shapes[bundle])
            return len(options[bundle]), -max(shares, default=0)

        return sorted(range(len(self._shapes)), key=ease)


class _Nodes:
    """A working copy of the nodes' free resources, for one run of the search.

    Nodes that the same bundles may use, and that have the same amounts left, are interchangeable.
    They have the same signature, and only one of them is tried.
    """

    def __init__(
        self, free: Sequence[ResourceSet], options: Options, shapes: Sequence[Shape]
    ) -> None:
        distinct_options = list({id(nodes): nodes for nodes in options}.values())
        self.free = {node: free[node].copy() for nodes in distinct_options for node in nodes}
        option_sets = [set(nodes) for nodes in distinct_options]
        self._usable_by = {node: tuple(node in each for each in option_sets) for node in self.free}
        self._names = sorted({name for shape in shapes for name, _ in shape})
        self._bundle_counts: Counter[int] = Counter()
        self._first_signatures = {node: self._signature(node) for node in self.free}

    def supply(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for free in self.free.values():
            total.update({name: max(0, amount) for name, amount in free.amounts.items()})
        return total

    def put(self, shape: Shape, choice: BundleChoice) -> None:
        self.free[choice.node].take(shape, choice.devices)
        self._bundle_counts[choice.node] += 1

    def remove(self, shape: Shape, choice: BundleChoice) -> None:
        self.free[choice.node].give(shape, choice.devices)
        self._bundle_counts[choice.node] -= 1

    def choices_for(self, shape: Shape, nodes: list[int], spreads: bool) -> Iterator[BundleChoice]:
        tried = set()
        for node in sorted(nodes, key=self._bundle_counts.__getitem__, reverse=not spreads):
            free = self.free[node]
            if free.lacks(shape):
                continue
            signature = self._signature(node)
            if signature not in tried:
                tried.add(signature)
                for devices in _device_choices(free, shape):
                    yield BundleChoice(node, devices)

    def state(self) -> frozenset[object]:
        """Equal for partial placements that differ only by interchangeable nodes."""
        used = Counter(
            self._signature(node) + self._first_signatures[node]
            for node, count in self._bundle_counts.items()
            if count
        )
        return frozenset(used.items())

    def _signature(self, node: int) -> tuple[object, ...]:
        free = self.free[node]
        amounts = [free.amounts.get(name, 0) for name in self._names]
        return self._usable_by[node], *amounts, *sorted(_device_states(free))


def _device_choices(free: ResourceSet, shape: Shape) -> list[Devices]:
    """Part of a GPU may go on any device, and the fullest is tried first.

    Whole GPUs are all alike, except that other bundles may need the memory of the larger ones.
    """
    share = amount_in(shape, GPU)
    if not share:
        return [()]
    states = _device_states(free)
    if share >= UNIT:
        whole = [device for device, left in enumerate(free.gpus) if left == UNIT]
        smallest = sorted(whole, key=states.__getitem__)[: share // UNIT]
        return list(dict.fromkeys([free.devices_for(shape), tuple(sorted(smallest))]))
    memory = amount_in(shape, GPU_MEMORY)
    roomy = [state for state in sorted(set(states)) if state[1] >= share and state[0] >= memory]
    if not memory:
        roomy.sort(key=lambda state: state[1])
    return [(states.index(state),) for state in roomy]


def _device_states(free: ResourceSet) -> list[tuple[int, int]]:
    """The free memory, as far as it is known, and the free share of each GPU."""
    return list(zip(free.gpu_memory or [0] * len(free.gpus), free.gpus, strict=True))
