"""A node is killed or frozen: its work moves, and what lay there is made again."""

import numpy as np
import pytest
from faulting import (
    MIB,
    Counter,
    frozen,
    live_count,
    logged,
    record_of,
    runs,
    settle,
    stall_once,
    stalled_worker,
)
from support import eventually, is_running

import shoal as ray
from shoal._core.owner import lineage
from shoal.exceptions import ObjectLostError, ObjectReconstructionFailedError
from shoal.util import placement_group, placement_group_table
from shoal.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup
from shoal.util.state import list_cluster_events


@pytest.fixture
def lose(boot, cluster):
    """A head without CPUs and one other node. lose() replaces that node with a new one."""
    nodes = boot({"num_cpus": 0}, {"num_gpus": 1})[1:]

    def lose():
        nodes.append(cluster.add_node(num_gpus=1))
        cluster.remove_node(nodes.pop(0), allow_graceful=False)

    return lose


def test_a_running_task_moves_or_says_that_its_node_died(boot, cluster, tmp_path):
    _, doomed = boot({"num_cpus": 0}, {"num_cpus": 2})
    moves = stall_once.remote(tmp_path / "a")
    fails = stall_once.options(max_retries=0).remote(tmp_path / "b")
    workers = [stalled_worker(tmp_path / name) for name in "ab"]
    cluster.remove_node(doomed, allow_graceful=False)
    cluster.add_node()
    assert ray.get(moves, timeout=30) == "retried"
    with pytest.raises(ray.exceptions.NodeDiedError, match=doomed.node_id[:12]):
        ray.get(fails, timeout=30)
    eventually(lambda: not any(is_running(worker.pid) for worker in workers))


def test_a_lost_result_is_made_once_more(lose, tmp_path):
    ref = logged.remote(tmp_path / "log", 7)
    settle(ref)
    lose()
    assert [ray.get(ref, timeout=30)[0] for _ in range(2)] == [7, 7]
    assert runs(tmp_path / "log") == [7, 7]


def test_a_reference_that_was_made_later_than_its_user_is_part_of_the_lineage(lose, tmp_path):
    late = ray.remote(num_cpus=0, max_retries=0)(
        lambda: eventually((tmp_path / "go").exists)
    ).remote()
    ref = ray.remote(lambda refs: bytes(MIB)).remote([late])
    settle(ref)
    (tmp_path / "go").touch()
    ray.get(late, timeout=30)
    del late
    lose()
    assert len(ray.get(ref, timeout=30)) == MIB


def test_a_long_chain_is_rebuilt_although_its_links_were_freed(lose, tmp_path):
    ref = logged.remote(tmp_path / "log", 1)
    for _ in range(1200):  # Longer than Python's recursion limit.
        ref = logged.remote(tmp_path / "log", 1, ref)
    settle(ref)
    full = ray.cluster_resources()["object_store_memory"]
    eventually(lambda: full - ray.available_resources()["object_store_memory"] < 2 * MIB)
    lose()
    assert ray.get(ref, timeout=90)[0] == 1201
    assert len(runs(tmp_path / "log")) == 2 * 1201


def test_a_task_does_not_hold_the_gpu_that_its_lost_argument_needs(lose, tmp_path):
    on_gpu = logged.options(num_gpus=1)
    ref = on_gpu.remote(tmp_path / "log", 1)
    settle(ref)
    lose()
    user = on_gpu.options(max_retries=0).remote(tmp_path / "log", 2, ref)
    assert ray.get(user, timeout=30)[0] == 3
    assert runs(tmp_path / "log") == [1, 1, 2]


def test_borrowers_and_actors_get_a_rebuilt_value_in_order(lose, tmp_path):
    @ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.1})
    class Log:
        def __init__(self, first):
            self.seen = [int(first[0])]

        def add(self, value):
            self.seen.append(int((ray.get(value[0]) if isinstance(value, list) else value)[0]))
            return self.seen

    refs = [logged.remote(tmp_path / "log", n) for n in (1, 2, 3)]
    settle(*refs)
    lose()
    log = Log.remote(refs[0])
    log.add.remote(refs[1])
    log.add.remote([refs[2]])
    assert ray.get(log.add.remote(np.array([4])), timeout=30) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "options", [{"num_returns": 3}, {"_generator_backpressure_num_objects": 1}]
)
def test_one_more_run_rebuilds_all_values_of_a_task(lose, tmp_path, options):
    @ray.remote(**options)
    def make(large):
        with (tmp_path / "log").open("a") as file:
            file.write("0\n")
        for number in range(3):
            yield large + number

    refs = list(make.remote(np.zeros(MIB // 8)))
    settle(*refs)
    lose()
    assert [ray.get(ref, timeout=30)[0] for ref in reversed(refs)] == [2, 1, 0]
    assert runs(tmp_path / "log") == [0, 0]


def test_a_copy_on_another_node_takes_the_place_of_the_original(lose, tmp_path):
    ref = logged.options(max_retries=0).remote(tmp_path / "log", 7)
    ray.wait([ref], fetch_local=True)
    lose()
    assert ray.get(logged.remote(tmp_path / "log", 1, ref), timeout=30)[0] == 8
    assert runs(tmp_path / "log") == [1, 7]


def test_what_cannot_be_rebuilt_says_what_where_and_why(lose, tmp_path):
    node_id = next(node["NodeID"] for node in ray.nodes() if "CPU" in node["Resources"])
    without_retries = logged.options(max_retries=0).remote(tmp_path / "log")
    from_a_put = logged.remote(tmp_path / "log", 0, ray.put(np.zeros(MIB)))
    with_one_retry = logged.options(max_retries=1).remote(tmp_path / "log")
    settle(without_retries, from_a_put, with_one_retry)
    lose()
    with pytest.raises(
        ObjectLostError, match=f"{without_retries.hex()}.*{node_id[:12]}.*without retries"
    ):
        ray.get(without_retries, timeout=30)
    with pytest.raises(ObjectReconstructionFailedError, match=r"argument.*freed"):
        ray.get(from_a_put, timeout=30)
    with pytest.raises(ObjectLostError):
        ray.get(logged.remote(tmp_path / "log", 0, without_retries), timeout=30)
    settle(logged.remote(tmp_path / "log", 0, with_one_retry))
    lose()
    with pytest.raises(ObjectReconstructionFailedError, match="maximum number of task retries"):
        ray.get(with_one_retry, timeout=30)


def test_the_oldest_lineage_is_dropped_at_the_limit(lose, tmp_path, monkeypatch):
    monkeypatch.setattr(lineage, "LINEAGE_BYTES", 3 * MIB)
    refs = []
    for number in range(4):
        refs.append(logged.remote(tmp_path / "log", number, np.zeros(MIB // 8)))
        settle(refs[-1])
    lose()
    assert ray.get(refs[-1], timeout=30)[0] == 3
    with pytest.raises(ObjectReconstructionFailedError, match="lineage has been evicted"):
        ray.get(refs[0], timeout=30)


def test_an_actor_restarts_on_another_node_and_its_results_are_rebuilt(lose):
    counter = Counter.options(num_cpus=1, max_restarts=1, max_task_retries=1).remote()
    home, large = (
        ray.get(counter.node.remote()),
        counter.__ray_call__.remote(lambda _: np.ones(MIB)),
    )
    settle(large)
    lose()
    assert ray.get(counter.node.remote(), timeout=30) != home
    assert ray.get(large, timeout=30).sum() == MIB
    lose()
    with pytest.raises(ray.exceptions.ActorDiedError, match=r"node.*died"):
        ray.get(counter.node.remote(), timeout=30)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_actor_can_be_given_a_lost_value_that_only_it_can_make_again(lose, concurrency):
    options = {"max_restarts": 1, "max_task_retries": 1, "max_concurrency": concurrency}
    call = Counter.options(num_cpus=1, **options).remote().__ray_call__
    large = call.remote(lambda _: np.ones(MIB))
    settle(large)
    lose()
    assert ray.get(call.remote(lambda _, array: array.sum(), large), timeout=30) == MIB


def test_a_group_replaces_its_lost_bundle(lose):
    group = placement_group([{"CPU": 1}])
    where = ray.remote(lambda: ray.get_runtime_context().get_node_id())
    where = where.options(scheduling_strategy=InGroup(group))
    home = ray.get(where.remote(), timeout=30)
    lose()
    assert ray.get(where.remote(), timeout=30) != home
    assert placement_group_table(group)["state"] == "CREATED"


def test_two_damaged_groups_do_not_block_each_other(boot, cluster):
    sides = [{"resources": {side: 1}} for side in ("left", "left", "right", "right")]
    nodes = {node.node_id: node for node in boot({"num_cpus": 0}, *sides)}
    groups = [placement_group([{"left": 1}, {"right": 1}]) for _ in range(2)]
    assert all(group.wait(30) for group in groups)
    for position, group in enumerate(groups):
        home = placement_group_table(group)["bundles_to_node_id"][position]
        cluster.remove_node(nodes[home], allow_graceful=False)

    def states():
        return sorted(placement_group_table(group)["state"] for group in groups)

    eventually(lambda: states() == ["CREATED", "RESCHEDULING"])
    for side in sides[1:3]:
        cluster.add_node(**side)
    eventually(lambda: states() == ["CREATED", "CREATED"])


def test_a_frozen_node_is_declared_dead_fenced_and_rejoins_as_a_new_one(boot, cluster, tmp_path):
    _, slow = boot({"num_cpus": 0, "node_timeout_s": 2}, {"num_cpus": 2, "labels": {"it": "is"}})
    made = logged.remote(tmp_path / "log", 7)
    settle(made)
    running = stall_once.remote(tmp_path / "pid")
    worker = stalled_worker(tmp_path / "pid")
    cluster.add_node()
    with frozen(slow):
        assert ray.get(made, timeout=30)[0] == 7
        assert ray.get(running, timeout=30) == "retried"
        assert "no heartbeat for 2 s" in record_of(slow)["DeathReasonMessage"]
    eventually(lambda: not is_running(worker.pid))
    eventually(lambda: live_count() == 3)
    assert not record_of(slow)["Alive"]
    where = ray.remote(label_selector={"it": "is"})(lambda: ray.get_runtime_context().get_node_id())
    assert ray.get(where.remote(), timeout=30) != slow.node_id
    own = [("node_id", "=", slow.node_id), ("kind", "=", "NODE_REJOINING")]
    eventually(lambda: len(list_cluster_events(filters=own)) == 1)  # Recorded when it was fenced.


def test_a_node_whose_workers_hold_the_gil_for_longer_than_the_timeout_stays(boot):
    boot({"num_cpus": 0, "node_timeout_s": 2}, {"num_cpus": 4})

    @ray.remote(max_retries=0)
    def hog():
        import ctypes

        return ctypes.PyDLL(None).sleep(4)

    assert ray.get([hog.remote() for _ in range(4)], timeout=60) == [0] * 4
    assert live_count() == 2


def test_nodes_end_with_their_head(cluster):
    head, member = cluster.add_node(), cluster.add_node()
    cluster.remove_node(head, allow_graceful=False)
    eventually(lambda: not is_running(member.pid))


def test_the_items_of_a_dynamic_generator_outlive_its_node(lose):
    @ray.remote(num_returns="dynamic")
    def items():
        yield 1
        yield np.ones(MIB)

    small, large = ray.get(items.remote())
    lose()
    assert ray.get(small, timeout=30) == 1 and ray.get(large, timeout=30).sum() == MIB


def test_a_lost_result_of_an_actor_that_has_ended_says_so(lose):
    @ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)
    class Maker:
        def make(self):
            return np.ones(MIB)

    maker = Maker.remote()
    settle(made := maker.make.remote())
    ray.kill(maker)
    lose()
    with pytest.raises(ObjectReconstructionFailedError, match=r"has died.*its actor has ended"):
        ray.get(made, timeout=30)
