"""A cluster of real node processes on this machine, for tests."""

import atexit
import time
from collections.abc import Mapping
from typing import Any

from shoal._api import lifecycle, ray_arguments
from shoal._api.options import runtime_env
from shoal._core.ids import short_id
from shoal._core.protocol.messages import ListNodes
from shoal._runtime import logs
from shoal._runtime.client import current
from shoal._runtime.net import discovery
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.node_folder import dashboard_of
from shoal._runtime.net.tokens import token_file_for_head
from shoal._runtime.node.launch import NodeProcess
from shoal._runtime.node.options import node_config, warn_of_variables
from shoal._support.spelling import unknown

__all__ = ["AutoscalingCluster", "Cluster", "Node"]

_DEFAULTS = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 150 * 2**20}
_HEAD_TYPE = "ray.head.default"
_NODE_ARGUMENTS = (
    "num_cpus",
    "num_gpus",
    "gpu_memory",
    "memory",
    "resources",
    "labels",
    "object_store_memory",
    "node_ip_address",
    "node_name",
    "temp_dir",
    "object_spilling_directory",
    "node_timeout_s",
    "drain_deadline_s",
    "memory_threshold",
)
# Other keywords of Ray's `add_node`, which are accepted because there is nothing to change.
_MEANINGLESS = (
    "enable_object_reconstruction",
    "redis_username",
    "redis_password",
    "redis_max_clients",
    "num_redis_shards",
    "plasma_directory",
    "no_monitor",
    "include_log_monitor",
)
# These get a warning, because they ask for something that will not happen.
_WITHOUT_EFFECT = (
    "redis_address",
    "redis_port",
    "redis_shard_ports",
    "external_addresses",
    "gcs_address",
    "object_manager_port",
    "node_manager_port",
    "min_worker_port",
    "max_worker_port",
    "worker_port_list",
    "ray_client_server_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
    "metrics_agent_port",
    "metrics_export_port",
    "redirect_output",
    "log_to_stderr",
    "worker_path",
    "setup_worker_path",
    "huge_pages",
    "plasma_store_socket_name",
    "raylet_socket_name",
    "runtime_env_dir_name",
    "autoscaling_config",
    "ray_debugger_external",
    "tracing_startup_hook",
    "session_name",
    "webui",
    "cluster_id",
    "node_id",
    "resource_isolation_config",
)


class Node:
    """A node that `Cluster.add_node` has started."""

    def __init__(self, process: NodeProcess) -> None:
        self._process = process
        site = process.node_file.site
        self.node_id = self.unique_id = site.node_id
        self.node_ip_address = site.ip
        self.address = self.gcs_address = site.control
        self.pid = process.pid

    @property
    def webui_url(self) -> str | None:
        """The host:port of the node's dashboard, or of one that this program's `init` opened."""
        client = current.client
        if client is not None and client.site.node_id == self.node_id:
            return lifecycle.RayContext(client).dashboard_url
        return dashboard_of(self._process.node_file.site)

    @property
    def address_info(self) -> dict[str, Any]:
        return {
            "address": self.address,
            "gcs_address": self.gcs_address,
            "node_id": self.node_id,
            "node_ip_address": self.node_ip_address,
            "session_dir": self.get_session_dir_path(),
            "webui_url": self.webui_url,
        }

    def get_session_dir_path(self) -> str:
        return self._process.node_file.site.folder

    def kill_raylet(self, check_alive: bool = True) -> None:
        """Kills the node, as by a power cut. A head's control service is in the same process."""
        if check_alive and not self._process.is_running():
            raise RuntimeError(f"{self!r} has ended already")
        self._process.stop(gracefully=False)

    def __repr__(self) -> str:
        return f"Node({short_id(self.node_id)})"


class Cluster:
    """A cluster on this machine. The first node added is the head.

    All nodes end when this process does. There is always a token, whatever
    `enable_token_auth` says.
    """

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: dict[str, Any] | None = None,
        shutdown_at_exit: bool = True,
        enable_token_auth: bool = True,
    ) -> None:
        if connect and not initialize_head:
            raise RuntimeError("Cannot connect to uninitialized cluster: pass initialize_head=True")
        self.head_node: Node | None = None
        self.worker_nodes: set[Node] = set()
        self._outlives_us = not shutdown_at_exit
        self._added: set[str] = set()
        self.connected = False
        if shutdown_at_exit:
            atexit.register(self.shutdown)
        if initialize_head:
            self.add_node(**(head_node_args or {}))
        if connect:
            self.connect()

    @property
    def address(self) -> str | None:
        return self.head_node.address if self.head_node else None

    gcs_address = address

    @property
    def webui_url(self) -> str | None:
        return self.head_node.webui_url if self.head_node else None

    def connect(self, namespace: str | None = None) -> None:
        if self.address is None:
            raise RuntimeError("The cluster has no nodes yet")
        lifecycle.init(self.address, namespace=namespace, ignore_reinit_error=True)
        self.connected = True

    def add_node(self, wait: bool = True, **node_args: Any) -> Node:
        """Starts a node, by default with one CPU. It has joined on return, whatever `wait` says."""
        port = node_args.pop("gcs_server_port", None)
        env_vars = node_args.pop("env_vars", None)
        env_vars = runtime_env.check_runtime_env("env_vars", {"env_vars": env_vars or {}}).get(
            "env_vars", {}
        )
        warn_of_variables(env_vars)
        settings = _node_settings(node_args)
        if self.head_node is not None and port:
            raise ValueError("gcs_server_port is a setting of the head, the first node added")
        if self.head_node is not None and "node_timeout_s" in settings:
            raise ValueError("node_timeout_s is a setting of the head, the first node added")
        config = node_config("cluster", **settings)
        config.outlives_launcher = self._outlives_us
        if self.head_node is None:
            config.port = port or 0
            config.tls = discovery.tls_from_environment()
            config.token_file = token_file_for_head()
        else:
            site = self.head_node._process.node_file.site
            config.head = site.control
            config.token_file = site.token_file
            config.tls = site.tls
        process = NodeProcess(config, env_vars)
        process.wait_until_started()
        node = Node(process)
        self._added.add(node.node_id)
        if self.head_node is None:
            self.head_node = node
        else:
            self.worker_nodes.add(node)
        return node

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """Ends a node. Without `allow_graceful` it is killed, as by a power cut."""
        if node not in self.list_all_nodes():
            raise ValueError(f"{node!r} is not in this cluster")
        if current.client is not None and current.client.site.node_id == node.node_id:
            raise ValueError(
                "Removing a node that is connected to this program is not allowed. Call shutdown() "
                "first."
            )
        node._process.stop(allow_graceful)
        self.worker_nodes.discard(node)
        if node is self.head_node:
            self.head_node = None
        else:
            self.wait_for_nodes()

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Returns once the control service knows of every node that has ended."""
        deadline = time.monotonic() + timeout
        while self.head_node is not None:
            records = ask_control(self.head_node._process.node_file.site, ListNodes())
            alive = {record.view.node_id for record in records if record.is_alive}
            running = {n.node_id for n in self.list_all_nodes() if n._process.is_running()}
            if alive & self._added <= running:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Timed out while waiting for nodes: {len(alive)} of {len(running)}"
                )
            time.sleep(0.005)

    def list_all_nodes(self) -> list[Node]:
        heads = [self.head_node] if self.head_node else []
        return [*heads, *self.worker_nodes]

    def remaining_processes_alive(self) -> bool:
        return all(node._process.is_running() for node in self.list_all_nodes())

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        if self.connected:
            self.connected = False
            lifecycle.shutdown()
        nodes = self.list_all_nodes()
        self.head_node = None
        self.worker_nodes = set()
        for node in nodes:
            node._process.ask_to_stop()
        for node in nodes:
            node._process.stop()


def _node_settings(node_args: dict[str, Any]) -> dict[str, Any]:
    """Checks the arguments of `add_node`, and returns those that `node_config` takes."""
    settings: dict[str, Any] = dict(_DEFAULTS)
    system_config = dict(node_args.get("_system_config") or {})
    if "memory_usage_threshold" in system_config:
        settings["memory_threshold"] = system_config.pop("memory_usage_threshold")
    for name, value in (node_args | {"_system_config": system_config}).items():
        if name in _NODE_ARGUMENTS:
            settings[name] = value
        elif name in ray_arguments.RAY_ONLY_ARGUMENTS:
            ray_arguments.check_ray_only({name: value})
        elif name not in _MEANINGLESS + _WITHOUT_EFFECT:
            raise TypeError(unknown("argument of add_node()", name, _NODE_ARGUMENTS))
        elif value and name in _WITHOUT_EFFECT:
            logs.logger.warning("The argument %s has no effect in Shoal.", name)
    return settings


class AutoscalingCluster:
    """A head whose autoscaler starts nodes on this machine. All end when this process does.

    `worker_node_types` is the `available_node_types` of a cluster.yaml, and `config` has its other
    keys. `autoscaler_v2` and `enable_token_auth` have no effect: Shoal has one autoscaler, and
    always a token.
    """

    def __init__(
        self,
        head_resources: Mapping[str, float],
        worker_node_types: Mapping[str, Mapping[str, Any]],
        autoscaler_v2: bool = False,
        enable_token_auth: bool = True,
        **config: Any,
    ) -> None:
        # Imported late, so that a plain `Cluster` does not load YAML and the providers.
        from shoal._runtime.providers.deployments import local_deployment

        types = {**worker_node_types, _HEAD_TYPE: {"resources": head_resources}}
        defaults = {"provider": {"port": 0}, "idle_timeout_minutes": 0.1}
        whole = defaults | config | {"available_node_types": types, "head_node_type": _HEAD_TYPE}
        self._deployment = local_deployment(whole, "AutoscalingCluster()")
        for warning in self._deployment.warnings:
            logs.logger.warning("%s", warning)
        self._head: NodeProcess | None = None

    @property
    def address(self) -> str | None:
        return self._head.node_file.site.control if self._head else None

    def start(
        self,
        _system_config: Mapping[str, Any] | None = None,
        override_env: Mapping[str, str] | None = None,
    ) -> None:
        """Afterwards `init("auto")` finds the cluster. `override_env` reaches every node."""
        if self._head is not None:
            raise RuntimeError("The cluster has been started already")
        ray_arguments.check_ray_only({"_system_config": _system_config})
        self._head = self._deployment.start_head("cluster", dict(override_env or {}))
        atexit.register(self.shutdown)

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        head, self._head = self._head, None
        if head is not None:
            head.stop()
