"""Keeps an object alive while `multiprocessing` carries a reference to it to another process.

The receiver borrows the object, and then tells the sender. If no process receives the reference,
the sender lets go once none can any more.
"""

import itertools
import select
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from shoal._core.ids import ObjectId
from shoal._core.owner.records import ObjectRecord
from shoal._core.protocol.messages import ReferenceReceived
from shoal._runtime.client.children import parents
from shoal._runtime.client.children.parents import Parent
from shoal._runtime.client.shell import OwnerShell

Receive = Callable[[Parent, int, ObjectId, str], ObjectRecord]
"""Unpickles a reference, given the sender, the handover's number, the object and its owner."""

_CHECK_INTERVAL_S = 1.0


class _Handover(NamedTuple):
    record: ObjectRecord
    # The `Popen` of a child that is being spawned, or else the connection or the queue.
    carrier: weakref.ref[Any]


class Handovers:
    """The `OutOfBandHandler` of a process: it sees each reference that the program pickles."""

    def __init__(self, shell: OwnerShell, this_process: Parent, receive: Receive) -> None:
        self._shell = shell
        self._this_process = this_process
        self._receive = receive
        self._under_way: dict[int, _Handover] = {}
        self._next_number = itertools.count().__next__
        self._has_timer = False

    def hand_over(self, record: ObjectRecord, pickling: FrameType) -> tuple[Any, ...] | None:
        shell = self._shell
        if record.origin.references is not shell.references or shell.reactor.failure is not None:
            return None
        carrier = _carrier_of(pickling)
        if carrier is None:
            return None
        number = self._next_number()
        shell.reactor.step(self._add, number, _Handover(record, weakref.ref(carrier)))
        return self._receive, (self._this_process, number, record.publish(), record.origin.address)

    def on_reference_pickled(self) -> None:
        if self._shell.role is not None:  # A driver lasts for as long as its job anyway.
            self._shell.owner.stay_until_job_ends()

    def borrow_unpickled(self, object_id: ObjectId, owner: str) -> ObjectRecord:
        return self._shell.reactor.step(self._shell.references.borrow, "", object_id, owner)

    def on_reference_received(self, peer: str, message: ReferenceReceived) -> None:
        self._under_way.pop(message.handover, None)

    def _add(self, number: int, handover: _Handover) -> None:
        self._under_way[number] = handover
        self._set_timer()

    def _set_timer(self) -> None:
        if self._under_way and not self._has_timer:
            self._has_timer = True
            self._shell.loop.clock.after(_CHECK_INTERVAL_S, self._drop_undeliverable)

    def _drop_undeliverable(self) -> None:
        self._has_timer = False
        carriers = {id(each.carrier): each.carrier for each in self._under_way.values()}
        finished = {key for key, carrier in carriers.items() if _has_finished(carrier())}
        self._under_way = {
            number: handover
            for number, handover in self._under_way.items()
            if id(handover.carrier) not in finished
        }
        self._set_timer()


def _carrier_of(pickling: FrameType) -> object | None:
    """What the pickle is for, if `multiprocessing` is making it.

    This goes by the caller, since to register with that package would mean to import it.
    """
    sending = pickling.f_back
    if pickling.f_globals.get("__name__") != "multiprocessing.reduction" or sending is None:
        return None
    if not sending.f_globals.get("__name__", "").startswith("multiprocessing."):
        return None
    variables = sending.f_locals
    # A method of a connection, a queue or a `Popen`, or else the thread that feeds a `Queue`.
    carrier = variables.get("self") or getattr(variables.get("send_bytes"), "__self__", None)
    if isinstance(variables, dict):  # Before Python 3.13 it is a copy, which would keep the value.
        variables.clear()
    return carrier


def _has_finished(carrier: Any) -> bool:
    """Whether nothing that was given to it can be received any more."""
    if hasattr(carrier, "duplicate_for_child"):
        return _has_ended(carrier)
    if carrier is not None and not getattr(carrier, "closed", False):
        return False
    if parents.is_multiprocessing_child():  # Its parent may have the other end.
        return False
    children = list(sys.modules["multiprocessing.process"]._children)
    return all(_has_ended(popen) for child in children if (popen := child._popen) is not None)


def _has_ended(popen: Any) -> bool:
    """Unlike `Popen.poll`, this does not reap the child, which the program may be doing."""
    if popen.returncode is not None:
        return True
    if not hasattr(popen, "pid") or not hasattr(popen, "sentinel"):  # It is still being started.
        return False
    poll = select.poll()
    poll.register(popen.sentinel, select.POLLIN)
    return bool(poll.poll(0))
