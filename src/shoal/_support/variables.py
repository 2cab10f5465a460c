"""The environment variables that Ray's manual describes: which Shoal honours, and which it cannot.

docs/compatibility.md has the same table, and a test keeps the two alike.
"""

import fnmatch
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

N = TypeVar("N", int, float)

HONOURED = (
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO",
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_CHDIR_TO_TRIAL_DIR",
    "RAY_CLIENT_RECONNECT_GRACE_PERIOD",
    "RAY_COLOR_PREFIX",
    "RAY_CONDA_HOME",
    "RAY_DEBUG_POST_MORTEM",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES",
    "RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION",
    "RAY_DISABLE_WORKER_LOG_PREFIX",
    "RAY_ENABLE_AUTO_CONNECT",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES",
    "RAY_EXPERIMENTAL_NOSET_NEURON_RT_VISIBLE_CORES",
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS",
    "RAY_IGNORE_UNHANDLED_ERRORS",
    "RAY_JOB_HEADERS",
    "RAY_JOB_STOP_SIGNAL",
    "RAY_JOB_STOP_WAIT_TIME_S",
    "RAY_LOG_TO_DRIVER",
    "RAY_LOGGER_LEVEL",
    "RAY_LOGGING_CONFIG_ENCODING",
    "RAY_NODE_MARKET_TYPE",
    "RAY_NODE_REGION",
    "RAY_NODE_TYPE_NAME",
    "RAY_NODE_ZONE",
    "RAY_OVERRIDE_LABELS",
    "RAY_OVERRIDE_RESOURCES",
    "RAY_ROTATION_BACKUP_COUNT",
    "RAY_ROTATION_MAX_BYTES",
    "RAY_RUNTIME_ENV_CREATE_WORKING_DIR",
    "RAY_RUNTIME_ENV_IGNORE_GITIGNORE",
    "RAY_TASK_MAX_RETRIES",
    "RAY_TLS_CA_CERT",
    "RAY_TLS_SERVER_CERT",
    "RAY_TLS_SERVER_KEY",
    "RAY_TMPDIR",
    "RAY_USE_TLS",
    "RAY_memory_usage_threshold",
    "RAY_object_spilling_directory",
)

_POST_MORTEM_FLAGS = ("SHOAL_DEBUG_POST_MORTEM", "RAY_DEBUG_POST_MORTEM")

# Booleans that are read as output arrives or in a worker, where no error could reach the program.
# So `init` checks them.
_LATE_FLAGS = (
    *_POST_MORTEM_FLAGS,
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO",
    "RAY_COLOR_PREFIX",
    "RAY_DISABLE_WORKER_LOG_PREFIX",
    "RAY_IGNORE_UNHANDLED_ERRORS",
    *(name for name in HONOURED if name.startswith("RAY_EXPERIMENTAL_NOSET_")),
)

KUBERAY_VARIABLE = "KUBERAY_GEN_RAY_START_CMD"
"""KubeRay's operator sets this in the container of each node."""

STATE_VOLUME_VARIABLE = "RAY_gcs_storage_path"
"""Where the operator has mounted a volume for the head's state."""

# A user cannot take these out, so a warning would be of no use.
_SET_BY_KUBERAY = (
    "RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE",
    "RAY_enable_autoscaler_v2",
    "RAY_gcs_rpc_server_reconnect_timeout_s",
    "RAY_gcs_storage",
    STATE_VOLUME_VARIABLE,
)

_ON = ("1", "true")
_OFF = ("0", "false")


class NoEffect(NamedTuple):
    """Variables that Shoal cannot honour, and what the warning about them says."""

    names: tuple[str, ...]  # A `*` stands for any text.
    reason: str
    quiet_values: tuple[str, ...] = ()  # Shoal behaves as these ask anyway, so it does not warn.


WITHOUT_EFFECT = (
    NoEffect(
        names=("RAY_DEDUP_LOGS*",),
        reason="Repeated lines are never dropped.",
        quiet_values=_OFF,
    ),
    NoEffect(
        names=("RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_PROMPT_ENABLED"),
        reason="Shoal reports nothing to anyone.",
        quiet_values=_OFF,
    ),
    NoEffect(
        names=("RAY_AUTH_MODE",),
        reason="A cluster always has a token.",
        quiet_values=("token",),
    ),
    NoEffect(
        names=("RAY_ENABLE_K8S_TOKEN_AUTH",),
        reason="Only the cluster's own token is accepted.",
        quiet_values=_OFF,
    ),
    NoEffect(
        names=("RAY_memory_monitor_refresh_ms",),
        reason="The interval is fixed. Only 0, which turns the monitor off, is honoured.",
        quiet_values=("0",),
    ),
    NoEffect(
        names=("RAY_task_oom_retries",),
        reason="A task killed for memory spends one of its max_retries.",
    ),
    NoEffect(
        names=("RAY_health_check_*",),
        reason="SHOAL_NODE_TIMEOUT_S sets how soon a silent node counts as dead.",
    ),
    NoEffect(
        names=("RAY_worker_niceness",),
        reason="Workers run at the priority of their node.",
        quiet_values=("0",),
    ),
    NoEffect(
        names=("RAY_OVERRIDE_JOB_RUNTIME_ENV",),
        reason="A driver's runtime_env always overrides its job's.",
        quiet_values=_ON,
    ),
    NoEffect(
        names=(
            "RAY_JOB_START_TIMEOUT_SECONDS",
            "RAY_JOB_ALLOW_DRIVER_ON_WORKER_NODES",
            "RAY_JOB_SUBMIT_HOOK",
        ),
        reason="Jobs go through Shoal's own queue.",
    ),
    NoEffect(
        names=("RAY_PROFILING",),
        reason="The timeline is always recorded.",
        quiet_values=_ON,
    ),
    NoEffect(
        names=("RAY_SCHEDULER_EVENTS",),
        reason="A driver is always told of work that cannot be scheduled.",
        quiet_values=_ON,
    ),
    NoEffect(
        names=(
            "RAY_LOG_TO_STDERR",
            "RAY_BACKEND_LOG_*",
            "RAY_LOG_TO_DRIVER_EVENT_LEVEL",
            "RAY_RUNTIME_ENV_LOG_TO_DRIVER_ENABLED",
        ),
        reason="Ray's system logs do not exist here.",
        quiet_values=_OFF,
    ),
    NoEffect(
        names=(
            "RAY_RUNTIME_ENV_HOOK",
            "RAY_RUNTIME_ENV_PLUGIN*",
            "RAY_RUNTIME_ENV_BEARER_TOKEN",
            "RAY_RUNTIME_ENV_HTTP_USER_AGENT",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        ),
        reason="Runtime environments have no hooks or plugins, and downloads have no settings.",
        quiet_values=_OFF,
    ),
    NoEffect(
        names=(
            "RAY_RUNTIME_ENV_*_CACHE_SIZE_GB",
            "RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S",
        ),
        reason="The cache of runtime environments has no settings.",
    ),
    NoEffect(
        names=("RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES",),
        reason="Uploads always leave out .git, __pycache__, .venv and venv.",
    ),
    NoEffect(
        names=("RAY_REDIS_*", "RAY_gcs_*", "RAY_external_storage_namespace"),
        reason="A head keeps its state in the folder given with --state-dir.",
    ),
    NoEffect(
        names=("RAY_CLIENT_MODE", "RAY_NAMESPACE", "RAY_RUNTIME_ENV"),
        reason="Give init() the address, the namespace and the runtime_env.",
        quiet_values=("0",),  # Ray's libraries set RAY_CLIENT_MODE to this when they are imported.
    ),
    NoEffect(
        names=("RAY_DEBUG", "RAY_PDB", "RAY_PICKLE_VERBOSE_DEBUG"),
        reason="The debugger is always pdb, as with RAY_DEBUG=legacy.",
        quiet_values=(*_OFF, "legacy"),
    ),
    NoEffect(
        names=(
            "RAY_GRAFANA_*",
            "RAY_PROMETHEUS_*",
            "RAY_DASHBOARD_ENABLE_*",
            "RAY_DASHBOARD_PROFILING_*",
            "RAY_MAX_LIMIT_FROM_*",
        ),
        reason="The dashboard and the lists of state are Shoal's own.",
        quiet_values=_OFF,
    ),
    NoEffect(
        names=("RAY_USE_MULTIPROCESSING_CPU_COUNT",),
        reason="A node counts the CPUs that it may use. Give it num_cpus for another number.",
        quiet_values=_OFF,
    ),
    NoEffect(
        names=("RAY_ENABLE_ZERO_COPY_TORCH_TENSORS",),
        reason="CPU tensors are always read without a copy, and stay writable.",
        quiet_values=_ON + _OFF,
    ),
    NoEffect(
        names=("RAY_TPU_RESOURCE_PER_CHIP",),
        reason="One TPU is one chip.",
        quiet_values=("1",),
    ),
    NoEffect(
        names=("RAY_IGNORE_VERSION_MISMATCH", "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL"),
        reason="Nodes and drivers need the same protocol and the same minor version of Python.",
        quiet_values=(*_OFF, "minor"),
    ),
    NoEffect(
        names=(
            "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE",
            "RAY_DISABLE_DOCKER_CPU_WARNING",
            "RAY_DISABLE_IMPORT_WARNING",
        ),
        reason="Shoal does not make the check that this turns off.",
        quiet_values=_ON,
    ),
    NoEffect(
        names=("RAY_CGRAPH_*",),
        reason="Shoal has no compiled graphs.",
        quiet_values=_OFF,
    ),
)
SYSTEM_CONFIG = NoEffect(
    names=(),
    reason="It tunes a part of Ray that works differently in Shoal.",
)
"""For the other names in lower case, of which Ray has one for each key of `_system_config`."""


def without_effect(environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The variables that ask for something which will not happen, each with the reason."""
    for name in environment:
        if name in _SET_BY_KUBERAY and KUBERAY_VARIABLE in environment:
            continue
        if name.startswith("RAY_") and name not in HONOURED and (entry := _entry_for(name)):
            if environment[name].lower() not in ("", *entry.quiet_values):
                yield name, entry.reason


def _entry_for(name: str) -> NoEffect | None:
    """None for a name that is not Ray's: programs and Kubernetes make up many that begin alike."""
    for entry in WITHOUT_EFFECT:
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in entry.names):
            return entry
    return SYSTEM_CONFIG if name.removeprefix("RAY_")[:1].islower() else None


def flag(name: str, default: bool) -> bool:
    """A variable's value as a boolean."""
    text = os.environ.get(name, "")
    if text and text.lower() not in _ON + _OFF:
        raise ValueError(f"{name} must be 1, 0, true or false, not {text!r}")
    return late_flag(name, default)


def late_flag(name: str, default: bool) -> bool:
    """Like `flag`, but it never raises: any other text means false."""
    text = os.environ.get(name, "")
    return text.lower() in _ON if text else default


def is_post_mortem_enabled() -> bool:
    return any(late_flag(name, False) for name in _POST_MORTEM_FLAGS)


def check_late_flags() -> None:
    for name in _LATE_FLAGS:
        flag(name, False)


def number(name: str, default: N, least: N, most: N) -> N:
    """A variable's value, of the same type as the default."""
    text = os.environ.get(name, "")
    try:
        value = type(default)(text) if text else default
    except ValueError:
        kind = "an integer" if type(default) is int else "a number"
        raise ValueError(f"{name} must be {kind}, not {text!r}") from None
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {text!r}")
    return value
