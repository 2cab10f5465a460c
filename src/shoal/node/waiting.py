"""The wants that wait at one agent, in the order in which they are served.

Higher priority comes first, then the job with the smaller share, then deeper work, then whoever has
waited longest. A job's requests that differ only in their amounts form a family, so that when even
its smallest cannot be placed the rest need no look: a program that gives every task its own
`memory=` costs no more than any other.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from shoal.scheduling.request import Request
from shoal.wire.messages import Want

Claimant = tuple[str, int]
TokenKey = tuple[str, int, str]

_CONSIDERED = 16


class Token:
    __slots__ = ("want", "origin", "key", "turn", "since")

    def __init__(self, want: Want, origin: str, turn: int, since: float) -> None:
        self.want = want
        self.origin = origin  # For a standby: the agent where the want itself waits.
        self.key: TokenKey = (want.holder, want.queue, origin)
        self.turn = turn
        self.since = since  # When it came, or was last served.

    @property
    def claimant(self) -> Claimant:
        return self.want.holder, self.want.queue

    @property
    def account(self) -> str:
        return self.want.job.entitlement.account


class Family:
    __slots__ = ("key", "least", "members")

    def __init__(self, key: Request, first: Request) -> None:
        self.key = key
        self.least = first  # No member asks for less of anything.
        self.members: OrderedDict[Request, OrderedDict[TokenKey, Token]] = OrderedDict()


class _Line:
    """The wants of one account."""

    def __init__(self) -> None:
        self.families: dict[Request, Family] = {}
        self.family_of: dict[Request, Family] = {}

    def add(self, token: Token) -> None:
        request = token.want.request
        if request not in self.family_of:
            key = replace(request, shape=tuple((name, 0) for name, _ in request.shape))
            family = self.family_of[request] = self.families.setdefault(key, Family(key, request))
            family.least = replace(
                request, shape=tuple(map(min, family.least.shape, request.shape))
            )
        self.family_of[request].members.setdefault(request, OrderedDict())[token.key] = token

    def remove(self, token: Token) -> None:
        request = token.want.request
        family = self.family_of[request]
        del family.members[request][token.key]
        if not family.members[request]:
            del family.members[request], self.family_of[request]
            if not family.members:
                del self.families[family.key]

    def in_order(self, is_hopeless: Callable[[Family], bool]) -> Iterator[tuple[Request, Family]]:
        lines = [_members(family, is_hopeless) for family in self.families.values()]
        for _, request, family in heapq.merge(*lines, key=lambda entry: entry[0]):
            yield request, family


def _members(
    family: Family, is_hopeless: Callable[[Family], bool]
) -> Iterator[tuple[tuple[int, int, int], Request, Family]]:
    seen: set[Request] = set()
    while not (seen and is_hopeless(family)):
        unseen = (request for request in family.members if request not in seen)
        batch = list(itertools.islice(unseen, max(4, len(seen))))
        if not batch:
            return
        seen.update(batch)
        for request in batch:
            if tokens := family.members.get(request):
                turn = next(iter(tokens.values())).turn
                yield (-request.priority, -request.depth, turn), request, family


class Waiting:
    def __init__(self, held: Mapping[Claimant, int]) -> None:
        self.tokens: dict[TokenKey, Token] = {}
        self._held = held
        self._lines: dict[str, _Line] = {}
        self._turns = itertools.count()

    def add(self, want: Want, now: float, origin: str = "") -> None:
        known = self.tokens.get((want.holder, want.queue, origin))
        if known is None:
            token = Token(want, origin, next(self._turns), now)
            self.tokens[token.key] = token
            self._lines.setdefault(token.account, _Line()).add(token)
        elif want.round == known.want.round:
            known.want.count += want.count
        elif want.round > known.want.round:
            known.want = want

    def remove(self, token: Token) -> None:
        line = self._lines[token.account]
        del self.tokens[token.key]
        line.remove(token)
        if not line.families:
            del self._lines[token.account]

    def send_to_back(self, key: TokenKey) -> None:
        token = self.tokens.get(key)
        if token is not None:
            request = token.want.request
            members = self._lines[token.account].family_of[request].members
            token.turn = next(self._turns)
            members[request].move_to_end(key)
            if len(members[request]) == 1:
                members.move_to_end(request)

    def serve_in_order(
        self,
        serve: Callable[[Token, Family], bool],
        is_hopeless: Callable[[Family], bool],
        share_of: Callable[[Want], tuple[float, float]],
    ) -> None:
        """Offers each request for as long as `serve` says that something changed for it."""
        lines = {account: line.in_order(is_hopeless) for account, line in self._lines.items()}
        heads: list[tuple[tuple[float, ...], str, Request, Family]] = []

        def line_up(account: str, place: tuple[Request, Family] | None) -> None:
            while place is not None and (token := self._neediest(*place)) is None:
                place = next(lines[account], None)
            if place is not None and token is not None:
                share = share_of(token.want) if len(lines) > 1 else ()
                rank = (-place[0].priority, *share, -place[0].depth, token.turn)
                heapq.heappush(heads, (rank, account, *place))

        for account, line in lines.items():
            line_up(account, next(line, None))
        while heads:
            _, account, request, family = heapq.heappop(heads)
            token = self._neediest(request, family)
            goes_on = token is not None and serve(token, family)
            line_up(account, (request, family) if goes_on else next(lines[account], None))

    def lowest_priority(self) -> int:
        lines = self._lines.values()
        return min((key.priority for line in lines for key in line.families), default=0)

    def check(self) -> None:
        families = [f for line in self._lines.values() for f in line.families.values()]
        listed = [key for f in families for tokens in f.members.values() for key in tokens]
        assert sorted(listed) == sorted(self.tokens)
        assert all(token.want.count > 0 for token in self.tokens.values())

    def _neediest(self, request: Request, family: Family) -> Token | None:
        """Of the first few in line for a request, the one that holds the fewest leases."""
        first = itertools.islice(family.members.get(request, {}).values(), _CONSIDERED)
        held = self._held
        # A standby that cannot be served must not hide a want that could go elsewhere.
        return min(first, key=lambda t: (bool(t.origin), held.get(t.claimant, 0)), default=None)
