"""What the autoscaler expects of the nodes of a RayCluster's groups."""

import pytest

from shoal._core.scheduling.resources import UNIT
from shoal._runtime.providers.kuberay.spec import settings_without_effect, worker_groups


def read(container, selector=None, options=None, **fields):
    pod = {"containers": [container], "nodeSelector": selector or {}}
    group = {"groupName": "g", "template": {"spec": pod}, **fields}
    spec = {"workerGroupSpecs": [group], "autoscalerOptions": options or {}}
    return worker_groups({"spec": spec})["g"]


def amounts_of(node_type):
    return {name: amount / UNIT for name, amount in node_type.resources.items()}


@pytest.mark.parametrize(
    ("fields", "resources", "labels"),
    [
        ({}, {"GPU": 2, "x": 1, "y": 1}, {"k": "v"}),
        ({"resources": {"y": "3"}, "labels": {"m": "spot"}}, {"GPU": 2, "y": 3}, {"m": "spot"}),
        ({"resources": {"nvidia.com/gpu": "4"}}, {"GPU": 4, "x": 1, "y": 1}, {"k": "v"}),
    ],
)
def test_the_groups_fields_replace_its_flags_which_override_its_limits(fields, resources, labels):
    limits = {"cpu": "1500m", "memory": "1G", "nvidia.com/gpu": 1}
    node_type = read(
        {"resources": {"limits": limits}, "env": [{"name": "RAY_NODE_ZONE", "value": "a"}]},
        rayStartParams={"num-gpus": "2", "resources": r'"{\"x\": 1, \"y\": 1}"', "labels": "k=v"},
        **fields,
    ).node_type
    assert amounts_of(node_type) == {"CPU": 2, "memory": 10**9, **resources}
    assert node_type.labels == {"ray.io/availability-zone": "a", **labels}


def test_bounds_count_hosts_and_a_suspended_group_has_none():
    container = {"resources": {"requests": {"cpu": 1}}}
    fields = {"minReplicas": 1, "maxReplicas": 3, "numOfHosts": 2, "idleTimeoutSeconds": 7}
    group = read(container, **fields)
    assert (group.node_type.min_workers, group.node_type.max_workers) == (2, 6)
    assert group.scale.replicas == 1 and group.node_type.idle_timeout_s == 7
    assert read(container, **fields, suspend=True).node_type.max_workers == 0


def test_a_group_of_unknown_size_says_what_it_lacks():
    assert "cpu limit" in read({}).node_type.not_ready.reason


def test_the_node_selector_tells_the_model_of_the_accelerators():
    selector = {"cloud.google.com/gke-accelerator": "nvidia-tesla-a100"}
    selector["cloud.google.com/gke-spot"] = "true"  # A node cannot find that out for itself.
    gpus = read({"resources": {"limits": {"cpu": 1, "nvidia.com/gpu": 1}}}, selector).node_type
    assert gpus.labels == {"ray.io/accelerator-type": "A100"}

    selector = {"cloud.google.com/gke-tpu-accelerator": "tpu-v4-podslice"}
    selector["cloud.google.com/gke-tpu-topology"] = "2x2x2"
    tpus = read({"resources": {"limits": {"cpu": 1, "google.com/tpu": 4}}}, selector).node_type
    assert tpus.labels == {"ray.io/accelerator-type": "TPU-V4"}
    assert amounts_of(tpus) == {"CPU": 1, "TPU": 4, "TPU-v4-16-head": 1}


def test_each_of_the_autoscalers_settings_is_honoured_or_named():
    variable = {"name": "AUTOSCALER_UPDATE_INTERVAL_S", "value": "5"}
    options = {"upscalingMode": "Conservative", "version": "v2", "env": [variable]}
    node_type = read({}, options=options, priority=7).node_type
    assert node_type.priority == 7 and node_type.grows_gradually
    assert not read({}, options={"upscalingMode": "Aggressive"}).node_type.grows_gradually
    notes = settings_without_effect({"metadata": {}, "spec": {"autoscalerOptions": options}})
    assert [note.split()[0] for note in notes] == [variable["name"], "autoscalerOptions.version"]
