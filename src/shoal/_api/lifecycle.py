"""`init` and `shutdown`, and how the rest of the API gets the client that `init` made."""

import atexit
import contextlib
import inspect
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from shoal._api.job_config import JobConfig
from shoal._api.job_policy import effective_policy, effective_priority
from shoal._api.logging_config import LoggingConfig
from shoal._api.options.runtime_env import check_runtime_env
from shoal._api.ray_arguments import check_ray_only
from shoal._core.ids import new_job_id
from shoal._core.protocol.messages import Job
from shoal._runtime import logs
from shoal._runtime.client import current
from shoal._runtime.client.children import parents
from shoal._runtime.client.driver import Driver
from shoal._runtime.net import discovery
from shoal._runtime.net.node_folder import dashboard_of
from shoal._runtime.node.config import NodeConfig
from shoal._runtime.node.options import node_config, warn_of_variables
from shoal._support import ray_shim, variables
from shoal._support.version import RAY_VERSION
from shoal.exceptions import RaySystemError

if TYPE_CHECKING:  # `Driver` imports it, once it has launched the node.
    from shoal._runtime.client.client import Client

SCRIPT_MODE = 0
WORKER_MODE = 1

_lock = threading.RLock()  # Held throughout `init` and `shutdown`.
_driver: Driver | None = None

# Called at the end of each `init`. Ray's Tune sends what was registered before that from here.
post_init_hooks: list[Callable[[], object]] = []


class RayContext(Mapping[str, Any]):
    """What `init` returns. As a context manager it shuts the runtime down."""

    def __init__(self, client: "Client") -> None:
        site = client.site
        own_dashboard = _driver.dashboard_url if _driver else None
        self._site = site
        self.dashboard_url = own_dashboard or dashboard_of(site)
        self.python_version = ".".join(map(str, sys.version_info[:3]))
        self.ray_version = RAY_VERSION
        self.address_info: dict[str, Any] = {
            "address": site.cluster_address,
            "gcs_address": site.cluster_address,
            "node_id": client.node_id,
            "node_ip_address": site.ip,
            "session_dir": site.folder,
            "webui_url": self.dashboard_url,
        }

    @property
    def dashboard_link(self) -> str | None:
        """The link that opens the dashboard. Unlike `dashboard_url`, it carries a token."""
        from shoal._runtime.sidecar import link_to  # Imported late, to keep start-up quick.

        return link_to(self.dashboard_url, self._site) if self.dashboard_url else None

    def disconnect(self) -> None:
        shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()

    def __getitem__(self, key: str) -> Any:
        return self.address_info[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.address_info)

    def __len__(self) -> int:
        return len(self.address_info)

    def __repr__(self) -> str:
        return f"RayContext(address={self['address']!r}, python_version={self.python_version!r})"


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    gpu_memory: float | Sequence[float] | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: float | None = None,
    ignore_reinit_error: bool | None = False,
    include_dashboard: bool | None = None,
    dashboard_host: str | None = None,
    dashboard_port: int | None = None,
    job_config: JobConfig | None = None,
    configure_logging: bool | None = True,
    logging_level: int | str | None = None,
    logging_format: str | None = None,
    logging_config: LoggingConfig | None = None,
    log_to_driver: bool | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    object_spilling_directory: str | None = None,
    account: str | None = None,
    priority: int | None = None,
    weight: float | None = None,
    quota: Mapping[str, float] | None = None,
    _memory: float | None = None,
    _temp_dir: str | None = None,
    _node_ip_address: str | None = None,
    _node_name: str | None = None,
    _metrics_export_port: int | None = None,
    _is_listed: bool = True,
    **others: Any,
) -> RayContext:
    """Starts a runtime on this machine, or connects to a cluster.

    `address` is "local" for a new runtime, "auto" for the one running here, "host:port", or
    "ray://host:port" to use only that port. Without it, SHOAL_ADDRESS is used, then a cluster from
    `shoal start`, and otherwise a new runtime.
    `account`, `priority`, `weight` and `quota` say how this program shares a cluster with others.
    """
    global _driver
    system_config = dict(others.get("_system_config") or {})
    memory_threshold = system_config.pop("memory_usage_threshold", None)
    if others:
        own_arguments = inspect.signature(init).parameters.keys() - {"others"}
        check_ray_only(others | {"_system_config": system_config}, own_arguments)
    with _lock:
        if ignore_reinit_error and parents.pending is not None:
            _join_parent()
        if (client := current.client) is not None:
            if client.worker is None and not client.is_connected:
                shutdown()
            elif ignore_reinit_error:
                return RayContext(client)
            elif not _is_in_parents_job():
                raise RuntimeError(
                    "Maybe you called ray.init twice by accident? The runtime is running already: "
                    "pass ignore_reinit_error=True, or call shutdown() first."
                )

        # Every argument is checked before anything is started.
        sizes: dict[str, Any] = {
            "num_cpus": num_cpus,
            "num_gpus": num_gpus,
            "gpu_memory": gpu_memory,
            "memory": _memory,
            "resources": resources,
            "labels": labels,
            "object_store_memory": object_store_memory,
        }
        config = node_config(
            "init",
            **sizes,
            node_ip_address=_node_ip_address,
            node_name=_node_name,
            temp_dir=_temp_dir,
            memory_threshold=memory_threshold,
            object_spilling_directory=object_spilling_directory,
        )
        job_config = job_config or JobConfig()
        job = _describe_job(job_config, namespace, log_to_driver, logging_config)
        priority = effective_priority(priority)
        job = replace(job, job_policy=effective_policy(job.job_id, account, weight, quota))
        environment = check_runtime_env("runtime_env", runtime_env or job_config.runtime_env or {})
        warn_of_variables(environment.get("env_vars", {}))
        sizes_given = [name for name, value in sizes.items() if value not in (None, {})]
        cluster = _find_cluster(address, sizes_given, config)
        if include_dashboard is not False and (dashboard_host or dashboard_port is not None):
            include_dashboard = True

        if configure_logging is not False:
            level = logging_level or os.environ.get("RAY_LOGGER_LEVEL") or None
            logs.configure_own_logger(level, logging_format)
        if job.log_format is not None:
            logs.configure_root_logger(*job.log_format)

        leaving_parent = _leaving_parent()
        try:
            _driver = Driver()
            with leaving_parent:
                client = _driver.connect(
                    cluster,
                    config,
                    job,
                    environment=environment,
                    priority=priority,
                    is_listed=_is_listed,
                )
            if include_dashboard or _metrics_export_port is not None:
                dashboard = (dashboard_host, dashboard_port) if include_dashboard else None
                _driver.serve(dashboard, _metrics_export_port)
            context = RayContext(client)
            if include_dashboard and (link := context.dashboard_link):
                print(f"Dashboard: {link}", file=sys.stderr)
            current.client = client
            for hook in post_init_hooks:
                hook()
        except BaseException:
            shutdown()
            raise
        logs.logger.info("Connected to the runtime at %s", client.site.cluster_address)
        return context


def shutdown(*, wait_for_processes: bool = True, _exiting_interpreter: bool = False) -> None:
    """Leaves the cluster, and ends the runtime if this program started it. It always waits.

    In a task or an actor it does nothing. In a child process it leaves the parent's job.
    """
    global _driver
    with _lock:
        if _is_in_parents_job():
            from shoal._runtime.client.children import joining

            joining.leave()
        driver, _driver = _driver, None
        if driver is None:
            return
        try:
            driver.close()
        finally:
            current.client = None


def is_initialized() -> bool:
    return current.client is not None or parents.pending is not None


def require_client() -> "Client":
    """This process's client. As in Ray, the first call that needs one runs `init`."""
    client = current.client
    if client is not None:
        return client
    if _join_parent() is None and variables.flag("RAY_ENABLE_AUTO_CONNECT", True):
        init(ignore_reinit_error=True)
    return existing_client()


def existing_client() -> "Client":
    """This process's client, for calls that make no sense in a runtime started just for them."""
    client = current.client or _join_parent()
    if client is None:
        raise RaySystemError("Ray has not been started yet. Call init() first.")
    return client


def _join_parent() -> "Client | None":
    """In a child of a driver, a task or an actor, joins that one's job."""
    if parents.find() is None:
        return None
    from shoal._runtime.client.children import joining  # It imports the whole client.

    return joining.join()


def _leaving_parent() -> contextlib.AbstractContextManager[None]:
    """A child that calls `init` becomes a job of its own."""
    if not _is_in_parents_job():
        return contextlib.nullcontext()
    from shoal._runtime.client.children import joining

    return joining.replacing_connection()


def _is_in_parents_job() -> bool:
    """Whether this is a child that has joined, or has references with which it would."""
    client = current.client
    if client is None:
        return parents.pending is not None
    return client.worker is None and _driver is None


def _describe_job(
    config: JobConfig,
    namespace: str | None,
    log_to_driver: bool | None,
    logging_config: LoggingConfig | None,
) -> Job:
    if namespace is None:
        namespace = config.ray_namespace
    if namespace is not None and not isinstance(namespace, str):
        raise TypeError(f"namespace must be a string, not {namespace!r}")
    if namespace == "":
        raise ValueError('"" is not a valid namespace. Pass None for an anonymous one.')
    variables.check_late_flags()
    if log_to_driver is None:
        log_to_driver = variables.flag("RAY_LOG_TO_DRIVER", True)
    if logging_config is None and (encoding := os.environ.get("RAY_LOGGING_CONFIG_ENCODING")):
        logging_config = LoggingConfig(encoding)
    log_format = None
    if logging_config is not None:
        attributes = tuple(logging_config.additional_log_standard_attrs)
        log_format = (logging_config.encoding, logging_config.log_level, attributes)
    paths = [*config.code_search_path, *(path for path in sys.path if isinstance(path, str))]
    return Job(
        job_id=new_job_id(),
        driver="",  # Filled in once this process has an address.
        namespace=namespace or str(uuid.uuid4()),
        sys_path=tuple(dict.fromkeys(map(os.path.abspath, paths))),
        cwd=os.getcwd(),
        log_to_driver=log_to_driver is not False,
        as_ray=ray_shim.is_active(),
        detach_actors=config.default_actor_lifetime == "detached",
        log_format=log_format,
    )


def _find_cluster(address: str | None, sizes_given: list[str], config: NodeConfig) -> str | None:
    """The address to connect to, or None to start a runtime. It notes a `ray://` in `config`."""
    if address is None or address == "auto":
        address = discovery.address_from_environment() or address
    if address is None:
        return None if sizes_given else discovery.newest_cluster(only_started=True)
    if address == "local":
        return None
    explicit = discovery.explicit_address(address)
    config.insists_on_relay = discovery.is_client_address(address)
    if sizes_given:
        raise ValueError(
            f"When connecting to an existing cluster, {' and '.join(sizes_given)} must not be "
            "provided: its nodes have their own."
        )
    return explicit


def _shut_down_at_exit() -> None:
    """`multiprocessing` waits for its children at exit, and they may still need the runtime."""
    util = sys.modules.get("multiprocessing.util")
    try:
        if _driver and util and not all(child.daemon for child in util.process.active_children()):
            util._exit_function()
    finally:
        shutdown()


def _forget_driver_in_child() -> None:
    """After a fork, the runtime is the parent's, and so is whichever thread held the lock."""
    global _driver, _lock
    _driver = None
    _lock = threading.RLock()


atexit.register(_shut_down_at_exit)
os.register_at_fork(after_in_child=_forget_driver_in_child)
