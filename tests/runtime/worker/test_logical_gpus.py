"""Which devices a task sees. The GPUs are only numbers."""

import os

import pytest
from stock import Counter
from support import eventually, is_running

import shoal as ray


def seen(_=None):
    return ray.get_gpu_ids(), os.environ.get("CUDA_VISIBLE_DEVICES")


look = ray.remote(seen)


def test_actors_get_their_own_devices_and_fractions_share_one(start):
    start(num_gpus=2)
    actors = [Counter.options(num_cpus=0, num_gpus=share).remote() for share in (1, 0.5, 0.5)]
    whole, *halves = ray.get([actor.__ray_call__.remote(seen) for actor in actors])
    assert halves[0] == halves[1] and sorted([whole, halves[0]]) == [([0], "0"), ([1], "1")]
    assert ray.get(look.remote()) == seen() == ([], None)


def test_a_gpu_task_gets_a_fresh_process_that_ends_with_it(start):
    start(num_gpus=1)
    pid = ray.remote(lambda: os.getpid())
    used = set(ray.get([pid.remote() for _ in range(50)]))
    pids = ray.get([ray.remote(num_gpus=1)(lambda: os.getpid()).remote() for _ in range(4)])
    assert len(set(pids) - used) == 4
    eventually(lambda: not any(map(is_running, pids)))


def test_a_task_that_gets_its_gpu_from_options_reuses_its_process(start):
    start(num_gpus=1)
    pid = ray.remote(lambda: os.getpid()).options(num_gpus=1)
    assert len(set(ray.get([pid.remote() for _ in range(4)]))) == 1


def test_a_reused_gpu_worker_does_not_pass_its_device_on(start):
    start(num_cpus=1, num_gpus=1)
    reused = ray.remote(num_gpus=1, max_calls=0)(seen)
    for _ in range(3):
        assert ray.get(reused.remote()) == ([0], "0")
        assert ray.get(look.remote()) == ([], None)


def test_ids_map_through_a_preset_list(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    start(num_gpus=2)
    assert ray.get(look.options(num_gpus=2).remote()) == (["5", "3"], "5,3")
    assert ray.get(look.options(num_gpus=1).remote()) in [(["5"], "5"), (["3"], "3")]
    assert ray.get(look.remote()) == ([], "5,3")


def test_a_preset_list_may_have_any_names(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "uuid1,uuid2")
    start(num_gpus=1)
    assert ray.get(look.options(num_gpus=1).remote()) == (["uuid1"], "uuid1")


def test_the_variable_can_be_left_alone(start, monkeypatch):
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    start(num_gpus=1)
    assert ray.get(look.options(num_gpus=1).remote()) == ([0], None)


@pytest.mark.parametrize(("preset", "expected"), [(None, ["1", "2", "1"]), ("7", ["7"] * 3)])
def test_omp_num_threads_follows_num_cpus_unless_set(start, monkeypatch, preset, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if preset:
        monkeypatch.setenv("OMP_NUM_THREADS", preset)
    start()
    threads = ray.remote(lambda: os.environ["OMP_NUM_THREADS"])
    assert [ray.get(threads.options(num_cpus=n).remote()) for n in (1, 2, 0.5)] == expected
