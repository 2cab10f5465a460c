"""Arguments that Ray's `init` and `Cluster.add_node` take, and that Shoal does not act on."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from shoal._support.spelling import unknown

# These tune parts that Ray has and Shoal does not, so there is nothing for them to change.
_MEANINGLESS = frozenset(
    {
        "_redis_username",
        "_redis_password",
        "_plasma_directory",
        "_driver_object_store_memory",
        "_skip_env_hook",
    }
)
# These ask for something that will not happen, so the user gets a warning.
_WITHOUT_EFFECT = frozenset(
    {
        "_system_config",
        "_tracing_startup_hook",
        "_enable_object_reconstruction",
        "proxy_server_url",
        # `init` acts on the rest, but `Cluster.add_node` does not.
        "include_dashboard",
        "dashboard_host",
        "dashboard_port",
        "_metrics_export_port",
    }
)
# A program that asks for one of these would be wrong to go on without it.
_REFUSED = frozenset(
    {
        "local_mode",
        "allow_multiple",
        "enable_resource_isolation",
        "cgroup_path",
        "system_reserved_cpu",
        "system_reserved_memory",
    }
)
RAY_ONLY_ARGUMENTS = _MEANINGLESS | _WITHOUT_EFFECT | _REFUSED

_log = logging.getLogger("shoal")


class UnknownArgumentError(RuntimeError, TypeError, ValueError):
    """Ray raises RuntimeError for a wrong keyword, and other programs expect one of the others."""


def check_ray_only(given: Mapping[str, Any], own_arguments: Collection[str] = ()) -> None:
    """Raises or warns as each argument deserves. `own_arguments` are for spelling hints."""
    for name, value in given.items():
        if name in _REFUSED and value:
            raise ValueError(f"Shoal does not support {name}")
        if name in _WITHOUT_EFFECT and value:
            _log.warning("The argument %s has no effect in Shoal.", name)
        if name not in RAY_ONLY_ARGUMENTS:
            hint = unknown("argument of init()", name, own_arguments)
            raise UnknownArgumentError(f"Unknown keyword argument(s): {name}. {hint}")
