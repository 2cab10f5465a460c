"""The record of usage: CPU and GPU time by account and user, in a bounded number of records.

All use is added to periods of several lengths. Short periods are kept briefly and long ones for
years, so the further back a question reaches, the coarser is the start of its answer.
"""

import math
from typing import NamedTuple

from shoal._core.control.records import Records, SavedUsagePeriod
from shoal._core.protocol.messages import Usage

_DAY_S = 86_400

_Totals = dict[tuple[str, str], Usage]  # By account and user.


class _Resolution(NamedTuple):
    period_s: int
    kept_s: int


_RESOLUTIONS = (
    _Resolution(1, kept_s=600),
    _Resolution(60, kept_s=_DAY_S + 3600),
    _Resolution(3600, kept_s=62 * _DAY_S),
    _Resolution(_DAY_S, kept_s=5 * 366 * _DAY_S),
)


class UsageHistory:
    """Keeps the periods. Changes reach the records only when `save` is called."""

    def __init__(self, records: Records) -> None:
        self._records = records
        # By length, and then by start.
        self._periods: dict[int, dict[int, _Totals]] = {each.period_s: {} for each in _RESOLUTIONS}
        self._unsaved: dict[tuple[int, int], None] = {}  # An ordered set of lengths and starts.
        for saved in records.restore("usage period", SavedUsagePeriod).values():
            totals = {(usage.account, usage.user): usage for usage in saved.totals}
            self._periods[saved.length_s][saved.start] = totals

    def add(self, usages: list[Usage], begin: float, end: float) -> None:
        """Spreads the use evenly over the time between two Unix times, which must differ."""
        for period_s, kept_s in _RESOLUTIONS:
            first = _round_down(max(begin, end - kept_s), period_s)
            for start in range(first, math.ceil(end), period_s):
                part = (min(end, start + period_s) - max(begin, start)) / (end - begin)
                _add_to(self._periods[period_s].setdefault(start, {}), usages, part)
                self._unsaved[period_s, start] = None

    def save(self, now: float) -> None:
        """Also drops the periods that have grown too old."""
        for period_s, start in self._unsaved:
            totals = list(self._periods[period_s][start].values())
            saved = SavedUsagePeriod(start, period_s, totals)
            self._records.save("usage period", f"{period_s}/{start}", saved)
        self._unsaved.clear()
        for period_s, kept_s in _RESOLUTIONS:
            periods = self._periods[period_s]
            # They are nearly in order of age, so one that is out of place goes a little late.
            while periods and (start := next(iter(periods))) + period_s < now - kept_s:
                del periods[start]
                self._records.erase("usage period", f"{period_s}/{start}")

    def totals_since(self, since: float, now: float) -> tuple[int, list[Usage]]:
        """Returns where the first period that counts begins, and the totals from there on."""
        reaching = (each for each in _RESOLUTIONS if since >= now - each.kept_s)
        period_s, kept_s = next(reaching, _RESOLUTIONS[-1])
        first = _round_down(max(since, now - kept_s), period_s)
        totals: _Totals = {}
        for start, period in self._periods[period_s].items():
            if start >= first:
                _add_to(totals, list(period.values()), 1.0)
        return first, [totals[key] for key in sorted(totals)]


def _round_down(time: float, period_s: int) -> int:
    return int(time // period_s) * period_s


def _add_to(totals: _Totals, usages: list[Usage], part: float) -> None:
    for usage in usages:
        total = totals.setdefault((usage.account, usage.user), Usage(usage.account, usage.user))
        total.cpu_s += usage.cpu_s * part
        total.gpu_s += usage.gpu_s * part
