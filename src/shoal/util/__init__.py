"""Utilities, under Ray's import path. All but `placement_group` are imported when first used."""

import importlib
from typing import TYPE_CHECKING, Any

from shoal._support.engine import ENGINE
from shoal._support.lazy import defining_module, import_export

# As in Ray, `util.placement_group` is the function. The module of that name can be imported from.
from shoal.util.placement_group import placement_group

if TYPE_CHECKING:
    from shoal._api.cluster import get_node_ip_address
    from shoal._api.remote.named_actors import list_named_actors
    from shoal.util import (
        accelerators,
        check_serialize,
        metrics,
        multiprocessing,
        pdb,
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

_EXPORTS = {
    "shoal._api.cluster": ("get_node_ip_address",),
    "shoal._api.remote.named_actors": ("list_named_actors",),
    "shoal.util.actor_pool": ("ActorPool",),
    "shoal.util.check_serialize": ("inspect_serializability",),
    "shoal.util.executor": ("Executor",),
    "shoal.util.helpers": ("as_completed", "map_unordered"),
    "shoal.util.placement_group": (
        "get_current_placement_group",
        "get_placement_group",
        "placement_group_table",
        "remove_placement_group",
    ),
    "shoal.util.serialization": ("deregister_serializer", "register_serializer"),
}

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
    "pdb",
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
        # On Ray's engine the names are Ray's own, except for `Executor`, which Ray lacks.
        if ENGINE == "ray" and name != "Executor" and defining_module(name, _EXPORTS):
            return getattr(importlib.import_module("ray.util"), name)
        return import_export(__name__, name, _EXPORTS)

    def __dir__() -> list[str]:
        return __all__
