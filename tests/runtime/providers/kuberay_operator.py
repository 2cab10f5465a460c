"""A stand-in for KubeRay's operator and the kubelet, for one RayCluster in a real API server.

Each pod is a network namespace. Each container is a process there, with a temporary folder, an
/etc/hosts and a service account mount of its own. Its `ray` and `python` are set up from the files
that the Dockerfile installs.
"""

import contextlib
import os
import shlex
import site
import socket
import subprocess
import sys
import threading
import urllib.parse
import venv
from pathlib import Path

from support import eventually

from shoal._runtime.providers.base import ProviderError
from shoal._runtime.providers.kubernetes.api import path_of
from shoal._runtime.providers.kubernetes.templates import parse_quantity

ROOT = Path(__file__).parents[3]
NAMESPACE = "default"
TOKEN = "a-token-from-the-clusters-secret"
_RBAC = "rbac.authorization.k8s.io/v1"
_ACCOUNT_MOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_SEND_LISTENER = """
import socket
listener = socket.create_server(("127.0.0.1", 443))
socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno()])
"""


def build_image(folder):
    """The folder plays /usr/local."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    installed = "".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages())
    (packages / "installed.pth").write_text(installed)
    hook = (ROOT / "docker/shoal-as-ray.pth").read_text()
    (packages / "shoal-as-ray.pth").write_text(hook.replace("/opt/shoal", str(ROOT)))
    subprocess.run(["install", ROOT / "docker/ray", folder / "bin"], check=True)


def define_ray_clusters(plane):
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    spec = {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"kind": "RayCluster", "plural": "rayclusters"},
        "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
    }
    path = path_of("apiextensions.k8s.io/v1", "CustomResourceDefinition", None)
    plane.api.call("POST", path, {"metadata": {"name": "rayclusters.ray.io"}, "spec": spec})
    eventually(lambda: plane.api.get(path_of("ray.io/v1", "RayCluster", NAMESPACE)))


class Operator(threading.Thread):
    """A pod with a nodeSelector stays Pending. A container that ends is not restarted."""

    def __init__(self, plane, network, cluster):
        super().__init__(daemon=True)
        self.name = cluster["metadata"]["name"]
        self.service = f"{self.name}-head-svc.{NAMESPACE}.svc.cluster.local"
        self.path = path_of("ray.io/v1", "RayCluster", NAMESPACE, self.name)
        self.head, self.outside = network.add_host(), network.add_host()
        self.workers = {}  # The host and the process, by pod.
        self.made = []  # The names of all worker pods so far.
        self.exits = {}
        self._plane, self._network, self._folder = plane, network, network.folder
        self.image = self._folder / "image"
        build_image(self.image)
        self._processes = []
        self._is_over = threading.Event()
        (self._folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.head.ip} {self.service}\n")
        plane.api.call("POST", path_of("ray.io/v1", "RayCluster", NAMESPACE), cluster)
        self._add_service_account()
        self._api_listener = self._forward_api_server()

    def run(self):
        while not self._is_over.wait(0.1):
            with contextlib.suppress(ProviderError):
                self._reconcile()

    def close(self):
        self._is_over.set()
        self.join()
        self._api_listener.shutdown(socket.SHUT_RDWR)
        self._api_listener.close()
        for process in self._processes:
            process.kill()
            process.wait()

    def groups(self):
        groups = self._plane.api.get(self.path)["spec"]["workerGroupSpecs"]
        return {group["groupName"]: group for group in groups}

    def edit(self, index, **fields):
        patch = [
            {"op": "add", "path": f"/spec/workerGroupSpecs/{index}/{key}", "value": value}
            for key, value in fields.items()
        ]
        self._plane.api.call("PATCH", self.path, patch, "application/json-patch+json")

    def pods(self):
        path = path_of("v1", "Pod", NAMESPACE)
        pods, _ = self._plane.api.list(path, f"ray.io/cluster={self.name}")
        return {pod["metadata"]["name"]: pod for pod in pods}

    def start_head(self, **variables):
        group = self._plane.api.get(self.path)["spec"]["headGroupSpec"]
        command = _start_command(group, "--head --dashboard-host=0.0.0.0 --no-monitor")
        own = self._node_variables(f"{self.name}-head-x", "headgroup", "127.0.0.1", command)
        return self._start(self.head, "head", f"ulimit -n 4096; {command}", own | variables)

    def start_sidecar(self, **variables):
        command = f"ray kuberay-autoscaler --cluster-name {self.name} --cluster-namespace default"
        mounts = (
            f"mount -t tmpfs none /var/run && mkdir -p {_ACCOUNT_MOUNT} && "
            f"cp {self._folder}/account/* {_ACCOUNT_MOUNT}"
        )
        server = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "443"}
        return self._start(self.head, "sidecar", f"{mounts} && {command}", server | variables)

    def execute(self, host, container, script, **variables):
        """Runs a script to its end in a container. Returns its status and its output."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self._spawn(host, container, script, variables, **pipes) as process:
            try:
                output = process.communicate(timeout=90)[0]
            finally:
                process.kill()
        return process.returncode, output

    def probe(self, host, path="api/healthz"):
        """The status that the kubelet gets, or None if there is no answer."""
        url = f"http://{host.ip}:52365/{path}"
        output = self.execute(self.outside, "kubelet", f"wget -S -T 5 -t 1 -O- {url}")[1]
        return next((status for status in (200, 404, 503) if f"HTTP/1.0 {status}" in output), None)

    def log(self, container):
        return (self._folder / f"{container}.log").read_text()

    def _reconcile(self):
        pods = self.pods()
        for name, (_, process) in list(self.workers.items()):
            if process.poll() is not None:
                self.exits[name] = process.returncode
                del self.workers[name]
                self._delete_pod(pods.pop(name), gracePeriodSeconds=0)
        for name, group in self.groups().items():
            own = [
                pod for pod in pods.values() if pod["metadata"]["labels"]["ray.io/group"] == name
            ]
            doomed = group.get("scaleStrategy", {}).get("workersToDelete", [])
            staying = 0
            for pod in own:
                if "deletionTimestamp" in pod["metadata"]:
                    continue
                if group.get("suspend") or pod["metadata"]["name"] in doomed:
                    self._delete_pod(pod)
                else:
                    staying += 1
            wanted = min(max(group.get("replicas", 0), group["minReplicas"]), group["maxReplicas"])
            for _ in range(0 if group.get("suspend") else wanted - staying):
                self._make_pod(group)

    def _delete_pod(self, pod, **query):
        name = pod["metadata"]["name"]
        self._plane.api.delete(path_of("v1", "Pod", NAMESPACE, name), **query)
        if name in self.workers:
            self.workers[name][1].terminate()

    def _make_pod(self, group):
        name = f"{self.name}-{group['groupName']}-worker-{os.urandom(3).hex()}"
        labels = {"ray.io/cluster": self.name, "ray.io/node-type": "worker"}
        labels["ray.io/group"] = group["groupName"]
        spec = group["template"]["spec"]
        self.made.append(name)
        if "nodeSelector" in spec:
            self._plane.create("Pod", name, NAMESPACE, labels, spec=spec)
            why = {"status": "False", "reason": "Unschedulable", "message": "no machine matches"}
            status = {"conditions": [{"type": "PodScheduled", **why}]}
        else:
            self._plane.create("Pod", name, NAMESPACE, labels, spec=spec | {"nodeName": "machine"})
            address = f"--address={self.service}:6379"
            command = _start_command(group, address)
            variables = self._node_variables(name, group["groupName"], self.service, command)
            init = f"until ray health-check {address}; do sleep 0.5; done"
            host = self._network.add_host()
            process = self._start(host, name, f"{init}; ulimit -n 4096; {command}", variables)
            self.workers[name] = host, process
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self._plane.patch("Pod", NAMESPACE, f"{name}/status", status=status)

    def _node_variables(self, pod, group, head, command):
        return {
            "RAY_ADDRESS": f"{head}:6379",
            "RAY_PORT": "6379",
            "RAY_CLUSTER_NAME": self.name,
            "RAY_CLUSTER_NAMESPACE": NAMESPACE,
            "RAY_CLOUD_INSTANCE_ID": pod,
            "RAY_NODE_TYPE_NAME": group,
            "KUBERAY_GEN_RAY_START_CMD": command,
            "RAY_USAGE_STATS_KUBERAY_IN_USE": "1",
            "RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE": "1",
            "RAY_enable_autoscaler_v2": "true",
        }

    def _start(self, host, container, script, variables):
        with open(self._folder / f"{container}.log", "w") as log:
            process = self._spawn(host, container, script, variables, stdout=log, stderr=log)
        self._processes.append(process)
        return process

    def _spawn(self, host, container, script, variables, **options):
        """`ip netns exec` gives the process mounts of its own."""
        home = host.folder / container
        home.mkdir(exist_ok=True)
        environment = {
            "PATH": f"{self.image}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(home),
            "TMPDIR": str(home),
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": TOKEN,
        }
        script = f"mount --bind {self._folder}/hosts /etc/hosts || exit\n{script}"
        command = ["ip", "netns", "exec", host.namespace, "/bin/bash", "-c", script]
        return subprocess.Popen(
            command, env=environment | variables, cwd=home, text=True, **options
        )

    def _add_service_account(self):
        plane, metadata = self._plane, {"metadata": {"name": self.name}}
        plane.create("ServiceAccount", self.name, NAMESPACE)
        rules = [
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]},
            {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
        ]
        plane.api.call("POST", path_of(_RBAC, "Role", NAMESPACE), metadata | {"rules": rules})
        binding = {
            "subjects": [{"kind": "ServiceAccount", "name": self.name, "namespace": NAMESPACE}],
            "roleRef": {"kind": "Role", "name": self.name},
        }
        plane.api.call("POST", path_of(_RBAC, "RoleBinding", NAMESPACE), metadata | binding)
        path = path_of("v1", "ServiceAccount", NAMESPACE, self.name) + "/token"
        mount = self._folder / "account"
        mount.mkdir()
        (mount / "token").write_text(plane.api.call("POST", path, {})["status"]["token"])
        (mount / "ca.crt").write_bytes((plane.folder / "apiserver.crt").read_bytes())

    def _forward_api_server(self):
        """From port 443 in the head's pod, which has no route to the test's own loopback."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.head.spawn(sys.executable, "-c", _SEND_LISTENER, stdin=theirs).wait()
            listener = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        port = urllib.parse.urlsplit(self._plane.api.host).port
        threading.Thread(target=_forward, args=[listener, port], daemon=True).start()
        return listener


def _start_command(group, role):
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    flags = {
        "dashboard-agent-listen-port": 52365,
        "metrics-export-port": 8080,
        "num-cpus": limits["cpu"],
        "memory": int(parse_quantity(limits["memory"])),
    } | group.get("rayStartParams", {})
    if "labels" in group:
        flags["labels"] = shlex.quote(",".join(map("=".join, group["labels"].items())))
    return f"ray start {role} --block " + " ".join(f"--{k}={v}" for k, v in flags.items())


def _forward(listener, port):
    with contextlib.suppress(OSError):
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for pair in ends, ends[::-1]:
                threading.Thread(target=_copy, args=pair, daemon=True).start()


def _copy(source, target):
    with source, contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)
