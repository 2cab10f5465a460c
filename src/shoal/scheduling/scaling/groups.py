"""Finds nodes for a whole placement group, or for none of it."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal.scheduling.bundles import Bundle, place
from shoal.scheduling.fit import Fit, fit
from shoal.scheduling.labels import Constraint, Selector
from shoal.scheduling.request import NodeView, Request
from shoal.scheduling.scaling.backlog import Backlog, Filling, Item, Share, take
from shoal.scheduling.scaling.draft import Draft, Slot, stages
from shoal.scheduling.scaling.market import Market, Offer
from shoal.scheduling.scaling.model import GroupNeed
from shoal.scheduling.scaling.packing import Purchase, improve, pack, unit_price

_SPARE_CANDIDATES = 16


class _Outcome(NamedTuple):
    used: list[tuple[Slot, Filling]]
    bought: list[Purchase]


def serve_group(draft: Draft, group: GroupNeed, is_roomy: bool) -> bool:
    """Room that there is goes first, for any layout, as it does in the scheduler."""
    attempts = [
        [_Attempt(draft, group, layout, domain, is_roomy) for domain in _domains(draft, group)]
        for layout in group.layouts
    ]
    for find in _Attempt.without_new_nodes, _Attempt.with_new_nodes:
        for by_domain in attempts:
            if outcomes := [outcome for outcome in map(find, by_domain) if outcome]:
                best = min(outcomes, key=_expense)
                for slot, filling in best.used:
                    slot.accept(filling)
                for purchase in best.bought:
                    draft.market.buy(purchase.offer)
                draft.add(best.bought)
                return True
    return False


def _expense(outcome: _Outcome) -> tuple[bool, float]:
    offers = [purchase.offer for purchase in outcome.bought]
    return any(offer.has_gpus for offer in offers), sum(offer.price for offer in offers)


def _domains(draft: Draft, group: GroupNeed) -> list[Selector]:
    """A group that must stay in one rack is tried in each, as a further constraint."""
    label = group.domain_label
    if not label:
        return [()]
    views = [slot.view for slot in draft.slots]
    survivors = [view for view in views if view.node_id in group.survivors]
    views = survivors[:1] or views + [offer.blank for offer in draft.market.offers]
    values = dict.fromkeys(view.labels[label] for view in views if label in view.labels)
    return [(Constraint(label, (value,)),) for value in values]


class _Attempt:
    """One layout in one domain. Nothing here changes the draft."""

    def __init__(
        self,
        draft: Draft,
        group: GroupNeed,
        layout: Sequence[Bundle],
        domain: Selector,
        is_roomy: bool,
    ) -> None:
        self._market = draft.market
        self._strategy = group.strategy
        self._is_roomy = is_roomy
        self._bundles = [Bundle(bundle.shape, bundle.selector + domain) for bundle in layout]
        self._items = {
            bundle: Item(Request(bundle.shape, (bundle.selector,)), count, draft.market)
            for bundle, count in Counter(self._bundles).items()
        }
        enough = len(layout) + len(group.survivors) + _SPARE_CANDIDATES
        if group.strategy == "STRICT_PACK":
            enough = len(draft.slots)
        barred = group.survivors if group.strategy == "STRICT_SPREAD" else ()
        self._slots = {
            slot.view.node_id: slot
            for bundle in self._items
            for slot in draft.with_room_for(bundle, enough)
            if slot.view.node_id not in barred
        }

    def without_new_nodes(self) -> _Outcome | None:
        # SPREAD is a wish, and no node is launched or kept for its sake.
        strategy = "PACK" if self._strategy == "SPREAD" else self._strategy
        if strategy == "STRICT_SPREAD":
            return self._one_to_a_node([])
        fillings = self._placed(strategy, [slot.view for slot in self._slots.values()])
        used = [(self._slots[node_id], filling) for node_id, filling in fillings.items()]
        return _Outcome(used, []) if used else None

    def with_new_nodes(self) -> _Outcome | None:
        first = max(self._items.values(), key=lambda item: item.worth)
        offers = [offer for offer in self._market.offers if self._market.left(offer)]
        if self._is_roomy:
            lacking = [offer for offer in offers if offer.blank.room.total.lacks(first.shape)]
            others = [offer for offer in offers if offer not in lacking]
            offers = sorted(others, key=lambda offer: unit_price(offer, first)) + lacking
        offers.sort(key=lambda offer: offer.has_gpus)
        if self._strategy == "STRICT_PACK":
            for offer in offers:
                for filling in self._placed(self._strategy, [offer.blank]).values():
                    return _Outcome([], [Purchase(offer, filling)])
            return None
        return self._one_to_a_node(offers) if self._strategy == "STRICT_SPREAD" else self._packed()

    def _placed(self, strategy: str, views: list[NodeView]) -> dict[str, Filling]:
        spots = place(self._bundles, strategy, views) if views else None
        by_id, fillings = {view.node_id: view for view in views}, dict[str, Filling]()
        for bundle, (node_id, devices) in zip(self._bundles, spots or (), strict=False):
            if node_id not in fillings:
                fillings[node_id] = Filling([], by_id[node_id].room.free.copy())
            fillings[node_id].shares.append(Share(self._items[bundle], bundle.selector, 1))
            fillings[node_id].free.take(bundle.shape, devices)
        return fillings

    def _packed(self) -> _Outcome | None:
        market, items = self._market.copy(), list(self._items.values())
        used = _spend_room(items, list(self._slots.values()), market)
        bought: list[Purchase] = []
        for wants_gpus, offers in stages(market.offers):
            waiting = [item for item in items if item.count and item.wants_gpus == wants_gpus]
            if not waiting:
                continue
            spare = [Slot(offer.node(filling.free)) for offer, filling in bought]
            for slot, more in _spend_room(waiting, spare, market):
                offer, filling = bought[index := spare.index(slot)]
                bought[index] = Purchase(offer, Filling(filling.shares + more.shares, more.free))
            packed = pack(Backlog(waiting, 0, offers), market, self._is_roomy)
            bought += packed if self._is_roomy else improve(packed, offers, market)
        return None if any(item.count for item in items) else _Outcome(used, bought)

    def _one_to_a_node(self, offers: list[Offer]) -> _Outcome | None:
        """Taking nodes cheapest first, each if it lets one more bundle in, is optimal."""
        matching, market = _Matching(self._items), self._market.copy()
        for slot in self._slots.values():
            matching.add(slot)
        for offer in offers:
            while market.left(offer) and matching.add(Slot(offer.blank, offer)):
                market.buy(offer)
        if not matching.is_complete:
            return None
        outcome = _Outcome([], [])
        for bundle, slot in matching.pairs():
            free = slot.view.room.free.copy()
            take(free, bundle.shape, 1)
            filling = Filling([Share(self._items[bundle], bundle.selector, 1)], free)
            if slot.offer and slot.view is slot.offer.blank:
                outcome.bought.append(Purchase(slot.offer, filling))
            else:
                outcome.used.append((slot, filling))
        return outcome


def _spend_room(items: list[Item], slots: list[Slot], market: Market) -> list[tuple[Slot, Filling]]:
    backlog, used = Backlog(items if slots else (), 0, market.offers), []
    for slot in slots:
        if backlog and (filling := backlog.fill(slot.view)).shares:
            backlog.remove(filling)
            used.append((slot, filling))
    return used


class _Matching:
    """Gives each node one bundle. Equal bundles, and nodes that suit the same, count as one."""

    def __init__(self, items: dict[Bundle, Item]) -> None:
        self._items = items
        self._wanted = {bundle: item.count for bundle, item in items.items()}
        self._holders: dict[Bundle, dict[tuple[Bundle, ...], list[Slot]]] = {b: {} for b in items}

    @property
    def is_complete(self) -> bool:
        return not any(self._wanted.values())

    def add(self, slot: Slot) -> bool:
        """Returns whether the node lets one more bundle in, if need be by moving others."""
        if self.is_complete:
            return False
        own = tuple(
            bundle
            for bundle, item in self._items.items()
            if fit(item.request, slot.view, bundle.selector).fit is Fit.NOW
        )
        came_from: dict[Bundle, tuple[Bundle, tuple[Bundle, ...]] | None] = dict.fromkeys(own)
        frontier = deque(own)
        while frontier and not self._wanted[frontier[0]]:
            bundle = frontier.popleft()
            for suited, holders in self._holders[bundle].items():
                for other in suited if holders else ():
                    if other not in came_from:
                        came_from[other] = bundle, suited
                        frontier.append(other)
        if not frontier:
            return False
        bundle = frontier[0]
        self._wanted[bundle] -= 1
        while step := came_from[bundle]:
            earlier, suited = step
            mover = self._holders[earlier][suited].pop()
            self._holders[bundle].setdefault(suited, []).append(mover)
            bundle = earlier
        self._holders[bundle].setdefault(own, []).append(slot)
        return True

    def pairs(self) -> Iterator[tuple[Bundle, Slot]]:
        for bundle, by_suited in self._holders.items():
            yield from ((bundle, slot) for slots in by_suited.values() for slot in slots)
