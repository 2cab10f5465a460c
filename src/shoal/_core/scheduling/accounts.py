"""An account: those who share one weight and one quota, whatever jobs they run."""

from collections.abc import Mapping

from msgspec import Struct

from shoal._core.scheduling.resources import Shape


class Account(Struct, frozen=True, array_like=True):
    """What was set for an account, and how its past use counts."""

    weight: float = 1.0
    quota: Shape = ()
    weight_factor: float = 1.0  # Below 1 once it has held resources for which others waited.
    past_use_rank: int = 0  # Between equal shares, the lower goes first.

    @property
    def effective_weight(self) -> float:
        return self.weight * self.weight_factor


Accounts = Mapping[str, Account]
"""By name. One that is missing is like `DEFAULT_ACCOUNT`."""

DEFAULT_ACCOUNT = Account()
