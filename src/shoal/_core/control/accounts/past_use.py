"""How an account's past use counts against it. It fades by a half-life.

Any use puts an account behind others that have an equal share. Only *contested* use, for which
another account's work was waiting, also lowers its weight. So two accounts that begin to compete
share by their weights at once, however long one of them has had the cluster to itself.
"""

import math
from collections.abc import Mapping

from shoal._core.control.records import Records, SavedPastUse
from shoal._core.protocol.messages import Usage
from shoal._core.scheduling.accounts import DEFAULT_ACCOUNT, Account, Accounts
from shoal._core.scheduling.resources import CPU, GPU, UNIT

DEFAULT_HALF_LIFE_S = 7 * 86_400.0

_NEGLIGIBLE_S = 0.01
# A factor changes in steps of about 2%, so that a trace of past use does not upset equal shares.
_STEPS_PER_HALVING = 32


class PastUse:
    """Each account's faded use. Times are Unix times."""

    def __init__(self, records: Records) -> None:
        self.half_life_s = records.restore("half-life", float).get("", DEFAULT_HALF_LIFE_S)
        self.by_account = records.restore("past use", SavedPastUse)
        self._records = records
        self._unsaved: dict[str, None] = {}  # An ordered set of accounts.

    def set_half_life(self, half_life_s: float, now: float) -> None:
        self.fade(now)
        self.half_life_s = half_life_s
        self._records.save("half-life", "", half_life_s)
        self._unsaved = dict.fromkeys(self.by_account)
        self.save()

    def add(self, usage: Usage, now: float, *, is_contested: bool) -> None:
        use = self.by_account.setdefault(usage.account, SavedPastUse(faded_at=now))
        self._fade(use, now)
        use.cpu_s += usage.cpu_s
        use.gpu_s += usage.gpu_s
        if is_contested:
            use.contested_cpu_s += usage.cpu_s
            use.contested_gpu_s += usage.gpu_s
        self._unsaved[usage.account] = None

    def fade(self, now: float) -> None:
        """Brings all up to date, and forgets the accounts of which next to nothing is left."""
        for name, use in list(self.by_account.items()):
            self._fade(use, now)
            if use.cpu_s + use.gpu_s < _NEGLIGIBLE_S:
                del self.by_account[name]
                self._unsaved.pop(name, None)
                self._records.erase("past use", name)

    def save(self) -> None:
        for name in self._unsaved:
            self._records.save("past use", name, self.by_account[name])
        self._unsaved.clear()

    def applied_to(self, settings: Accounts, totals: Mapping[str, int]) -> dict[str, Account]:
        """The accounts with their past use counted. `totals` are the cluster's resources.

        An account that has long had just its part of a contested cluster has its weight halved.
        """
        uses = self.by_account
        weights = {name: settings.get(name, DEFAULT_ACCOUNT).weight for name in uses}
        all_weights = sum(weights.values())

        def use_by_weight(name: str) -> float:
            return self._part_of(totals, uses[name].cpu_s, uses[name].gpu_s) / weights[name]

        accounts = dict(settings)
        for rank, name in enumerate(sorted(uses, key=use_by_weight), start=1):
            part = self._part_of(totals, uses[name].contested_cpu_s, uses[name].contested_gpu_s)
            times_its_due = min(1.0, part) * all_weights / weights[name]
            steps = round(math.log2(1 + times_its_due) * _STEPS_PER_HALVING)
            quota = settings.get(name, DEFAULT_ACCOUNT).quota
            accounts[name] = Account(weights[name], quota, 2 ** (-steps / _STEPS_PER_HALVING), rank)
        return accounts

    def _part_of(self, totals: Mapping[str, int], cpu_s: float, gpu_s: float) -> float:
        """1 for what would be left of having held all the CPUs, or all the GPUs, for ever."""
        uses = ((CPU, cpu_s), (GPU, gpu_s))
        cluster_s = [use_s * UNIT / totals[name] for name, use_s in uses if totals.get(name)]
        return max(cluster_s, default=0.0) * math.log(2) / self.half_life_s

    def _fade(self, use: SavedPastUse, now: float) -> None:
        left = 0.5 ** (max(0.0, now - use.faded_at) / self.half_life_s)
        use.cpu_s *= left
        use.gpu_s *= left
        use.contested_cpu_s *= left
        use.contested_gpu_s *= left
        use.faded_at = now
