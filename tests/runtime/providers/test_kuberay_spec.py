"""What the autoscaler expects of the nodes of a RayCluster's groups."""

from shoal._core.scheduling.resources import UNIT
from shoal._runtime.providers.kuberay.spec import worker_groups


def read(container, **fields):
    group = {"groupName": "g", "template": {"spec": {"containers": [container]}}, **fields}
    return worker_groups({"spec": {"workerGroupSpecs": [group]}})["g"]


def test_the_groups_fields_override_its_flags_which_override_its_limits():
    limits = {"cpu": "1500m", "memory": "1G", "nvidia.com/gpu": 1}
    node_type = read(
        {"resources": {"limits": limits}, "env": [{"name": "RAY_NODE_ZONE", "value": "a"}]},
        rayStartParams={"num-gpus": "2", "resources": r'"{\"x\": 1, \"y\": 1}"', "labels": "k=v"},
        resources={"y": "3"},
        labels={"market": "spot"},
    ).node_type
    amounts = {name: amount / UNIT for name, amount in node_type.resources.items()}
    assert amounts == {"CPU": 2, "memory": 10**9, "GPU": 2, "x": 1, "y": 3}
    assert node_type.labels == {"ray.io/availability-zone": "a", "k": "v", "market": "spot"}


def test_bounds_count_hosts_and_a_suspended_group_has_none():
    container = {"resources": {"requests": {"cpu": 1}}}
    fields = {"minReplicas": 1, "maxReplicas": 3, "numOfHosts": 2, "idleTimeoutSeconds": 7}
    group = read(container, **fields)
    assert (group.node_type.min_workers, group.node_type.max_workers) == (2, 6)
    assert group.scale.replicas == 1 and group.node_type.idle_timeout_s == 7
    assert read(container, **fields, suspend=True).node_type.max_workers == 0


def test_a_group_of_unknown_size_says_what_it_lacks():
    assert "cpu limit" in read({}).node_type.not_ready.reason
