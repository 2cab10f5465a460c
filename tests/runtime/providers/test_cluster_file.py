"""cluster.yaml, and what each provider makes of it without reaching anything."""

import json
import re
import shlex
import types
from pathlib import Path

import pytest
import yaml
from scaling_tools import command

from shoal._core.autoscaler.instances import Phase
from shoal._core.scheduling.resources import UNIT, to_floats
from shoal._runtime.node.config import NodeConfig
from shoal._runtime.providers.deployments import parse_deployment, read_deployment
from shoal._runtime.providers.kubernetes import startup_labels
from shoal._runtime.providers.kubernetes.labels import from_machine
from shoal._runtime.providers.kubernetes.pods import state_of
from shoal._runtime.providers.slurm import preemption
from shoal._runtime.providers.slurm.provider import _never_starts

EXAMPLES = Path(__file__).parents[3] / "examples" / "clusters"


def deployment(worker="{}", provider="local", more=""):
    text = f"provider: {{type: {provider}}}\navailable_node_types:\n  w: {worker}\n{more}"
    return parse_deployment(text, "c.yaml")


def container(text):
    return f"{{node_config: {{spec: {{containers: [{text}]}}}}}}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{max_worker: 1}"], "line 3: available_node_types.w.max_worker: .* 'max_workers'"),
        (["{resources: {cpu: 1}}"], "w.resources.cpu: .* 'CPU'"),
        (["{resources: {GPU: 0.5}}"], "w.resources.GPU: Expected a whole number"),
        (["{min_workers: 3, max_workers: 2}"], "w.min_workers: This is more than max_workers"),
        (["{max_workers: 1e9}"], "at most 100,000"),
        (["{labels: {zone: a b}}"], "w.labels.zone: Invalid value"),
        (["{min_workers: 3}", "local", "max_workers: 2"], "line 4: max_workers: .* add up"),
        (["{}", "local", "head_node_type: W"], "head_node_type: .* Did you mean 'w'"),
        (["{}", "local", "idle_timeout: 1"], "Did you mean 'idle_timeout_minutes'"),
        (["{}", "local", "  a;b: {}"], "'a;b' cannot be a name"),
        (["{}", "local", "setup_commands: [pip install x]"], "does not set up machines"),
        (["{}", "kubernets"], "provider.type: .* Did you mean 'kubernetes'"),
        (["{}", "kubernetes, namspace: x"], "provider.namspace: .* 'namespace'"),
        (["{}", "kubernetes, namespace: ../x"], "provider.namespace: A namespace has"),
        ([container("{resorces: {}}"), "kubernetes"], r"containers\[0\].resorces: .* 'resources'"),
        ([container("{resources: {limits: {memory: 4GB}}}"), "kubernetes"], "memory: .* 4Gi"),
        ([container("{resources: {limits: {cpus: 4}}}"), "kubernetes"], "Did you mean 'cpu'"),
        (["{node_config: {partiton: a}}", "slurm"], "node_config.partiton: .* 'partition'"),
        (["{node_config: {time: 1h}}", "slurm"], "node_config.time: Expected a time"),
        (["{node_config: {time: 1, drain_seconds: 60}}", "slurm"], "drain_seconds: .* at most 59"),
        (["{node_config: {options: [--nodes=4]}}", "slurm"], "--nodes cannot be given"),
        (["{node_config: {options: [script.sh]}}", "slurm"], "one long option"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=f"^c.yaml.*{message}"):
        deployment(*arguments)


def test_defaults_and_keys_of_ray_that_do_nothing():
    found = deployment(more="max_workers: 7\nupscaling_speed: 1.0\nsetup_commands: []")
    (kind,) = found.limits.types
    assert (kind.min_workers, kind.max_workers, kind.idle_timeout_s) == (0, 7, 300)
    assert len(found.warnings) == 1 and "upscaling_speed: This has no effect" in found.warnings[0]


@pytest.mark.parametrize("name", ["local", "kubernetes", "slurm"])
def test_the_examples(name):
    found = read_deployment(str(EXAMPLES / f"{name}.yaml"))
    assert not found.warnings and all(kind.name in found.describe() for kind in found.limits.types)


def test_a_dry_run_prints_the_manifests_and_no_token():
    printed = command("up", "--dry-run", EXAMPLES / "kubernetes.yaml")
    objects = {each["kind"]: each for each in yaml.safe_load_all(printed)}
    assert {"StatefulSet", "PersistentVolumeClaim", "Service", "RoleBinding"} < objects.keys()
    assert not objects["Secret"].keys() & {"data", "stringData"}
    assert [rule["resources"] for rule in objects["Role"]["rules"]] == [["pods"]]
    assert objects["ClusterRole"]["rules"][0]["verbs"] == ["get"]
    assert "ClusterRole" not in deployment("{}", "kubernetes, machine_labels: false").describe()


def test_without_a_kubeconfig_nothing_is_guessed():
    with pytest.raises(OSError, match=r"Cannot use .*no-kubeconfig"):
        deployment("{}", "kubernetes").up()


def worker_pod(found):
    return found._manifests.worker("name", found.limits.types[0])


def test_limits_and_requests_become_resources_and_the_reverse():
    amounts = (
        "{requests: {cpu: 1500m, memory: 1Gi}, limits: {memory: 10Gi, amd.com/gpu: 2, a.io/x: 3}}"
    )
    found = deployment(container(f"{{resources: {amounts}}}"), "kubernetes")
    expected = {
        "CPU": 2,
        "GPU": 2,
        "a.io/x": 3,
        "memory": 7 * 2**30,
        "object_store_memory": 3 * 2**30,
    }
    assert to_floats(found.limits.types[0].resources) == expected
    assert worker_pod(found)["spec"]["volumes"][-1]["emptyDir"]["sizeLimit"] == "3072Mi"

    stated = deployment(f"{{resources: {{CPU: 4, GPU: 1, memory: {7 * 2**30}}}}}", "kubernetes")
    assert worker_pod(stated)["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "4000m"},
        "limits": {"memory": "10240Mi", "nvidia.com/gpu": "1"},
    }


def test_values_stay_text_in_manifests():
    found = deployment(
        container("{env: [{name: A, value: 1e3}, {name: B, value: no}]}"), "kubernetes"
    )
    assert [e["value"] for e in worker_pod(found)["spec"]["containers"][0]["env"][:2]] == [
        "1e3",
        "no",
    ]
    assert "value: '1e3'" in found.describe()


@pytest.mark.parametrize(
    ("key", "value", "model"),
    [
        ("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3", "H100"),
        ("nvidia.com/gpu.product", "NVIDIA-GeForce-RTX-4090", "GeForce-RTX-4090"),
        ("cloud.google.com/gke-accelerator", "nvidia-tesla-t4", "T4"),
        ("karpenter.k8s.aws/instance-gpu-name", "a10g", "A10G"),
    ],
)
def test_accelerator_labels(key, value, model):
    assert from_machine({key: value}, has_gpus=True) == {"ray.io/accelerator-type": model}
    assert from_machine({key: value}, has_gpus=False) == {}


@pytest.mark.parametrize(
    ("phase", "state", "expected"),
    [
        ("Pending", {"waiting": {"reason": "ErrImagePull"}}, (Phase.PENDING, "ErrImagePull")),
        ("Pending", {"waiting": {"reason": "ImagePullBackOff"}}, (Phase.ENDED, "ImagePullBackOff")),
        (
            "Running",
            {"terminated": {"reason": "Error", "message": "a\nb"}},
            (Phase.ENDED, "Error: b"),
        ),
        ("Running", {"running": {}}, (Phase.RUNNING, "")),
    ],
)
def test_states_that_only_a_real_kubelet_reports(phase, state, expected):
    status = {"phase": phase, "containerStatuses": [{"name": "main", "state": state}]}
    pod = {"metadata": {}, "spec": {"containers": [{"name": "main"}]}, "status": status}
    assert state_of(pod) == expected


@pytest.mark.parametrize(
    ("time", "notice_s"), [("4", 60), ("2:00", 30), ("1:30:00", 120), ("1-0", 120)]
)
def test_a_job_is_warned_before_its_limit_and_values_stay_arguments(time, notice_s):
    odd = "a'b $(c)\n#SBATCH --d"
    config = f"{{time: {time}, constraint: 'x&y; z', options: [--exclusive]}}"
    found = deployment(
        f"{{resources: {{GPU: 2, {json.dumps(odd)}: 1}}, node_config: {config}}}", "slurm"
    )
    sbatch, script = found.submission("name", found.limits.types[0], "head:1")
    flags = {f"--time={time}", f"--signal=B:TERM@{notice_s}", "--constraint=x&y; z", "--gres=gpu:2"}
    assert flags < set(sbatch) and not re.search("^#SBATCH", script, re.MULTILINE)
    assert f"--resources={json.dumps({odd: 1.0})}" in shlex.split(script)


def test_memory_of_a_slurm_job_follows_its_options():
    def flags_and_memory(text):
        found = deployment(text, "slurm")
        (kind,) = found.limits.types
        flags = [f for f in found.submission("n", kind, "h:1")[0] if re.match("--(mem|g)", f)]
        return flags, sum(n for name, n in kind.resources.items() if "memory" in name) // UNIT

    for size in "4096", "4G", "4GiB":
        assert flags_and_memory(f"{{node_config: {{mem: {size}}}}}") == (["--mem=4096M"], 2**32)
    options = ["--gpus=2", "--mem-per-gpu=1G"]
    text = f"{{resources: {{GPU: 2, memory: 1G}}, node_config: {{options: {options}}}}}"
    assert flags_and_memory(text)[0] == options
    assert flags_and_memory(text.replace(", memory: 1G", "")) == (options, 2**31)
    for name in "memory", "object_store_memory":
        text = f"{{resources: {{{name}: 2G}}, node_config: {{mem: 300M}}}}"
        assert flags_and_memory(text) == (["--mem=300M"], 300 * 2**20)
        assert "has 300 MiB in all" in deployment(text, "slurm").warnings[0]
    for size in "1G", "7G", "1234567K":
        assert not deployment(f"{{resources: {{memory: {size}}}}}", "slurm").warnings
    with pytest.raises(ValueError, match=r"mem: .* in MiB"):
        flags_and_memory("{node_config: {mem: 16}}")


@pytest.mark.parametrize(
    ("job", "grace", "left_s"),
    [
        ("1300 1000", 400, 290),
        ("NONE 1000", 400, 390),
        ("NONE 1000", 0, 110),
        ("NONE N/A", 9, None),
    ],
)
def test_the_grace_time_of_a_job_with_or_without_a_limit(monkeypatch, job, grace, left_s):
    answers = {"squeue": f"{job} spare", "scontrol": f"PartitionName=spare GraceTime={grace} "}
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(preemption, "run_slurm", lambda command: answers[command[0]])
    monkeypatch.setattr(preemption, "time", types.SimpleNamespace(time=lambda: 1010))
    assert preemption._grace_left_s() == left_s


def test_which_pending_slurm_jobs_will_never_start():
    never = [
        "AccountNotAllowed",
        "QOSNotAllowed",
        "PartitionInactive",
        "QOSMinGRES",
        "QOSMaxGRESPerNode",
        "AssocMaxWallDurationPerJobLimit",
        "AssocGrpBillingMinutes",
        "AssocGrpCPUMinutesLimit",
        "Reservation night was deleted",
        "Job's QOS not permitted to use this partition (gpu allows long not normal)",
    ]
    in_time = [
        "Priority",
        "Resources",
        "None",
        "JobHeldAdmin",
        "QOSMaxGRESPerUser",
        "AssocGrpGRES",
        "AssocGrpCPURunMinutesLimit",
        "ReqNodeNotAvail, UnavailableNodes:a",
    ]
    assert [each for each in never + in_time if _never_starts("1", ["gpu"], each)] == never
    assert not _never_starts("1", ["gpu", "other"], "PartitionDown")


@pytest.mark.parametrize(
    "key, value, market",
    [
        ("cloud.google.com/gke-spot", "true", "spot"),
        ("cloud.google.com/gke-preemptible", "true", "spot"),
        ("cloud.google.com/gke-provisioning", "standard", "on-demand"),
        ("eks.amazonaws.com/capacityType", "SPOT", "spot"),
        ("eks.amazonaws.com/capacityType", "ON_DEMAND", "on-demand"),
        ("karpenter.sh/capacity-type", "spot", "spot"),
        ("kubernetes.azure.com/scalesetpriority", "spot", "spot"),
        ("cloud.google.com/gke-spot", "false", None),
    ],
)
def test_the_market_type_is_known_from_a_machine_or_a_selector(key, value, market):
    assert from_machine({key: value}, False).get("ray.io/market-type") == market
    text = f"{{node_config: {{spec: {{nodeSelector: {{{key}: {value}}}}}}}}}"
    assert deployment(text, "kubernetes").limits.types[0].labels.get("ray.io/market-type") == market


@pytest.mark.parametrize("given, group", [("", 1000), ("runAsUser: 7", 1000), ("fsGroup: 7", 7)])
def test_a_pod_always_has_a_group_that_can_read_the_token(given, group):
    found = deployment(f"{{node_config: {{spec: {{securityContext: {{{given}}}}}}}}}", "kubernetes")
    assert worker_pod(found)["spec"]["securityContext"]["fsGroup"] == group


def test_a_pods_node_waits_until_the_autoscaler_knows_its_machine(monkeypatch):
    answers = iter([{}, {}, {"ray.io/market-type": "spot"}])
    monkeypatch.setattr(startup_labels, "ask_control", lambda site, question: next(answers))
    monkeypatch.setattr(startup_labels, "_POLL_S", 0)
    config = NodeConfig("start", name="pod", head="127.0.0.1:1")
    assert startup_labels.labels_of_pod(config) == {"ray.io/market-type": "spot"}


def test_a_pods_memory_needs_a_unit_too():
    for size in "16", "512m":
        with pytest.raises(ValueError, match="write 16Gi"):
            deployment(container(f"{{resources: {{limits: {{memory: {size}}}}}}}"), "kubernetes")


def test_resources_may_be_the_whole_pods():
    def offer(inner, stated="{}"):
        spec = f"{{resources: {{limits: {{cpu: 8, memory: 10Gi}}}}, containers: [{inner}]}}"
        found = deployment(f"{{resources: {stated}, node_config: {{spec: {spec}}}}}", "kubernetes")
        (kind,) = found.limits.types
        (main,) = found._workers()[0]["spec"]["containers"]
        return kind.resources["CPU"] // UNIT, kind.resources["memory"] // UNIT, main["resources"]

    assert offer("") == (8, 7 * 2**30, {})
    assert offer("{resources: {requests: {cpu: 1}}}")[0] == 8
    assert offer("{resources: {limits: {cpu: 2}}}")[0] == 2
    assert offer("", "{CPU: 16}") == (16, 7 * 2**30, {})


def test_a_crashing_sidecar_does_not_end_a_node():
    statuses = [
        {"name": "logs", "state": {"waiting": {"reason": "CrashLoopBackOff"}}},
        {"name": "node", "state": {"running": {}}},
    ]
    spec = {"containers": [{"name": "node"}, {"name": "logs"}]}
    pod = {"metadata": {}, "spec": spec, "status": {"containerStatuses": statuses}}
    assert state_of(pod) == (Phase.RUNNING, "")
