"""The part of an agent's queue that belongs to one job, arranged so that it can be skipped.

Entries with equal requests share a bucket, and buckets with the same bottleneck form a group. Each
group is kept sorted, so that a pass can look at its first buckets and rule out the rest together.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from operator import attrgetter

from shoal._core.agent.scheduler.bottlenecks import Bottleneck, QuotaBottleneck
from shoal._core.agent.scheduler.queued_request import EntryKey, QueuedRequest
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import Shape

GroupKey = Bottleneck | QuotaBottleneck | None  # None for buckets whose bottleneck is not known.

rank_of = attrgetter("rank")


class Bucket:
    """One job's entries for one request, first in line first."""

    __slots__ = ("request", "entries", "rank", "bottleneck", "last_pass")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.entries: OrderedDict[EntryKey, QueuedRequest] = OrderedDict()
        self.rank = (0, 0, 0)  # Lower goes first.
        self.bottleneck: GroupKey = None
        self.last_pass = 0  # The number of the last pass that looked at it.

    @property
    def first_entry(self) -> QueuedRequest:
        return next(iter(self.entries.values()))


class BucketGroup:
    """The buckets that have the same bottleneck, sorted by rank."""

    __slots__ = ("least", "buckets")

    def __init__(self, least: Shape) -> None:
        self.least = least  # No bucket asks for less of anything.
        self.buckets: list[Bucket] = []

    def index_after(self, rank: tuple[int, int, int]) -> int:
        return bisect_right(self.buckets, rank, key=rank_of)

    def recompute_least(self) -> None:
        """Tightens the bound, which is not kept up to date when buckets leave."""
        self.least = self.buckets[0].request.shape
        for shape in {bucket.request.shape for bucket in self.buckets}:
            self.least = _common_minimum(self.least, shape)


class JobRequests:
    """The buckets and groups of one job."""

    def __init__(self) -> None:
        self.buckets: dict[Request, Bucket] = {}
        self.groups: dict[GroupKey, BucketGroup] = {}

    def add(self, entry: QueuedRequest) -> None:
        bucket = self.buckets.get(entry.request)
        if bucket is None:
            bucket = self.buckets[entry.request] = Bucket(entry.request)
        else:
            self._leave_group(bucket)
        bucket.entries[entry.key] = entry
        bucket.bottleneck = None  # The next pass must look at a new entry.
        self._join_group(bucket)

    def remove(self, entry: QueuedRequest) -> None:
        bucket = self.buckets[entry.request]
        self._leave_group(bucket)
        del bucket.entries[entry.key]
        if bucket.entries:
            self._join_group(bucket)
        else:
            del self.buckets[bucket.request]

    def send_to_back(self, entry: QueuedRequest) -> None:
        bucket = self.buckets[entry.request]
        self._leave_group(bucket)
        bucket.entries.move_to_end(entry.key)
        self._join_group(bucket)

    def set_bottleneck(self, bucket: Bucket, bottleneck: GroupKey) -> None:
        if bucket.bottleneck != bottleneck:
            self._leave_group(bucket)
            bucket.bottleneck = bottleneck
            self._join_group(bucket)

    def _join_group(self, bucket: Bucket) -> None:
        request = bucket.request
        bucket.rank = (-request.priority, -request.depth, bucket.first_entry.arrival)
        group = self.groups.get(bucket.bottleneck)
        if group is None:
            group = self.groups[bucket.bottleneck] = BucketGroup(request.shape)
        elif bucket.bottleneck is not None:
            group.least = _common_minimum(group.least, request.shape)
        insort(group.buckets, bucket, key=rank_of)

    def _leave_group(self, bucket: Bucket) -> None:
        buckets = self.groups[bucket.bottleneck].buckets
        del buckets[bisect_left(buckets, bucket.rank, key=rank_of)]
        if not buckets:
            del self.groups[bucket.bottleneck]


def _common_minimum(first: Shape, second: Shape) -> Shape:
    """The resources that both shapes need, each in the smaller amount."""
    amounts = dict(second)
    return tuple((name, min(amount, amounts[name])) for name, amount in first if name in amounts)
