"""The agent's record of its node's blobs: where each lies, and who still needs it.

A writer asks for a block, fills it and seals it. A reader pins the blob, and waits if it is not yet
complete. The block is released once the blob's owner has freed it (or died) and no process has it
pinned or locked (see `shoal._runtime.store.views`). `eviction.py` makes room when the arena
is full.

A blob from another node is pulled once, however many read it. That copy is owned by the agent that
it came from, which passes `FreeBlob` on. If that agent dies or leaves, a complete copy takes the
original's place, and the real owner is told.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from shoal._core.protocol.addresses import AGENT, name_of, node_key_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    AdoptBlob,
    BlobLocation,
    BlobPresence,
    BlobRecord,
    BlobRelocated,
    Block,
    ChooseSource,
    CreateBlobs,
    DescribeStore,
    FindBlobs,
    FreeBlob,
    OrphanedBlobs,
    PinBlobs,
    PinFailure,
    PinFailureReason,
    Ping,
    PrefetchBlobs,
    SealBlob,
    SuspectNode,
    UnpinBlob,
)
from shoal._core.protocol.questions import PendingReply, Questions
from shoal._core.store.blob import UNPLACED, Blob, PartialAnswer
from shoal._core.store.eviction import Evictor
from shoal._core.store.sources import Sources
from shoal._core.store.space import LOCK_CHECK_S, Space
from shoal._core.store.storage import Storage, presence_byte

GONE = PinFailure(PinFailureReason.GONE)
NO_ROOM = PinFailure(PinFailureReason.NO_ROOM)

_PULL_ATTEMPTS = 5
_PREFETCH_SHARE = 0.25  # Of the arena. No prefetch takes the blobs that are on their way above it.


class Catalog:
    """The blobs of one node. `changed` is called whenever the space that they use changes."""

    def __init__(
        self,
        address: str,
        outbox: Outbox,
        clock: Clock,
        storage: Storage,
        capacity: int,
        changed: Callable[[], None],
        questions: Questions,
    ) -> None:
        self._space = Space(clock, storage, capacity, changed)
        self.allocator = self._space.allocator
        self._evictor = Evictor(clock, self._space, storage, self._free)
        self._sources = Sources(address, outbox, questions, storage)
        self._address = address
        self._outbox = outbox
        self._clock = clock
        self._storage = storage
        self._questions = questions
        self._blobs: dict[bytes, Blob] = {}
        self._owned: dict[str, set[bytes]] = {}  # Keys by owner.
        self._pins: defaultdict[str, dict[bytes, Blob]] = defaultdict(dict)  # By peer.
        self._pin_numbers = itertools.count()
        self._pulling_bytes = 0

    def on_create_blobs(self, peer: str, message: CreateBlobs) -> None:
        answer = PartialAnswer(self._outbox, peer, message, len(message.sizes))
        for index, (key, size) in enumerate(message.sizes.items()):
            blob = self._add(key, size, message.owner)
            blob.writer = peer if peer != message.owner else ""
            self._pin(peer, key, blob)
            if blob.block is UNPLACED:
                placed = partial(self._on_placed, self._pin_here(blob), answer, index)
                self._evictor.enqueue(blob, placed)
            else:
                answer.add(index, blob.block)
        self._evictor.place_waiting()

    def on_seal_blob(self, peer: str, message: SealBlob) -> None:
        blob = self._pins[peer].pop(message.key)
        self._complete(blob, blob.block)
        self._unpin(blob)

    def on_pin_blobs(self, peer: str, message: PinBlobs) -> None:
        answer = PartialAnswer(self._outbox, peer, message, len(message.pins))
        for index, (pin, location) in enumerate(message.pins):
            blob = self._blobs.get(location.key)
            if blob is None and location.agent != self._address:
                blob = self._start_pull(location)
            if blob is None:
                answer.add(index, GONE)
                continue
            self._pin(peer, pin, blob)
            if blob.is_complete:
                answer.add(index, blob.block)
            else:
                blob.waiting.append((answer, index))
        self._evictor.place_waiting()

    def on_prefetch_blobs(self, peer: str, message: PrefetchBlobs) -> None:
        limit = self.allocator.capacity * _PREFETCH_SHARE
        for location in message.blobs:
            is_missing = location.key not in self._blobs and location.agent != self._address
            if is_missing and self._pulling_bytes + location.size <= limit:
                self._start_pull(location)
        self._evictor.place_waiting()

    def on_choose_source(self, peer: str, message: ChooseSource) -> None:
        blob = self._blobs.get(message.key)
        if blob is not None:
            blob.copied_to.add(peer)  # Wherever it gets its copy, it must be told to free it.
            if blob.source in ("", message.failed):
                blob.source = peer
        self._outbox[peer].append(message.answer(blob.source if blob else peer))

    def on_unpin_blob(self, peer: str, message: UnpinBlob) -> None:
        blob = self._pins[peer].pop(message.pin, None)
        if blob is not None:
            self._drop_pin(message.pin, blob)

    def on_free_blob(self, peer: str, message: FreeBlob) -> None:
        blob = self._blobs.get(message.key)
        # Another agent may free only a copy of its own blob, not one that has taken its place.
        if blob is not None and (peer == blob.owner or name_of(peer) != AGENT):
            self._free(blob)

    def on_adopt_blob(self, peer: str, message: AdoptBlob) -> None:
        blob = self._blobs.get(message.stored.key) or self._start_pull(message.stored)
        blob.is_adopted = True
        if blob.is_complete and blob.original is not None:
            self._take_over(blob, message.stored)
        self._evictor.place_waiting()

    def on_find_blobs(self, peer: str, message: FindBlobs) -> None:
        presences = [
            BlobPresence(blob.key, bool(blob.block.path), sorted(blob.copied_to))
            for blob in map(self._blobs.get, message.keys)
            # Nobody learns an original's key before it is written, although its seal may be late.
            if blob is not None and (blob.is_complete or blob.original is None)
        ]
        self._outbox[peer].append(message.answer(presences))

    def on_describe_store(self, peer: str, message: DescribeStore) -> None:
        self._outbox[peer].append(message.answer(self._space.usage(len(self._blobs))))

    def blobs_owned_elsewhere(self) -> list[BlobLocation]:
        """The blobs that would be lost with this node although their owners live on."""
        here = node_key_of(self._address)
        return [
            BlobLocation(blob.key, blob.size, self._address, blob.owner)
            for blob in self._blobs.values()
            if blob.original is None and blob.is_complete and node_key_of(blob.owner) != here
        ]

    def has_unsealed_result(self) -> bool:
        """Whether a worker has yet to seal a task's result.

        The result's owner may know of it already, because it hears from the worker directly.
        """
        return any(blob.writer and not blob.is_complete for blob in self._blobs.values())

    def describe(self) -> list[BlobRecord]:
        """Every blob that takes room, also one that is freed but still being read."""
        readers: dict[Blob, dict[str, None]] = {
            blob: {} for blob in (*self._blobs.values(), *self._space.locked)
        }
        for peer, pins in self._pins.items():
            for blob in pins.values():
                readers.setdefault(blob, {})[peer] = None
        return [
            BlobRecord(blob.key, blob.size, bool(blob.block.path), list(peers))
            for blob, peers in readers.items()
        ]

    def on_peer_lost(self, peer: str) -> None:
        self._drop_pins_of(peer)
        for blob in [self._blobs[key] for key in sorted(self._owned.get(peer, ()))]:
            if blob.original is not None and blob.is_complete:
                self._take_over(blob, blob.original)
            else:
                self._complete(blob, GONE)
                self._free(blob)
        self._owned.pop(peer, None)
        written: defaultdict[str, list[bytes]] = defaultdict(list)
        for blob in self._blobs.values():
            if blob.writer == peer:
                written[blob.owner].append(blob.key)
        for owner, keys in written.items():
            self._outbox[owner].append(OrphanedBlobs(peer, keys))

    def begin_sending(self, key: bytes, receiver: str) -> tuple[Block, bytes] | None:
        """Returns a blob's block and a pin. Nobody learns a key before the blob is written."""
        blob = self._blobs.get(key)
        if blob is None or (blob.original is not None and not blob.is_complete):
            return None
        blob.copied_to.add(receiver)
        return blob.block, self._pin_here(blob)

    def end_sending(self, pin: bytes) -> None:
        self._unpin(self._pins[self._address].pop(pin))

    def give_back_free_pages(self) -> None:
        self._space.give_back_free_pages()

    def close(self) -> None:
        """Frees all, so that a view that outlives the node keeps only its own pages in memory."""
        for blob in list(self._blobs.values()):
            self._free(blob)
        self.give_back_free_pages()

    def check(self) -> None:
        self.allocator.check()
        self._evictor.check()
        pinned = [blob for pins in self._pins.values() for blob in pins.values()]
        for blob in {*pinned, *self._blobs.values()}:
            assert blob.pin_count == pinned.count(blob)
        assert self._blobs.keys() == {key for keys in self._owned.values() for key in keys}

    def _add(self, key: bytes, size: int, owner: str) -> Blob:
        block = self._space.allocate_in_arena(size) or UNPLACED
        blob = self._blobs[key] = Blob(key, size, owner, block)
        self._index_by_owner(blob)
        return blob

    def _on_placed(self, pin: bytes, answer: PartialAnswer, index: int) -> None:
        blob = self._pins[self._address].pop(pin)
        answer.add(index, blob.block)
        self._unpin(blob)

    def _index_by_owner(self, blob: Blob) -> None:
        if blob.owner not in self._owned:
            self._owned[blob.owner] = set()
            self._outbox[blob.owner].append(Ping())  # A connection is how its death is noticed.
        self._owned[blob.owner].add(blob.key)

    def _take_over(self, blob: Blob, location: BlobLocation) -> None:
        """Makes a copy the original, and tells the blob's real owner."""
        self._owned[blob.owner].discard(blob.key)
        blob.owner, blob.original = location.owner, None
        self._index_by_owner(blob)
        self._outbox[blob.owner].append(BlobRelocated(location))

    def _start_pull(self, location: BlobLocation) -> Blob:
        blob = self._add(location.key, location.size, location.agent)
        blob.original = location
        self._pulling_bytes += blob.size
        pin = self._pin_here(blob)
        if blob.block is UNPLACED:
            self._evictor.enqueue(blob, partial(self._pull, blob, pin))
        else:
            self._pull(blob, pin)
        return blob

    def _pull(self, blob: Blob, pin: bytes) -> None:
        if self._blobs.get(blob.key) is blob and blob.original is not None:
            self._sources.pull(blob.original, blob.block, partial(self._on_pulled, blob, pin))
        else:
            self._end_pull(blob, pin, GONE)

    def _on_pulled(self, blob: Blob, pin: bytes, problem: PinFailure | None) -> None:
        if problem is None or problem.reason is not PinFailureReason.TRANSFER_FAILED:
            self._end_pull(blob, pin, problem)
        else:  # A broken transfer does not tell whether the node has died.
            self._outbox[self._address].append(SuspectNode(node_key_of(blob.owner)))
            self._questions.ask(blob.owner, Ping(), partial(self._pull_again, blob, pin, problem))

    def _pull_again(
        self, blob: Blob, pin: bytes, problem: PinFailure, ping: PendingReply[None]
    ) -> None:
        blob.failed_pulls += 1
        if not ping.answered or self._blobs.get(blob.key) is not blob:
            self._end_pull(blob, pin, GONE)
        elif blob.failed_pulls < _PULL_ATTEMPTS:
            self._pull(blob, pin)
        else:
            self._end_pull(blob, pin, problem)

    def _end_pull(self, blob: Blob, pin: bytes, problem: PinFailure | None) -> None:
        del self._pins[self._address][pin]
        self._pulling_bytes -= blob.size
        self._complete(blob, problem or blob.block)
        if problem:
            self._free(blob)
        elif blob.is_adopted and blob.original and self._blobs.get(blob.key) is blob:
            self._take_over(blob, blob.original)
        self._unpin(blob)

    def _complete(self, blob: Blob, result: Block | PinFailure) -> None:
        blob.is_complete = True
        if isinstance(result, Block):
            self._space.note_written(result, blob.size)
        waiting, blob.waiting = blob.waiting, []
        for answer, index in waiting:
            answer.add(index, result)

    def _pin(self, peer: str, pin: bytes, blob: Blob) -> None:
        if not blob.pin_count:
            self._evictor.forget(blob)
        blob.pin_count += 1
        self._pins[peer][pin] = blob

    def _pin_here(self, blob: Blob) -> bytes:
        """Pins a blob in this agent's own name, and returns the pin."""
        pin = b"%d" % next(self._pin_numbers)
        self._pin(self._address, pin, blob)
        return pin

    def _drop_pins_of(self, peer: str) -> None:
        """A process that has only lost its connection may still be reading, so it gets new pins."""
        pins = self._pins.pop(peer, {})
        if pins and self._storage.is_locked(presence_byte(peer), 1):
            for pin, blob in pins.items():
                self._pin(peer, b"kept " + pin, blob)
            self._clock.after(LOCK_CHECK_S, self._drop_kept_pins, peer)
        for pin, blob in pins.items():
            self._drop_pin(pin, blob)

    def _drop_kept_pins(self, peer: str) -> None:
        if self._storage.is_locked(presence_byte(peer), 1):
            self._clock.after(LOCK_CHECK_S, self._drop_kept_pins, peer)
        else:
            for blob in self._pins.pop(peer, {}).values():
                self._unpin(blob)

    def _drop_pin(self, pin: bytes, blob: Blob) -> None:
        if pin == blob.key:  # Its writer gave up.
            self._complete(blob, GONE)
            self._free(blob)
        self._unpin(blob)

    def _unpin(self, blob: Blob) -> None:
        blob.pin_count -= 1
        if blob.pin_count:
            return
        if self._blobs.get(blob.key) is blob:
            self._evictor.note_idle(blob)
        else:
            self._space.release(blob)

    def _free(self, blob: Blob) -> None:
        """Makes the blob unfindable, here and where it was copied. Pins still hold its block."""
        if self._blobs.get(blob.key) is not blob:
            return
        del self._blobs[blob.key]
        self._evictor.forget(blob)
        self._owned[blob.owner].discard(blob.key)
        for agent in sorted(blob.copied_to):
            self._outbox[agent].append(FreeBlob(blob.key))
        if not blob.pin_count:
            self._space.release(blob)
