"""Runs each node as a process of this machine.

Each process is recorded in a small file, so that an autoscaler that has restarted finds it again.
"""

import contextlib
import os
import pickle
import shutil
import socket
import sys
from typing import Any

import msgspec
from msgspec.structs import replace

from shoal._core.autoscaler.instances import Instance, Phase
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.resources import STORE, to_floats
from shoal._runtime.linux import cgroups
from shoal._runtime.linux.processes import start_time
from shoal._runtime.net.node_folder import Site
from shoal._runtime.node.config import MAX_SETUP_BYTES, NodeNotStarted, NodeStarted
from shoal._runtime.node.launch import spawn_daemon
from shoal._runtime.node.options import node_config
from shoal._runtime.providers.base import Provider, ProviderError, node_settings, with_memory
from shoal._runtime.providers.cluster_file import ClusterFile
from shoal._runtime.providers.local_head import LocalHeadDeployment, end_processes
from shoal._support.yamlfiles import Entry

_WORKERS_FOLDER = "workers"
_NODE_KEYS = ("temp_dir", "object_spilling_directory", "node_ip_address")


class LocalDeployment(LocalHeadDeployment):
    """A cluster whose head and workers all run on this machine."""

    def __init__(self, file: ClusterFile, text: str) -> None:
        self._node_configs: dict[str, dict[str, str]] = {}
        super().__init__(file, text)
        self.head_settings = self._node_configs[self.head.name]

    def complete(self, node_type: NodeType, node_config: Entry) -> NodeType:
        fields = node_config.fields(optional=_NODE_KEYS)
        self._node_configs[node_type.name] = {key: entry.text() for key, entry in fields.items()}
        return replace(
            node_type, resources=with_memory(node_type.resources, cgroups.usable_memory())
        )

    def describe(self) -> str:
        lines = [f"A head at {self.head_ip()}, with {_describe_type(self.head)}."]
        for node_type in self.limits.types:
            count = f"{node_type.min_workers} to {node_type.max_workers}"
            offered = _describe_type(node_type)
            lines.append(f"{count} local processes of type {node_type.name}, with {offered}.")
        return "\n".join(lines)

    def end_workers(self) -> None:
        folder = os.path.join(self.state_dir, _WORKERS_FOLDER)
        if os.path.isdir(folder):
            end_processes({each.pid: each.start_time for each in _read_processes(folder).values()})
            shutil.rmtree(folder)

    def provider(self, head: Site, folder: str, started_by: str) -> Provider:
        records = os.path.join(folder, _WORKERS_FOLDER)
        return LocalProvider(head, records, started_by, self._node_configs)


def _describe_type(node_type: NodeType) -> str:
    amounts = to_floats(
        {k: v for k, v in node_type.resources.items() if k not in ("memory", STORE)}
    )
    parts = [f"{name} {amount:g}" for name, amount in amounts.items()] or ["no CPU"]
    return ", ".join([*parts, *(f"{key}={value}" for key, value in node_type.labels.items())])


class _Process(msgspec.Struct):
    """The content of a node's file, as JSON."""

    node_type: str = msgspec.field(name="kind")
    pid: int
    start_time: int = msgspec.field(name="birth")


def _read_processes(folder: str) -> dict[str, _Process]:
    processes = {}
    for name in os.listdir(folder):
        with open(os.path.join(folder, name), "rb") as file:
            with contextlib.suppress(msgspec.DecodeError):  # Its node never started.
                processes[name] = msgspec.json.decode(file.read(), type=_Process)
    return processes


class LocalProvider(Provider):
    poll_s = 0.1

    def __init__(
        self, head: Site, folder: str, started_by: str, node_configs: dict[str, dict[str, str]]
    ) -> None:
        self._head = head
        self._folder = folder
        self._started_by = started_by
        self._node_configs = node_configs
        self._channels: dict[str, socket.socket] = {}  # To the nodes that are still starting.
        self._problems: dict[str, str] = {}
        os.makedirs(folder, 0o700, exist_ok=True)
        self._processes = _read_processes(folder)

    def launch(self, name: str, node_type: NodeType) -> None:
        settings: dict[str, Any] = node_settings(node_type) | self._node_configs[node_type.name]
        try:
            config = node_config(self._started_by, node_name=name, **settings)
        except ValueError as error:
            raise ProviderError(str(error)) from None
        config.head = self._head.control
        config.token_file = self._head.token_file
        config.tls = self._head.tls
        config.outlives_launcher = True
        # Record the process before it is configured. Without a configuration it exits by itself.
        self._channels[name], pid = spawn_daemon("node", sys.executable, {})
        self._processes[name] = _Process(node_type.name, pid, start_time(pid))
        with open(os.path.join(self._folder, name), "wb") as file:
            file.write(msgspec.json.encode(self._processes[name]))
        self._channels[name].send(msgspec.msgpack.encode(config))

    def instances(self) -> list[Instance]:
        found = []
        for name, process in self._processes.items():
            is_running = bool(process.start_time) and start_time(process.pid) == process.start_time
            self._read_start_result(name)
            problem = "" if is_running else self._problems.get(name, "Its process has ended.")
            phase = Phase.RUNNING if is_running else Phase.ENDED
            found.append(Instance(name, process.node_type, phase, problem))
        return found

    def terminate(self, name: str) -> None:
        if channel := self._channels.pop(name, None):
            channel.close()
        self._problems.pop(name, None)
        if process := self._processes.pop(name, None):
            end_processes({process.pid: process.start_time})
            with contextlib.suppress(ChildProcessError):  # An earlier autoscaler's child.
                os.waitpid(process.pid, os.WNOHANG)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self._folder, name))

    def _read_start_result(self, name: str) -> None:
        with contextlib.suppress(KeyError, BlockingIOError, ConnectionError):
            data = self._channels[name].recv(MAX_SETUP_BYTES, socket.MSG_DONTWAIT)
            self._channels.pop(name).close()
            answer = (
                msgspec.msgpack.decode(data, type=NodeStarted | NodeNotStarted) if data else None
            )
            if isinstance(answer, NodeNotStarted):
                self._problems[name] = str(pickle.loads(answer.error))
