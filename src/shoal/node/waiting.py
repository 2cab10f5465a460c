"""The wants that wait at one agent, in the order in which they are served.

Deeper work comes first, then whoever has waited longest. Requests that differ only in their
amounts form a family, so that when even its smallest cannot be placed the rest need no look: a
program that gives every task its own `memory=` costs no more than any other.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from shoal.scheduling.request import Request
from shoal.wire.messages import Want

Claimant = tuple[str, int]

_CONSIDERED = 16


class Token:
    __slots__ = ("want", "turn", "since")

    def __init__(self, want: Want, turn: int, since: float) -> None:
        self.want = want
        self.turn = turn
        self.since = since

    @property
    def claimant(self) -> Claimant:
        return self.want.holder, self.want.queue


class Family:
    __slots__ = ("key", "least", "members")

    def __init__(self, key: Request, first: Request) -> None:
        self.key = key
        self.least = first  # No member asks for less of anything.
        self.members: OrderedDict[Request, OrderedDict[Claimant, Token]] = OrderedDict()


class Waiting:
    def __init__(self) -> None:
        self.tokens: dict[Claimant, Token] = {}
        self._families: dict[Request, Family] = {}
        self._family_of: dict[Request, Family] = {}
        self._turns = itertools.count()

    def add(self, want: Want, now: float) -> None:
        known = self.tokens.get((want.holder, want.queue))
        if known is None:
            token = self.tokens[want.holder, want.queue] = Token(want, next(self._turns), now)
            members = self._join_family(want.request).members
            members.setdefault(want.request, OrderedDict())[token.claimant] = token
        elif want.round == known.want.round:
            known.want.count += want.count
        elif want.round > known.want.round:
            known.want = want

    def remove(self, token: Token) -> None:
        request = token.want.request
        family = self._family_of[request]
        del self.tokens[token.claimant], family.members[request][token.claimant]
        if not family.members[request]:
            del family.members[request], self._family_of[request]
            if not family.members:
                del self._families[family.key]

    def send_to_back(self, claimant: Claimant) -> None:
        token = self.tokens.get(claimant)
        if token is not None:
            request = token.want.request
            members = self._family_of[request].members
            token.turn = next(self._turns)
            members[request].move_to_end(claimant)
            if len(members[request]) == 1:
                members.move_to_end(request)

    def neediest(self, request: Request, held: Mapping[Claimant, int]) -> Token | None:
        """Of the first few in line for a request, the one that holds the fewest leases."""
        if request not in self._family_of:
            return None
        line = itertools.islice(self._family_of[request].members[request].values(), _CONSIDERED)
        return min(line, key=lambda token: held.get(token.claimant, 0))

    def in_order(self, is_hopeless: Callable[[Family], bool]) -> Iterator[tuple[Request, Family]]:
        """The requests. Serving one may change the queue before the next is asked for."""
        lines = [self._line(family, is_hopeless) for family in self._families.values()]
        for *_, request, family in heapq.merge(*lines, key=lambda entry: entry[:2]):
            yield request, family

    def check(self) -> None:
        listed = [t for f in self._families.values() for ts in f.members.values() for t in ts]
        assert sorted(listed) == sorted(self.tokens)
        assert all(token.want.count > 0 for token in self.tokens.values())

    def _line(
        self, family: Family, is_hopeless: Callable[[Family], bool]
    ) -> Iterator[tuple[int, int, Request, Family]]:
        seen: set[Request] = set()
        while not (seen and is_hopeless(family)):
            unseen = (request for request in family.members if request not in seen)
            batch = list(itertools.islice(unseen, max(4, len(seen))))
            if not batch:
                return
            seen.update(batch)
            for request in batch:
                if tokens := family.members.get(request):
                    yield -request.depth, next(iter(tokens.values())).turn, request, family

    def _join_family(self, request: Request) -> Family:
        if request not in self._family_of:
            key = replace(request, shape=tuple((name, 0) for name, _ in request.shape))
            family = self._families.setdefault(key, Family(key, request))
            family.least = replace(
                request, shape=tuple(map(min, family.least.shape, request.shape))
            )
            self._family_of[request] = family
        return self._family_of[request]
