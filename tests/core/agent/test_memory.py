"""What a node does when its store, its disk or its memory is full."""

import os
import shutil
import subprocess
import time

import numpy as np
import pytest
from faulting import MIB, Counter
from support import eventually, is_running

import shoal as ray
from shoal._core.agent.leases.lease import LeaseState
from shoal._core.agent.workers.memory_pressure import MemoryShortage, MemoryUser
from shoal._core.scheduling.resources import CPU, UNIT
from shoal._runtime.linux.memory import MemoryGauge
from shoal.sim.cluster import Cluster
from shoal.sim.engine.world import World
from shoal.sim.processes.submission import submit
from shoal.sim.programs.driver import Driver
from shoal.sim.task_script import TaskScript
from shoal.util.state import list_cluster_events


def test_ten_times_the_store_passes_through_and_its_files_go(start, tmp_path):
    start(object_store_memory=20 * MIB, object_spilling_directory=tmp_path)
    make = ray.remote(lambda n: np.full(5 * MIB, n, np.uint8))
    refs = [make.remote(n) if n % 2 else ray.put(np.full(5 * MIB, n, np.uint8)) for n in range(40)]
    extremes = ray.remote(lambda array: (array.min(), array.max(), array.flags.writeable))
    assert ray.get([extremes.remote(ref) for ref in refs]) == [(n, n, False) for n in range(40)]
    assert ray.get(ray.put(np.ones(50 * MIB, np.uint8))).sum() == 50 * MIB
    assert list(tmp_path.glob("*/object-*"))
    del refs
    eventually(lambda: not list(tmp_path.glob("*/object-*")))


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_is_an_exception_and_nothing_is_lost(small_disk, boot):
    boot(
        {"object_store_memory": 2 * MIB, "object_spilling_directory": small_disk},
        {"labels": {"is": "roomy"}},
    )
    kept = ray.put(np.ones(3 * MIB, np.uint8))
    with pytest.raises(ray.exceptions.OutOfDiskError, match=str(small_disk)):
        ray.put(np.ones(3 * MIB, np.uint8))
    make = ray.remote(max_retries=0)(lambda: np.ones(3 * MIB, np.uint8))
    with pytest.raises(ray.exceptions.OutOfDiskError):
        ray.get(make.options(label_selector={"is": "!roomy"}).remote())
    distant = make.options(label_selector={"is": "roomy"}).remote()
    with pytest.raises(ray.exceptions.OutOfDiskError):
        ray.get(distant)
    assert ray.get(kept).sum() == 3 * MIB
    del kept
    eventually(lambda: not list(small_disk.glob("*/object-*")))
    assert ray.get(distant).sum() == 3 * MIB


def test_a_greedy_task_is_killed_and_the_error_lists_the_top_users(boot):
    used, limit = MemoryGauge().read()
    if limit - used < 3072 * MIB:
        pytest.skip("this needs 3 GiB of free memory")
    boot({"num_cpus": 2, "memory_threshold": (used + 1024 * MIB) / limit})

    @ray.remote(max_retries=0)
    def hoard():
        heap = [np.ones(32 * MIB, np.uint8) for _ in range(80)]
        time.sleep(600)
        return len(heap)

    bystander = Counter.remote()
    assert ray.get(bystander.bump.remote()) == 1
    with pytest.raises(
        ray.exceptions.OutOfMemoryError,
        match=r"top memory users:[^$]* [KMG]iB  pid \d+ +a task \(killed\)",
    ):
        ray.get(hoard.remote(), timeout=60)
    assert ray.get(bystander.bump.remote()) == 2


def test_an_actor_that_is_killed_for_memory_says_so(start, monkeypatch):
    monkeypatch.setenv("SHOAL_MEMORY_THRESHOLD", "0.0001")
    start()
    with pytest.raises(ray.exceptions.OutOfMemoryError) as caught:
        ray.get(Counter.remote().__ray_call__.remote(lambda _: time.sleep(600)), timeout=30)
    assert isinstance(caught.value, ray.exceptions.RayActorError)
    eventually(lambda: list_cluster_events(filters=[("kind", "=", "OUT_OF_MEMORY")]))
    (event,) = list_cluster_events(filters=[("kind", "=", "OUT_OF_MEMORY")])
    assert "for lack of memory" in event.message and "top memory users" in event.message


def test_idle_workers_go_first_then_retriable_tasks_then_the_others_then_actors():
    world = World(0)
    cluster = Cluster(world, {"CPU": 3}, 10.0, 0.001)
    node, driver = cluster.head, Driver(cluster, cluster.head)

    def program():
        driver.actors.append(driver.create_actor((), 0))
        for number, (seconds, retries) in enumerate([(600, 0), (600, 1), (0, 1)]):
            yield from submit(
                driver, TaskScript(number, ((CPU, UNIT),), seconds, retries=retries), [], []
            )

    def role_of(lease):
        if lease.is_actor:
            return "actor"
        return "idle" if lease.state is LeaseState.PARKED else f"retriable={lease.is_retriable}"

    driver.begin(program())
    world.run_for(1.0)
    before = {lease.worker.name: role_of(lease) for lease in node.agent.leases}
    order = []
    while len(order) < 4:
        users = [MemoryUser(100, 0, name, "") for name in node.agent.workers.by_name]
        node.step(node.agent.memory_pressure.relieve, MemoryShortage(1000, 1000, 0.95, users))
        world.run_for(0.5)
        order += [before.pop(name) for name in list(before) if name not in node.local_processes]
        assert world.now < 10
    assert order == ["idle", "retriable=True", "retriable=False", "actor"]


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        (
            "0::/pod/box",
            "pod",
            {
                "memory.max": "1000",
                "memory.current": "990",
                "memory.stat": "active_file 5\ninactive_file 10\nslab_reclaimable 15\nslab 99",
            },
        ),
        (
            "4:memory:/box",
            "memory/box",
            {
                "memory.limit_in_bytes": "1000",
                "memory.usage_in_bytes": "990",
                "memory.kmem.usage_in_bytes": "15",
                "memory.stat": "total_active_file 5\ntotal_inactive_file 10",
            },
        ),
    ],
)
def test_a_cgroup_limit_counts_and_its_caches_do_not(tmp_path, membership, folder, files):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "membership").write_text(membership + "\n")
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text + "\n")
    assert MemoryGauge(str(tmp_path), str(tmp_path / "membership")).read() == (960, 1000)


def test_a_worker_is_the_kernels_first_choice_too(start):
    start()
    pid = ray.get(ray.remote(os.getpid).remote())
    assert is_running(pid)
    with open(f"/proc/{pid}/oom_score_adj") as score:
        assert int(score.read()) == 1000
