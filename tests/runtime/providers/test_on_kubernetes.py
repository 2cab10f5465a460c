"""Against a real API server. The head and its autoscaler have only the rights of the manifests."""

import base64
import contextlib
import subprocess
import sys
import threading

import pytest
import yaml
from real_kubernetes import ControlPlane, Kubelet
from scaling_tools import command, labels, need_programs, workers
from support import eventually

import shoal
from shoal._runtime.providers.base import ProviderError
from shoal._runtime.providers.deployments import parse_deployment
from shoal._runtime.providers.kubernetes import api as client
from shoal._runtime.providers.kubernetes import objects as kubernetes_objects
from shoal._runtime.providers.kubernetes import rollout
from shoal._runtime.providers.kubernetes.api import Api, ApiError, path_of

ZONE, MODEL = "ray.io/availability-zone", "ray.io/accelerator-type"
MARKET = "ray.io/market-type"
MACHINE = {
    "topology.kubernetes.io/zone": "north-a",
    "topology.kubernetes.io/region": "north",
    "eks.amazonaws.com/capacityType": "SPOT",
    "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB",
}
CLUSTER = """
cluster_name: Team_A.research-cluster-with-a-name-as-long-as-names-can-be-too
provider: {type: kubernetes, namespace: NAMESPACE, image: "example.invalid/shoal:1"}
idle_timeout_minutes: 0.005
available_node_types:
  gpu_worker:
    labels: {pool: fast, ray.io/market-type: on-demand}
    resources: {"odd $(SHOAL_POD_NAME); x": 1}
    node_config:
      metadata: {labels: {team: vision}}
      spec:
        containers:
          - resources:
              requests: {cpu: 1}
              limits: {cpu: 2, memory: 1Gi, nvidia.com/gpu: 1}
  over-quota:
    labels: {pool: licensed}
    node_config:
      spec: {containers: [{resources: {limits: {cpu: 1, example.com/licence: 1}}}]}
  far-away:
    resources: {CPU: 1}
    labels: {ray.io/availability-zone: south-a, pool: far}
"""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    need_programs("etcd", "etcdctl", "kube-apiserver", "kube-controller-manager", "openssl")
    with contextlib.ExitStack() as cleanup:
        plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"), cleanup)
        plane.create("Node", "machine-1", labels=MACHINE)
        yield plane


@pytest.fixture
def namespace(plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", plane.kubeconfig)
    return plane.create("Namespace", f"n{len(plane.all('Namespace', None))}")["metadata"]["name"]


@pytest.fixture
def kubelet(plane, namespace, tmp_path):
    kubelet = Kubelet(plane, namespace, tmp_path)
    kubelet.start()
    yield kubelet
    shoal.shutdown()
    kubelet.close()


def set_quota(plane, namespace, hard):
    plane.create("ResourceQuota", "quota", namespace, spec={"hard": hard})
    eventually(lambda: plane.get("ResourceQuota", namespace, "quota")["status"].get("used"))


def test_from_a_labelled_task_to_its_result_and_back_to_no_workers(
    plane, namespace, kubelet, tmp_path, monkeypatch
):
    def pods():
        return {p["metadata"]["name"]: p for p in plane.all("Pod", namespace) if not is_head(p)}

    def is_head(pod):
        return pod["metadata"]["labels"]["app.kubernetes.io/component"] == "head"

    def is_healthy(pod):
        probe = pod["spec"]["containers"][0]["readinessProbe"]["exec"]["command"]
        variables = kubelet.environments.get(pod["metadata"]["name"])
        line = [sys.executable, "-m", *probe]
        return (
            variables and subprocess.run(line, env=variables, capture_output=True).returncode == 0
        )

    file = tmp_path / "cluster.yaml"
    file.write_text(CLUSTER.replace("NAMESPACE", namespace))
    command("up", file)
    set_quota(plane, namespace, {"requests.example.com/licence": "0"})
    (head,) = eventually(lambda: plane.all("Pod", namespace))
    eventually(lambda: is_healthy(head))
    (secret,) = plane.all("Secret", namespace)
    (tmp_path / "token").write_bytes(base64.b64decode(secret["data"]["token"]))
    monkeypatch.setenv("SHOAL_TOKEN_FILE", str(tmp_path / "token"))
    shoal.init(f"{kubelet.addresses[head['metadata']['name']]}:6379")

    assert shoal.nodes()[0]["Labels"][MARKET] == "spot"

    # The first choice is refused by the quota, so the fallback is launched.
    fallback = [{"label_selector": {"pool": "fast"}}]
    placed = {"label_selector": {"pool": "licensed"}, "fallback_strategy": fallback}
    holder = shoal.remote(num_cpus=1)(type("Holder", (), {})).options(**placed).remote()
    found = shoal.get(labels.options(label_selector={"team": "vision"}).remote(), timeout=60)
    assert {
        ZONE: "north-a",
        "ray.io/availability-region": "north",
        MODEL: "A100",
        MARKET: "spot",
    }.items() <= found.items()
    shoal.get(holder.__ray_ready__.remote(), timeout=60)
    assert workers() == ["gpu_worker"]
    ((name, pod),) = pods().items()
    assert is_healthy(pod)
    (node,) = [node for node in shoal.nodes() if node["NodeName"] == name]
    offered = node["Resources"]
    assert (offered["CPU"], offered["GPU"], offered["odd $(SHOAL_POD_NAME); x"]) == (2, 1, 1)
    assert offered["memory"] + offered["object_store_memory"] == 2**30
    licensed = labels.options(label_selector={"pool": "licensed"}).remote()
    eventually(lambda: "exceeded quota" in str(shoal.explain(licensed)))
    shoal.cancel(licensed)

    # Labels pass both ways.
    plane.patch("Pod", namespace, name, metadata={"labels": {"team": "speech"}})
    shoal.get(labels.options(label_selector={"team": "speech"}).remote(), timeout=60)
    shoal.update_node_labels(node["NodeID"], {"shift": "night"})
    eventually(lambda: pods()[name]["metadata"]["labels"].get("shift") == "night")

    # Deleting the pod drains its node, so a result that cannot be made again survives.
    blob = shoal.remote(max_retries=0)(lambda: bytes(10**6)).remote()
    shoal.wait([blob], fetch_local=False)
    plane.api.delete(path_of("v1", "Pod", namespace, name))
    eventually(lambda: any(node["Draining"] for node in shoal.nodes()))
    shoal.kill(holder)
    eventually(lambda: not pods())
    assert kubelet.exits[name] == 0 and len(shoal.get(blob)) == 10**6

    # A pod without a machine is explained, and withdrawn when nothing waits for it.
    far = labels.options(label_selector={ZONE: "south-a"}).remote()
    eventually(lambda: "Unschedulable: no machine matches" in str(shoal.explain(far)))
    shoal.cancel(far)
    assert shoal.get(labels.options(num_gpus=1).remote(), timeout=60)["pool"] == "fast"
    eventually(lambda: not pods() and not workers())

    shoal.shutdown()
    account = Api(plane.kubeconfig_of_account(namespace, head["spec"]["serviceAccountName"]), "")
    for kind, scope in ("Secret", namespace), ("Pod", "default"), ("Node", None):
        with pytest.raises(ApiError, match="forbidden"):
            account.list(path_of("v1", kind, scope), "")
    command("down", file)
    for kind in "Pod", "Secret", "Service", "ConfigMap", "ServiceAccount":
        eventually(lambda kind=kind: not plane.all(kind, namespace))


def test_up_is_checked_by_the_server_first_and_may_be_repeated(plane, namespace, monkeypatch):
    monkeypatch.setattr(rollout, "QUIET_S", 0)
    text = CLUSTER.replace("NAMESPACE", namespace)
    wrong = text.replace("requests: {cpu: 1}", "requests: {cpu: 3}")
    with pytest.raises(ValueError, match=r"f, line 9: .*gpu_worker.node_config: .*cpu limit"):
        parse_deployment(wrong, "f").up()
    assert not plane.all("Secret", namespace) and not plane.all("Service", namespace)

    deployment = parse_deployment(text, "f")
    for each in yaml.safe_load_all(deployment.describe()):
        path = path_of(each["apiVersion"], each["kind"], each["metadata"].get("namespace"))
        plane.api.call("POST", path, each, dryRun="All", fieldValidation="Strict")
    assert "Its head is not ready" in deployment.up()
    (secret,) = plane.all("Secret", namespace)
    parse_deployment(text.replace("0.005", "7"), "f").up()
    assert plane.all("Secret", namespace) == [secret]
    assert "minutes: 7" in plane.all("ConfigMap", namespace)[0]["data"]["cluster.yaml"]
    assert "Deleted" in deployment.down()


def head_only(namespace, image="idle", cpu=1, spec="", provider=""):
    text = f"""
        provider: {{type: kubernetes, namespace: {namespace}, image: {image}, {provider}}}
        head_node_type: head
        available_node_types:
          head: {{resources: {{CPU: {cpu}}}, node_config: {{spec: {{{spec}}}}}}}
    """
    return parse_deployment(text, "f")


def test_a_corrected_image_replaces_a_head_that_was_never_ready(plane, namespace, kubelet):
    for _ in range(2):
        with pytest.raises(ProviderError, match=r"cannot start\. ImagePullBackOff: no such image"):
            head_only(namespace, "missing").up()
    assert "Its head is ready" in head_only(namespace).up()
    (pod,) = plane.all("Pod", namespace)
    assert pod["spec"]["containers"][0]["image"] == "idle"
    head_only(namespace, provider="launch_timeout_minutes: 3").up()
    assert plane.all("Pod", namespace) == [pod]


def test_a_ready_head_is_replaced_only_on_request(plane, namespace, kubelet, tmp_path):
    head_only(namespace).up()
    (pod,) = plane.all("Pod", namespace)
    (same := head_only(namespace)).up()
    assert not same.warnings
    mistyped = head_only(namespace, "missing", cpu=2)
    assert "Its head is ready" in mistyped.up()
    (warning,) = mistyped.warnings
    for part in "image: idle -> missing", "--num-cpus=1 -> --num-cpus=2", "--replace-head":
        assert part in warning
    assert plane.all("Pod", namespace) == [pod]
    assert "missing" in plane.all("ConfigMap", namespace)[0]["data"]["cluster.yaml"]
    assert "missing" not in str(plane.all("StatefulSet", namespace, "apps/v1"))

    (tmp_path / "cluster.yaml").write_text(head_only(namespace, cpu=2).text)
    command("up", "--replace-head", tmp_path / "cluster.yaml")
    (pod,) = plane.all("Pod", namespace)
    assert "--num-cpus=2" in pod["spec"]["containers"][0]["command"]


def test_a_head_that_cannot_come_is_an_error(plane, namespace, kubelet, monkeypatch):
    with pytest.raises(ValueError, match="storage_class: There is no such class"):
        head_only(namespace, provider="storage_class: fsat").up()
    with monkeypatch.context() as patch:
        patch.setattr(rollout, "TIMEOUT_S", 0)
        with contextlib.suppress(ProviderError):
            head_only(namespace, spec="nodeSelector: {a: b}").up()
        eventually(lambda: [p for p in plane.all("Pod", namespace) if "conditions" in p["status"]])
        with pytest.raises(ProviderError, match=r"cannot start\. Unschedulable"):
            head_only(namespace, spec="nodeSelector: {a: b}").up()
    assert "Its head is ready" in head_only(namespace).up()

    policy = {"pod-security.kubernetes.io/enforce": "restricted"}
    plane.patch("Namespace", None, namespace, metadata={"labels": policy})

    def refusal():
        try:
            head_only(namespace).up()
        except ValueError as error:
            return str(error)

    assert "violates PodSecurity" in eventually(refusal)


def test_the_head_must_fit_the_quota_once_its_old_pod_has_gone(plane, namespace, kubelet):
    set_quota(plane, namespace, {"requests.cpu": "2", "pods": "1"})
    assert "Its head is ready" in head_only(namespace, cpu=1).up()
    (pod,) = plane.all("Pod", namespace)
    with pytest.raises(ValueError, match=r"head's pod would be refused.* exceeded quota"):
        head_only(namespace, cpu=3).up()
    assert plane.all("Pod", namespace) == [pod]
    larger = head_only(namespace, cpu=2)
    larger.may_replace_head = True
    assert "Its head is ready" in larger.up()
    assert plane.all("Pod", namespace) != [pod]


def test_up_after_down_waits_for_the_old_claim_to_go(plane, namespace, kubelet, monkeypatch):
    head_only(namespace).up()
    (old,) = plane.all("PersistentVolumeClaim", namespace)
    kubelet.may_delete = False
    head_only(namespace).down()
    with monkeypatch.context() as patch, pytest.raises(ProviderError, match="still being deleted"):
        patch.setattr(kubernetes_objects, "_DELETION_TIMEOUT_S", 0)
        head_only(namespace).up()
    assert not plane.all("Secret", namespace)
    threading.Timer(0.3, setattr, (kubelet, "may_delete", True)).start()
    assert "Its head is ready" in head_only(namespace).up()
    (new,) = plane.all("PersistentVolumeClaim", namespace)
    assert new["metadata"]["uid"] != old["metadata"]["uid"]
    assert "deletionTimestamp" not in new["metadata"]


def test_a_claim_is_replaced_only_while_it_has_no_volume(plane, namespace, kubelet):
    def up(provider, image="idle"):
        head_only(namespace, image, provider=provider).up()
        (claim,) = plane.all("PersistentVolumeClaim", namespace)
        return claim["spec"]["resources"]["requests"]["storage"], claim["spec"]["storageClassName"]

    for name in "slow", "fast":
        body = {"metadata": {"name": name}, "provisioner": "example.invalid/none"}
        plane.api.call("POST", "/apis/storage.k8s.io/v1/storageclasses", body)
    with pytest.raises(ValueError, match=r"state_size: .* Add a unit"):
        up("state_size: 10")
    with pytest.raises(ProviderError, match="ImagePullBackOff"):
        up("storage_class: slow", "missing")
    assert up("storage_class: fast, state_size: 2GB") == ("2Gi", "fast")

    place = "PersistentVolumeClaim", namespace
    name = plane.all(*place)[0]["metadata"]["name"]
    plane.patch(*place, name, spec={"volumeName": "volume"})
    plane.patch(*place, f"{name}/status", status={"phase": "Bound", "capacity": {"storage": "2Gi"}})
    bound = plane.all(*place)
    for kind, size in ("slow", "2G"), ("fast", "1G"), ("fast", "3G"):
        with pytest.raises(ProviderError, match="set state_size: 2Gi and storage_class: fast"):
            up(f"storage_class: {kind}, state_size: {size}")
    assert plane.all(*place) == bound
    assert up("storage_class: fast, state_size: 2048M") == ("2Gi", "fast")

    assert "stays in the claim" in head_only(namespace).down()
    assert plane.all(*place) == bound and not plane.all("Secret", namespace)
    up("storage_class: fast, state_size: 2G")
    assert plane.all(*place)[0]["metadata"]["uid"] == bound[0]["metadata"]["uid"]
    assert "stays" not in head_only(namespace).down(delete_state=True)
    assert all("deletionTimestamp" in claim["metadata"] for claim in plane.all(*place))


def test_a_claim_in_powers_of_ten_is_kept(plane, namespace, kubelet):
    earlier = head_only(namespace)._manifests.state("1G", "")
    stored = plane.api.call("POST", path_of("v1", "PersistentVolumeClaim", namespace), earlier)
    head_only(namespace, provider="state_size: 1G").up()
    (claim,) = plane.all("PersistentVolumeClaim", namespace)
    assert (claim["metadata"]["uid"], claim["spec"]) == (stored["metadata"]["uid"], stored["spec"])


def test_down_needs_only_the_clusters_name_and_leaves_no_rights(
    plane, namespace, kubelet, tmp_path
):
    def rights():
        kinds, version = ("ClusterRole", "ClusterRoleBinding"), "rbac.authorization.k8s.io/v1"
        names = [x["metadata"]["name"] for kind in kinds for x in plane.all(kind, None, version)]
        return [name for name in names if name.endswith(f":{namespace}")]

    head_only(namespace).up()
    file, text = tmp_path / "cluster.yaml", head_only(namespace, provider="machine_labels: no").text
    file.write_text(text.replace("namespace:", "namespce:"))
    assert "Did you mean 'namespace'" in command("down", file, status=1)
    assert len(rights()) == 2
    file.write_text(text.replace("CPU: 1", "memory: 16").replace("image:", "state_size:"))
    assert "Deleted" in command("down", file)
    assert not rights() and not plane.all("Secret", namespace)


def test_a_pod_has_no_labels_for_its_node_until_it_has_a_machine(plane, namespace):
    deployment = parse_deployment(CLUSTER.replace("NAMESPACE", namespace), "f")
    provider = deployment.provider(None, "", "")
    provider.launch("pod", deployment.limits.types[0])
    assert provider.instances()[0].labels is None
    target = {"metadata": {"name": "pod"}, "target": {"name": "machine-1"}}
    plane.api.call("POST", path_of("v1", "Pod", namespace, "pod/binding"), target)
    assert provider.instances()[0].labels[MARKET] == "spot"


def test_pages_conflicts_and_expired_watches(plane, namespace, monkeypatch):
    deployment = parse_deployment(CLUSTER.replace("NAMESPACE", namespace), "f")
    provider, kind = deployment.provider(None, "", ""), deployment.limits.types[0]
    names = [f"pod-{n}" for n in range(5)]
    for name in [*names, names[0]]:
        provider.launch(name, kind)
    monkeypatch.setattr(client, "PAGE_SIZE", 2)
    assert [each.name for each in provider.instances()] == names
    provider.terminate("pod-0")
    provider.terminate("pod-0")

    path, call, pages = path_of("v1", "Pod", namespace), provider._api.call, []

    def call_after_an_expiry(*arguments, **query):
        pages.append("continue" in query)
        if pages == [False, True]:
            plane.forget_history()
        return call(*arguments, **query)

    provider._api.call = call_after_an_expiry
    assert [each.name for each in provider.instances()] == names[1:]
    assert pages == [False, True, False, True]
    with pytest.raises(ApiError) as expired:
        list(plane.api.watch(path, "", "1"))
    assert expired.value.status == 410

    watch, versions, events = provider._api.watch, ["1"], []
    provider._api.watch = lambda p, s, v: watch(p, s, versions.pop() if versions else v)

    def changed():
        events.append(None)
        if len(events) == 2:  # It has started over.
            provider.terminate("pod-1")
        if len(events) == 3:
            raise SystemExit

    with pytest.raises(SystemExit):
        provider.watch(changed)
