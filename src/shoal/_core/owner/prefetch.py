"""Has a node fetch the large arguments of the calls that are next to run there.

A task is given a worker only when one is free, so its arguments would travel while that worker
idled. They are fetched early only if the task's node is known, because a wrong guess costs a
transfer, and only for as many tasks as could start at once. The node's catalog bounds the bytes.
"""

from collections.abc import Iterable

from shoal._core.owner.members import ClusterMembers
from shoal._core.owner.queues import TaskQueue
from shoal._core.owner.records import Value, data_of
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import BlobLocation, PrefetchBlobs


def prefetch_for_queue(outbox: Outbox, members: ClusterMembers, queue: TaskQueue) -> None:
    """Its node is known if all its leases are on one, or if only one could run its tasks."""
    if not members.has_other_nodes:
        return
    agents = {lease.agent for lease in queue.leases} or set(members.suitable_agents(queue.request))
    if len(agents) != 1:
        return
    upcoming = queue.upcoming(max(len(queue.leases), 1))
    values: list[Value | None] = []
    for task in upcoming:
        if task.number not in queue.prefetched:
            values += [task.arguments, *(record.value for _, record in task.inputs or ())]
    queue.prefetched = {task.number for task in upcoming}
    prefetch(outbox, agents.pop(), values)


def prefetch(outbox: Outbox, agent: str, values: Iterable[Value | None]) -> None:
    blobs = [
        data
        for data in map(data_of, values)
        if isinstance(data, BlobLocation) and data.agent != agent
    ]
    if blobs:
        outbox[agent].append(PrefetchBlobs(blobs))
