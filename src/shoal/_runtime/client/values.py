"""Moves values in and out of the node's object store.

`StoreClient` decides what to say to the agent. This module does the waiting and the copying, and
waits for lost values to be made again.
"""

import sys
import time
from collections.abc import Container
from typing import TYPE_CHECKING, Any, Protocol

from shoal._core.owner.owner import Owner
from shoal._core.owner.records import ObjectRecord, PackedValue, Value, data_of
from shoal._core.owner.wait_reports import Awaited
from shoal._core.protocol.messages import (
    BlobLocation,
    Job,
    Question,
    ReplyT,
)
from shoal._core.store.client import StoreClient, WhenPrefetched
from shoal._runtime.client.reactor import Condition, Reactor
from shoal._runtime.limits import naming_limits
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.node_folder import Site
from shoal._runtime.serialization import import_path, script_names
from shoal._runtime.serialization.layout import Buffer, MapPrivately, Pickled, StoredBytes, loads
from shoal._runtime.serialization.pickling import INLINE_LIMIT
from shoal.exceptions import (
    GetTimeoutError,
    ObjectLostError,
    OwnerDiedError,
    RayError,
    RaySystemError,
)

if TYPE_CHECKING:
    from shoal._runtime.store.mapped import MappedStore


class _Call(Protocol):
    """The task or actor call that this thread is running."""

    lost_input: BlobLocation | None


class ClusterAccess(Protocol):
    """What `ValueStore` uses of this process's connection to its cluster."""

    address: str
    agent: str
    job: Job
    site: Site
    owner: Owner
    endpoint: Endpoint
    reactor: Reactor

    def ask(
        self, peer: str, question: Question[ReplyT], timeout_s: float | None = None
    ) -> ReplyT: ...

    def block(
        self, ready: Condition, timeout_s: float | None, awaited: Awaited | None = None
    ) -> bool: ...

    def current_call(self) -> _Call | None: ...


class ValueStore:
    """Turns pickles into values that can be sent, and those back into Python objects."""

    def __init__(self, shell: ClusterAccess) -> None:
        self._shell = shell
        self._references = shell.owner.references
        self._store_client = StoreClient(shell.agent, shell.endpoint.outbox, shell.owner)
        self._agent = shell.agent
        self._mapped: MappedStore | None = None
        import_path.set_initial([*shell.job.sys_path, *sys.path])
        if shell.job.driver != shell.address:
            script_names.serve_as_main()

    def pack_pickle(self, data: bytes, contained: list[Any], owner: str) -> Value:
        """Like `place`, for a pickle without out-of-band buffers."""
        if len(data) <= INLINE_LIMIT:
            return PackedValue(data, contained) if contained else data
        return self.place(Pickled([data], [], contained), owner)

    def place(self, pickled: Pickled, owner: str) -> PackedValue:
        """Keeps a small value here, and writes a large one to the store."""
        if pickled.size <= INLINE_LIMIT:
            return PackedValue(pickled.to_bytes(), pickled.contained)
        return self._write([pickled], owner)[0]

    def place_all(self, pickles: list[bytes | Pickled], owner: str) -> list[Value]:
        """Like `place`, with one question to the agent for them all."""
        large = {
            index: pickled
            for index, pickled in enumerate(pickles)
            if isinstance(pickled, Pickled) and pickled.size > INLINE_LIMIT
        }
        written = iter(self._write(list(large.values()), owner) if large else ())
        values: list[Value] = []
        for index, pickled in enumerate(pickles):
            if isinstance(pickled, bytes):
                values.append(pickled)
            else:
                values.append(next(written) if index in large else self.place(pickled, owner))
        return values

    def unpack(
        self,
        values: list[Value],
        records: list[ObjectRecord] | None = None,
        timeout_s: float | None = None,
    ) -> list[Any]:
        """The Python objects. If any value is an error, the first such is raised instead.

        `records` are the objects that the values belong to, through which lost ones are made again.
        Without them, the values are taken to be a call's arguments.
        """
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        views: dict[int, StoredBytes] = {}
        sources = None
        while blobs := _unread_blobs(values, views):
            if lost := self._read(blobs, views, deadline):
                if sources is None:
                    sources = dict(enumerate(records)) if records else self._sources(values, lost)
                values = self._recover(values, sources, lost, deadline)
        return [
            load(*views[index]) if index in views else load(data_of(value))  # type: ignore[arg-type]
            for index, value in enumerate(values)
        ]

    def is_here(self, value: Value) -> bool:
        return self._store_client.is_here(value)

    def prefetch(self, value: PackedValue, then: WhenPrefetched | None = None) -> None:
        """Asks the agent to bring a value from another node. Call it inside a step."""
        self._store_client.prefetch(value, then)

    def close(self) -> None:
        """Call it before disconnecting, so that the agent can release what is not being read."""
        mapped, self._mapped = self._mapped, None
        if mapped is not None:
            mapped.close()

    def _write(self, pickles: list[Pickled], owner: str) -> list[PackedValue]:
        write = self._store_client.begin_write([pickled.size for pickled in pickles], owner)
        blocks = self._shell.ask(self._agent, write.question)
        store = self._map_store()
        for block, pickled in zip(blocks, pickles, strict=True):
            store.write(block, pickled.size, pickled.parts)
        contained = [pickled.contained for pickled in pickles]
        return self._shell.reactor.step(self._store_client.finish_write, write, contained)

    def _read(
        self, blobs: dict[int, BlobLocation], views: dict[int, StoredBytes], deadline: float | None
    ) -> dict[int, BlobLocation]:
        """Adds the blobs to `views`, and returns those that are lost."""
        read = self._store_client.begin_read(blobs)
        timeout_s = _time_left(deadline) if read.needs_transfer else None
        try:
            reply = self._shell.ask(self._agent, read.question, timeout_s)
        except TimeoutError:
            raise GetTimeoutError("Get timed out: an object is still on its way here.") from None
        result = read.finish(reply)
        for index, blob in result.pinned.items():
            views[index] = self._map_store().read(blob)
        return result.lost

    def _sources(
        self, arguments: list[Value], lost: dict[int, BlobLocation]
    ) -> dict[int, ObjectRecord]:
        """Borrows the objects behind the arguments of an actor's constructor, to recover them.

        Any other call raises instead, and goes back to its caller, which recovers the argument.
        """
        sources = {
            index: argument.source
            for index, argument in enumerate(arguments)
            if isinstance(argument, PackedValue) and argument.source is not None
        }
        call = self._shell.current_call()
        index, blob = next(iter(lost.items()))
        if call is not None and index in sources:
            call.lost_input = blob
            raise ObjectLostError(blob.key.hex())
        _check_recoverable(lost, sources)
        return {
            index: self._shell.reactor.step(self._references.borrow, "", object_id, owner)
            for index, (object_id, owner) in sources.items()
        }

    def _recover(
        self,
        values: list[Value],
        sources: dict[int, ObjectRecord],
        lost: dict[int, BlobLocation],
        deadline: float | None,
    ) -> list[Value]:
        """Waits until each lost value has been replaced, and returns all the values."""
        _check_recoverable(lost, sources)
        replacements = {
            index: self._shell.reactor.step(self._shell.owner.objects.recover, sources[index], blob)
            for index, blob in lost.items()
        }

        def are_all_replaced() -> bool:
            return all(record.value for record in replacements.values())

        awaited = ([sources[index] for index in lost], True)
        if not self._shell.block(are_all_replaced, _time_left(deadline), awaited):
            raise GetTimeoutError("Get timed out: a lost object is still being made again.")
        values = list(values)
        for index, record in replacements.items():
            assert record.value is not None
            values[index] = record.value
        return values

    def _map_store(self) -> "MappedStore":
        mapped = self._mapped
        if mapped is None:
            with naming_limits("open the object store"):
                # Imported late, for start-up time: many programs have no large values.
                from shoal._runtime.store.mapped import MappedStore

                mapped = MappedStore(self._shell.site.folder, self._shell.address)
            mapped = self._shell.reactor.step(self._keep_first, mapped)
        return mapped

    def _keep_first(self, mapped: "MappedStore") -> "MappedStore":
        """A step, so that `close` knows of every view even if threads map the store at once."""
        if self._mapped is None:
            self._mapped = mapped
        return self._mapped


def _check_recoverable(lost: dict[int, BlobLocation], sources: Container[int]) -> None:
    """An argument that was passed by value was stored by the caller, which must have died."""
    for index, blob in lost.items():
        if index not in sources:
            raise OwnerDiedError(blob.key.hex(), blob.owner)


def _time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())


def _unread_blobs(values: list[Value], views: dict[int, StoredBytes]) -> dict[int, BlobLocation]:
    """The blobs that have no view yet, by position. Raises the first value that is an error."""
    blobs = {}
    for index, value in enumerate(values):
        if isinstance(value, PackedValue) and index not in views:
            if value.failure:
                raise _first_error(values, value)
            if isinstance(value.data, BlobLocation):
                blobs[index] = value.data
    return blobs


def _first_error(values: list[Value], first: PackedValue) -> RayError:
    for value in values:  # One error is raised for them all, so none of them went unnoticed.
        if isinstance(value, PackedValue):
            value.mark_seen()
    assert isinstance(first.data, bytes)
    error: RayError = load(first.data)
    return error


def load(data: Buffer, map_privately: MapPrivately | None = None) -> Any:
    """Unpickles a value. A failure to do so is a `RaySystemError`, as in Ray."""
    try:
        return loads(data, map_privately)
    except RayError:
        raise
    except Exception as error:
        raise RaySystemError(
            f"Could not deserialize a value: {type(error).__name__}: {error}"
        ) from error
