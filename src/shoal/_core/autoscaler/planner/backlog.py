"""The work that a plan has yet to place, and how much of it one node would take.

Requests that differ only in their amounts are kept in one bucket, largest first. A node is filled
bucket by bucket. When there are many different shapes, a bucket is sampled rather than scanned, so
the time to fill a node depends on what the node takes and not on the length of the backlog.
"""

import operator
from collections.abc import Iterable
from typing import NamedTuple

from shoal._core.autoscaler.planner.node_types import NodeTypes, PricedType
from shoal._core.scheduling.fit import Fit, fit
from shoal._core.scheduling.labels import Selector
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import CPU, GPU, UNIT, ResourceSet, Shape, amount_in

FEW_SHAPES = 100
"""Up to this many shapes, every one is tried on every node."""

_SAMPLES_PER_BUCKET = 8
_MISSES_PER_NODE = 20


class Unplaced:
    """The copies of one request that the plan has not placed yet."""

    __slots__ = ("request", "shape", "count", "size", "wants_gpus")

    def __init__(self, request: Request, count: int, node_types: NodeTypes) -> None:
        self.request = request
        self.shape = request.shape
        self.count = count
        self.size = node_types.size_of(request.shape)
        self.wants_gpus = bool(amount_in(request.shape, GPU))


class PlacedCopies(NamedTuple):
    """Copies of one request that go to one node, and the selector under which they do."""

    work: Unplaced
    selector: Selector
    copies: int


class NodePacking(NamedTuple):
    """What a plan puts on one node, and what the node has free afterwards."""

    placed: list[PlacedCopies]
    free: ResourceSet

    @property
    def size(self) -> float:
        return sum([work.size * copies for work, _, copies in self.placed])


class _Bucket:
    """Requests with the same priority, selector and kinds of resource, largest first."""

    __slots__ = ("selector", "requests", "smallest")

    def __init__(self, selector: Selector, requests: list[Unplaced]) -> None:
        self.selector = selector
        self.requests = sorted(requests, key=operator.attrgetter("size"), reverse=True)
        by_resource = zip(*[work.shape for work in requests], strict=True)
        least_of_each = tuple(min(amounts) for amounts in by_resource)
        self.smallest = Request(least_of_each, needs_cpu_node=requests[0].request.needs_cpu_node)

    def may_use(self, node: NodeView) -> bool:
        return fit(self.smallest, node, self.selector).fit < Fit.TOO_LARGE


class Backlog:
    """Unplaced work, arranged so that nodes can be filled from it quickly."""

    def __init__(self, requests: Iterable[Unplaced], rank: int, types: list[PricedType]) -> None:
        """Each request is taken with its selector of this rank: 0 is its first choice."""
        buckets = _into_buckets(requests, rank)
        self._types_for = {
            bucket: [each for each in types if bucket.may_use(each.empty_node)]
            for bucket in buckets
        }
        self._buckets = sorted(buckets, key=self._order, reverse=True)  # The last is served first.
        self._bucket_of = {work: bucket for bucket in buckets for work in bucket.requests}
        # Nodes that agree on these labels and resources can take the same buckets.
        self._label_keys = sorted({each.key for bucket in buckets for each in bucket.selector})
        resources = {name for bucket in buckets for name, _ in bucket.smallest.shape}
        self._resources = sorted(resources | {CPU})
        self._usable_buckets: dict[tuple[object, ...], list[_Bucket]] = {}

    def __len__(self) -> int:
        return len(self._bucket_of)

    def hardest(self) -> tuple[Unplaced, Selector, list[PricedType]]:
        """The next request to find a node for, its selector, and the types that may suit it."""
        while not self._buckets[-1].requests:
            self._buckets.pop()
        bucket = self._buckets[-1]
        return bucket.requests[0], bucket.selector, self._types_for[bucket]

    def fill(self, node: NodeView) -> NodePacking:
        """What the node would take. This changes neither the node nor the backlog."""
        free = node.resource_pool.free.copy()
        placed = []
        is_sampling = len(self._bucket_of) > FEW_SHAPES
        misses_left = _MISSES_PER_NODE if is_sampling else FEW_SHAPES
        for bucket in self._buckets_for(node):
            requests = bucket.requests
            index = 0
            while index < len(requests) and misses_left >= 0:
                work = requests[index]
                if not free.lacks(work.shape):
                    copies = min(work.count, free.copies(work.shape)) if work.shape else work.count
                    take_copies(free, work.shape, copies)
                    placed.append(PlacedCopies(work, bucket.selector, copies))
                else:
                    misses_left -= 1
                    if free.lacks(bucket.smallest.shape):
                        break
                    if is_sampling:
                        index += len(requests) // _SAMPLES_PER_BUCKET
                index += 1
            if misses_left < 0:
                break
        return NodePacking(placed, free)

    def remove(self, packing: NodePacking, times: int = 1) -> None:
        """Counts the work of a packing as placed, on each of `times` equal nodes."""
        for work, _, copies in packing.placed:
            work.count -= copies * times
            if not work.count:
                self.drop(work)

    def drop(self, work: Unplaced) -> None:
        bucket = self._bucket_of.pop(work)
        bucket.requests.remove(work)
        if not bucket.requests:
            for buckets in self._usable_buckets.values():
                if bucket in buckets:
                    buckets.remove(bucket)

    def _order(self, bucket: _Bucket) -> tuple[float, ...]:
        """The highest priority first, then the fewest suitable types, then the largest."""
        largest = bucket.requests[0]
        return -largest.request.priority, len(self._types_for[bucket]), -largest.size

    def _buckets_for(self, node: NodeView) -> list[_Bucket]:
        labels = [node.labels.get(key) for key in self._label_keys]
        amounts = [node.resource_pool.total.amounts.get(name, 0) for name in self._resources]
        key = (*labels, *amounts, node.resource_pool.total.gpu_sizes)
        if key not in self._usable_buckets:
            self._usable_buckets[key] = [
                bucket
                for bucket in reversed(self._buckets)
                if bucket.requests and bucket.may_use(node)
            ]
        return self._usable_buckets[key]


def _into_buckets(requests: Iterable[Unplaced], rank: int) -> list[_Bucket]:
    similar: dict[tuple[object, ...], list[Unplaced]] = {}
    for work in requests:
        request = work.request
        if work.count and rank < len(request.selectors):
            resources = tuple(name for name, _ in work.shape)
            key = (request.priority, request.selectors[rank], request.needs_cpu_node, resources)
            similar.setdefault(key, []).append(work)
    return [_Bucket(each[0].request.selectors[rank], each) for each in similar.values()]


def take_copies(free: ResourceSet, shape: Shape, copies: int) -> None:
    gpus = amount_in(shape, GPU)
    if 0 < gpus < UNIT:  # Each fraction of a GPU must find a device of its own.
        for _ in range(copies):
            free.take(shape, free.devices_for(shape))
    elif copies:
        if copies > 1:
            shape = tuple([(name, amount * copies) for name, amount in shape])
        free.take(shape, free.devices_for(shape) if gpus else ())
