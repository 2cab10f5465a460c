"""Turns the nodes' running totals of use into the record of usage, and into past use.

What has been counted of each node's totals is saved together with all that it was added to. So
after a restart the node's next report makes up for whatever was not saved, and none counts twice.
"""

from collections.abc import Callable

from shoal._core.control.accounts.past_use import PastUse
from shoal._core.control.accounts.usage_history import UsageHistory
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.records import Records, SavedNodeUsage
from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import GetUsage, NodeUsage, ReportUsage, Usage, UsageSummary
from shoal._core.protocol.questions import Questions, ask_all
from shoal._core.scheduling.node_view import NodeView

_SAVE_INTERVAL_S = 1.0
_AGENT_TIMEOUT_S = 2.0
_SHORTEST_SPELL_S = 0.001  # The date may stand still, or be set back.


class UsageRecorder:
    """Takes the agents' reports of use, and answers questions about it."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        questions: Questions,
        records: Records,
        past_use: PastUse,
        past_use_changed: Callable[[], None],
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._questions = questions
        self._records = records
        self._past_use = past_use
        self._past_use_changed = past_use_changed
        self._history = UsageHistory(records)
        self._counted = records.restore("node usage", SavedNodeUsage)  # By node id.
        self._unsaved: dict[str, None] = {}  # An ordered set of node ids.
        self._save_soon = Debounce(clock, self._save, _SAVE_INTERVAL_S)

    def on_node_usage(self, peer: str, message: NodeUsage) -> None:
        node = self._nodes.by_key.get(node_key_of(peer))
        if node is None:
            return
        node_id, now = node.view.node_id, self._clock.date()
        counted = self._counted.get(node_id) or SavedNodeUsage(node.began_at, [])
        growth = _growth(counted.totals, message.totals)
        if not growth:
            return
        begin = max(counted.reported_at, now - message.busy_s)
        self._history.add(growth, min(begin, now - _SHORTEST_SPELL_S), now)
        for usage in growth:
            is_contested = any(name != usage.account for name in node.view.waiting_accounts)
            self._past_use.add(usage, now, is_contested=is_contested)
        self._counted[node_id] = SavedNodeUsage(now, message.totals)
        self._unsaved[node_id] = None
        self._save_soon()

    def on_get_usage(self, peer: str, message: GetUsage) -> None:
        def answer(replies: dict[str, None], silent: list[str]) -> None:
            self._save()  # What has been shown must outlive a crash.
            since, totals = self._history.totals_since(message.since or 0.0, self._clock.date())
            summary = UsageSummary(None if message.since is None else since, totals, len(silent))
            self._outbox[peer].append(message.answer(summary))

        asked = {agent: ReportUsage() for agent in self._nodes.agents_of(self._nodes.alive)}
        ask_all(self._questions, self._clock, asked, _AGENT_TIMEOUT_S, answer)

    def node_died(self, node: NodeView) -> None:
        self._save()
        if self._counted.pop(node.node_id, None):
            self._records.erase("node usage", node.node_id)

    def _save(self) -> None:
        if not self._unsaved:
            return
        for node_id in self._unsaved:
            self._records.save("node usage", node_id, self._counted[node_id])
        self._unsaved.clear()
        self._history.save(self._clock.date())
        self._past_use.save()
        self._past_use_changed()


def _growth(before: list[Usage], after: list[Usage]) -> list[Usage]:
    known = {(usage.account, usage.user): usage for usage in before}
    growth = []
    for usage in after:
        old = known.get((usage.account, usage.user)) or Usage(usage.account, usage.user)
        cpu_s, gpu_s = usage.cpu_s - old.cpu_s, usage.gpu_s - old.gpu_s
        if cpu_s > 0 or gpu_s > 0:
            growth.append(Usage(usage.account, usage.user, cpu_s, gpu_s))
    return growth
