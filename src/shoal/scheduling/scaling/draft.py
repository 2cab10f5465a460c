"""A plan in the making: the nodes that there are or will be, and what it has put on each."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from shoal.scheduling.bundles import Bundle
from shoal.scheduling.fit import Fit, fit
from shoal.scheduling.request import NodeView, Request, Room
from shoal.scheduling.scaling.backlog import Backlog, Filling, Item, Share
from shoal.scheduling.scaling.market import Market, Offer
from shoal.scheduling.scaling.packing import Purchase, improve, pack, shrink


class Slot:
    __slots__ = ("view", "offer", "shares")

    def __init__(self, view: NodeView, offer: Offer | None = None) -> None:
        self.view = view
        self.offer = offer  # If the node is yet to be launched.
        self.shares: list[Share] = []

    def accept(self, filling: Filling) -> None:
        room = self.view.room
        self.view = replace(self.view, room=Room(room.total, filling.free, room.unpinned))
        self.shares += filling.shares


class Draft:
    def __init__(self, nodes: Iterable[NodeView], market: Market) -> None:
        self.slots = [Slot(view) for view in nodes if not (view.is_guest or view.is_draining)]
        self.market = market
        self.unserved = 0
        self._with_room: dict[Bundle, tuple[list[Slot], int]] = {}

    @property
    def launch(self) -> Counter[str]:
        return Counter(slot.offer.name for slot in self.slots if slot.offer)

    @property
    def needed(self) -> set[str]:
        return {slot.view.node_id for slot in self.slots if slot.shares and not slot.offer}

    def add(self, purchases: Iterable[Purchase]) -> None:
        """The caller has taken them off the market."""
        for offer, filling in purchases:
            slot = Slot(replace(offer.node(filling.free), node_id=f"+{len(self.slots)}"), offer)
            slot.shares += filling.shares
            self.slots.append(slot)

    def with_room_for(self, bundle: Bundle, enough: float) -> list[Slot]:
        """Room only shrinks, so a node that had none is not looked at again."""
        known, looked_at = self._with_room.get(bundle, ([], 0))
        request, unseen, found = Request(bundle.shape), iter(known + self.slots[looked_at:]), []
        for slot in unseen:
            if slot.view.room.free.lacks(bundle.shape):  # Most do, and this is quicker.
                continue
            if fit(request, slot.view, bundle.selector).fit is Fit.NOW:
                found.append(slot)
                if len(found) >= enough:
                    break
        self._with_room[bundle] = [*found, *unseen], len(self.slots)
        return found

    def serve(self, items: list[Item]) -> None:
        """Room that there is goes first, under any selector, as it does in the scheduler."""
        ranks = range(max((len(item.request.selectors) for item in items), default=0))
        present = len(self.slots)
        for rank in ranks:
            self._use_room(items, rank, self.slots)
        for rank in ranks:
            for wants_gpus, offers in stages(self.market.offers):
                waiting = [item for item in items if item.count and item.wants_gpus == wants_gpus]
                self._use_room(waiting, rank, self.slots[present:])
                if any(map(self.market.left, offers)):
                    self._buy(waiting, rank, offers)
        self.unserved += sum(item.count for item in items)

    def shrink_new_nodes(self) -> None:
        for slot in self.slots:
            if slot.offer:
                filling = Filling(slot.shares, slot.view.room.free)
                slot.offer = shrink(Purchase(slot.offer, filling), self.market).offer

    def _use_room(self, items: list[Item], rank: int, slots: list[Slot]) -> None:
        backlog = Backlog(items if slots else (), rank, self.market.offers)
        for slot in slots:
            if not backlog:
                break
            filling = backlog.fill(slot.view)
            if filling.shares:
                backlog.remove(filling)
                slot.accept(filling)

    def _buy(self, items: list[Item], rank: int, offers: list[Offer]) -> None:
        bought = pack(Backlog(items, rank, offers), self.market)
        better, start = improve(bought, offers, self.market), len(self.slots)
        self.add(better)
        if better != bought:  # It may have left room, or a type that had run out.
            self._use_room(items, rank, self.slots[start:])
            self.add(pack(Backlog(items, rank, offers), self.market))


def stages(offers: list[Offer]) -> list[tuple[bool, list[Offer]]]:
    """Whether work wants GPUs, and the types that it may get. Other work gets GPU nodes last."""
    with_gpus = [offer for offer in offers if offer.has_gpus]
    return [(True, with_gpus), (False, [o for o in offers if not o.has_gpus]), (False, with_gpus)]
