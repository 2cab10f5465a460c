"""Tensors from the store are not copied, and a write to one is seen by nobody else."""

import gc
import os

import numpy as np
import pytest
import torch
from support import eventually

import shoal as ray
from shoal._runtime.linux import mappings

COUNT = 2**18
STORE_BYTES = 80 * 2**20


@pytest.fixture(scope="module", autouse=True)
def small_store():
    ray.init(num_cpus=1, object_store_memory=STORE_BYTES)
    yield
    ray.shutdown()


def mapping_of(tensor):
    """The permissions and the file of the mapping that holds its data."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            extent, permissions, _, _, _, *path = line.split()
            start, end = (int(edge, 16) for edge in extent.split("-"))
            if start <= tensor.data_ptr() < end:
                return permissions, " ".join(path)


def total(tensor):
    """Not by PyTorch, whose threads do not survive a fork."""
    return int(tensor.numpy().sum())


def overwrite_free_blocks():
    ray.get([ray.put(np.full(COUNT, -1, "f4")) for _ in range(8)])


@pytest.mark.parametrize(("count", "file"), [(COUNT, "shoal-store"), (STORE_BYTES // 4, "object-")])
def test_each_get_has_a_private_mapping(count, file):
    ref = ray.put({"array": np.ones(COUNT), "tensor": torch.ones(count)})
    first, second = ray.get([ref, ref])
    permissions, path = mapping_of(first["tensor"])
    assert permissions == "rw-p" and file in path
    assert not first["array"].flags.writeable
    first["tensor"][::1000] = 2
    assert second["tensor"].max() == ray.get(ref)["tensor"].max() == 1


@pytest.mark.parametrize("count", [10, COUNT])
def test_a_tasks_write_is_not_seen_by_the_next(count):
    ref = ray.put(torch.ones(count))
    double = ray.remote(lambda tensor: tensor.mul_(2))
    doubled = ray.get([double.remote(ref) for _ in range(4)])
    assert list(map(total, [*doubled, ray.get(ref)])) == [2 * count] * 4 + [count]


def test_a_tensor_outlives_its_object_and_then_gives_the_block_back():
    tensor = ray.get(ray.put(torch.ones(COUNT)))
    tensor[0] = 5
    overwrite_free_blocks()
    assert sum(tensor.tolist()) == COUNT + 4
    tensor.resize_(2 * COUNT)
    gc.collect()
    eventually(lambda: ray.available_resources()["object_store_memory"] == STORE_BYTES)
    assert total(tensor[:COUNT]) == COUNT + 4


def test_a_forked_child_keeps_its_tensor_when_the_parent_lets_go():
    tensor = ray.get(ray.put(torch.ones(COUNT)))
    wait_end, release_end = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait_end, 1)
        os._exit(total(tensor) != COUNT)
    tensor[0] = 5
    del tensor
    overwrite_free_blocks()
    os.write(release_end, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(wait_end)
    os.close(release_end)


def test_many_tensors_use_few_mappings_and_no_descriptors(monkeypatch):
    monkeypatch.setattr(mappings, "_MOST_MAPPINGS", len(mappings._mapped_addresses) + 3)
    ref = ray.put([torch.full((2048,), number) for number in range(50)])
    ray.get(ref)
    descriptors = len(os.listdir("/proc/self/fd"))
    held = [ray.get(ref) for _ in range(6)]
    is_mapped = ["shoal-store" in mapping_of(tensors[-1])[1] for tensors in held]
    assert is_mapped == [True] * 3 + [False] * 3
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert all(total(tensors[7].add_(1)) == 8 * 2048 for tensors in held)


def test_a_tensor_outlives_the_runtime():
    tensor = ray.get(ray.put(torch.ones(COUNT)))
    ray.shutdown()
    tensor[0] = 5
    assert total(tensor) == COUNT + 4
