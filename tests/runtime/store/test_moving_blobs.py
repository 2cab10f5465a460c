"""Blobs keep their contents on the way to disk and to other nodes, also many at once."""

import threading

import numpy as np
import pytest

import shoal as ray
from shoal.cluster_utils import Cluster

STORE_BYTES = 80 * 2**20


@pytest.fixture(scope="module", autouse=True)
def two_nodes():
    cluster = Cluster()
    cluster.add_node(num_cpus=0, object_store_memory=STORE_BYTES)
    cluster.add_node(num_cpus=1, object_store_memory=STORE_BYTES)
    ray.init(cluster.address)
    yield
    ray.shutdown()
    cluster.shutdown()


def is_in_arena(array):
    with open("/proc/self/maps") as maps:
        extents = [line.split()[0].split("-") for line in maps if "shoal-store" in line]
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in extents)


def test_old_objects_do_not_send_new_ones_to_disk():
    refs = [ray.put(np.arange(2**20) + number) for number in range(12)]
    oldest, newest = ray.get([refs[0], refs[-1]])
    assert is_in_arena(newest) and not is_in_arena(oldest)
    assert (oldest == np.arange(2**20)).all() and (newest == oldest + 11).all()


def test_more_results_than_a_store_holds_cross_between_nodes_in_one_get():
    def block(number):
        return np.arange(number % 7 * 30_011) + number  # Some are too small for the store.

    refs = ray.remote(num_returns=150)(lambda: list(map(block, range(150)))).remote()
    assert all(np.array_equal(got, block(number)) for number, got in enumerate(ray.get(refs)))


def test_the_results_before_one_that_cannot_be_pickled_are_kept():
    task = ray.remote(num_returns=4)(lambda: (np.ones(2**15), 2, threading.Lock(), 4))
    large, small, *failed = task.remote()
    assert (ray.get(large).sum(), ray.get(small)) == (2**15, 2)
    for ref in failed:
        with pytest.raises(TypeError, match="lock"):
            ray.get(ref)


@pytest.mark.parametrize("size", [2**24 + 4097, STORE_BYTES + 1], ids=["arena", "file"])
def test_a_large_blob_is_whole_in_new_pages_and_in_used_ones(size):
    def make(seed):
        return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)

    for seed in range(3):
        assert np.array_equal(ray.get(ray.remote(make).remote(seed)), make(seed))
