import os
import signal
import subprocess
import sys
import time

import pytest
from faulting import Counter, logged, record_of, runs, settle, stall_once, stalled_worker
from support import eventually, is_running

import shoal as ray


@ray.remote(max_retries=0)
def until(flag):
    flag.with_suffix(".began").touch()
    while not flag.exists():
        time.sleep(0.01)
    return ray.get_runtime_context().get_node_id()


def _by_call(cluster, node):
    ray.drain_node(node.node_id)


def _by_signal(cluster, node):
    os.kill(node.pid, signal.SIGTERM)


def _by_command(cluster, node):
    arguments = ["node", "drain", "--no-wait", "--address", cluster.address, node.node_id[:8]]
    subprocess.run([sys.executable, "-m", "shoal", *arguments], check=True)


@pytest.mark.parametrize("drain", [_by_call, _by_signal, _by_command])
def test_running_work_finishes_new_work_goes_elsewhere_and_objects_move(
    boot, cluster, tmp_path, drain
):
    _, leaving = boot({"num_cpus": 0}, {"num_cpus": 2})
    objects = [logged.options(max_retries=0).remote(tmp_path / "log", n) for n in range(5)]
    settle(*objects)
    running = until.remote(tmp_path / "go")
    eventually((tmp_path / "go.began").exists)
    staying = cluster.add_node()
    drain(cluster, leaving)
    eventually(lambda: record_of(leaving)["Draining"])

    assert set(ray.get([until.remote(tmp_path) for _ in range(20)])) == {staying.node_id}
    assert record_of(leaving)["Alive"]
    (tmp_path / "go").touch()
    assert ray.get(running) == leaving.node_id
    eventually(lambda: not is_running(leaving.pid))
    assert eventually(lambda: record_of(leaving)["DeathReasonMessage"]) == "It was drained."
    assert [array[0] for array in ray.get(objects)] == runs(tmp_path / "log") == list(range(5))


def test_at_the_deadline_what_is_left_is_retried_and_restarted_elsewhere(boot, cluster, tmp_path):
    _, leaving = boot({"num_cpus": 0}, {})
    actor = Counter.options(num_cpus=0.5, max_restarts=1, max_task_retries=1).remote()
    assert ray.get(actor.node.remote()) == leaving.node_id
    ref = stall_once.options(num_cpus=0.5).remote(tmp_path / "pid")
    stalled_worker(tmp_path / "pid")
    staying = cluster.add_node()
    ray.drain_node(leaving.node_id, deadline_s=0.2)
    assert ray.get(ref, timeout=30) == "retried"
    assert ray.get(actor.node.remote(), timeout=30) == staying.node_id


def test_only_an_actor_that_is_lost_with_a_draining_node_counts_as_preempted(boot, cluster):
    _, drained, killed = boot({"num_cpus": 0}, {"resources": {"a": 1}}, {"resources": {"b": 1}})
    actors = [Counter.options(resources={name: 1}).remote() for name in "ab"]
    ray.get([actor.node.remote() for actor in actors])
    ray.drain_node(drained.node_id, deadline_s=0.2)
    eventually(lambda: not record_of(drained)["Alive"])
    cluster.remove_node(killed, allow_graceful=False)
    for actor, is_preempted in zip(actors, (True, False), strict=True):
        with pytest.raises(ray.exceptions.ActorDiedError) as raised:
            ray.get(actor.node.remote(), timeout=30)
        assert raised.value.preempted is is_preempted
        assert ("It was drained" in str(raised.value)) is is_preempted


def test_a_worker_that_owns_what_others_need_holds_the_node_until_they_let_go(boot):
    _, leaving = boot({"num_cpus": 0}, {})
    (inner,) = ray.get(ray.remote(lambda: [ray.put("kept")]).remote())
    ray.drain_node(leaving.node_id, deadline_s=600)
    assert ray.get(inner) == "kept"
    del inner
    eventually(lambda: not record_of(leaving)["Alive"])


def test_bad_requests_are_refused(boot):
    head, member = boot({}, {})
    with pytest.raises(ValueError, match="head cannot be drained"):
        ray.drain_node(head.node_id)
    with pytest.raises(ValueError, match="no live node"):
        ray.drain_node("0" * 56)
    with pytest.raises(ValueError, match="deadline_s"):
        ray.drain_node(member.node_id, deadline_s=-1)
    assert not record_of(member)["Draining"]
