"""One process's record of an object, and of a value.

Within a process, Python's own reference counting does the work: whatever needs an object holds
its record. A small result that was never shared is freed by being forgotten. Where another process
must hear of the end (of a blob, a borrowed object or an actor), a `ReleaseMessage` is attached.
"""

import pickle
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, Protocol

from shoal._core.ids import ObjectId, ProcessId, index_of, make_object_id, owner_of, task_number_of
from shoal._core.protocol.messages import BlobLocation, FailureKind, Message, Placement
from shoal._support.finalizers import Finalizer, WeakValues
from shoal._support.pickle_names import entry_point
from shoal._support.tracked import Tracked
from shoal.exceptions import RayError


class ReleaseQueue:
    """Messages left by finalizers, which run in any thread and so may do no more than that."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.queue: deque[tuple[str, Message]] = deque()
        self.wake = wake  # Has the queue emptied soon.


class ReleaseMessage(Finalizer):
    """Sends a message when it becomes garbage, unless it has been cancelled."""

    __slots__ = ()

    def __init__(self, release_queue: ReleaseQueue, peer: str, message: Message) -> None:
        super().__init__(partial(release_queue.queue.append, (peer, message)), release_queue.wake)


class PackedValue:
    """A value that is more than a plain pickle: it is in a store, is an error, or has references.

    It keeps the objects that it refers to alive.
    """

    __slots__ = (
        "data",
        "contained",
        "failure",
        "release_message",
        "is_fetched",
        "source",
        "__weakref__",
    )

    def __init__(
        self,
        data: bytes | BlobLocation,
        contained: "list[ObjectRecord]",
        failure: FailureKind = FailureKind.NONE,
    ) -> None:
        self.data = data
        self.contained = contained
        self.failure = failure
        # Frees its blob, or reports an error that nobody looked at.
        self.release_message: ReleaseMessage | None = None
        # None until its blob is asked to be brought to this node, and False while that goes on.
        self.is_fetched: bool | None = None
        # For a stored argument, at its worker: the object that it is the value of, and the owner.
        self.source: tuple[ObjectId, str] | None = None

    def mark_seen(self) -> None:
        """If this is an error, keeps it from being reported as ignored."""
        if self.failure and self.release_message is not None:
            self.release_message.cancel()


Value = bytes | PackedValue
"""A plain pickle, or anything more than that."""


def failure_of(error: RayError) -> PackedValue:
    """The value of an object that failed through no fault of the user's code."""
    return PackedValue(pickle.dumps(error), [], FailureKind.SYSTEM)


def system_failure(pickled_error: bytes) -> PackedValue:
    """Like `failure_of`, for an error that another process has pickled."""
    return PackedValue(pickled_error, [], FailureKind.SYSTEM)


def data_of(value: Value | None) -> bytes | BlobLocation | None:
    """A value's pickle, or where in a store that lies."""
    return value.data if isinstance(value, PackedValue) else value


def failure_in(value: Value | None) -> FailureKind:
    """The kind of error that a value is. `FailureKind.NONE` is false."""
    return value.failure if isinstance(value, PackedValue) else FailureKind.NONE


def inline_size(value: Value | None) -> int:
    """How many bytes a value adds to a message. One in a store counts as none."""
    data = data_of(value)
    return len(data) if isinstance(data, bytes) else 0


class Origin:
    """The process that owns some objects, as this process sees it between `init` and `shutdown`."""

    __slots__ = ("address", "process_id", "references")

    def __init__(self, address: str, process_id: ProcessId, references: object) -> None:
        self.address = address
        self.process_id = process_id
        # The `References` that keeps these records. Each `init` makes a new one.
        self.references = references


class LeaseAgent(str):
    """The address of a lease's agent, which also knows why the lease is on that node.

    Each result notes the agent that made it anyway, so this explains it at no cost to the task.
    """

    __slots__ = ("placement",)
    placement: Placement


class ObjectRecord(Tracked):
    """What this process knows of one object, be it its own or a borrowed one."""

    __slots__ = (
        "origin",
        "number",
        "index",
        "value",
        "waiters",
        "task",
        "made_on",
        "lineage_entry",
        "release_message",
        "backup",
        "__weakref__",
    )

    backup: bytes | BlobLocation
    """The value of a borrowed object, if a lender has sent it along. Otherwise it is unset."""

    def __init__(self, origin: Origin, number: int, index: int, value: Value | None = None) -> None:
        self.origin = origin
        self.number = number  # That of the task that makes it.
        self.index = index
        self.value = value  # None until it is known. Then the record is *settled*.
        self.waiters: list[Callable[[ObjectRecord], None]] | None = None
        self.made_on = ""  # The agent of the node that made it, if known.
        self.release_message: ReleaseMessage | None = None
        # These two are opaque here. Read them with `pending_task_of` and `lineage_entry_of`.
        self.task: object = None
        self.lineage_entry: object = None

    @property
    def object_id(self) -> ObjectId:
        return make_object_id(self.number, self.origin.process_id, self.index)

    def publish(self) -> ObjectId:
        """Makes the record findable by its id, for as long as it lives."""
        object_id = self.object_id
        published_records[object_id] = self
        return object_id

    def reduce_tracked(self) -> tuple[Any, ...]:
        return find_record, (self.publish(), self.origin.address)

    def __reduce__(self) -> tuple[Any, ...]:
        handler = _out_of_band_handler
        if handler is not None and (reduced := handler.hand_over(self, sys._getframe(1))):
            return reduced
        # The program itself is pickling it. Nobody can tell where the bytes go, so it is kept.
        _kept_out_of_band.add(self)
        if handler is not None:
            handler.on_reference_pickled()
        return self.reduce_tracked()


RecordsById = WeakValues[ObjectId, ObjectRecord]

published_records: RecordsById = WeakValues()


class OutOfBandHandler(Protocol):
    """Deals with references that a program pickles and passes on by its own means."""

    def hand_over(self, record: ObjectRecord, pickling: FrameType) -> tuple[Any, ...] | None:
        """How to pickle a record, if the code in that frame sends it where it can be followed."""

    def on_reference_pickled(self) -> None:
        """The object must now last for as long as the job."""

    def borrow_unpickled(self, object_id: ObjectId, owner: str) -> ObjectRecord:
        """Borrows an object that no process has lent to this one."""


# These are global because pickle gives `__reduce__` and `find_record` no context.
_out_of_band_handler: OutOfBandHandler | None = None
_kept_out_of_band: set[ObjectRecord] = set()


def connect_out_of_band(handler: OutOfBandHandler) -> None:
    global _out_of_band_handler
    _out_of_band_handler = handler


def disconnect_out_of_band() -> None:
    """Also lets go of the objects whose references the program has pickled."""
    global _out_of_band_handler
    _out_of_band_handler = None
    _kept_out_of_band.clear()


def make_record(object_id: ObjectId, owner: str, references: object) -> ObjectRecord:
    origin = Origin(owner, owner_of(object_id), references)
    return ObjectRecord(origin, task_number_of(object_id), index_of(object_id))


@entry_point("find_object")
def find_record(object_id: ObjectId, owner: str) -> ObjectRecord:
    """Unpickles a record."""
    record = published_records.get(object_id)
    if record is not None:
        return record
    if _out_of_band_handler is None:
        return make_record(object_id, owner, references=None)
    return _out_of_band_handler.borrow_unpickled(object_id, owner)
