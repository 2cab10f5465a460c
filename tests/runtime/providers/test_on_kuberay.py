"""The example's RayCluster in a real API server, under a stand-in for KubeRay's operator."""

import contextlib
import json
import os
import shlex
import signal

import psutil
import pytest
import yaml
from kuberay_operator import NAMESPACE, ROOT, TOKEN, Operator, define_ray_clusters
from namespaces import Network
from real_kubernetes import ControlPlane
from scaling_tools import need_programs
from support import eventually

from shoal._runtime.providers.kuberay.provider import RayClusterProvider

EXAMPLE = ROOT / "examples/kuberay/raycluster.yaml"
CLUSTERS = f"/apis/ray.io/v1/namespaces/{NAMESPACE}/rayclusters"
SPOT, ON_DEMAND = 0, 1
WITH_FALLBACK = """
import os, ray
ray.init()
@ray.remote(
    num_cpus=2,
    label_selector={"market": "spot"},
    fallback_strategy=[{"label_selector": {"market": "on-demand"}}],
)
def pod():
    return os.environ["RAY_CLOUD_INSTANCE_ID"]
print("ran in", ray.get(pod.remote()))
"""
EXPLAIN = """
import ray, sys
ray.init()
waiting = ray.remote(label_selector={"market": "spot"})(lambda: 1).remote()
while sys.argv[1] not in (text := str(ray.explain(waiting))):
    ray.wait([waiting], timeout=0.1)
print(text)
"""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    need_programs("etcd", "kube-apiserver", "kube-controller-manager", "openssl", "wget")
    with contextlib.ExitStack() as cleanup:
        plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"), cleanup)
        define_ray_clusters(plane)
        yield plane


@pytest.fixture(scope="module")
def operator(plane, tmp_path_factory):
    cluster = yaml.safe_load(EXAMPLE.read_text())
    cluster["spec"]["autoscalerOptions"] = {"idleTimeoutSeconds": 1, "version": "v2"}
    with Network(tmp_path_factory.mktemp("pods")) as network:
        operator = Operator(plane, network, cluster)
        operator.start()
        with contextlib.closing(operator):
            operator.sidecar = operator.start_sidecar(SHOAL_LAUNCH_TIMEOUT_S="3")
            operator.head_process = operator.start_head()
            eventually(lambda: operator.probe(operator.head) == 200, 60)
            yield operator


def in_head(operator, script):
    status, output = operator.execute(operator.head, "head", script, RAY_ADDRESS="127.0.0.1:6379")
    assert status == 0, output
    return output


def explanation_with(operator, phrase):
    return in_head(operator, shlex.join(["python", "-c", EXPLAIN, phrase]))


def is_at_rest(operator):
    return not operator.pods() and not any(
        group.get("replicas") or group.get("scaleStrategy", {}).get("workersToDelete")
        for group in operator.groups().values()
    )


@pytest.mark.parametrize(
    "variable, advice",
    [
        ({}, "  authOptions:\n    mode: token"),
        ({"RAY_ENABLE_K8S_TOKEN_AUTH": "true"}, "not support authOptions.enableK8sTokenAuth"),
    ],
)
def test_a_head_without_a_shared_token_says_what_to_change(operator, variable, advice):
    variables = {"RAY_AUTH_TOKEN": "", "KUBERAY_GEN_RAY_START_CMD": "ray start"} | variable
    status, output = operator.execute(
        operator.outside, "head", "ray start --head --block", **variables
    )
    assert status == 1 and advice in output and "Traceback" not in output


def test_a_login_shell_finds_ray_and_a_python_that_imports_it(operator):
    script = "ray --version && python -c 'import ray, shoal; print(ray.get is shoal.get)'"
    line = f"mount --bind {operator.image} /usr/local && PATH= /bin/bash -lc {shlex.quote(script)}"
    status, output = operator.execute(operator.outside, "login", line)
    assert status == 0 and output.endswith("ray, version 2.61.0\nTrue\n"), output


def test_the_heads_log_names_a_file_in_place_of_the_dashboards_link(operator):
    eventually(lambda: "Dashboard:" in operator.log("head"))
    assert "token=" not in operator.log("head")
    (link_file,) = (operator.head.folder / "head").glob("shoal-*/dashboard-link")
    assert str(link_file) in operator.log("head") and "/?token=" in link_file.read_text()


def test_probes_need_no_token_and_tell_the_truth(operator):
    for url in "52365/api/local_raylet_healthz", "8265/api/gcs_healthz":
        assert in_head(operator, f"wget -T 30 -q -O- http://localhost:{url}") == "success"
    assert operator.probe(operator.head, "api/jobs/") == 404
    metrics = (
        f"wget -q -O- --header 'Authorization: Bearer {TOKEN}' {operator.head.ip}:8080/metrics"
    )
    assert "# TYPE" in in_head(operator, metrics)
    (node_file,) = (operator.head.folder / "head").glob("shoal-*/node.json")
    agent = json.loads(node_file.read_text())["pid"]
    os.kill(agent, signal.SIGSTOP)
    try:
        assert operator.probe(operator.head) == 503
    finally:
        os.kill(agent, signal.SIGCONT)
    eventually(lambda: operator.probe(operator.head) == 200)
    assert "no effect" not in operator.log("head")


def test_work_falls_back_from_a_pending_pod_and_the_cluster_shrinks_again(operator):
    output = in_head(operator, f"python -c {shlex.quote(WITH_FALLBACK)}")
    (worker,) = [name for name in operator.made if "on-demand" in name]
    assert f"ran in {worker}" in output and "spot" in operator.made[0]
    eventually(lambda: is_at_rest(operator), 60)
    assert operator.exits == {worker: 0}
    assert [name for name in operator.made if "on-demand" in name] == [worker]
    status = in_head(operator, "python -m shoal status")
    assert "of at most 6 workers" in status and "no machine matches" in status
    assert "drained" not in in_head(operator, "ray status")
    assert operator.log("sidecar").count("autoscalerOptions.version affects only") == 1


def test_a_rayjob_in_each_submission_mode(operator):
    url = f"http://{operator.service}:8265"
    entrypoint = "python -c \"import ray; print('got', ray.get(ray.put(6)) * 7)\""
    flags = '--runtime-env-json \'{"env_vars": {"A": "b"}}\' --metadata-json \'{"c": "d"}\''
    submitter = f"""set -e
        python -c "import urllib.request as r; assert b'success' in r.urlopen('{url}/api/gcs_healthz').read()"
        if ! ray job status --address {url} k8s-job >/dev/null 2>&1; then
            ray job submit --address {url} --no-wait {flags} --submission-id k8s-job -- {entrypoint}
        fi
        ray job logs --address {url} --follow k8s-job
    """  # noqa: E501
    status, output = operator.execute(operator.outside, "submitter", submitter)
    assert status == 0 and "got 42" in output, output

    sidecar = "ray job submit --address http://127.0.0.1:8265 --submission-id beside -- exit 3"
    assert operator.execute(operator.head, "submitter", sidecar)[0] == 1

    def call(path, body=""):
        post = f"--header 'Content-Type: application/json' --post-data {shlex.quote(body)}"
        header = f"--header 'x-ray-authorization: Bearer {TOKEN}'"
        line = f"wget -q -O- {header} {post if body else ''} {url}/api/jobs/{path}"
        return json.loads(operator.execute(operator.outside, "operator", line)[1])

    job = {"entrypoint": "sleep 600", "submission_id": "http"}
    assert call("", json.dumps(job))["job_id"] == "http"
    eventually(lambda: call("http")["status"] == "RUNNING")
    assert call("http/stop", "{}") == {"stopped": True}
    eventually(lambda: call("http")["status"] == "STOPPED")
    assert [call(name)["status"] for name in ("k8s-job", "beside")] == ["SUCCEEDED", "FAILED"]


def test_edits_of_the_spec_and_restarts_of_the_sidecar_and_the_head(operator):
    def has_one_worker():
        return "on-demand (1 to 2): 1 running" in in_head(operator, "python -m shoal status")

    made = len(operator.made)
    operator.sidecar.terminate()
    assert operator.sidecar.wait(30) == 0
    assert "launch" not in explanation_with(operator, "Its process has ended")
    operator.edit(SPOT, suspend=True)
    operator.edit(ON_DEMAND, minReplicas=1)
    operator.sidecar = operator.start_sidecar()
    ((first, (host, _)),) = eventually(lambda: list(operator.workers.items()))
    eventually(lambda: operator.probe(host) == 200, 60)
    eventually(has_one_worker, 60)
    assert operator.made[made:] == [first]
    explanation_with(operator, "type 'spot' is not ready: Its group is suspended")
    assert "\nshoal_node_up 1\n" in in_head(operator, f"wget -q -O- {host.ip}:8080/metrics")

    operator.head_process.terminate()
    assert operator.head_process.wait(30) == 0
    eventually(lambda: first in operator.exits, 60)
    volume = {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(operator.head.folder)}
    operator.head_process = operator.start_head(**volume)
    eventually(lambda: operator.probe(operator.head) == 200, 60)
    eventually(has_one_worker, 60)
    assert operator.sidecar.poll() is None and len(operator.workers) == 1

    # With a volume for its state, the head comes back to its jobs and its workers.
    in_head(operator, "ray job submit --submission-id=remembered -- true")
    workers, head = set(operator.workers), psutil.Process(operator.head_process.pid)
    for process in head, *head.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not in_head(operator, "ss --no-header --listening --tcp sport = 6379"))
    operator.head_process = operator.start_head(**volume)
    eventually(lambda: operator.probe(operator.head) == 200, 60)
    eventually(has_one_worker, 60)
    assert "succeeded" in in_head(operator, "ray job status remembered")
    assert set(operator.workers) == workers and "no effect" not in operator.log("head")


def test_a_cluster_that_nobody_uses_is_suspended(operator, plane):
    patch = {"spec": {"idleTerminationOptions": {"timeoutSeconds": 0}}}
    plane.api.call("PATCH", operator.path, patch, "application/merge-patch+json")
    eventually(lambda: plane.api.get(operator.path)["spec"].get("idleSuspend"))


def provider_of_new_cluster(plane, name):
    cluster = yaml.safe_load(EXAMPLE.read_text())
    cluster["metadata"]["name"] = name
    plane.api.call("POST", CLUSTERS, cluster)
    return RayClusterProvider(plane.api, NAMESPACE, name)


def test_the_pods_of_a_group_that_was_taken_out_are_still_listed(plane):
    labels = {"ray.io/cluster": "smaller", "ray.io/node-type": "worker", "ray.io/group": "gone"}
    plane.create(
        "Pod", "left", NAMESPACE, labels, spec={"containers": [{"name": "a", "image": "a"}]}
    )
    (instance,) = provider_of_new_cluster(plane, "smaller").instances()
    assert (instance.name, instance.type_name) == ("left", "gone")


def test_an_idle_cluster_is_deleted_with_the_finalizer_that_tells_the_operator_why(plane):
    provider = provider_of_new_cluster(plane, "unused")
    provider.delete_cluster()
    metadata = provider.read()["metadata"]
    assert "deletionTimestamp" in metadata
    assert metadata["finalizers"] == ["ray.io/idle-termination-cleanup-finalizer"]


def test_a_patch_never_overwrites_an_edit_that_came_meanwhile(plane, monkeypatch):
    provider = provider_of_new_cluster(plane, "edited")
    assert provider.instances() == []
    stale = [provider.read()]
    swapped = {"spec": {"workerGroupSpecs": stale[0]["spec"]["workerGroupSpecs"][::-1]}}
    plane.api.call("PATCH", f"{CLUSTERS}/edited", swapped, "application/merge-patch+json")
    read = provider.read
    monkeypatch.setattr(provider, "read", lambda: stale.pop() if stale else read())
    provider.launch("one", provider.node_types()[SPOT])
    groups = read()["spec"]["workerGroupSpecs"]
    assert {g["groupName"]: g.get("replicas") for g in groups} == {"spot": 1, "on-demand": None}
