"""What the local and the Slurm providers share: a head that runs on this machine."""

import abc
import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Collection
from typing import Any

from shoal._core.protocol.messages import DescribeAutoscaler
from shoal._runtime.linux.processes import start_time
from shoal._runtime.net import discovery
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.node_folder import NodeFile
from shoal._runtime.net.tokens import token_file_for_head
from shoal._runtime.node.config import CLUSTER_FILE
from shoal._runtime.node.launch import NodeProcess
from shoal._runtime.node.options import node_config
from shoal._runtime.node.stop_list import write_stop_list
from shoal._runtime.providers import state_folder
from shoal._runtime.providers.base import Deployment, ProviderError, node_settings
from shoal._runtime.providers.cluster_file import ClusterFile
from shoal._support.yamlfiles import read_yaml

_DEFAULT_PORT = 6379
_TIMEOUT_S = 30.0
_WAIT_FOR_OTHERS_S = 25.0  # The head needs the rest for its own last steps.


class LocalHeadDeployment(Deployment):
    """Starts, updates and stops the head. A subclass says where workers come from."""

    def __init__(self, file: ClusterFile, text: str, keys: Collection[str] = ()) -> None:
        super().__init__(file, text, ["head_ip", "port", "directory", *keys])
        self._port = self.settings["port"].integer(0, 65535) if "port" in self.settings else None
        self.head_settings: dict[str, str] = {}
        self.directory = os.path.expanduser(self.setting("directory", f"~/.shoal/{self.name}"))
        if not os.path.isabs(self.directory) or "\\" in self.directory:
            raise self.settings.get("directory", file.settings).error(
                "Expected a directory that begins with / or ~, and has no backslash."
            )
        self.state_dir = os.path.join(self.directory, "state")

    def head_ip(self) -> str:
        return self.setting("head_ip", "127.0.0.1")

    def up(self) -> str:
        if head := self._running_head():
            self._give_cluster_file(head)
            return f"Updated the cluster {self.name!r} at {head.site.control}."
        node = self.start_head("start", {})
        node.detach()
        address = node.node_file.site.control
        return (
            f"Started the cluster {self.name!r} at {address}\n\n"
            f"  Connect:     shoal.init(address={address!r})\n"
            f"  Watch:       shoal status --address={address}\n"
            f"  Token file:  {node.node_file.site.token_file}"
        )

    def down(self, delete_state: bool = False) -> str:
        report = f"No cluster {self.name!r} is running on this machine."
        if head := self._running_head():
            nodes = discovery.local_nodes()
            members = [each for each in nodes if each.site.cluster_id == head.site.cluster_id]
            write_stop_list(head.site, members, _WAIT_FOR_OTHERS_S)
            end_processes({each.pid: start_time(each.pid) for each in (head, *members)})
            report = f"Stopped the cluster {self.name!r} at {head.site.control}."
        state_folder.check_unused(self.state_dir)
        self.end_workers()
        return "\n".join([report, *state_folder.keep_or_delete(self.state_dir, delete_state)])

    @abc.abstractmethod
    def end_workers(self) -> None:
        """Ends the workers, which would otherwise wait for a head that has stopped or died."""

    def start_head(self, started_by: str, variables: dict[str, str]) -> NodeProcess:
        own: dict[str, Any] = {"node_ip_address": self.head_ip(), **self.head_settings}
        config = node_config(started_by, **node_settings(self.head), **own)
        config.outlives_launcher = started_by == "start"
        config.state_dir = self.state_dir if started_by == "start" else ""
        config.port = _DEFAULT_PORT if self._port is None else self._port
        config.any_port_will_do = self._port is None
        config.token_file = token_file_for_head()
        config.tls = discovery.tls_from_environment()
        with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
            file.write(self.text.encode())
            file.flush()
            config.cluster_file = file.name
            node = NodeProcess(config, variables)
            self._give_cluster_file(node.wait_until_started())
        _wait_for_autoscaler(node)
        return node

    def _running_head(self) -> NodeFile | None:
        for node_file in discovery.local_nodes():
            with contextlib.suppress(ValueError):  # It has no autoscaler.
                fields = read_yaml(os.path.join(node_file.site.folder, CLUSTER_FILE)).mapping()
                entry = fields.get("cluster_name")
                name = entry.text() if entry and not entry.is_empty else "default"
                if node_file.started_by == "start" and name == self.name:
                    return node_file
        return None

    def _give_cluster_file(self, head: NodeFile) -> None:
        """The autoscaler watches the file in its head's folder, and restarts when that changes."""
        path = os.path.join(head.site.folder, CLUSTER_FILE)
        with tempfile.NamedTemporaryFile("wb", dir=head.site.folder, delete=False) as file:
            file.write(self.text.encode())
        os.replace(file.name, path)


def _wait_for_autoscaler(head: NodeProcess) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    try:
        while time.monotonic() < deadline:
            status = ask_control(head.node_file.site, DescribeAutoscaler()).status
            if status is not None and status.problem:
                raise ProviderError(f"The autoscaler cannot work: {status.problem}")
            if status is not None:
                return
            time.sleep(0.01)
        raise ProviderError("The autoscaler did not start.")
    except BaseException:
        head.stop()
        raise


def end_processes(start_times: dict[int, int]) -> None:
    """Asks processes to stop, all at once, and kills those that do not.

    `start_times` is by process id, so that a later process with the same id is spared.
    """

    def running() -> list[int]:
        return [pid for pid, at in start_times.items() if at != 0 and start_time(pid) == at]

    for number in signal.SIGINT, signal.SIGKILL:
        deadline = time.monotonic() + _TIMEOUT_S
        for pid in running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        while running() and time.monotonic() < deadline:
            time.sleep(0.005)
