"""Decides which node is declared dead when one cannot connect to another, yet both reach the head.

Work between the two would hang. An agent's report may be stale, and does not tell whose fault it
is, so it only starts a *check*: both try again for a whole node timeout, as do a few *helpers* on
other machines. If the helpers cannot connect to the target either, the target is at fault. If the
reporter cannot connect to the helpers, the reporter is. A node that is about to join is checked in
the same way, and refused instead.
"""

import itertools
from collections.abc import Callable
from functools import partial

from shoal._core.control.nodes.heartbeats import HeartbeatMonitor, Outage
from shoal._core.control.nodes.states import NodeTable
from shoal._core.protocol.addresses import (
    host_port_of,
    node_key_from_id,
    node_key_of,
    split_host_port,
)
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import CheckReachable, NodeRecord, Probe, ReachabilityResult
from shoal._core.protocol.questions import Questions, ask_all

_HELPERS = 3
_REPLY_TIMEOUT_FACTOR = 1.5  # How much longer than its probes take an agent is waited for.
_SHORTEST_JOIN_S = 3.0
_LONGEST_JOIN_S = 10.0
_LONGEST_RELAYED_S = 60.0  # The other node takes part in no other check meanwhile.


class _Check:
    """One node's report that it cannot connect to another, while it is being looked into."""

    def __init__(self, reporter: NodeRecord, target: NodeRecord, helpers: list[str]) -> None:
        self.reporter = reporter
        self.target = target
        self.helpers = helpers
        self.node_keys = (node_key_of(reporter.view.address), node_key_of(target.view.address))
        self.is_void = False  # One of the two fell silent meanwhile, which explains everything.


class ReachabilityChecker:
    """Runs the checks. A node takes part in one at a time, unless as a helper."""

    def __init__(
        self,
        nodes: NodeTable,
        timeout_s: float,
        heartbeats: HeartbeatMonitor,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        declare_dead: Callable[[str, str], None],
    ) -> None:
        self._head = node_key_from_id(nodes.head_id)
        self._timeout_s = timeout_s
        self._nodes = nodes.by_key
        self._heartbeats = heartbeats
        self._outbox = outbox
        self._clock = clock
        self._questions = questions
        self._declare_dead = declare_dead
        self._checks: dict[str, _Check] = {}  # Under the keys of both nodes.
        self._head_faults: dict[tuple[str, str], str] = {}  # What was found, by pair of node keys.

    def head_fault(self) -> str:
        """What is wrong with the head's connections, if anything."""
        return next(iter(self._head_faults.values()), "")

    def report(self, reporter: str, target: str) -> None:
        if all(
            self._heartbeats.is_prompt(key) and key not in self._checks
            for key in (reporter, target)
        ):
            self._begin(reporter, target, self._clock.now())

    def tick(self) -> None:
        for node_key, check in self._checks.items():
            check.is_void = check.is_void or not self._heartbeats.is_prompt(node_key)

    def on_check_reachable(self, peer: str, message: CheckReachable) -> None:
        ip = split_host_port(host_port_of(message.address))[0]
        helpers = self._helpers(lambda node_key, record: record.info.ip != ip)
        head = next((agent for agent in helpers if node_key_of(agent) == self._head), "")
        timeout_s = message.timeout_s or min(
            max(self._timeout_s, _SHORTEST_JOIN_S), _LONGEST_JOIN_S
        )

        def answer(reached: dict[str, list[str]], _: list[str]) -> None:
            failed = [agent for agent, addresses in reached.items() if not addresses]
            if head not in failed and len(failed) < 2:  # One helper alone may be at fault.
                failed = []
            verdict = ReachabilityResult(failed, head if head in reached else "", timeout_s)
            self._outbox[peer].append(message.answer(verdict))

        asked = {agent: Probe([message.address], timeout_s) for agent in helpers}
        ask_all(self._questions, self._clock, asked, _REPLY_TIMEOUT_FACTOR * timeout_s, answer)

    def _helpers(self, may_help: Callable[[str, NodeRecord], bool]) -> list[str]:
        """The addresses of a few healthy agents, the head's first."""
        found = (
            record.view.address
            for node_key in dict.fromkeys([self._head, *self._nodes])
            if (record := self._nodes.get(node_key)) is not None
            and self._heartbeats.is_prompt(node_key)
            and not (record.view.is_guest or record.view.is_draining)
            and may_help(node_key, record)
        )
        return list(itertools.islice(found, _HELPERS))

    def _begin(self, one: str, other: str, since: float) -> None:
        reporter, target = self._nodes[one], self._nodes[other]
        # A firewall lets a machine talk to itself, so nodes on those two machines prove nothing.
        ips = (reporter.info.ip, target.info.ip)
        check = _Check(reporter, target, self._helpers(lambda _, node: node.info.ip not in ips))
        self._checks[one] = self._checks[other] = check
        source, goal = reporter.view.address, target.view.address
        # A new connection takes many round trips through a relayed node's link, which may be busy.
        grace_s = max(reporter.info.grace_s or 0, target.info.grace_s or 0)
        timeout_s = max(self._timeout_s, min(grace_s, _LONGEST_RELAYED_S))
        asked = {helper: Probe([goal], timeout_s) for helper in check.helpers}
        asked[source] = Probe([goal, *check.helpers], timeout_s)
        asked[goal] = Probe([source], timeout_s)
        then = partial(self._conclude, check, since)
        ask_all(self._questions, self._clock, asked, _REPLY_TIMEOUT_FACTOR * timeout_s, then)

    def _conclude(
        self, check: _Check, since: float, reached: dict[str, list[str]], _: list[str]
    ) -> None:
        self.tick()
        for node_key in check.node_keys:
            del self._checks[node_key]
        self._head_faults.pop(check.node_keys, None)
        source, goal = check.reporter.view.address, check.target.view.address
        if check.is_void or not {source, goal} <= reached.keys() or goal in reached[source]:
            return
        culprit, reason = self._blame(check, reached)
        if culprit != self._head:
            if self._nodes[culprit].info.grace_s is not None:
                reason = "New connections through its link to the head fail, or take too long."
            self._declare_dead(culprit, reason)
        elif self._clock.now() < since + Outage.PARTIAL.value * self._timeout_s:
            # Healthy nodes would be lost one after the other, so give time to mend the head.
            self._head_faults[check.node_keys] = reason
            self._begin(*check.node_keys, since)
        else:
            (other,) = set(check.node_keys) - {self._head}
            self._declare_dead(other, f"The head is at fault, and cannot be replaced. {reason}")

    def _blame(self, check: _Check, reached: dict[str, list[str]]) -> tuple[str, str]:
        """The key of the node that is at fault, and why. `reached` says whom each agent reached."""
        reporter, target = check.node_keys
        source, goal = check.reporter.view.address, check.target.view.address
        helpers = [helper for helper in check.helpers if helper in reached]
        inbound = sum(goal not in reached[helper] for helper in helpers)
        outbound = sum(helper not in reached[source] for helper in helpers)
        advice = "A firewall must let the cluster's machines connect to each other's ports."
        if inbound > outbound:
            return target, f"Other nodes cannot connect to {host_port_of(goal)}. {advice}"
        if outbound > inbound:
            return reporter, f"{check.reporter.info.ip} cannot connect to other nodes. {advice}"
        # Only the path between the two is broken, or there is nobody to tell.
        # A driver's own node is given up first, then one that cannot be reached, then the newer.
        is_one_way = source in reached[goal]
        oldest_first = list(self._nodes)
        culprit = max(
            (node_key for node_key in check.node_keys if node_key != self._head),
            key=lambda key: (
                self._nodes[key].view.is_guest,
                is_one_way and key == target,
                oldest_first.index(key),
            ),
        )
        if is_one_way:
            path = f"{check.reporter.info.ip} cannot connect to {host_port_of(goal)}"
            return culprit, f"{path}. {advice}"
        return culprit, "It and another node could not reach each other."
