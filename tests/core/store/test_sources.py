"""Of the nodes that want a relayed node's blob, only one pulls it from there."""

import mmap
from collections import defaultdict

import pytest

from shoal._core.protocol.machine import Clock, NetworkEvent, Router
from shoal._core.protocol.messages import (
    BlobLocation,
    CreateBlobs,
    FreeBlob,
    PrefetchBlobs,
    SealBlob,
)
from shoal._core.protocol.questions import Questions
from shoal._core.store.catalog import NO_ROOM, Catalog

LAPTOP, DRIVER = "agent/laptop/laptop.relayed:1", "driver/laptop/laptop.relayed:2"
A, B, C = (f"agent/{name}/{name}:1" for name in "abc")
BLOB = BlobLocation(b"key", mmap.PAGESIZE, LAPTOP, DRIVER)


class Node:
    def __init__(self, address):
        self.outbox, self.router = defaultdict(list), Router()
        self.pulls = []
        questions, clock = Questions(self.outbox), Clock(lambda: 0.0)
        self.catalog = Catalog(address, self.outbox, clock, self, 2**20, lambda: None, questions)
        self.router.add(self.catalog, questions)

    def pull(self, location, block, then):
        self.pulls.append((location.agent, then))

    def is_locked(self, offset, size):
        return False


class Nodes(dict):
    def deliver(self):
        while senders := [address for address, node in self.items() if node.outbox]:
            peer, messages = self[senders[0]].outbox.popitem()
            if peer not in self and peer != DRIVER:
                self[senders[0]].router.announce(NetworkEvent.PEER_LOST, peer)
            for message in messages if peer in self else ():
                self[peer].router.handlers[type(message)](senders[0], message)
        for node in self.values():
            node.catalog.check()

    def pulls(self):
        return [(address, source) for address, node in self.items() for source, _ in node.pulls]

    def end_pull(self, address, problem=None):
        self[address].pulls.pop()[1](problem)
        self.deliver()

    def lose(self, address):
        del self[address]
        for node in self.values():
            node.router.announce(NetworkEvent.PEER_LOST, address)
        self.deliver()

    def are_empty(self):
        return not any(node.catalog.describe() for node in self.values())

    def free(self):
        self[LAPTOP].catalog.on_free_blob(DRIVER, FreeBlob(BLOB.key))
        self.deliver()


@pytest.fixture
def nodes():
    nodes = Nodes({address: Node(address) for address in (LAPTOP, A, B, C)})
    nodes[LAPTOP].catalog.on_create_blobs(DRIVER, CreateBlobs({BLOB.key: BLOB.size}, DRIVER))
    nodes[LAPTOP].catalog.on_seal_blob(DRIVER, SealBlob(BLOB.key))
    for address in A, B, C:
        nodes[address].catalog.on_prefetch_blobs("worker", PrefetchBlobs([BLOB]))
    nodes.deliver()
    assert nodes.pulls() == [(A, LAPTOP)]
    return nodes


def test_the_others_pull_from_the_first_and_all_copies_are_freed(nodes):
    nodes.end_pull(A)
    assert nodes.pulls() == [(B, A), (C, A)]
    nodes.end_pull(B)
    nodes.end_pull(C)
    nodes.free()
    assert nodes.are_empty()


@pytest.mark.parametrize("fail", [Nodes.lose, lambda nodes, a: nodes.end_pull(a, NO_ROOM)])
def test_one_other_takes_the_place_of_a_source_that_fails(nodes, fail):
    fail(nodes, A)
    ((first, source),) = nodes.pulls()
    assert source == LAPTOP
    nodes.end_pull(first)
    ((second, source),) = nodes.pulls()
    assert source == first
    nodes.end_pull(second)
    nodes.free()
    assert nodes.are_empty()


def test_nothing_is_left_when_the_relayed_node_is_lost_meanwhile(nodes):
    nodes.lose(LAPTOP)
    nodes.end_pull(A, NO_ROOM)
    assert not nodes.pulls() and nodes.are_empty()
