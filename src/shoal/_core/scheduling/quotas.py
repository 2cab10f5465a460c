"""The arithmetic of quotas."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import Shape, amount_in, sum_of, with_gpu_share


def counts_against_quota(request: Request, job_policy: JobPolicy) -> bool:
    """Work in a placement group does not, since its bundle has been counted already."""
    return request.membership is None and any(
        amount_in(request.shape, name) for name, _ in job_policy.quota
    )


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


def over_quota(shape: Shape, quota: Shape, used: Mapping[str, int]) -> str | None:
    """The first resource of which the shape would take more than is left."""
    for name, limit in quota:
        wanted = amount_in(shape, name)
        if wanted and used.get(name, 0) + wanted > limit:
            return name
    return None
