"""Sets, removes and lists accounts, and keeps every agent's copy of them up to date."""

from collections.abc import Callable

from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.nodes.states import NodeTable
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    Answer,
    ListAccounts,
    Refusal,
    RefusalReason,
    RemoveAccount,
    SetAccount,
    SetHalfLife,
    UpdateAccounts,
)
from shoal._core.protocol.questions import Questions, ask_all
from shoal._core.scheduling import phrases
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Account
from shoal._support.durations import format_duration
from shoal._support.spelling import suggestion

_AGENT_TIMEOUT_S = 10.0
_SHORTEST_FADE_S = 1.0


class AccountManager:
    """Handles the messages about accounts."""

    def __init__(
        self,
        table: AccountTable,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        questions: Questions,
        recorder: EventRecorder,
        account_changed: Callable[[str], None],
    ) -> None:
        """`account_changed` is called when an account is set, and again when the agents know."""
        self._table = table
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._questions = questions
        self._recorder = recorder
        self._account_changed = account_changed
        self._sent = table.accounts
        self._fade_later = self._fade_timer()
        self._fade_later()

    def on_set_account(self, peer: str, message: SetAccount) -> None:
        old = self._table.settings.get(message.name, DEFAULT_ACCOUNT)
        new = Account(
            weight=old.weight if message.weight is None else message.weight,
            quota=old.quota if message.quota is None else message.quota,
        )
        self._record_change(message.name, new, message.user)
        self._change(message.name, new, peer, message.answer(new))

    def on_remove_account(self, peer: str, message: RemoveAccount) -> None:
        if message.name in self._table.settings:
            self._record_change(message.name, DEFAULT_ACCOUNT, message.user)
            self._change(message.name, None, peer, message.answer(None))
            return
        text = f"Nothing has been set for an account named {message.name!r}."
        text += suggestion(message.name, list(self._table.settings))
        self._outbox[peer].append(message.answer(Refusal(RefusalReason.NO_SUCH_ACCOUNT, text)))

    def on_set_half_life(self, peer: str, message: SetHalfLife) -> None:
        old, new = map(format_duration, [self._table.past_use.half_life_s, message.half_life_s])
        if old != new:
            text = f"{message.user or 'Someone'} changed the half-life from {old} to {new}."
            self._recorder.record(EventKind.ACCOUNT_CHANGED, text, user=message.user)
        self._table.past_use.set_half_life(message.half_life_s, self._clock.date())
        self._fade_later = self._fade_timer()
        self.past_use_changed()
        self._outbox[peer].append(message.answer(None))

    def on_list_accounts(self, peer: str, message: ListAccounts) -> None:
        self._outbox[peer].append(message.answer(self._table.describe()))

    def node_joining(self, agent: str) -> None:
        self._outbox[agent].append(UpdateAccounts(self._sent))

    def past_use_changed(self) -> None:
        self._table.count_past_use()
        if self._table.accounts != self._sent:
            for agent, update in self._updates().items():
                self._outbox[agent].append(update)
        if self._table.past_use.by_account:
            self._fade_later()

    def _fade_timer(self) -> Debounce:
        """Use fades on an idle cluster too."""
        interval_s = max(_SHORTEST_FADE_S, self._table.past_use.half_life_s / 8)
        return Debounce(self._clock, self.past_use_changed, interval_s)

    def _record_change(self, name: str, new: Account, user: str) -> None:
        old = self._table.settings.get(name, DEFAULT_ACCOUNT)
        changes = []
        if old.weight != new.weight:
            changes.append(f"its weight from {old.weight:g} to {new.weight:g}")
        if old.quota != new.quota:
            before, after = (
                phrases.amounts(each.quota) if each.quota else "none" for each in (old, new)
            )
            changes.append(f"its quota from {before} to {after}")
        if changes:
            text = f"{user or 'Someone'} changed the account {name}: {', and '.join(changes)}."
            self._recorder.record(EventKind.ACCOUNT_CHANGED, text, account=name, user=user)

    def _change(self, name: str, account: Account | None, asker: str, answer: Answer) -> None:
        table = self._table
        has_new_quota = (
            table.settings.get(name, DEFAULT_ACCOUNT).quota != (account or DEFAULT_ACCOUNT).quota
        )
        table.set(name, account)
        table.quota_changes[name] += has_new_quota
        self._account_changed(name)

        def finish(replies: dict[str, None], silent: list[str]) -> None:
            table.quota_changes[name] -= has_new_quota
            self._account_changed(name)
            self._outbox[asker].append(answer)

        ask_all(self._questions, self._clock, self._updates(), _AGENT_TIMEOUT_S, finish)

    def _updates(self) -> dict[str, UpdateAccounts]:
        """The message for each agent, which the caller must send."""
        self._sent = self._table.accounts
        agents = self._nodes.agents_of(self._nodes.alive)
        return {agent: UpdateAccounts(self._sent) for agent in agents}
