"""Utilities, under Ray's import path. All but `placement_group` are imported when first used."""

import importlib
from typing import TYPE_CHECKING, Any

from shoal.engine import ENGINE

# As in Ray, the function takes the attribute, and the module can still be imported from.
from shoal.util.placement_group import placement_group

if TYPE_CHECKING:
    from shoal.api.cluster import get_node_ip_address
    from shoal.api.handles import list_named_actors
    from shoal.util import (
        accelerators,
        check_serialize,
        metrics,
        multiprocessing,
        queue,
        scheduling_strategies,
        serialization,
        state,
    )
    from shoal.util.actor_pool import ActorPool
    from shoal.util.check_serialize import inspect_serializability
    from shoal.util.executor import Executor
    from shoal.util.helpers import as_completed, map_unordered
    from shoal.util.placement_group import (
        get_current_placement_group,
        get_placement_group,
        placement_group_table,
        remove_placement_group,
    )
    from shoal.util.serialization import deregister_serializer, register_serializer

_HOMES = {
    "api.cluster": "get_node_ip_address",
    "api.handles": "list_named_actors",
    "util.actor_pool": "ActorPool",
    "util.check_serialize": "inspect_serializability",
    "util.executor": "Executor",
    "util.helpers": "as_completed map_unordered",
    "util.placement_group": (
        "get_current_placement_group get_placement_group placement_group_table "
        "remove_placement_group"
    ),
    "util.serialization": "deregister_serializer register_serializer",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [
    "ActorPool",
    "Executor",
    "accelerators",
    "as_completed",
    "check_serialize",
    "deregister_serializer",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "map_unordered",
    "metrics",
    "multiprocessing",
    "placement_group",
    "placement_group_table",
    "queue",
    "register_serializer",
    "remove_placement_group",
    "scheduling_strategies",
    "serialization",
    "state",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOME_OF:
            home = f"shoal.{_HOME_OF[name]}"
            if ENGINE == "ray" and name != "Executor":  # Which Ray lacks, and which runs on it.
                home = "ray.util"
            value = getattr(importlib.import_module(home), name)
        elif name in __all__:
            value = importlib.import_module(f"shoal.util.{name}")
        else:
            from shoal.spelling import suggestion

            hint = "" if name.startswith("_") else suggestion(name, __all__)
            raise AttributeError(f"module 'shoal.util' has no attribute {name!r}.{hint}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
