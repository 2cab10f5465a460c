"""Keeps objects alive across processes, by lending and borrowing references.

Whoever sends a value *lends* the references in it: it holds their records until the receiver sends
`ReleaseObject`. A receiver that got a reference from its owner keeps that borrow for as long as it
needs the object. One that got it from a third party first borrows it from the owner too, and
releases the third party only when the owner has confirmed that. So there is always a chain of
borrows back to the owner, whatever order messages arrive in. A dead process's borrows end with it.

A lender also sends along the values that it knows, as *backups*, if they are tiny or lie in a
store. `objects.py` says when they are used.
"""

import itertools

from shoal._core.ids import ObjectId
from shoal._core.owner.blobs import Blobs
from shoal._core.owner.records import (
    ObjectRecord,
    Origin,
    PackedValue,
    RecordsById,
    ReleaseMessage,
    ReleaseQueue,
    Value,
    failure_of,
    make_record,
)
from shoal._core.owner.shared_inputs import SharedInputs
from shoal._core.protocol.addresses import process_id_of
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import (
    BlobLocation,
    BorrowObject,
    ErrorIgnored,
    FailureKind,
    Message,
    ObjectBorrowed,
    ReleaseObject,
    SerializedValue,
    WireInputs,
    WireValue,
)
from shoal.exceptions import ObjectFreedError

InputRecords = list[tuple[int | str, ObjectRecord]]
"""The references among a call's arguments, by position or keyword."""

InputValues = list[tuple[int | str, Value]]
"""The values of those references, at the worker that runs the call."""

_MOST_BACKUPS = 256  # In one value.
_INLINE_BACKUP_BYTES = 8192  # In one value, all together.


class References:
    """Turns values into what is sent and back, and counts the borrows that this gives rise to."""

    def __init__(
        self,
        address: str,
        outbox: Outbox,
        release_queue: ReleaseQueue,
        blobs: Blobs,
        shared_inputs: SharedInputs,
        records: RecordsById,
    ) -> None:
        self.address = address
        self.origin = Origin(address, process_id_of(address), references=self)
        self.next_number = itertools.count(1).__next__  # For tasks, objects and blobs alike.
        self._outbox = outbox
        self._release_queue = release_queue
        self._blobs = blobs
        self._shared_inputs = shared_inputs
        self._records = records
        # By borrower and object. A record is listed once for each time that it was lent.
        self._lent: dict[str, dict[ObjectId, list[ObjectRecord]]] = {}
        # What the owner has yet to confirm, with the message that then releases each lender.
        self._unconfirmed: dict[ObjectId, tuple[ObjectRecord, list[tuple[str, Message]]]] = {}
        self._children: set[str] = set()

    @property
    def has_borrowers(self) -> bool:
        """Its own child processes do not count, since they end with it."""
        return not self._lent.keys() <= self._children

    @property
    def has_unconfirmed(self) -> bool:
        """Whether some borrow of this process still rests on a third party."""
        return bool(self._unconfirmed)

    def borrowed_by_others(self) -> list[tuple[str, ObjectRecord]]:
        """Each borrower, with each object that it has from this process."""
        return [
            (borrower, records[0])
            for borrower, lent in self._lent.items()
            for records in lent.values()
        ]

    def note_child(self, peer: str) -> None:
        self._children.add(peer)

    def find_own(self, object_id: ObjectId) -> ObjectRecord | None:
        record = self._records.get(object_id)
        return record if record is not None and record.origin is self.origin else None

    # Sending values

    def lend(self, peer: str, value: Value) -> WireValue:
        """A value to send to a peer, which borrows the references in it."""
        if not isinstance(value, PackedValue):
            return value
        serialized = self._serialize(value, with_backups=True)
        for record, (object_id, _) in zip(value.contained, serialized.references, strict=True):
            self._add_borrower(peer, object_id, record)
        return serialized

    def lend_inputs(self, worker: str, inputs: InputRecords) -> WireInputs:
        """The values of a call's inputs. The call must be the next one sent to the worker."""
        lent: WireInputs = []
        for slot, record in inputs:
            value = record.value or b""
            sent: WireValue
            if isinstance(value, bytes):
                sent = value
            else:
                sent = self.lend(worker, value)
                self._name_source(sent, record)
            lent.append((slot, self._shared_inputs.shorten(worker, record, sent)))
        return lent

    def to_wire(self, value: Value, with_backups: bool = False) -> WireValue:
        """A value to send without lending: the caller keeps its references alive by other means."""
        return self._serialize(value, with_backups) if isinstance(value, PackedValue) else value

    def inputs_to_wire(self, inputs: InputRecords, with_backups: bool = False) -> WireInputs:
        """Like `to_wire`, for the values of a call's inputs."""
        values: WireInputs = []
        for slot, record in inputs:
            sent = self.to_wire(record.value or b"", with_backups)
            self._name_source(sent, record)
            values.append((slot, sent))
        return values

    # Receiving values

    def receive(self, lender: str, value: WireValue) -> Value:
        """Takes in a value as soon as it arrives. `lender` is empty for one made by `to_wire`."""
        if not isinstance(value, SerializedValue):
            return value
        contained = [self.borrow(lender, *reference) for reference in value.references]
        for position, data in value.backups:
            contained[position].backup = data
        packed = PackedValue(value.data, contained, value.failure)
        packed.source = value.source
        return packed

    def receive_inputs(self, lender: str, inputs: WireInputs | None) -> InputValues | None:
        if not inputs:
            return None
        restore = self._shared_inputs.restore
        return [
            (slot, value if type(value) is bytes else self.receive(lender, restore(lender, value)))
            for slot, value in inputs
        ]

    def receive_result(self, worker: str, result: SerializedValue) -> PackedValue:
        """Takes in a result, which this process owns from now on."""
        value = self.receive(worker, result)
        assert isinstance(value, PackedValue)
        if isinstance(value.data, BlobLocation):
            self._blobs.own(value, value.data)
        elif value.failure is FailureKind.USER:
            ignored = ErrorIgnored(value.data)
            value.release_message = ReleaseMessage(self._release_queue, self.address, ignored)
        return value

    def borrow(self, lender: str, object_id: ObjectId, owner: str) -> ObjectRecord:
        """The record for a reference that has arrived. `lender` is empty if nobody lent it."""
        record = self._records.get(object_id)
        if record is None:
            record = self._records[object_id] = make_record(object_id, owner, references=self)
            if owner == self.address or not owner:
                record.value = failure_of(ObjectFreedError(object_id.hex()))
            elif owner == lender:
                self._release_when_dropped(record, owner, object_id)
                return record
            else:
                self._unconfirmed[object_id] = (record, [])
                self._outbox[owner].append(BorrowObject(object_id))
        if lender and object_id in self._unconfirmed:
            _, lenders = self._unconfirmed[object_id]
            lenders.append((lender, ReleaseObject(object_id)))
        elif lender:
            self._outbox[lender].append(ReleaseObject(object_id))
        return record

    def borrow_and_tell(
        self, object_id: ObjectId, owner: str, sender: str, receipt: Message
    ) -> ObjectRecord:
        """Like `borrow`, for a sender that holds the object until it gets the receipt."""
        record = self.borrow("", object_id, owner)
        if object_id in self._unconfirmed:
            _, lenders = self._unconfirmed[object_id]
            lenders.append((sender, receipt))
        else:
            self._outbox[sender].append(receipt)
        return record

    # Messages

    def on_borrow_object(self, peer: str, message: BorrowObject) -> None:
        record = self.find_own(message.object_id)
        if record is not None:
            self._add_borrower(peer, message.object_id, record)
        self._outbox[peer].append(ObjectBorrowed(message.object_id))

    def on_object_borrowed(self, peer: str, message: ObjectBorrowed) -> None:
        if message.object_id in self._unconfirmed:
            record = self._release_lenders(message.object_id)
            self._release_when_dropped(record, peer, message.object_id)

    def on_release_object(self, peer: str, message: ReleaseObject) -> None:
        lent = self._lent.get(peer)
        if lent is not None and (records := lent.get(message.object_id)):
            records.pop()
            if not records:
                del lent[message.object_id]
                if not lent:
                    del self._lent[peer]

    def forget_peer(self, peer: str) -> None:
        """Ends a dead peer's borrows, and stops waiting for it to confirm those of this process."""
        self._lent.pop(peer, None)
        self._children.discard(peer)
        for object_id, (record, _) in list(self._unconfirmed.items()):
            if record.origin.address == peer:
                self._release_lenders(object_id)

    def close(self) -> None:
        self._lent.clear()
        self._unconfirmed.clear()

    def check(self) -> None:
        assert all(lent and all(lent.values()) for lent in self._lent.values())

    def _serialize(self, value: PackedValue, with_backups: bool) -> SerializedValue:
        references = [(self._publish(record), record.origin.address) for record in value.contained]
        serialized = SerializedValue(value.data, references, value.failure)
        if references and with_backups:
            serialized.backups = _backups_of(value.contained)
        return serialized

    def _name_source(self, value: WireValue, record: ObjectRecord) -> None:
        """Lets the receiver of a stored argument ask for it again, should it be lost."""
        if isinstance(value, SerializedValue) and isinstance(value.data, BlobLocation):
            value.source = (self._publish(record), record.origin.address)

    def _publish(self, record: ObjectRecord) -> ObjectId:
        """Makes a record findable by its id, since another process may now ask about it."""
        object_id = record.object_id
        if object_id not in self._records:
            self._records[object_id] = record
        return object_id

    def _add_borrower(self, peer: str, object_id: ObjectId, record: ObjectRecord) -> None:
        self._lent.setdefault(peer, {}).setdefault(object_id, []).append(record)

    def _release_when_dropped(self, record: ObjectRecord, owner: str, object_id: ObjectId) -> None:
        record.release_message = ReleaseMessage(
            self._release_queue, owner, ReleaseObject(object_id)
        )

    def _release_lenders(self, object_id: ObjectId) -> ObjectRecord:
        record, lenders = self._unconfirmed.pop(object_id)
        for lender, release in lenders:
            self._outbox[lender].append(release)
        return record


def _backups_of(records: list[ObjectRecord]) -> list[tuple[int, bytes | BlobLocation]]:
    """The known values of these records, by position, as far as they fit the limits."""
    backups: list[tuple[int, bytes | BlobLocation]] = []
    bytes_left = _INLINE_BACKUP_BYTES
    for position, record in enumerate(records[:_MOST_BACKUPS]):
        value = record.value or getattr(record, "backup", None)
        if isinstance(value, PackedValue):  # References within it would have to be lent too.
            value = None if value.contained or value.failure else value.data
        size = len(value) if isinstance(value, bytes) else 0
        if value is not None and size <= bytes_left:
            bytes_left -= size
            backups.append((position, value))
    return backups
