"""The autoscaler with real processes, through the local provider."""

import os
import time
import warnings

import psutil
import pytest
from scaling_tools import child_of, command, labels, workers
from support import eventually, is_running

import shoal
from shoal._core.scheduling.resources import IMPLICIT_PREFIX
from shoal._runtime.net.discovery import local_nodes
from shoal.autoscaler.sdk import request_resources
from shoal.cluster_utils import AutoscalingCluster
from shoal.util import placement_group, remove_placement_group
from shoal.util.state import get_log, list_workers

SOON = 0.005  # Minutes.


def kind(most=9, labels=None, **resources):
    return {"resources": resources, "labels": labels or {}, "max_workers": most, "node_config": {}}


@pytest.fixture
def grow():
    """grow(types, **settings) starts an autoscaling cluster whose head has no CPU, and connects."""
    clusters = []

    def grow(types, init=None, override_env=None, **settings):
        clusters.append(AutoscalingCluster({"CPU": 0}, types, **settings))
        clusters[0].start(override_env=override_env)
        shoal.init(clusters[0].address, **init or {})
        return clusters[0]

    yield grow
    shoal.shutdown()
    for cluster in clusters:
        cluster.shutdown()


@shoal.remote(num_cpus=1)
class Holder:
    def keep(self, value=None):
        return [shoal.put(value)]


@shoal.remote
def meet(folder, count):
    """Returns once so many are running at once."""
    (folder / os.urandom(8).hex()).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)


def test_a_burst_gets_the_fewest_nodes_once_and_no_warning(grow, tmp_path, capfd):
    grow({"small": kind(CPU=1), "big": kind(CPU=4), "gpu": kind(CPU=8, GPU=1)})
    (tmp_path / "met").mkdir()
    shoal.get([meet.remote(tmp_path / "met", 5) for _ in range(5)], timeout=60)
    assert workers(alive=False) == ["big", "small"]
    assert (
        shoal.get(labels.options(num_gpus=0.5).remote(), timeout=60)["ray.io/node-group"] == "gpu"
    )
    assert workers(alive=False) == ["big", "gpu", "small"]
    assert "pending" not in capfd.readouterr().err


def test_actors_that_each_take_a_whole_implicit_resource_get_a_node_each(grow):
    grow({"big": kind(CPU=4)})
    one_for_each_node = Holder.options(resources={IMPLICIT_PREFIX + "app": 1})
    actors = [one_for_each_node.remote() for _ in range(2)]
    shoal.get([actor.__ray_ready__.remote() for actor in actors], timeout=60)
    assert workers(alive=False) == ["big", "big"]


def test_a_fallback_is_launched_and_its_objects_outlive_it(grow):
    types = {z: kind(most, {"zone": z}, CPU=1) for z, most in [("a", 0), ("b", 2), ("c", 2)]}
    grow(types, idle_timeout_minutes=SOON)
    placed = {
        "label_selector": {"zone": "a"},
        "fallback_strategy": [{"label_selector": {"zone": "b"}}],
    }
    ref = shoal.remote(max_retries=0)(lambda: bytes(10**7)).options(**placed).remote()
    assert shoal.wait([ref], timeout=60, fetch_local=False)[0]
    eventually(lambda: not workers())
    assert workers(alive=False) == ["b"] and len(shoal.get(ref)) == 10**7


def test_what_was_printed_on_a_node_outlives_its_removal(grow):
    grow({"small": kind(CPU=1)}, init={"log_to_driver": False}, idle_timeout_minutes=SOON)
    ref = shoal.remote(lambda: print("a line\nand half of one", end="")).remote()
    shoal.get(ref)
    eventually(lambda: not all(node["Alive"] for node in shoal.nodes()))
    with warnings.catch_warnings(action="error"):  # A gap would warn.
        text = "".join(get_log(task_id=ref.task_id().hex()))
    assert text.splitlines() == ["a line", "and half of one"]
    exit_types = {worker.exit_type for worker in list_workers(detail=True) if not worker.is_alive}
    assert "SYSTEM_ERROR" not in exit_types


def test_a_node_stays_for_a_group_an_actor_or_an_owner(grow):
    names = "group", "actor", "owner", "nothing"
    grow({name: kind(1, {"for": name}, CPU=1) for name in names}, idle_timeout_minutes=SOON)
    group = placement_group([{"CPU": 1}], bundle_label_selector=[{"for": "group"}])
    actor = Holder.options(num_cpus=0, label_selector={"for": "actor"}).remote()
    make = shoal.remote(lambda: [shoal.put("owned by a worker")])
    (owned,) = shoal.get(make.options(label_selector={"for": "owner"}).remote(), timeout=60)
    shoal.get([group.ready(), actor.keep.remote()], timeout=60)
    shoal.get(labels.options(label_selector={"for": "nothing"}).remote(), timeout=60)
    eventually(lambda: "nothing" not in workers())
    assert workers() == ["actor", "group", "owner"] and shoal.get(owned) == "owned by a worker"
    remove_placement_group(group)
    del actor, owned
    eventually(lambda: not workers())


def test_a_whole_group_is_launched_within_its_quota(grow):
    grow({"one": kind(CPU=1)}, init={"quota": {"CPU": 3}})
    shoal.get(placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD").ready(), timeout=60)
    holders = [Holder.remote() for _ in range(4)]
    assert shoal.wait([each.keep.remote() for each in holders], timeout=60)[0]
    assert "beyond its job's quota" in command(
        "status", "--address", shoal.init(ignore_reinit_error=True)["address"]
    )
    assert workers(alive=False) == ["one"] * 3


def test_a_failing_type_gives_way_and_is_explained(grow):
    types = {
        "no-gpus-here": kind(2, {"zone": "a"}, CPU=1, GPU=1),
        "no-folder": kind(2, {"zone": "b"}, CPU=1) | {"node_config": {"temp_dir": "/dev/null/x"}},
        "sound": kind(1, {"zone": "c"}, CPU=1),
    }
    cluster = grow(types, override_env={"CUDA_VISIBLE_DEVICES": ""})
    fallbacks = [{"label_selector": {"zone": zone}} for zone in "bc"]
    holder = Holder.options(label_selector={"zone": "a"}, fallback_strategy=fallbacks).remote()
    shoal.get(holder.keep.remote(), timeout=60)
    assert workers(alive=False) == ["sound"]

    def explanation(**options):
        ref = labels.options(**options).remote()
        return lambda: str(shoal.explain(ref))

    failed, capped = (explanation(label_selector={"zone": zone}) for zone in "bc")
    eventually(
        lambda: "type 'no-folder' failed to launch" in failed() and "/dev/null/x" in failed()
    )
    assert "type 'sound' is at its max_workers, 1" in capped()
    assert "type 'sound' has too little CPU" in explanation(num_cpus=2)()
    assert "it has zone=c" in explanation(label_selector={"zone": "d"})()
    status = command("status", "--address", cluster.address)
    assert "sound (0 to 1): 1 running" in status and "CUDA_VISIBLE_DEVICES" in status
    assert "Waiting: 1 x 2 CPU" in status


def test_requested_resources_stand_until_they_are_replaced(grow):
    grow({z: kind(3, {"zone": z}, CPU=2) for z in "ab"}, idle_timeout_minutes=SOON)
    request_resources(bundles=[{"CPU": 2}] * 2, bundle_label_selectors=[{"zone": "b"}] * 2)
    eventually(lambda: workers() == ["b", "b"])
    holder = Holder.remote()
    shoal.get(holder.keep.remote(), timeout=60)
    request_resources(num_cpus=2)
    eventually(lambda: workers() == ["b"])
    del holder
    request_resources()
    eventually(lambda: not workers())
    assert workers(alive=False) == ["b", "b"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_cpus": 1.5}, TypeError, "must be an int"),
        ({"num_cpus": -1}, ValueError, "non-negative"),
        ({"bundles": {"CPU": 1}}, TypeError, "list of dicts"),
        ({"bundles": [{"CPU": True}]}, TypeError, r"bundles\[0\]\['CPU'\]"),
        ({"bundle_label_selectors": [{"zone": "a"}]}, ValueError, "one selector for each"),
        (
            {"bundles": [{"CPU": 1}], "bundle_label_selectors": [{"z": "in(a"}]},
            ValueError,
            "closing",
        ),
    ],
)
def test_a_malformed_request_for_resources(arguments, error, message):
    with pytest.raises(error, match=message):
        request_resources(**arguments)


CLUSTER = """
cluster_name: restarts
provider: {type: local, port: 0}
head_node_type: head
idle_timeout_minutes: 0.005
available_node_types:
  head: {resources: {CPU: 0, Head: 1}, labels: {rack: 010}}
  kept: {resources: {CPU: 1}, min_workers: MIN, max_workers: 3}
"""


def test_up_a_killed_autoscaler_a_killed_node_new_settings_and_down(tmp_path, monkeypatch):
    def pids():
        return [node_file.pid for node_file in local_nodes() if not node_file.is_head]

    monkeypatch.setenv("SHOAL_TMPDIR", str(tmp_path))
    file = tmp_path / "cluster.yaml"
    file.write_text(CLUSTER.replace("MIN", "2"))
    try:
        assert "Started" in command("up", file, "-y")
        shoal.init("auto")
        assert shoal.nodes()[0]["Labels"]["rack"] == "010"
        eventually(lambda: len(pids()) == 2)
        (head,) = [node_file.pid for node_file in local_nodes() if node_file.is_head]
        for role in "shoal-control", "shoal-autoscaler":
            child_of(head, role).kill()
        psutil.Process(pids()[0]).kill()
        eventually(lambda: len(workers(alive=False)) == 3 and len(workers()) == 2)
        file.write_text(CLUSTER.replace("MIN", "1"))
        assert "Updated" in command("up", file)
        eventually(lambda: len(workers()) == len(pids()) == 1)
        assert len(workers(alive=False)) == 3
        command("job", "submit", "--submission-id=before-down", "--", "true")
        processes = [head, *pids(), child_of(head, "shoal-autoscaler").pid]
    finally:
        shoal.shutdown()
        assert "Stopped" in command("down", file)
    assert not any(map(is_running, processes))
    assert "No cluster" in command("down", file)

    try:
        command("up", file)
        assert "before-down" in command("job", "list")
        (left,) = eventually(pids)
        (head,) = [node_file.pid for node_file in local_nodes() if node_file.is_head]
        processes = [psutil.Process(head), *psutil.Process(head).children()]
        processes[0].kill()
        eventually(lambda: not any(is_running(each.pid) for each in processes))
    finally:
        assert "Deleted its state" in command("down", "--delete-state", file)
    assert not is_running(left) and not (tmp_path / ".shoal/restarts/state").exists()
