"""The lease requests that wait at one agent, in the order in which they are served.

Higher priority comes first, then the account with the smaller share, then its job with the smaller
share, then deeper work, then whoever has waited longest.

When a job has many distinct requests waiting, they are grouped by bottleneck. A pass looks at the
first few of each group, which make room for it, and at the others only if they might fit. So a
program that gives every task its own priority, `memory=` or label selector costs little more than
any other.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.scheduler.bottlenecks import (
    Bottleneck,
    QuotaBottleneck,
    bottleneck_of,
    layout_of,
    openings_for,
    quota_bottleneck_of,
)
from shoal._core.agent.scheduler.fair_share import FairShare
from shoal._core.agent.scheduler.job_requests import (
    Bucket,
    BucketGroup,
    GroupKey,
    JobRequests,
    rank_of,
)
from shoal._core.agent.scheduler.queued_request import EntryKey, QueuedRequest, entry_key
from shoal._core.protocol.messages import LeaseRequest, QueueKey
from shoal._core.scheduling.placement import NodeChoice
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.request import Request

_ENTRIES_COMPARED = 16  # Of one bucket, to find the one that holds the fewest leases.
_SHORT_QUEUE = 16  # A job with no more buckets has all of them looked at in each pass.
_COMMANDS_TRIED = 16  # Equal ones of an account that are left waiting before the rest are skipped.
_ALWAYS_TRIED = 4  # Buckets of one group that are left waiting before the rest may be skipped.

_Rank = tuple[float, ...]


class RequestQueue:
    """Keeps the waiting requests, and offers them to the scheduler in order."""

    def __init__(self, cluster: ClusterView, lease_counts: Mapping[QueueKey, int]) -> None:
        self.entries: dict[EntryKey, QueuedRequest] = {}
        self._cluster = cluster
        self._lease_counts = lease_counts
        self._jobs: dict[str, JobRequests] = {}
        self._arrivals = itertools.count()
        self._pass_number = 0
        # The buckets that this pass has left waiting: for quota or, if None, for resources.
        self._held_up: dict[Bucket, QuotaBottleneck | None] = {}
        self._layout: object = None  # The cluster's, when bottlenecks were worked out.

    def find(self, queue_key: QueueKey, copied_from: str = "") -> QueuedRequest | None:
        return self.entries.get(entry_key(queue_key, copied_from))

    def originals(self) -> list[QueuedRequest]:
        """The entries that are not copies."""
        return [entry for entry in self.entries.values() if not entry.is_copy]

    def add(self, lease_request: LeaseRequest, now: float, copied_from: str = "") -> None:
        """Adds an entry, or merges the request into the entry that its queue has already."""
        known = self.find(lease_request.queue_key, copied_from)
        if known is None:
            entry = QueuedRequest(lease_request, copied_from, next(self._arrivals), now)
            self.entries[entry.key] = entry
            self._jobs.setdefault(_job_key(entry), JobRequests()).add(entry)
        elif lease_request.round == known.lease_request.round:
            known.lease_request.count += lease_request.count
            known.lease_request.imports = lease_request.imports
        elif lease_request.round > known.lease_request.round:
            known.lease_request = lease_request

    def remove(self, entry: QueuedRequest) -> None:
        queue = self._jobs[_job_key(entry)]
        del self.entries[entry.key]
        queue.remove(entry)
        if not queue.buckets:
            del self._jobs[_job_key(entry)]

    def send_to_back(self, entry: QueuedRequest) -> None:
        entry.arrival = next(self._arrivals)
        self._jobs[_job_key(entry)].send_to_back(entry)

    def serve_in_order(self, serve: Callable[[QueuedRequest], bool], shares: FairShare) -> None:
        """Makes one pass. A bucket is offered again whenever `serve` reports progress for it."""
        self._pass_number += 1
        self._forget_stale_bottlenecks()
        remaining = {job: self._in_order(queue) for job, queue in self._jobs.items()}
        # Heaps of what is first in line: of each job, by account, and of each account.
        job_fronts: dict[str, list[tuple[_Rank, str, Bucket, QueuedRequest]]] = {}
        account_fronts: list[tuple[_Rank, str]] = []
        left_waiting: Counter[tuple[str, Request]] = Counter()  # Commands, by account.

        def push_job(job: str, bucket: Bucket | None) -> None:
            while bucket is not None and not bucket.entries:
                bucket = next(remaining[job], None)
            if bucket is not None:
                entry = self._neediest(bucket)
                share = (
                    shares.rank_within_account(entry.lease_request) if len(remaining) > 1 else ()
                )
                fronts = job_fronts.setdefault(entry.account, [])
                heapq.heappush(fronts, (entry.rank(share), job, bucket, entry))

        def push_account(account: str) -> None:
            fronts = job_fronts[account]
            while fronts and left_waiting[account, fronts[0][-1].request] >= _COMMANDS_TRIED:
                job = heapq.heappop(fronts)[1]
                push_job(job, next(remaining[job], None))
            if fronts:
                entry = fronts[0][-1]
                share = (
                    shares.rank_among_accounts(entry.lease_request) if len(job_fronts) > 1 else ()
                )
                heapq.heappush(account_fronts, (entry.rank(share), account))

        for job, buckets in remaining.items():
            push_job(job, next(buckets, None))
        for account in job_fronts:
            push_account(account)
        while account_fronts:
            _, account = heapq.heappop(account_fronts)
            _, job, bucket, entry = heapq.heappop(job_fronts[account])
            if bucket.entries and serve(self._neediest(bucket)):
                push_job(job, bucket)
            else:
                # A copy, or a job with a quota of its own, may be held up by more than its request.
                if entry.request.is_command and not (entry.is_copy or entry.job_policy.quota):
                    left_waiting[account, entry.request] += 1
                push_job(job, next(remaining[job], None))
            push_account(account)
        self._work_out_bottlenecks()

    def note_no_room(self, entry: QueuedRequest, choice: NodeChoice | None) -> None:
        """During a pass: no node has room for the entry. The choice is of a node to wait on."""
        queue = self._jobs[_job_key(entry)]
        bucket = queue.buckets[entry.request]
        known = bucket.bottleneck
        is_unchanged = (
            choice is not None
            and isinstance(known, Bottleneck)
            and not known.outlasts_tasks
            and known.resource == choice.verdict.detail
        )
        if not is_unchanged and len(queue.buckets) > _SHORT_QUEUE:
            self._held_up[bucket] = None

    def note_no_quota(self, entry: QueuedRequest, quotas: tuple[Quota, ...]) -> None:
        """During a pass: the entry was refused by one of these quotas, or awaits the answer."""
        queue = self._jobs[_job_key(entry)]
        if len(queue.buckets) > _SHORT_QUEUE:
            bottleneck = quota_bottleneck_of(entry.request, quotas)
            self._held_up[queue.buckets[entry.request]] = bottleneck

    def was_skipped(self, entry: QueuedRequest) -> bool:
        """Whether the last pass did not look at the entry's bucket."""
        bucket = self._jobs[_job_key(entry)].buckets[entry.request]
        return bucket.last_pass != self._pass_number

    def lowest_priority(self) -> int:
        return min((group.buckets[-1].request.priority for group in self._groups()), default=0)

    def check(self) -> None:
        grouped: list[EntryKey] = []
        for group in self._groups():
            assert group.buckets == sorted(group.buckets, key=rank_of)
            for bucket in group.buckets:
                grouped += bucket.entries
        assert sorted(grouped) == sorted(self.entries)
        assert all(entry.lease_request.count > 0 for entry in self.entries.values())

    def _groups(self) -> Iterator[BucketGroup]:
        for queue in self._jobs.values():
            yield from queue.groups.values()

    def _in_order(self, queue: JobRequests) -> Iterator[Bucket]:
        may_skip = len(queue.buckets) > _SHORT_QUEUE
        groups = [
            self._worth_trying(group, bottleneck if may_skip else None)
            for bottleneck, group in queue.groups.items()
        ]
        return groups[0] if len(groups) == 1 else heapq.merge(*groups, key=rank_of)

    def _worth_trying(self, group: BucketGroup, bottleneck: GroupKey) -> Iterator[Bucket]:
        """Buckets come and go between the steps of this, so it finds its place anew each time."""
        index = 0
        left_waiting = 0
        while True:
            if bottleneck is not None and left_waiting >= _ALWAYS_TRIED:
                if isinstance(bottleneck, QuotaBottleneck):
                    return
                index = self._next_that_may_fit(group, bottleneck, index)
            if index >= len(group.buckets):
                return
            bucket = group.buckets[index]
            rank = bucket.rank
            if bucket.last_pass != self._pass_number:
                bucket.last_pass = self._pass_number
                yield bucket
                if self._is_left_waiting(bucket, bottleneck):
                    left_waiting += 1
            index = group.index_after(rank)

    def _is_left_waiting(self, bucket: Bucket, bottleneck: GroupKey) -> bool:
        if isinstance(bottleneck, QuotaBottleneck):
            return self._held_up.get(bucket) == bottleneck
        return bool(bucket.entries)

    def _next_that_may_fit(self, group: BucketGroup, bottleneck: Bottleneck, start: int) -> int:
        """The index of the first such bucket from `start` on, or one past the end."""
        buckets = group.buckets
        if start >= len(buckets):
            return start
        priority = buckets[start].request.priority
        openings = openings_for(self._cluster.nodes, bottleneck, group.least, priority)
        if openings:
            for index in range(start, len(buckets)):
                for opening in openings:
                    if opening.suits(buckets[index].request):
                        return index
            group.recompute_least()  # The bucket that asked for the least may have left.
        return len(buckets)

    def _work_out_bottlenecks(self) -> None:
        nodes = self._cluster.nodes
        while self._held_up:
            bucket, quota = self._held_up.popitem()
            if bucket.entries:
                bottleneck = quota or bottleneck_of(bucket.request, self._cluster.here, nodes)
                self._jobs[_job_key(bucket.first_entry)].set_bottleneck(bucket, bottleneck)
                self._layout = self._layout or layout_of(nodes)

    def _forget_stale_bottlenecks(self) -> None:
        if not self._layout:
            return
        if not self.entries or self._layout != layout_of(self._cluster.nodes):
            self._layout = None
            for queue in self._jobs.values():
                for bucket in queue.buckets.values():
                    queue.set_bottleneck(bucket, None)

    def _neediest(self, bucket: Bucket) -> QueuedRequest:
        """Of the first few entries, the one that holds the fewest leases.

        Copies come last: one that cannot be served must not hide an entry that could go elsewhere.
        """
        first_few = itertools.islice(bucket.entries.values(), _ENTRIES_COMPARED)
        counts = self._lease_counts
        return min(first_few, key=lambda entry: (entry.is_copy, counts.get(entry.queue_key, 0)))


def _job_key(entry: QueuedRequest) -> str:
    """The commands of one account wait as one job, so a pass looks at the first of each kind.

    A job with a weight or a quota of its own must be looked at by itself.
    """
    policy = entry.job_policy
    if entry.request.is_command and policy.weight == 1 and not policy.quota:
        return f"commands/{policy.account}"
    return policy.job
