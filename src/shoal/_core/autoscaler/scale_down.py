"""Decides which worker nodes to remove: those beyond `max_workers`, and those that are idle.

Only a node's own agent knows whether it is idle. So a node that the plan does not need is asked to
leave if it is, and otherwise answers with when to ask again. The nodes of one replica can only
go together, so they are asked to leave only after each has said that it would.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from shoal._core.autoscaler.alarm import Alarm
from shoal._core.autoscaler.instance_table import InstanceTable, ManagedInstance
from shoal._core.autoscaler.instances import Phase
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import DrainNode, LeaveIfIdle
from shoal._core.protocol.questions import PendingReply, Questions
from shoal._core.scheduling.node_type import Limits, NodeType

_SHORTEST_WAIT_S = 0.2
_SHORTEST_RECHECK_S = 0.5
_ASK_AGAIN_S = 1.0  # If the node did not answer.
_SURPLUS_DRAIN_S = 600.0
_SURPLUS = "It is beyond max_workers."


class ScaleDown:
    """Acts at the end of each round, and sets `next_round` for when it may have more to do."""

    def __init__(
        self,
        table: InstanceTable,
        questions: Questions,
        clock: Clock,
        next_round: Alarm,
        plan_soon: Callable[[], None],
    ) -> None:
        self._table = table
        self._questions = questions
        self._clock = clock
        self._next_round = next_round
        self._plan_soon = plan_soon

    def run(self, limits: Limits, needed: set[str], has_waiting_work: bool) -> None:
        """`needed` has the ids of the nodes, and the names of the launches, that the plan uses."""
        now = self._clock.now()
        types = {node_type.name: node_type for node_type in limits.types}
        # A cordoned node is in an operator's hands. It is neither removed nor counted on.
        workers = self._table.workers.values()
        staying = [worker for worker in workers if not (worker.is_leaving or worker.is_cordoned)]
        # A node that is being asked may leave, so it does not count towards `min_workers`.
        counts = Counter(each.type_name for each in staying if each.idle_check_at < math.inf)
        replicas = defaultdict[str, list[ManagedInstance]](list)
        for worker in workers:
            if worker.instance.replica:
                replicas[worker.instance.replica].append(worker)
        staying.sort(key=_order_of_removal)
        # These go first, since that may be enough for the limit of the whole cluster.
        for worker in staying[:]:
            most = types[worker.type_name].max_workers if worker.type_name in types else 0
            if worker.idle_check_at < math.inf and counts[worker.type_name] > most:
                self._remove_surplus(worker)
                staying.remove(worker)
                counts[worker.type_name] -= 1
        for worker in staying:
            node_type = types.get(worker.type_name, NodeType(worker.type_name, {}))
            if (worker.node.node_id if worker.node else worker.name) in needed:
                worker.last_needed_at = now
                if worker.node and has_waiting_work:  # No message says when that work has ended.
                    self._next_round.set(now + max(node_type.idle_timeout_s, _SHORTEST_RECHECK_S))
            if worker.node is None:
                self._next_round.set(self._table.join_deadline(worker))
            count = counts[node_type.name]
            if worker.idle_check_at == math.inf or count <= node_type.min_workers:
                continue
            if counts.total() <= limits.min_workers:
                continue
            if counts.total() > limits.max_workers:
                self._remove_surplus(worker)
                counts[node_type.name] -= 1
            elif worker.last_needed_at != now and not worker.instance.replica:
                if self._release(worker, node_type):
                    counts[node_type.name] -= 1
        for members in replicas.values():
            node_type = types.get(members[0].type_name, NodeType(members[0].type_name, {}))
            is_spare = counts[node_type.name] - len(members) >= node_type.min_workers
            if self._release_replica(members, node_type, is_spare):
                counts[node_type.name] -= len(members)

    def _release_replica(
        self, members: list[ManagedInstance], node_type: NodeType, is_spare: bool
    ) -> bool:
        """Like `_release`, for instances that can only be removed together."""
        now = self._clock.now()
        ask_at = max(each.idle_check_at for each in members)
        if ask_at == math.inf or any(each.name not in self._table.workers for each in members):
            return False
        is_dry_run = not all(each.would_leave for each in members)
        for each in members:
            each.would_leave = False
        if not is_spare or any(
            each.last_needed_at == now or each.is_cordoned or each.is_leaving for each in members
        ):
            return False
        if not any(each.has_joined for each in members):
            return self._release(max(members, key=lambda each: each.last_needed_at), node_type)
        if now < ask_at:
            self._next_round.set(ask_at)
            return False
        if not all(each.has_joined for each in members):  # The rest will join, or time out.
            return False
        for each in members:
            self._ask_to_leave(each, node_type, is_dry_run)
        return True

    def _release(self, worker: ManagedInstance, node_type: NodeType) -> bool:
        """For a worker that the plan does not need. Returns whether it is gone, or may go now."""
        if worker.node is None and worker.instance.phase is not Phase.PENDING:
            return False
        now = self._clock.now()
        # Even with no idle timeout, a launch must outlast the round that has made it.
        withdraw_at = worker.last_needed_at + max(node_type.idle_timeout_s, _SHORTEST_WAIT_S)
        due = worker.idle_check_at if worker.node else withdraw_at
        if now < due:
            self._next_round.set(max(due, now + _SHORTEST_WAIT_S))
            return False
        if worker.node is None:
            self._table.remove(worker, "Nothing waits for it any more.")
        else:
            self._ask_to_leave(worker, node_type, is_dry_run=False)
        return True

    def _ask_to_leave(self, worker: ManagedInstance, node_type: NodeType, is_dry_run: bool) -> None:
        assert worker.node is not None
        worker.idle_check_at = math.inf
        question = LeaveIfIdle(node_type.idle_timeout_s, is_dry_run)
        on_reply = partial(self._on_reply, worker, is_dry_run)
        self._questions.ask(worker.node.address, question, on_reply)

    def _on_reply(
        self, worker: ManagedInstance, is_dry_run: bool, pending: PendingReply[float]
    ) -> None:
        wait_s = pending.reply if pending.answered else _ASK_AGAIN_S
        worker.idle_check_at = self._clock.now() + wait_s
        self._clock.after(wait_s, self._plan_soon)
        if is_dry_run:
            worker.would_leave = not wait_s
        elif not wait_s:
            worker.is_leaving = True
        self._plan_soon()  # Another node may have been kept only because this one might have left.

    def _remove_surplus(self, worker: ManagedInstance) -> None:
        if worker.node is None:
            self._table.remove(worker, _SURPLUS)
        else:
            self._table.note_drain(worker, _SURPLUS)
            self._questions.ask(CONTROL, DrainNode(worker.node.node_id, _SURPLUS_DRAIN_S, _SURPLUS))


def _order_of_removal(worker: ManagedInstance) -> tuple[bool, str, bool, float]:
    """Launches go before nodes, a replica at a time, the unused ones first, and then the newest."""
    pool = worker.node.resource_pool if worker.node else None
    is_in_use = pool is not None and pool.free != pool.total
    return worker.has_joined, worker.instance.replica, is_in_use, -worker.launched_at
