"""Finds the references and handles that the program has, and makes a child's copies its own.

They are found by a search of the heap, because a list of them would be a cost to every task.
"""

import gc

from shoal._core.owner.records import ObjectRecord, PackedValue, published_records
from shoal._core.owner.references import References
from shoal._runtime.client.holders import ActorTarget, ObjectHolder

Holder = ObjectHolder | ActorTarget

_marker = ObjectHolder()  # A search that misses this one has missed frozen objects.


def living_holders() -> list[tuple[Holder, ObjectRecord]]:
    """Each with the record that it keeps alive."""
    kinds = (*_with_subclasses(ObjectHolder), *_with_subclasses(ActorTarget))
    found = gc.get_referrers(*kinds)
    if not any(each is _marker for each in found):  # Programs call `gc.freeze()` before a fork.
        gc.unfreeze()
        found = gc.get_referrers(*kinds)
        gc.freeze()
    holders = [each for each in found if type(each) in kinds]
    return [(holder, record) for holder in holders if (record := _record_of(holder)) is not None]


def renew_marker() -> None:
    """Leaves what was frozen until now, such as a fork server's modules, out of later searches."""
    global _marker
    _marker = ObjectHolder()


def borrow_all(references: References, holders: list[tuple[Holder, ObjectRecord]]) -> None:
    """Gives each holder a record that this process has borrowed. Call it inside a step."""
    published_records.clear()
    for holder, old in holders:
        record = references.borrow("", old.object_id, old.origin.address)
        value = old.value
        if isinstance(value, PackedValue):  # References within it would have to be borrowed too.
            value = None if value.contained or value.failure else PackedValue(value.data, [])
        if record.value is None:
            record.value = value
        if isinstance(holder, ActorTarget):
            holder.keepalive = record
        else:
            holder._record = record


def _record_of(holder: Holder) -> ObjectRecord | None:
    """None also for a holder that another thread is still making."""
    return getattr(holder, "keepalive" if isinstance(holder, ActorTarget) else "_record", None)


def _with_subclasses(kind: type) -> list[type]:
    subclasses: list[type] = kind.__subclasses__()
    return [kind, *(each for subclass in subclasses for each in _with_subclasses(subclass))]
