"""The store's client leaves nothing pinned or stored, however a write or a read ends."""

import itertools
import types
from collections import defaultdict

import pytest

from shoal._core.owner.records import ReleaseQueue
from shoal._core.protocol.messages import (
    BlobLocation,
    Block,
    FreeBlob,
    PinFailure,
    PinFailureReason,
    SealBlob,
    UnpinBlob,
)
from shoal._core.store.client import StoreClient
from shoal.exceptions import ObjectFetchTimedOutError, OutOfDiskError

AGENT = "agent/here/"
HERE = BlobLocation(b"here", 10, AGENT, "owner")
ELSEWHERE = BlobLocation(b"elsewhere", 20, "agent/elsewhere/", "owner")


class Rig:
    def __init__(self):
        self.outbox = defaultdict(list)
        self.release_queue = ReleaseQueue(lambda: None)
        references = types.SimpleNamespace(
            origin=types.SimpleNamespace(process_id=bytes(16)),
            next_number=itertools.count(1).__next__,
        )
        owner = types.SimpleNamespace(
            questions=None, references=references, release_queue=self.release_queue
        )
        self.client = StoreClient(AGENT, self.outbox, owner)

    def released(self):
        return [message for _, message in self.release_queue.queue]


@pytest.fixture
def rig():
    return Rig()


def test_a_write_that_is_dropped_gives_its_blob_up(rig):
    keys = rig.client.begin_write([10, 20], "owner").question.sizes
    assert sorted(message.pin for message in rig.released()) == sorted(keys)
    assert not rig.outbox


def test_a_finished_write_is_sealed_and_is_freed_with_its_value(rig):
    (value,) = rig.client.finish_write(rig.client.begin_write([10], "owner"), [[]])
    key = value.data.key
    assert rig.outbox[AGENT] == [SealBlob(key)]
    assert rig.released() == []
    del value
    assert rig.released() == [FreeBlob(key)]


def test_a_read_keeps_only_the_pins_of_what_it_found(rig):
    read = rig.client.begin_read({3: HERE, 5: ELSEWHERE})
    (found_pin, _), (lost_pin, _) = read.question.pins
    assert read.needs_transfer
    result = read.finish([Block(0), PinFailure(PinFailureReason.GONE)])
    del read
    assert (list(result.pinned), result.lost) == ([3], {5: ELSEWHERE})
    assert rig.released() == [UnpinBlob(lost_pin)]
    del result
    assert rig.released() == [UnpinBlob(lost_pin), UnpinBlob(found_pin)]


@pytest.mark.parametrize(
    ("reason", "error"),
    [
        (PinFailureReason.NO_ROOM, OutOfDiskError),
        (PinFailureReason.TRANSFER_FAILED, ObjectFetchTimedOutError),
    ],
)
def test_a_blob_that_cannot_be_brought_here_is_an_error_and_unpins_all(rig, reason, error):
    with pytest.raises(error):
        rig.client.begin_read({0: HERE, 1: ELSEWHERE}).finish([Block(0), PinFailure(reason)])
    assert len(rig.released()) == 2
