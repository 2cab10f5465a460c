"""When the commands of submitted jobs must lend their CPUs to the work that they wait for.

A command may hold the very CPUs that its own tasks, actors, groups or steps need. If they could not
start otherwise, its CPUs count as free from then until it ends. Other commands still see them as
held, unless they are deeper steps, or a whole queue of such jobs would start one after another.
"""

from collections.abc import Collection, Iterable

from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import CPU, amount_in


def lenders_for(request: Request, nodes: Iterable[NodeView]) -> list[NodeView]:
    """The nodes on which commands must lend to a request. None, if the end of tasks would do."""
    suitable = [node for node in nodes if can_ever_run(request, node)]
    for node in suitable:
        pool = node.resource_pool
        expected = pool.expected_free(request.preemption_priority).amount(CPU)
        held = sum(amount_in(each.held, CPU) for each in node.endings if each.command_of)
        lent = sum(loan.cpus for loan in pool.loans) - pool.lent_beyond_reach(request)
        if expected - held + lent >= amount_in(request.shape, CPU):
            return []
    return nodes_with_commands_of(request.awaited_by, suitable)


def nodes_with_commands_of(jobs: Collection[str], nodes: Iterable[NodeView]) -> list[NodeView]:
    """Those on which a command of any of the jobs holds CPUs."""
    return [
        node
        for node in nodes
        if any(each.command_of in jobs and amount_in(each.held, CPU) for each in node.endings)
    ]
