"""Gives object records their values, and calls whoever waits for them.

A record is *settled* once it has a value, which may be an error. A task's result settles a record
at its owner; a borrower fetches the value from there. An owner cannot answer while its program
holds the GIL in a C call, so a borrower then falls back on the backup that a lender may have sent.
It does so only when the owner is slow, so that a dead owner is still reported as such.

A record's value never goes back to being unknown, because other threads read it without a lock.
Whoever finds that a value's blob is gone calls `recover`, and waits on the placeholder record that
it returns. Settling the placeholder gives the real record its new value.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from shoal._core.ids import ObjectId
from shoal._core.owner.blobs import Blobs
from shoal._core.owner.records import (
    ObjectRecord,
    PackedValue,
    Value,
    data_of,
    failure_in,
    failure_of,
)
from shoal._core.owner.references import References
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    BlobLocation,
    FetchObject,
    FreeObject,
    LocateObjects,
    ObjectFetched,
    SizeOrBlob,
)
from shoal.exceptions import ObjectFreedError, OwnerDiedError

WhenSettled = Callable[[ObjectRecord], None]

Reconstruct = Callable[[ObjectRecord, ObjectRecord, str], None]
"""Is given a lost object of this process, the placeholder to settle, and how it was lost."""

_OWNER_PATIENCE_S = 0.2


class Objects:
    """Settles this process's records, and fetches and serves the values of borrowed objects."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        references: References,
        blobs: Blobs,
        reconstruct: Reconstruct,
    ) -> None:
        # These two let a waiting thread skip a search that would find nothing new.
        self.settled_count = 0
        self.failed_count = 0
        self._outbox = outbox
        self._clock = clock
        self._references = references
        self._origin = references.origin
        self._blobs = blobs
        self._reconstruct = reconstruct
        self._slow_owners: set[str] = set()
        self._fetching: dict[ObjectId, ObjectRecord] = {}
        self._placeholders: dict[ObjectId, ObjectRecord] = {}  # Of lost objects.
        self._to_notify: deque[tuple[ObjectRecord, list[WhenSettled]]] = deque()

    def settle(self, record: ObjectRecord, value: Value) -> None:
        record.value = value
        record.task = None
        self.settled_count += 1
        if type(value) is PackedValue and value.failure:
            self.failed_count += 1
        waiters = record.waiters
        if waiters:
            record.waiters = None
            self._notify(record, waiters)

    def when_settled(self, record: ObjectRecord, waiter: WhenSettled) -> None:
        """Calls the waiter once the record has a value, which may be at once."""
        if record.value is not None:
            waiter(record)
        elif record.waiters:
            record.waiters.append(waiter)
        else:
            record.waiters = [waiter]
            self.request(record)

    def request(self, record: ObjectRecord) -> None:
        """Makes sure that the value of a borrowed object is on its way."""
        if record.value is not None or record.origin is self._origin:
            return
        object_id = record.object_id
        if object_id not in self._fetching:
            self._fetching[object_id] = record
            owner = record.origin.address
            self._outbox[owner].append(FetchObject(object_id))
            if hasattr(record, "backup"):
                wait_s = 0.0 if owner in self._slow_owners else _OWNER_PATIENCE_S
                self._clock.after(wait_s, self._use_backup, object_id)

    def recover(self, record: ObjectRecord, lost: BlobLocation) -> ObjectRecord:
        """A record that is settled once `record` has some other value than the lost one."""
        if record.value is not None and data_of(record.value) != lost:
            return record
        object_id = record.object_id
        placeholder = self._placeholders.get(object_id)
        if placeholder is not None:
            return placeholder
        placeholder = ObjectRecord(record.origin, record.number, record.index)
        placeholder.waiters = [partial(self._on_recovered, record)]
        self._placeholders[object_id] = placeholder
        if record.origin is self._origin:
            self._blobs.wait_for_copies(lost, partial(self._reconstruct_if_lost, record, lost))
        elif object_id in self._fetching:
            self.when_settled(record, partial(self._copy_value, placeholder))
        else:
            self._fetching[object_id] = placeholder
            self._outbox[record.origin.address].append(FetchObject(object_id, lost))
        return placeholder

    def is_unsettled(self, record: ObjectRecord) -> bool:
        """Whether it has no value yet, or a lost one that is being replaced."""
        if record.value is None:
            return True
        return bool(self._placeholders) and record.object_id in self._placeholders

    def replace_if_lost(self, record: ObjectRecord, value: Value) -> None:
        """Takes a new value for an object whose loss nobody has noticed yet."""
        if self._blobs.is_lost(record.value) and not failure_in(value):
            record.value = value

    def free(self, record: ObjectRecord) -> None:
        """Replaces an object's value with an error, once it has one, or has its owner do that."""
        if record.origin is self._origin:
            self.when_settled(record, self._drop_value)
        else:
            self._outbox[record.origin.address].append(FreeObject(record.object_id))
            if record.value is not None:
                self._drop_value(record)

    def on_free_object(self, peer: str, message: FreeObject) -> None:
        if (record := self._references.find_own(message.object_id)) is not None:
            self.free(record)

    def on_locate_objects(self, peer: str, message: LocateObjects) -> None:
        records = map(self._references.find_own, message.object_ids)
        known = [None if record is None else size_or_blob(record) for record in records]
        self._outbox[peer].append(message.answer(known))

    def on_fetch_object(self, peer: str, message: FetchObject) -> None:
        record = self._references.find_own(message.object_id)
        if record is None:
            freed = failure_of(ObjectFreedError(message.object_id.hex()))
            self._outbox[peer].append(
                ObjectFetched(message.object_id, self._references.to_wire(freed))
            )
            return
        if message.lost is not None and record.value is not None:
            record = self.recover(record, message.lost)
        self.when_settled(record, partial(self._send_value, peer))

    def on_object_fetched(self, peer: str, message: ObjectFetched) -> None:
        self._slow_owners.discard(peer)
        value = self._references.receive(peer, message.value)
        record = self._fetching.pop(message.object_id, None)
        if record is not None:
            self.settle(record, value)

    def forget_peer(self, peer: str) -> None:
        """Fails what was being fetched from a dead peer."""
        self._slow_owners.discard(peer)
        for object_id, record in list(self._fetching.items()):
            if record.origin.address == peer:
                del self._fetching[object_id]
                self.settle(record, failure_of(OwnerDiedError(object_id.hex(), peer)))

    def close(self, failure: PackedValue) -> None:
        for awaited in self._fetching, self._placeholders:
            while awaited:
                _, record = awaited.popitem()
                self.settle(record, failure)

    def check(self) -> None:
        assert all(record.value is None for record in self._fetching.values())

    def _drop_value(self, record: ObjectRecord) -> None:
        detail = "The program called free() on it."
        freed = failure_of(ObjectFreedError(record.object_id.hex(), detail=detail))
        # If it is being made again, its placeholder would otherwise bring the value back.
        self.settle(self._placeholders.get(record.object_id, record), freed)

    def _use_backup(self, object_id: ObjectId) -> None:
        record = self._fetching.get(object_id)
        if record is not None and hasattr(record, "backup"):
            del self._fetching[object_id]
            self._slow_owners.add(record.origin.address)
            self.settle(record, PackedValue(record.backup, []))

    def _reconstruct_if_lost(self, record: ObjectRecord, lost: BlobLocation, loss: str) -> None:
        placeholder = self._placeholders.get(record.object_id)
        if placeholder is None:
            return
        if data_of(record.value) == lost:
            self._reconstruct(record, placeholder, loss)
        else:  # Another node has reported a copy.
            self._copy_value(placeholder, record)

    def _copy_value(self, placeholder: ObjectRecord, record: ObjectRecord) -> None:
        assert record.value is not None
        self.settle(placeholder, record.value)

    def _on_recovered(self, record: ObjectRecord, placeholder: ObjectRecord) -> None:
        assert placeholder.value is not None
        self._placeholders.pop(record.object_id, None)
        self._fetching.pop(record.object_id, None)
        self.settle(record, placeholder.value)

    def _send_value(self, peer: str, record: ObjectRecord) -> None:
        value = record.value
        assert value is not None
        if isinstance(value, PackedValue):
            value.mark_seen()
        self._outbox[peer].append(
            ObjectFetched(record.object_id, self._references.lend(peer, value))
        )

    def _notify(self, record: ObjectRecord, waiters: list[WhenSettled]) -> None:
        """Uses a queue, not recursion: a failure may run down a chain of a million tasks."""
        queue = self._to_notify
        queue.append((record, waiters))
        if len(queue) > 1:  # A call further up the stack is working through the queue.
            return
        while queue:
            record, waiters = queue[0]
            for waiter in waiters:
                waiter(record)
            queue.popleft()


def size_or_blob(record: ObjectRecord) -> SizeOrBlob:
    """What this process knows of an object's value, be it only from a lender's backup."""
    data = data_of(record.value) or getattr(record, "backup", None)
    return len(data) if isinstance(data, bytes) else data
