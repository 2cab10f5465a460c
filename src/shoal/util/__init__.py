"""Utilities, under Ray's import path."""

from shoal.api.cluster import get_node_ip_address
from shoal.api.handles import list_named_actors
from shoal.util import accelerators, check_serialize, scheduling_strategies, serialization
from shoal.util.check_serialize import inspect_serializability

# As in Ray, the function takes the attribute, and the module can still be imported from.
from shoal.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from shoal.util.serialization import deregister_serializer, register_serializer

__all__ = [
    "accelerators",
    "check_serialize",
    "deregister_serializer",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "placement_group",
    "placement_group_table",
    "register_serializer",
    "remove_placement_group",
    "scheduling_strategies",
    "serialization",
]
