"""What a waiting job's status says of the nodes that the autoscaler could add for it.

The control service goes by the autoscaler's last report, and does not run its planner.
`shoal explain` does, and so can say more.
"""

from collections import Counter
from collections.abc import Sequence

from shoal._core.protocol.messages import AutoscalerStatus, SubmissionSpec
from shoal._core.scheduling import phrases
from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import Request

NO_LAUNCH = "The autoscaler can launch none for it at present; `shoal explain` says why."


def describe_new_nodes(
    spec: SubmissionSpec,
    request: Request,
    nodes: Sequence[NodeView],
    autoscaler: AutoscalerStatus | None,
) -> str:
    """Which nodes are launching, or could be, that would let the job run. Empty if none would."""
    stays_on_head = request.affinity is not None
    if stays_on_head or autoscaler is None or not autoscaler.is_running:
        return ""
    types = {each.name: each for each in autoscaler.types if can_ever_run(request, each.view())}
    launching = Counter(each.type_name for each in autoscaler.launching if each.type_name in types)
    left_by_type = {
        name: left
        for name, node_type in types.items()
        if (left := node_type.max_workers - autoscaler.workers.get(name, 0)) > 0
    }
    left_in_cluster = max(0, autoscaler.max_workers - sum(autoscaler.workers.values()))
    new_count = launching.total() + min(left_in_cluster, sum(left_by_type.values()))
    present_count = sum(can_ever_run(request, node) for node in nodes)
    if not new_count or present_count + new_count < spec.nodes:
        return ""
    if launching:
        return phrases.launching(launching)
    if autoscaler.problem:
        return phrases.autoscaler_problem(autoscaler.problem)
    failing = [name for name in left_by_type if name in autoscaler.failures]
    if len(failing) == len(left_by_type):
        return phrases.failed_launch(failing[0], autoscaler.failures[failing[0]].reason)
    return f"The autoscaler can launch {'nodes' if spec.nodes > 1 else 'a node'} for it."
