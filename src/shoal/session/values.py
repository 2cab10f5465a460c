"""Moves values in and out of the node's object store."""

import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from shoal.exceptions import (
    GetTimeoutError,
    LocalRayletDiedError,
    ObjectLostError,
    OwnerDiedError,
    RayError,
    RaySystemError,
)
from shoal.owner.records import Farewell, Packed, Record, Value
from shoal.store.catalog import FREED
from shoal.store.serialization import INLINE_LIMIT, Pickled, loads
from shoal.wire.folder import connect_local
from shoal.wire.messages import Block, Create, Free, Pin, Seal, Stored, Unpin
from shoal.wire.questions import Inquiry

if TYPE_CHECKING:
    from shoal.session.session import Session
    from shoal.store.arena import Arena

ARENA_SOCKET = "store"


class Values:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._references = session.owner.references
        self._farewells = session.owner.farewells
        self._agent = session.agent
        self._arena: Arena | None = None

    def pack_pickle(self, data: bytes, contained: list[Any], owner: str) -> Value:
        if len(data) <= INLINE_LIMIT:
            return Packed(data, contained) if contained else data
        return self.place(Pickled([data], [], contained), owner)

    def place(self, pickled: Pickled, owner: str) -> Packed:
        """Keeps a small value here, and writes a large one to the store."""
        if pickled.size <= INLINE_LIMIT:
            return Packed(pickled.to_bytes(), pickled.contained)
        key = self._new_key()
        give_up = Farewell(self._farewells, self._agent, Unpin(key))
        block = Block(*self._session.ask(self._agent, Create(0, key, pickled.size, owner)))
        self._open_arena().write(block, pickled.size, pickled.parts)
        packed = Packed(Stored(key, pickled.size, self._agent), pickled.contained)
        self._session.reactor.step(self._seal, key, packed, give_up)
        return packed

    def unpack(
        self,
        values: list[Value],
        records: list[Record] | None = None,
        timeout_s: float | None = None,
    ) -> list[Any]:
        """Raises the first failure among them. `records` serve to name them in errors."""
        stored: dict[int, Stored] = {}
        for index, value in enumerate(values):
            if isinstance(value, Packed):
                if value.failure:
                    raise _first_error(values, value)
                if isinstance(value.data, Stored):
                    stored[index] = value.data
        views = self._pin(stored, records, timeout_s) if stored else {}
        return [
            load(value if isinstance(value, bytes) else views.get(index) or value.data)  # type: ignore[arg-type]
            for index, value in enumerate(values)
        ]

    def is_here(self, value: Value) -> bool:
        if isinstance(value, bytes) or isinstance(value.data, bytes):
            return True
        return value.data.agent == self._agent or value.is_fetched is True

    def prefetch(self, value: Packed, then: Callable[[], None] | None = None) -> None:
        """Part of a step: has the agent bring a value from another node."""
        assert isinstance(value.data, Stored)
        if value.is_fetched is None or then is not None:
            value.is_fetched = value.is_fetched or False
            pin = self._new_key()
            arrived = partial(self._on_prefetched, value, pin, then)
            self._session.owner.questions.ask(self._agent, Pin(0, [(pin, value.data)]), arrived)

    def close(self) -> None:
        self._arena = None

    def _on_prefetched(
        self, value: Packed, pin: bytes, then: Callable[[], None] | None, _: Inquiry
    ) -> None:
        value.is_fetched = True
        self._session.station.outbox[self._agent].append(Unpin(pin))
        if then is not None:
            then()

    def _seal(self, key: bytes, packed: Packed, give_up: Farewell) -> None:
        give_up.call_off()
        packed.farewell = Farewell(self._farewells, self._agent, Free(key))
        self._session.station.outbox[self._agent].append(Seal(key))

    def _pin(
        self, stored: dict[int, Stored], records: list[Record] | None, timeout_s: float | None
    ) -> dict[int, memoryview]:
        pins = [(self._new_key(), blob) for blob in stored.values()]
        unpins = [Farewell(self._farewells, self._agent, Unpin(pin)) for pin, _ in pins]
        is_local = all(blob.agent == self._agent for blob in stored.values())
        try:
            places = self._session.ask(self._agent, Pin(0, pins), None if is_local else timeout_s)
        except TimeoutError:
            raise GetTimeoutError("Get timed out: an object is still on its way here.") from None
        arena = self._open_arena()
        views = {}
        for (index, blob), place, unpin in zip(stored.items(), places, unpins, strict=True):
            if isinstance(place, str):
                name = (records[index].object_id if records else blob.key).hex()
                # A blob that is still referenced is freed only when its owner dies.
                raise (
                    OwnerDiedError(name) if place == FREED else ObjectLostError(name, detail=place)
                )
            views[index] = arena.read(msgspec.convert(place, Block), blob.size, unpin)
        return views

    def _new_key(self) -> bytes:
        references = self._references
        return references.origin.process_id + references.next_number().to_bytes(8)

    def _open_arena(self) -> "Arena":
        if self._arena is None:
            from shoal.store.arena import Arena

            try:
                with connect_local(self._session.site.folder, ARENA_SOCKET) as sock:
                    _, (fd,), _, _ = socket.recv_fds(sock, 1, 1, socket.MSG_CMSG_CLOEXEC)
            except (ConnectionError, FileNotFoundError, ValueError):
                raise LocalRayletDiedError from None
            self._arena = Arena(fd)
        return self._arena


def _first_error(values: list[Value], first: Packed) -> RayError:
    for value in values:  # One error is raised for them all, so none of them went unnoticed.
        if isinstance(value, Packed):
            value.mark_seen()
    assert isinstance(first.data, bytes)
    error: RayError = load(first.data)
    return error


def load(data: bytes | memoryview) -> Any:
    try:
        return loads(data)
    except RayError:
        raise
    except Exception as error:
        raise RaySystemError(
            f"Could not deserialize a value: {type(error).__name__}: {error}"
        ) from error
