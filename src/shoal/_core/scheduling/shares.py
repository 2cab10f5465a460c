"""Weighted dominant-resource fairness among some competitors: accounts, or one account's jobs.

A share is what a competitor holds now. That alone cannot split two CPUs 3:1, so recent use decides
who gets the last lease, and only that one. Recent use is counted from when the last newcomer
arrived, so a newcomer gets its part at once and no more, and nobody pays for having used an idle
cluster. It fades with each turn, not with time, and so works alike for milliseconds and for hours.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from shoal._core.scheduling.commands import is_command_slot
from shoal._core.scheduling.resources import UNIT, Shape, amount_in, is_implicit

Key = TypeVar("Key")

_TURNS_REMEMBERED = 32
_IDLE_KEPT = 64
_LARGEST_EMPHASIS = 1e100
_DIGITS = 12  # Shares that are equal must not differ by a rounding error.


class Share(NamedTuple):
    """A dominant share, divided by a weight. The smaller goes first."""

    smoothed: float  # With recent use counted, for up to one more lease.
    current: float


class _Competitor:
    """What one competitor holds, and the integral of that over `Shares._elapsed`."""

    __slots__ = ("held", "integrals", "period")

    def __init__(self) -> None:
        self.held: Counter[str] = Counter()
        self.integrals: dict[str, tuple[float, float]] = {}  # Each with the point that it reaches.
        self.period = 0  # The integrals are void unless this is the present one.


class Shares:
    """Keeps what each competitor holds and has held lately, and works out shares from that."""

    def __init__(self, now: Callable[[], float], newcomer_after_s: Callable[[], float]) -> None:
        """One that has held nothing for `newcomer_after_s` comes back as a newcomer."""
        self._now = now
        self._newcomer_after_s = newcomer_after_s
        self._competitors: dict[str, _Competitor] = {}
        self._idle_since: dict[str, float] = {}  # The oldest first.
        self._period = 0
        self._begin_period()

    def change(
        self, name: str, before: Iterable[tuple[str, int]], after: Iterable[tuple[str, int]]
    ) -> None:
        """A competitor now holds `after` in place of `before`, besides whatever else it holds."""
        competitor = self._known(name)
        if competitor is None:
            competitor = self._competitors[name] = _Competitor()
            self._begin_period()
        for amounts, sign in (before, -1), (after, +1):
            if len(self._competitors) > 1:  # Alone, it has nobody to be compared with.
                self._integrate(competitor, amounts)
            add_amounts(competitor.held, amounts, sign)
        self._idle_since.pop(name, None)
        if not competitor.held:
            self._idle_since[name] = self._now()
            if len(self._idle_since) > _IDLE_KEPT:
                oldest = next(iter(self._idle_since))
                del self._idle_since[oldest], self._competitors[oldest]

    def note_hand_over(self, holdings: int) -> None:
        """One of so many holdings has ended. A turn is over when that has happened to each."""
        self._advance()
        self._emphasis *= 1 + 1 / (_TURNS_REMEMBERED * max(1, holdings))
        if self._emphasis > _LARGEST_EMPHASIS:
            self._begin_period()

    def share_of(
        self, name: str, weight: float, totals: Mapping[str, int], asked: Shape, freed: Shape = ()
    ) -> Share:
        """Of a competitor that asks for one more lease, and would first give up `freed`."""
        competitor = self._known(name) or _Competitor()
        self._advance()
        smoothed = 0.0
        current = 0.0
        for resource in competitor.held.keys() | dict(asked):
            held = competitor.held[resource] - amount_in(freed, resource)
            lease_size = amount_in(asked, resource)
            # Taken halfway through the coming turn, or light competitors would be rounded up.
            average = self._average(competitor, resource) + lease_size / (2 * _TURNS_REMEMBERED)
            # A slot counts only against other commands that need one.
            total = UNIT if lease_size and is_command_slot(resource) else _total(totals, resource)
            smoothed = max(smoothed, min(max(average, held), held + lease_size) / total)
            current = max(current, held / total)
        return Share(round(smoothed / weight, _DIGITS), round(current / weight, _DIGITS))

    def recent_share_of(self, name: str, weight: float, totals: Mapping[str, int]) -> float:
        competitor = self._known(name) or _Competitor()
        self._advance()
        resources = competitor.held.keys() | competitor.integrals
        shares = (self._average(competitor, each) / _total(totals, each) for each in resources)
        return max(shares, default=0.0) / weight

    def is_new(self, name: str) -> bool:
        return self._known(name) is None

    def _known(self, name: str) -> _Competitor | None:
        """None for a newcomer."""
        idle_since = self._idle_since.get(name)
        if idle_since is not None and self._now() > idle_since + self._newcomer_after_s():
            return None
        return self._competitors.get(name)

    def _begin_period(self) -> None:
        self._period += 1
        self._updated_at = self._now()
        # The past fades because each second counts for more than those of earlier turns did.
        self._emphasis = 1.0
        self._elapsed = 0.0  # The period's seconds, each times its emphasis.

    def _advance(self) -> None:
        now = self._now()
        self._elapsed += (now - self._updated_at) * self._emphasis
        self._updated_at = now

    def _integrate(self, competitor: _Competitor, amounts: Iterable[tuple[str, int]]) -> None:
        self._advance()
        if competitor.period != self._period:
            competitor.period, competitor.integrals = self._period, {}
        for resource, _ in amounts:
            competitor.integrals[resource] = self._integral(competitor, resource), self._elapsed

    def _integral(self, competitor: _Competitor, resource: str) -> float:
        integrals = competitor.integrals if competitor.period == self._period else {}
        value, reached = integrals.get(resource, (0.0, 0.0))
        return value + competitor.held[resource] * (self._elapsed - reached)

    def _average(self, competitor: _Competitor, resource: str) -> float:
        if not self._elapsed:
            return competitor.held[resource]
        return self._integral(competitor, resource) / self._elapsed


def add_amounts(counter: Counter[Key], amounts: Iterable[tuple[Key, int]], sign: int) -> None:
    """Adds or subtracts, and drops the keys that reach zero."""
    for key, amount in amounts:
        if total := counter.get(key, 0) + sign * amount:
            counter[key] = total
        else:
            counter.pop(key, None)


def _total(totals: Mapping[str, int], resource: str) -> float:
    """An implicit resource belongs to one deployment, so using it takes from nobody's share."""
    return totals.get(resource) or (math.inf if is_implicit(resource) else 1)
