"""What simulated drivers and workers have in common: an `Owner`, and user code to run.

User code is a generator. Where real code would block, it yields a number of seconds to sleep or a
condition to wait for, and the process resumes it in a later step.
"""

import pickle
import weakref
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, cast

import msgspec

from shoal._core.explain.watcher import WaitWatcher
from shoal._core.owner.owner import Owner, OwnerHooks
from shoal._core.owner.records import ObjectRecord, PackedValue, RecordsById, Value
from shoal._core.protocol.addresses import name_of
from shoal._core.protocol.messages import (
    BlobLocation,
    ErrorIgnored,
    FollowMembers,
    Job,
    ProcessReport,
    QueryProcess,
    Question,
    ReplyT,
    WaitQuery,
    WaitReport,
)
from shoal._core.store.client import StoreClient
from shoal.sim.engine.timeline import Action, do_nothing, never
from shoal.sim.engine.world import Process
from shoal.sim.history import WorkHistory
from shoal.sim.processes.node import Node
from shoal.sim.processes.outbox import RecordingOutbox
from shoal.sim.task_script import TaskScript

Wait = float | Callable[[], object]
"""Seconds to sleep, or a condition."""

UserCode = Generator[Wait, None, Any]


class Interrupt(BaseException):
    """Thrown into user code to stop it, as a signal does in a real worker."""


class ArgumentLost(Exception):
    """A value could not be read, because its blob is gone from the store."""

    def __init__(self, stored: BlobLocation) -> None:
        self.stored = stored


class Content(NamedTuple):
    """A deserialized value, and the references inside it."""

    value: Any
    nested_refs: list[ObjectRecord]


class OwnerProcess(Process):
    """A process that owns objects and submits work: a driver or a worker."""

    def __init__(self, node: Node, name: str, job: Job) -> None:
        address = node.address_for(name)
        outbox = RecordingOutbox(node.world.history, address)
        super().__init__(node.world, address, node.host, outbox=outbox)
        self.node = node
        self.job = job
        self.records_by_id: RecordsById = RecordsById()
        hooks = OwnerHooks(
            wake=do_nothing,
            fence=self.channels.fence,
            collect_garbage=do_nothing,
            on_late_calls=do_nothing,
            on_rerun=do_nothing,
        )
        self.owner = Owner(
            address=self.address,
            agent=node.address,
            job=job,
            outbox=self.outbox,
            clock=self.clock,
            router=self.channels.router,
            hooks=hooks,
            records=self.records_by_id,
        )
        self.references = self.owner.references
        self.store = StoreClient(node.address, self.outbox, self.owner)
        self.warnings: list[str] = []
        self.watch = WaitWatcher(self.owner, self.outbox, self.clock, self.warnings.append)
        self.channels.router.add(self.watch, self)

        self.outbox[node.address].append(FollowMembers())
        self._code: UserCode | None = None
        self._waits_for: Callable[[], object] = lambda: True
        self._interrupt = False

    def on_query_process(self, peer: str, message: QueryProcess) -> None:
        """Simulated programs are only ever asked what they wait for."""
        report = ProcessReport(waits=self.describe_waits(message.query.waits[self.address]))
        self.outbox[peer].append(message.answer(msgspec.msgpack.encode(report)))

    def on_error_ignored(self, peer: str, message: ErrorIgnored) -> None:
        """A real driver would print it."""

    def describe_waits(self, query: WaitQuery) -> WaitReport:
        return self.owner.wait_reporter.describe_waits(query)

    def begin(self, code: UserCode) -> None:
        """Starts user code, in the next step."""
        self._code = code
        self._waits_for = lambda: True
        self.world.after(0, self.step)

    def interrupt_code(self) -> None:
        self._interrupt = True

    def exit(self) -> None:
        self.channels.flush()
        self.node.end_process(name_of(self.address))

    def crash(self) -> None:
        self.world.history.crashed.add(self.address)
        self.node.end_process(name_of(self.address))

    def handle_event(self, action: Action, args: tuple[Any, ...]) -> None:
        action(*args)
        self.clock.run_due()
        while self.is_alive and self._code is not None and (self._interrupt or self._waits_for()):
            self._advance(self._code)
            self._send_messages()
        self._send_messages()

    def check(self) -> None:
        self.owner.check()

    def ask(self, peer: str, question: Question[ReplyT]) -> Generator[Wait, None, ReplyT]:
        pending_reply = self.owner.questions.ask(peer, question)
        yield lambda: pending_reply.settled
        # None if the peer is lost, which it is only to a process whose node has been declared dead.
        return cast(ReplyT, pending_reply.reply_or_none())

    def pack(self, value: Any, nested_refs: list[ObjectRecord], size: int, owner: str) -> UserCode:
        """Serializes a value and returns the `Value`. With a `size`, it goes into the store."""
        if not size:
            data = pickle.dumps(value)
            return PackedValue(data, nested_refs) if nested_refs else data
        write = self.store.begin_write([size], owner)
        (block,) = yield from self.ask(self.node.address, write.question)
        (key,) = write.question.sizes
        self.node.write(block, key, size, value)
        return self.store.finish_write(write, [nested_refs])[0]

    def put(self, value: Any, size: int) -> UserCode:
        """Returns the `ObjectRecord` of a new object."""
        packed = yield from self.pack(value, [], size, self.address)
        record = ObjectRecord(self.references.origin, self.references.next_number(), 0, packed)
        work = WorkHistory(
            self.address, record.number, TaskScript(0), weakref.ref(record), is_put=True
        )
        work.stored_on = {self.node.node_key} if size else set()
        self.world.history.add(work)
        return record

    def block(
        self, condition: Callable[[], object], awaited: ObjectRecord | None = None
    ) -> UserCode:
        """Waits as `get` does. A worker also lends out its CPUs meanwhile."""
        yield condition

    def get(self, record: ObjectRecord) -> UserCode:
        """Returns the `Content` of an object, which is reconstructed if it is lost."""
        self.owner.objects.request(record)
        current = record
        while True:
            yield from self.block(lambda waited=current: waited.value is not None, current)  # type: ignore[misc]
            assert current.value is not None
            try:
                return (yield from self.unpack(current.value))
            except ArgumentLost as lost:
                current = self.owner.objects.recover(record, lost.stored)

    def unpack(self, value: Value) -> UserCode:
        """Returns the `Content` of a value, or raises the error that it holds."""
        if not isinstance(value, PackedValue):
            return Content(pickle.loads(value), [])
        stored = value.data
        if isinstance(stored, bytes):
            if value.failure:
                raise pickle.loads(stored)
            return Content(pickle.loads(stored), value.contained)
        read = self.store.begin_read({0: stored})
        pinned, lost = read.finish((yield from self.ask(self.node.address, read.question)))
        if lost:
            raise ArgumentLost(stored)
        yield self.world.network.delay(is_local=True)  # It stays pinned while it is read.
        content = self.node.read(pinned[0].block, stored.key)
        return Content(content, value.contained)

    def _advance(self, code: UserCode) -> None:
        """Runs user code up to its next wait."""
        interrupted, self._interrupt = self._interrupt, False
        self._waits_for = never
        try:
            wait = code.throw(Interrupt()) if interrupted else next(code)
        except StopIteration:
            self._code = None
            return
        if callable(wait):
            self._waits_for = wait
        else:
            wakes_at = self.world.now + wait
            self._waits_for = lambda: self.world.now >= wakes_at
            self.wake_after(wait)

    def _send_messages(self) -> None:
        while self.is_alive and (self.outbox or self.owner.release_queue.queue):
            self.owner.post_release_messages()
            self.channels.flush()
