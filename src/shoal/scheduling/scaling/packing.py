"""Packs a backlog into new nodes.

The hardest item gets the type that, filled up with other work, holds the most for its price. That
leaves waste mostly in the last few nodes, so a bounded search then tries to replace those.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shoal.scheduling.fit import Fit, fit
from shoal.scheduling.labels import Selector
from shoal.scheduling.resources import Ledger
from shoal.scheduling.scaling.backlog import FEW_SHAPES, Backlog, Filling, Item, Share, take
from shoal.scheduling.scaling.market import Market, Offer

_TAIL_NODES = 8
_TAIL_SHAPES = 12
_MOST_SEARCHED_NODES = 64
_SHAPES_PER_COMPARISON = 15


class Purchase(NamedTuple):
    offer: Offer
    filling: Filling


def pack(backlog: Backlog, market: Market, is_roomy: bool = False) -> list[Purchase]:
    """`is_roomy` chooses as if much more of the same work were to follow."""
    bought: list[Purchase] = []
    chosen: Offer | None = None
    compare_below = 0
    while backlog and market.total_left > 0:
        item, selector, offers = backlog.hardest()
        # With many shapes, a type that won is kept for the next few, which are much alike.
        if chosen and len(backlog) > max(compare_below, FEW_SHAPES) and chosen in offers:
            offers = suitable([chosen], item, selector, market) or offers
        offers = suitable(offers, item, selector, market)
        if not offers:
            backlog.give_up(item)
            continue
        if len(offers) > 1:
            compare_below = len(backlog) - len(backlog) // _SHAPES_PER_COMPARISON
        if is_roomy:
            offers = [min(offers, key=lambda offer: unit_price(offer, item))]
        trials = [Purchase(offer, backlog.fill(offer.blank)) for offer in offers]
        best = min(trials, key=lambda trial: trial.offer.price / trial.filling.worth)
        chosen = best.offer
        repeats = min(market.left(chosen), *(i.count // n for i, _, n in best.filling.shares))
        market.buy(chosen, repeats)
        backlog.remove(best.filling, repeats)
        bought += [best] * repeats
    return bought


def suitable(offers: list[Offer], item: Item, selector: Selector, market: Market) -> list[Offer]:
    return [
        offer
        for offer in offers
        if market.left(offer) and fit(item.request, offer.blank, selector).fit is Fit.NOW
    ]


def unit_price(offer: Offer, item: Item) -> float:
    return offer.price / (offer.blank.room.total.copies(item.shape) if item.shape else 1)


def improve(bought: list[Purchase], offers: list[Offer], market: Market) -> list[Purchase]:
    """The same work on cheaper nodes, if the search finds any."""
    for start in range(max(0, len(bought) - _TAIL_NODES), len(bought)):
        work: Counter[tuple[Item, Selector]] = Counter()
        for item, selector, copies in (s for p in bought[start:] for s in p.filling.shares):
            work[item, selector] += copies
        if len(work) <= _TAIL_SHAPES:
            return bought[:start] + _Search(work, offers, market).better_than(bought[start:])
    return bought


def shrink(purchase: Purchase, market: Market) -> Purchase:
    """The cheapest type that holds what one node was given."""
    shares = purchase.filling.shares
    for offer in market.offers[: market.offers.index(purchase.offer)]:
        market.buy(purchase.offer, -1)
        is_possible = market.left(offer) and offer.has_gpus <= purchase.offer.has_gpus
        market.buy(purchase.offer)
        if is_possible and (filling := holding(offer, shares)):
            market.buy(purchase.offer, -1)
            market.buy(offer)
            return Purchase(offer, filling)
    return purchase


def holding(offer: Offer, shares: list[Share]) -> Filling | None:
    free = offer.blank.room.total.copy()
    for item, selector, copies in shares:
        if fit(item.request, offer.blank, selector).fit is not Fit.NOW or (
            item.shape and free.copies(item.shape) < copies
        ):
            return None
        take(free, item.shape, copies)
    return Filling(shares, free)


class _Search:
    """Branch and bound, node by node. Each next node takes some of the largest item left."""

    def __init__(
        self, work: Counter[tuple[Item, Selector]], offers: list[Offer], market: Market
    ) -> None:
        self._kinds = sorted(work, key=lambda kind: -kind[0].worth)
        self._counts = tuple(work[kind] for kind in self._kinds)
        self._market = market
        self._allowed = {
            offer: [fit(i.request, offer.blank, s).fit is Fit.NOW for i, s in self._kinds]
            for offer in offers
        }
        self._reached: dict[tuple[int, ...], float] = {}

    def better_than(self, bought: list[Purchase]) -> list[Purchase]:
        self._best, self._bound = bought, sum(purchase.offer.price for purchase in bought)
        for purchase in bought:
            self._market.buy(purchase.offer, -1)
        self._extend([], 0, self._counts)
        for purchase in self._best:
            self._market.buy(purchase.offer)
        return self._best

    def _extend(self, chosen: list[Purchase], price: float, left: tuple[int, ...]) -> None:
        market = self._market
        rest = [(kind[0].shape, n) for kind, n in zip(self._kinds, left, strict=True) if n]
        if price + (market.least_price(rest) if rest else 0) >= self._bound * (1 - 1e-12):
            return
        if not rest:
            self._best, self._bound = chosen, price
            return
        if self._reached.get(left, self._bound) <= price or len(chosen) == _MOST_SEARCHED_NODES:
            return
        self._reached[left] = price
        first = next(index for index, count in enumerate(left) if count)
        for offer, allowed in self._allowed.items():
            if not (allowed[first] and market.left(offer)):
                continue
            wanted = [count * may for count, may in zip(left, allowed, strict=True)]
            market.buy(offer)
            for taken, free in self._fillings(wanted, offer.blank.room.total, []):
                if not taken[first]:
                    break
                shares = [Share(*kind, n) for kind, n in zip(self._kinds, taken, strict=True) if n]
                after = tuple(map(int.__sub__, left, taken))
                self._extend(
                    [*chosen, Purchase(offer, Filling(shares, free))], price + offer.price, after
                )
            market.buy(offer, -1)

    def _fillings(
        self, wanted: list[int], free: Ledger, taken: list[int]
    ) -> Iterator[tuple[list[int], Ledger]]:
        """The ways to fill a node so that nothing more fits, the greediest first."""
        index, effort = len(taken), self._market.effort
        if index == len(wanted):
            spare = zip(self._kinds, taken, wanted, strict=True)
            if all(n == most or free.lacks(kind[0].shape) for kind, n, most in spare):
                yield taken, free
            return
        shape = self._kinds[index][0].shape
        most = min(wanted[index], free.copies(shape)) if shape else wanted[index]
        for copies in range(most, -1, -1) if shape and any(wanted[index + 1 :]) else [most]:
            effort.steps_left -= 1
            if effort.steps_left < 0:
                return
            after = free.copy()
            take(after, shape, copies)
            yield from self._fillings(wanted, after, [*taken, copies])
