"""`shoal up` and `shoal down` for a cluster.yaml that lists machines."""

import contextlib
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from shoal._core.protocol.addresses import split_host_port
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.phrases import counted
from shoal._runtime.net import discovery
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.tokens import TOKEN_FILE_VARIABLE, write_token
from shoal._runtime.node.config import CLUSTER_FILE
from shoal._runtime.providers.base import Deployment, Provider, ProviderError, state_is_kept
from shoal._runtime.providers.ssh.connection import Connection, known_host_keys
from shoal._runtime.providers.ssh.machines_file import (
    PROVIDER_KEYS,
    MachinesFile,
    read_host,
    settings_in_effect,
)
from shoal._runtime.providers.ssh.mounts import digest_of
from shoal._runtime.providers.ssh.provider import INSTANCES_FILE, SshProvider
from shoal._runtime.providers.ssh.records import (
    PYTHON_FILE,
    STATE_FOLDER,
    TOKEN_FILE,
    Order,
    WorkersReport,
)
from shoal._runtime.providers.ssh.remote import FORGET_SETUP, RemoteMachine, Setup, write_file
from shoal._support.textfiles import read_text
from shoal._support.yamlfiles import Entry

_KEY_FILE = "ssh-key"
_KNOWN_HOSTS_FILE = "known_hosts"
_LARGEST_KEY = 2**16
_STOPS_AT_ONCE = 50
_HEADS_WAITS_S = 120.0  # More than the head ever waits for its workers.
_SSH_NODE = f'"$(<"$folder/{PYTHON_FILE}")" -P -m shoal ssh-node'


class SshDeployment(Deployment):
    """Acts on the head, and gives it a cluster.yaml and a login with which to run the workers.

    On the head, this class is made from that file, whose `provider.from_up` marks it as a copy.
    """

    def __init__(self, file: MachinesFile, text: str) -> None:
        super().__init__(file.cluster, text, PROVIDER_KEYS)
        self.file = file
        self._port = self.settings["port"].integer(0, 65535) if "port" in self.settings else None
        external = self.settings.get("external_head_ip")
        self._head_host = read_host(external) if external else file.head.host
        # Clusters that share a machine, or machines that share a home, get different folders.
        self._folder = f".shoal/{self.name}@{file.head.host}"
        self._head_folder = f"{self._folder}/head"
        self._token_copy = os.path.expanduser(f"~/{self._folder}/{TOKEN_FILE}")
        self._worker_hosts = [machine.host for machine in file.workers]

    def complete(self, node_type: NodeType, node_config: Entry) -> NodeType:
        return node_type

    def describe(self) -> str:
        file, limits = self.file, self.limits
        lines = [f"A head on {file.head.host}."]
        lines.append(f"{limits.min_workers} to {limits.max_workers} workers, on:")
        for host, node_type in file.workers:
            labels = "".join(f" {key}={value}" for key, value in node_type.labels.items())
            lines.append(f"  {host}{labels}")
        lines += [f"Copy {path} to {target}" for target, path in file.mounts.for_head().items()]
        for role, commands in ("the head", file.head_commands), ("a worker", file.worker_commands):
            lines += [f"Run on {role}: {each.text}" for group in commands for each in group]
        return "\n".join(lines)

    def up(self) -> str:
        file = self.file
        if discovery.tls_from_environment():
            self.warnings.append(
                "This shell's TLS variables are not passed on. Set them in the start commands."
            )
        files = file.mounts.for_head()
        setup = Setup(
            file.head_commands,
            files,
            digest_of(files),
            file.mounts.rsync_flags,
            self.setting("python"),
        )
        up_id = os.urandom(8).hex()
        before = [
            "! node_is_running || result was_running yes",
            *(self._send_login() if file.workers else []),
            write_file(CLUSTER_FILE, self._file_for_head(up_id, setup.files_digest)),
        ]
        order = Order(
            self.head, head_ip=file.head.host, worker_ips=self._worker_hosts, port=self._port
        )
        after = [f'{_SSH_NODE} await-workers "$folder" {up_id}']
        try:
            started, results = self._head().start(setup, order, before, after)
        except ProviderError as error:
            raise ProviderError(f"The head, {self._head_host}: {error}") from None
        except KeyboardInterrupt:
            self.warnings.append(
                "The head may be running already. `shoal up` goes on, and `shoal down` ends it."
            )
            raise
        self._keep_token(results["token"])
        workers = msgspec.json.decode(results["workers"], type=WorkersReport)
        self.warnings += dict.fromkeys(started.warnings + workers.warnings)
        assert started.site is not None
        return self._report_of_up("was_running" in results, started.site.control, workers)

    def down(self, delete_state: bool = False) -> str:
        """The head stops the workers. Those that it does not reach are tried from here."""
        head_problem, results = "", {}
        try:
            results = self._stop_head(delete_state)
        except ProviderError as error:
            head_problem = str(error)
        workers = msgspec.json.decode(results.get("workers", "{}"), type=WorkersReport)
        unknown = [*workers.problems, *self._worker_hosts]
        reached = {*workers.done, *workers.without_node}
        direct = self.stop_workers([host for host in unknown if host not in reached])
        stopped = counted(len(workers.done + direct.done), "worker")
        if "stopped" in results:
            lines = [f"Stopped the cluster {self.name!r}: its head and {stopped}."]
        elif head_problem:
            lines = [f"Could not stop the head, {self._head_host}: {head_problem}"]
            lines.append(f"Stopped {stopped}. A head that still runs will start its workers again.")
        else:
            lines = [f"No cluster {self.name!r} is running on {self._head_host}."]
            lines += [f"Stopped {stopped} that it had left."] if workers.done + direct.done else []
        for host, problem in direct.problems.items():
            lines.append(f"Could not reach {host}: {workers.problems.get(host, problem)}")
        if head_problem:
            raise ProviderError("\n".join(lines))
        if direct.problems:
            lines.append("A node there ends by itself within 15 minutes, or with `shoal down`.")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._token_copy)
        if "state" in results:
            kept = state_is_kept(f"{self._head_host}:{results['state']}")
            lines.append("Deleted its state." if delete_state else kept)
        return "\n".join(lines)

    def provider(self, head: Site, folder: str, started_by: str) -> Provider:
        if "from_up" not in self.settings:
            raise ProviderError("A cluster with worker_ips must be started with `shoal up`.")
        from_up = self.settings["from_up"].fields(["id", "files_digest"])
        mounts, digest = self.file.mounts, from_up["files_digest"].text()

        def setup() -> Setup:
            commands, python = self.file.worker_commands, self.setting("python")
            return Setup(commands, mounts.for_workers(), digest, mounts.rsync_flags, python)

        head_folder, up_id = os.path.dirname(folder), from_up["id"].text()
        return SshProvider(self.file.workers, self._worker, setup, head, head_folder, up_id)

    def stop_workers(self, hosts: Sequence[str]) -> WorkersReport:
        report = WorkersReport()
        with ThreadPoolExecutor(_STOPS_AT_ONCE) as threads:
            stops = {
                host: threads.submit(self._worker(host, lambda step: None).stop, forget_setup=True)
                for host in dict.fromkeys(hosts)
            }
        for host, stop in stops.items():
            try:
                (report.done if stop.result() else report.without_node).append(host)
            except ProviderError as error:
                report.problems[host] = str(error)
        return report

    def _head(self) -> RemoteMachine:
        def show(step: str) -> None:
            if step != "logging in":
                print(f"{self._head_host}: {step}", file=sys.stderr)

        timeout_s = self.launch_timeout_s + _HEADS_WAITS_S
        connection = Connection(self._head_host, self.file.login, timeout_s, show)
        return RemoteMachine(connection, self._head_folder)

    def _worker(self, host: str, on_step: Callable[[str], object]) -> RemoteMachine:
        connection = Connection(host, self.file.login, self.launch_timeout_s, on_step)
        return RemoteMachine(connection, f"{self._folder}/worker-{host}")

    def _stop_head(self, delete_state: bool) -> dict[str, str]:
        state = f'"$folder/{STATE_FOLDER}"'
        return self._head().run(
            "stop_node",
            f'if [ -f "$folder/{PYTHON_FILE}" ]; then',
            *self._send_login(),
            'step "stopping the workers"',
            f'{_SSH_NODE} stop-workers "$folder"',
            "fi",
            f'rm -f "$folder/{_KEY_FILE}" "$folder/{INSTANCES_FILE}"',
            FORGET_SETUP,
            f"[ ! -d {state} ] || result state {state}",
            f"rm -rf {state}" if delete_state else "",
        )

    def _send_login(self) -> list[str]:
        """The lines that give the head what it needs to log in to the workers."""
        login = self.file.login
        key = read_text(login.key_file, _LARGEST_KEY) if login.key_file else ""
        return [
            write_file(_KEY_FILE, key) if key else f'rm -f "$folder/{_KEY_FILE}"',
            write_file(_KNOWN_HOSTS_FILE, known_host_keys(login, self._worker_hosts)),
        ]

    def _file_for_head(self, up_id: str, files_digest: str) -> str:
        """With the head's paths. As in Ray, the head reaches the workers without the proxy."""
        login, folder = self.file.login, f"~/{self._head_folder}"
        content = settings_in_effect(self.file.root)
        content["provider"]["from_up"] = {"id": up_id, "files_digest": files_digest}
        own_known_hosts = [] if login.known_hosts else ["~/.ssh/known_hosts"]
        content["auth"] = {
            "ssh_user": login.user,
            "ssh_port": login.port,
            "ssh_private_key": f"{folder}/{_KEY_FILE}" if login.key_file else None,
            "ssh_known_hosts": [f"{folder}/{_KNOWN_HOSTS_FILE}", *own_known_hosts],
        }
        return json.dumps(content, ensure_ascii=False, indent=1)

    def _keep_token(self, token: str) -> None:
        os.makedirs(os.path.dirname(self._token_copy), 0o700, exist_ok=True)
        new = f"{self._token_copy}.{os.urandom(4).hex()}"
        write_token(new, token.encode())
        os.replace(new, self._token_copy)

    def _report_of_up(self, was_running: bool, address: str, workers: WorkersReport) -> str:
        lines = [
            f"{'Updated' if was_running else 'Started'} the cluster {self.name!r} at {address}"
        ]
        for host in workers.done:
            problem = workers.problems.get(host)
            lines.append(
                f"  {host}: running" + (f", but NOT UPDATED. {problem}" if problem else "")
            )
        lines += [
            f"  {host}: ready, and starts when work needs it" for host in workers.without_node
        ]
        for host, problem in workers.problems.items():
            if host not in workers.done:
                lines.append(f"  {host}: NOT RUNNING. {problem}")
        if workers.problems:
            lines.append("The head keeps trying. `shoal status` says how far it has got.")
        if self.file.login.key_file and self._worker_hosts:
            lines.append("To reach the workers, it has a copy of your ssh key until `shoal down`.")
        port = split_host_port(address)[1]
        forward = ["ssh", "-fN", "-L", f"{port}:localhost:{port}", *self.file.login.flags()]
        return "\n".join(lines) + (
            "\n\nTo use it from here:\n"
            f"  {shlex.join([*forward, self._head_host])}\n"
            f"  export SHOAL_ADDRESS=localhost:{port} "
            f"{TOKEN_FILE_VARIABLE}={shlex.quote(self._token_copy)}\n"
            "  shoal status"
        )
