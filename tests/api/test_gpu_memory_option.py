"""`gpu_memory` on tasks, actors, bundles and nodes. The GPUs need not exist."""

import subprocess
import sys

import pytest
from support import PATIENCE_S, eventually

import shoal as ray
from shoal._runtime.node.options import node_config
from shoal._runtime.providers.base import start_flags
from shoal._runtime.providers.cluster_file import read_cluster
from shoal._support.yamlfiles import parse_yaml
from shoal.cluster_utils import AutoscalingCluster
from shoal.util import placement_group, remove_placement_group
from shoal.util.state import list_actors

GIB = 2**30


@ray.remote(num_cpus=0)
class Model:
    def gpus(self):
        return ray.get_gpu_ids()


def gpus_of(actor):
    return ray.get(actor.gpus.remote(), timeout=PATIENCE_S)


def test_actors_and_bundles_share_cards_of_different_sizes(start):
    start(num_gpus=2, gpu_memory=[24 * GIB, 80 * GIB])
    small = [Model.options(gpu_memory=8 * GIB).remote() for _ in range(3)]
    assert [gpus_of(actor) for actor in small] == [[0]] * 3
    assert list_actors(detail=True)[0].required_resources == {"gpu_memory": 8 * GIB}

    group = placement_group([{"gpu_memory": 60 * GIB}])
    assert group.wait(PATIENCE_S) and group.bundle_specs == [{"gpu_memory": 60 * GIB}]
    members = [
        Model.options(placement_group=group, **size).remote()
        for size in ({"gpu_memory": 40 * GIB}, {"num_gpus": 0.25})
    ]
    assert [gpus_of(actor) for actor in members] == [[1], [1]]
    with pytest.raises(ValueError, match="cannot fit"):
        Model.options(placement_group=group, gpu_memory=61 * GIB).remote()
    eventually(lambda: ray.available_resources()["gpu_memory"] == 20 * GIB)

    waiting = Model.options(gpu_memory=21 * GIB).remote()
    eventually(lambda: "21 GiB of GPU memory" in str(ray.explain(waiting)))
    assert not ray.wait([waiting.gpus.remote()], timeout=0)[0]
    remove_placement_group(group)
    assert gpus_of(waiting) == [1]


def test_it_counts_against_a_quota_as_its_share_of_the_card(start):
    start(num_gpus=2, gpu_memory=40 * GIB, quota={"GPU": 1})
    group = placement_group([{"gpu_memory": 10 * GIB}])
    assert group.wait(PATIENCE_S)
    first = Model.options(gpu_memory=20 * GIB).remote()
    gpus_of(first)
    second = Model.options(gpu_memory=20 * GIB).remote()
    eventually(lambda: ray.explain(second).reason == "quota")
    small = Model.options(gpu_memory=5 * GIB).remote()
    assert gpus_of(small)  # It is not refused along with the larger one.
    ray.kill(small)
    remove_placement_group(group)
    assert gpus_of(second)


def test_the_autoscaler_launches_the_type_whose_cards_are_large_enough():
    types = {
        name: {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 1, **size}
        for name, size in [
            ("any", {}),
            ("small", {"gpu_memory": "16G"}),
            ("large", {"gpu_memory": "80G"}),
        ]
    }
    cluster = AutoscalingCluster({"CPU": 0}, types)
    cluster.start()
    try:
        ray.init("auto")
        assert gpus_of(Model.options(gpu_memory=20 * GIB).remote()) == [0]
        assert ray.cluster_resources()["gpu_memory"] == 80 * GIB and len(ray.nodes()) == 2
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_a_scenario_shares_cards_and_says_why_the_rest_cannot_run(tmp_path):
    (tmp_path / "cards.yaml").write_text("""
        nodes: [{resources: {GPU: 2}, gpu_memory: [20G, 80G]}]
        available_node_types: {unsized: {resources: {GPU: 1}}}
        jobs:
          - work:
            - {tasks: 10, duration: 1m, resources: {gpu_memory: 20G}}
            - {tasks: 1, duration: 1m, resources: {gpu_memory: 100G}}
    """)
    command = [sys.executable, "-m", "shoal", "simulate", tmp_path / "cards.yaml"]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    for said in "2m00s", "GPU 100.0%", "The largest GPU has 80 GiB", "does not state the size":
        assert said in report


def node_type(text):
    root = parse_yaml(f"available_node_types: {{a: {{{text}}}}}", "cluster.yaml")
    return read_cluster(root, ["local"]).limits.types[0]


def test_a_node_type_passes_its_sizes_on():
    flags = start_flags(node_type("resources: {GPU: 2}, gpu_memory: [24G, 80G]"))
    assert f"--gpu-memory={24 * GIB},{80 * GIB}" in flags


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: Model.options(gpu_memory=16), "is in bytes"),
        (lambda: Model.options(gpu_memory="16G"), "must be a number"),
        (lambda: Model.options(gpu_memory=-GIB), "negative"),
        (lambda: Model.options(gpu_memory=GIB, num_gpus=1), "not both"),
        (lambda: Model.options(resources={"gpu_memory": GIB}), "Use the 'gpu_memory' option"),
        (lambda: placement_group([{"gpu_memory": 16}]), "is in bytes"),
        (lambda: placement_group([{"gpu_memory": GIB, "GPU": 1}]), "not for both"),
        (lambda: node_config("init", num_gpus=0, gpu_memory=GIB), "has no GPU"),
        (lambda: node_config("init", num_gpus=3, gpu_memory=[GIB, GIB]), "lists 2 sizes"),
        (lambda: node_config("init", num_gpus=1, gpu_memory=0), "cannot be 0"),
        (lambda: node_type("resources: {GPU: 1, gpu_memory: 1G}"), "beside 'resources'"),
        (lambda: node_type("resources: {GPU: 1}, gpu_memory: 80"), "Add a unit"),
    ],
)
def test_mistakes(mistake, said):
    with pytest.raises((TypeError, ValueError), match=said):
        mistake()
