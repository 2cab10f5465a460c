"""Passes a tool's questions about stacks and breakpoints on to the agents, workers and drivers.

Each is answered within a fixed time, whatever those do.
"""

from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from shoal._core.control.nodes.states import NodeTable
from shoal._core.protocol.addresses import node_key_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    LONGEST_PROFILE_S,
    MOST_PROFILES_AT_ONCE,
    DebugCommand,
    DebugOutput,
    DebugStatus,
    Ping,
    ProcessStacks,
    Question,
    ReadSource,
    ReplyT,
    SampleOutcome,
    SampleStacks,
)
from shoal._core.protocol.questions import Questions, ask_all

_ANSWER_TIMEOUT_S = 2.0
_SAMPLING_MARGIN_S = 20.0  # Longer than an agent waits for a process that does not answer.


class DebuggingRelay:
    """Serves `shoal stack`, `shoal profile` and `shoal debug`."""

    def __init__(
        self, outbox: Outbox, clock: Clock, nodes: NodeTable, questions: Questions
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._questions = questions
        self._profile_count = 0  # Of those under way.

    def on_sample_stacks(self, peer: str, message: SampleStacks) -> None:
        duration_s = min(message.duration_s, LONGEST_PROFILE_S) if message.duration_s > 0 else 0.0
        if duration_s and self._profile_count >= MOST_PROFILES_AT_ONCE:
            refused = _without_stacks(message.processes, SampleOutcome.TOO_MANY_PROFILES)
            self._outbox[peer].append(message.answer(refused))
            return
        agents = self._agents()
        by_agent: defaultdict[str, list[str]] = defaultdict(list)
        for process in message.processes:
            if agent := agents.get(node_key_of(process)):
                by_agent[agent].append(process)

        def sample(responsive: dict[str, None], frozen: list[str]) -> None:
            asked = {agent: SampleStacks(by_agent[agent], duration_s) for agent in responsive}
            timeout_s = duration_s + _SAMPLING_MARGIN_S
            ask_all(self._questions, self._clock, asked, timeout_s, partial(answer, frozen))

        def answer(
            frozen: list[str], replies: dict[str, list[ProcessStacks]], silent: list[str]
        ) -> None:
            if duration_s:
                self._profile_count -= 1
            found = [each for reply in replies.values() for each in reply]
            for agent in (*frozen, *silent):
                found += _without_stacks(by_agent[agent], SampleOutcome.NODE_SILENT)
            known = {each.process for each in found}
            lost = [process for process in message.processes if process not in known]
            found += _without_stacks(lost, SampleOutcome.ENDED)
            self._outbox[peer].append(message.answer(found))

        if duration_s:
            self._profile_count += 1
        # Sampling may take long, and a frozen node should not.
        pings = {agent: Ping() for agent in by_agent}
        ask_all(self._questions, self._clock, pings, _ANSWER_TIMEOUT_S, sample)

    def on_read_source(self, peer: str, message: ReadSource) -> None:
        self._pass_on(peer, message, message.driver, if_silent=[], if_ended=[])

    def on_debug_command(self, peer: str, message: DebugCommand) -> None:
        running = DebugOutput(DebugStatus.RUNNING, end=message.received, is_silent=True)
        ended = DebugOutput(DebugStatus.WORKER_ENDED)
        self._pass_on(peer, message, message.worker, if_silent=running, if_ended=ended)

    def _pass_on(
        self,
        asker: str,
        question: Question[ReplyT],
        process: str,
        if_silent: ReplyT,
        if_ended: ReplyT,
    ) -> None:
        def answer(replies: dict[str, ReplyT], silent: list[str]) -> None:
            reply = if_silent if silent else replies.get(process, if_ended)
            self._outbox[asker].append(question.answer(reply))

        # A copy, since asking gives it another number.
        asked = {process: replace(question)} if node_key_of(process) in self._agents() else {}
        ask_all(self._questions, self._clock, asked, _ANSWER_TIMEOUT_S, answer)

    def _agents(self) -> dict[str, str]:
        """The addresses of the live nodes' agents, by node key."""
        addresses = [record.view.address for record in self._nodes.alive.values()]
        return {node_key_of(address): address for address in addresses}


def _without_stacks(processes: list[str], outcome: SampleOutcome) -> list[ProcessStacks]:
    return [ProcessStacks(process, outcome) for process in processes]
