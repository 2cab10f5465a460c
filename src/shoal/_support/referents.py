"""Finds the objects that one object leads to."""

import gc
from collections.abc import Iterable
from types import FunctionType, ModuleType

_WIDEST_SEARCH = 1000
_SHARED_KINDS = (type, ModuleType, FunctionType)  # These lead to everything.


def reachable_from(start: object, depth: int) -> Iterable[object]:
    """Those within so many references. The search ends early where it grows wide."""
    found: dict[int, object] = {}
    level = [start]
    for _ in range(depth):
        if len(level) > _WIDEST_SEARCH:
            break
        fresh = {
            id(each): each
            for each in filter(gc.is_tracked, gc.get_referents(*level))
            if id(each) not in found and not issubclass(type(each), _SHARED_KINDS)
        }
        found |= fresh
        level = list(fresh.values())
    return found.values()
