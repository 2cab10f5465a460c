"""The arithmetic of quotas."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Accounts
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import Shape, amount_in, sum_of, with_gpu_share


class Quota(NamedTuple):
    """The most that one job, or all jobs of one account together, may hold."""

    limits: Shape
    account: str = ""
    job: str | None = None  # None if it is the account's.

    def covers(self, job_policy: JobPolicy) -> bool:
        return job_policy.account == self.account and self.job in (None, job_policy.job)

    def counts(self, request: Request) -> bool:
        """Work in a placement group does not count, since its bundle has been counted already."""
        return request.membership is None and any(
            amount_in(request.shape, name) for name, _ in self.limits
        )


def quotas_of(job_policy: JobPolicy, accounts: Accounts) -> tuple[Quota, ...]:
    """The job's own quota and then its account's, leaving out whichever there is not."""
    quotas: tuple[Quota, ...] = ()
    if job_policy.quota:
        quotas += (Quota(job_policy.quota, job_policy.account, job_policy.job),)
    if limits := accounts.get(job_policy.account, DEFAULT_ACCOUNT).quota:
        quotas += (Quota(limits, job_policy.account),)
    return quotas


def least_charge(shape: Shape, nodes: Iterable[NodeView]) -> Shape:
    """What work that has no device yet will count as at least. GPU memory is a share of a GPU."""
    sizes = (size for node in nodes for size in node.resource_pool.total.gpu_sizes)
    return with_gpu_share(shape, sizes, at_most=False)


def group_charge(
    shapes: Sequence[Shape], node_ids: Sequence[str], nodes: Collection[NodeView]
) -> Shape:
    """What a group counts as, with its bundles on these nodes. A lost one has an empty id."""
    sizes = {node.node_id: node.resource_pool.total.gpu_sizes for node in nodes}
    anywhere = {size for each in sizes.values() for size in each}
    return sum_of(
        with_gpu_share(shape, sizes.get(node_id, anywhere))
        for shape, node_id in zip(shapes, node_ids, strict=True)
    )


def over_quota(shape: Shape, limits: Shape, used: Mapping[str, int]) -> str | None:
    """The first resource of which the shape would take more than is left."""
    for name, limit in limits:
        wanted = amount_in(shape, name)
        if wanted and used.get(name, 0) + wanted > limit:
            return name
    return None
