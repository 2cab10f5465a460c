"""Messages about accounts: their weights and quotas, and what they have used."""

from shoal._core.protocol.messages.base import Message, Part, Question, Refusal
from shoal._core.scheduling.accounts import Account
from shoal._core.scheduling.resources import Shape


class SetAccount(Question[Account], tag=260):
    """Sets an account's weight or quota. None leaves one as it is. Answered once nodes know."""

    name: str
    weight: float | None = None
    quota: Shape | None = None
    user: str = ""


class RemoveAccount(Question[Refusal | None], tag=261):
    """Forgets an account's weight and quota. Its work goes on, and its usage is kept."""

    name: str
    user: str = ""


class SetHalfLife(Question[None], tag=262):
    """Sets the time after which past use counts half."""

    half_life_s: float
    user: str = ""


class AccountRecord(Part):
    """An account that has been set, holds something, waits, or has past use."""

    name: str
    account: Account
    is_set: bool
    held: Shape
    past_cpu_s: float  # Faded by the half-life.
    past_gpu_s: float


class AccountList(Part):
    """The accounts, sorted by name."""

    records: list[AccountRecord]
    half_life_s: float


class ListAccounts(Question[AccountList], tag=263):
    """Asks the control service for the accounts."""


class UpdateAccounts(Question[None], tag=264):
    """To an agent: all accounts that differ from the default.

    It answers after it has reported what is held under any quota that has changed.
    """

    accounts: dict[str, Account]


class Usage(Part):
    """What one user has held under one account, as amounts times seconds."""

    account: str
    user: str
    cpu_s: float = 0.0
    gpu_s: float = 0.0


class NodeUsage(Message, tag=265):
    """From an agent: all that was held on its node since it began. So a lost one loses nothing."""

    totals: list[Usage]
    busy_s: float  # All use since the sender's last report lies within so many seconds before now.


class ReportUsage(Question[None], tag=266):
    """Has an agent send a `NodeUsage` now. The reply follows that."""


class UsageSummary(Part):
    """The use of the cluster from some time until now."""

    since: float | None  # Where the records that were added up begin. None if they are all.
    totals: list[Usage]
    silent_nodes: int  # The last moments of those that did not answer are missing.


class GetUsage(Question[UsageSummary], tag=267):
    """Asks for the use since a Unix time, or for all that is on record."""

    since: float | None = None
