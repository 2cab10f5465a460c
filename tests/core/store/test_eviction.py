"""A full store moves its coldest blobs to disk, and prefetches within bounds."""

import mmap
from collections import defaultdict

import pytest

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    BlobLocation,
    CreateBlobs,
    FreeBlob,
    PinBlobs,
    PrefetchBlobs,
    SealBlob,
    UnpinBlob,
)
from shoal._core.protocol.questions import Questions
from shoal._core.store.catalog import Catalog

PAGE = mmap.PAGESIZE
AGENT, OTHER_AGENT, OWNER = "agent/here/", "agent/there/", "owner/here/"


class Store:
    """A catalog of eight pages, and the storage under it."""

    def __init__(self):
        self.outbox = defaultdict(list)
        self.files = set()
        self.locked_offsets = set()
        self.writes = []
        self.pulls = {}
        self.now = 0.0
        clock, questions = Clock(lambda: self.now), Questions(self.outbox)
        self.catalog = Catalog(AGENT, self.outbox, clock, self, 8 * PAGE, lambda: None, questions)

    def overflow_path(self, key):
        self.files.add(key.decode())
        return key.decode()

    def remove_file(self, path):
        self.files.remove(path)

    def is_locked(self, offset, size):
        return offset in self.locked_offsets

    def write_file(self, source, size, file, then):
        self.writes.append(then)

    def pull(self, location, block, then):
        self.pulls[location.key] = then

    def finish_writing(self, has_worked=True):
        self.writes.pop(0)(has_worked)
        self.catalog.check()

    def create(self, names, pages=1):
        sizes = {name.encode(): pages * PAGE for name in names}
        self.catalog.on_create_blobs(OWNER, CreateBlobs(sizes, OWNER))
        self.catalog.check()

    def put(self, names, pages=1):
        self.create(names, pages)
        while self.writes:
            self.finish_writing()
        for name in names:
            self.catalog.on_seal_blob(OWNER, SealBlob(name.encode()))

    def pin(self, name, agent=AGENT):
        location = BlobLocation(name.encode(), PAGE, agent, OWNER)
        self.catalog.on_pin_blobs(OWNER, PinBlobs([(b"pin " + location.key, location)]))

    def unpin(self, name):
        self.catalog.on_unpin_blob(OWNER, UnpinBlob(b"pin " + name.encode()))

    def read(self, name):
        self.pin(name)
        self.unpin(name)

    def on_disk(self):
        names = {key.decode() for key, blob in self.catalog._blobs.items() if blob.block.path}
        assert names == self.files, "a file is left behind"
        return "".join(sorted(names))


@pytest.fixture
def full():
    store = Store()
    store.put("abcdefgh")
    return store


def test_the_blobs_that_have_gone_unread_for_longest_go_to_disk(full):
    full.read("a")
    full.pin("b")
    full.locked_offsets.add(2 * PAGE)
    full.put("x")
    full.now += 5
    full.put("y")
    assert full.on_disk() == "de"


def test_a_steady_writer_has_room_made_ahead(full):
    full.put("x")
    full.create("y")
    assert len(full.writes) == 2
    full.finish_writing()
    assert full.catalog._blobs[b"y"].block.offset == PAGE
    full.finish_writing()
    full.create("z")
    assert full.on_disk() == "abc" and not full.writes


def test_room_is_made_for_all_the_blobs_of_a_question_at_once(full):
    full.create("xyz")
    assert full.files == set("abc")


def test_only_blobs_that_leave_one_large_hole_are_moved(full):
    full.pin("b")
    full.pin("e")
    full.put("x", pages=3)
    assert full.on_disk() == "fgh"


@pytest.mark.parametrize("pages", [5, 9])
def test_a_blob_for_which_no_room_can_be_made_goes_to_disk_alone(full, pages):
    full.pin("e")
    full.put("x", pages)
    assert full.on_disk() == "x"


def test_a_blob_that_is_read_while_it_moves_stays(full):
    full.create("x")
    full.pin("a")
    full.finish_writing()
    full.finish_writing()
    assert full.on_disk() == "b"


def test_a_blob_that_is_freed_while_it_moves_leaves_no_file(full):
    full.create("x")
    full.catalog.on_free_blob(OWNER, FreeBlob(b"a"))
    full.finish_writing()
    assert full.on_disk() == "" and not full.writes


def test_a_full_disk_loses_no_blob(full):
    full.create("x", pages=2)
    full.finish_writing()
    full.finish_writing(has_worked=False)
    assert full.on_disk() == "ax"


def test_a_writer_that_dies_while_it_waits_for_room_leaves_nothing(full):
    full.create("x")
    full.catalog.on_peer_lost(OWNER)
    full.finish_writing()
    assert not full.files and not full.catalog.allocator.used


def test_a_pull_waits_for_room_and_its_copy_is_dropped_and_not_written(full):
    full.pin("x", OTHER_AGENT)
    assert not full.pulls
    full.finish_writing()
    full.pulls[b"x"](None)
    full.unpin("x")
    for name in "bcdefgh":
        full.read(name)
    full.now += 5
    full.put("y")
    assert full.on_disk() == "a" and b"x" not in full.catalog._blobs


def test_prefetches_in_flight_take_a_quarter_of_the_store_at_most():
    store = Store()
    message = PrefetchBlobs(
        [BlobLocation(key, PAGE, OTHER_AGENT, OWNER) for key in (b"a", b"b", b"c")]
    )
    store.catalog.on_prefetch_blobs(OWNER, message)
    assert list(store.pulls) == [b"a", b"b"]
    store.pulls[b"a"](None)
    store.catalog.on_prefetch_blobs(OWNER, message)
    assert list(store.pulls) == [b"a", b"b", b"c"]
