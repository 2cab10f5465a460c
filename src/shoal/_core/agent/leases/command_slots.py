"""Shrinks the slots that commands hold when the cluster grows, so that more of them fit.

`_core/scheduling/commands.py` says what a slot is.
"""

from shoal._core.agent.leases.table import LeaseTable
from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.scheduling.commands import is_command_slot, slot_size


def shrink_slots(leases: LeaseTable, cluster: ClusterView) -> None:
    commands = [lease for lease in leases if lease.request.is_command]
    if not commands:
        return
    size = slot_size(cluster.nodes.values())
    for lease in commands:
        held = tuple(
            (name, min(amount, size) if is_command_slot(name) else amount)
            for name, amount in lease.held
        )
        if held != lease.held:
            leases.set_held(lease, held)
