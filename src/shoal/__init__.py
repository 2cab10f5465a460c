"""Shoal: a distributed runtime for Python with Ray's API.

Names are imported when first used, so that `import shoal` costs next to nothing.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from shoal._support.engine import ENGINE
from shoal._support.lazy import defining_module, import_export
from shoal._support.missing_parts import LIBRARIES, LibraryFinder, under_rays_name
from shoal._support.version import __version__

if TYPE_CHECKING:
    from shoal import (
        actor,
        autoscaler,
        cluster_utils,
        compat,
        dag,
        exceptions,
        job_config,
        job_submission,
        remote_function,
        runtime_context,
        runtime_env,
        tune,
        util,
    )
    from shoal._api.cluster import (
        available_resources,
        cluster_resources,
        drain_node,
        nodes,
        update_node_labels,
    )
    from shoal._api.context import get_gpu_ids, get_runtime_context
    from shoal._api.explain import explain
    from shoal._api.language import Language
    from shoal._api.lifecycle import SCRIPT_MODE, WORKER_MODE, init, is_initialized, shutdown
    from shoal._api.logging_config import LoggingConfig
    from shoal._api.objects.generators import DynamicObjectRefGenerator, ObjectRefGenerator
    from shoal._api.objects.operations import cancel, get, put, wait
    from shoal._api.objects.progress import progress
    from shoal._api.objects.refs import ObjectID, ObjectRef
    from shoal._api.remote.actors import method
    from shoal._api.remote.decorator import remote
    from shoal._api.remote.handles import kill
    from shoal._api.remote.named_actors import get_actor
    from shoal._core.explain.explanation import Explanation
    from shoal._core.protocol.public_ids import (
        ActorClassID,
        ActorID,
        FunctionID,
        JobID,
        NodeID,
        PlacementGroupID,
        TaskID,
        UniqueID,
        WorkerID,
    )
    from shoal._state.timeline import timeline

_EXPORTS = {
    "shoal._api.remote.actors": ("method",),
    "shoal._api.cluster": (
        "available_resources",
        "cluster_resources",
        "drain_node",
        "nodes",
        "update_node_labels",
    ),
    "shoal._api.context": ("get_gpu_ids", "get_runtime_context"),
    "shoal._api.remote.decorator": ("remote",),
    "shoal._api.explain": ("explain",),
    "shoal._core.explain.explanation": ("Explanation",),
    "shoal._api.objects.generators": ("DynamicObjectRefGenerator", "ObjectRefGenerator"),
    "shoal._api.remote.handles": ("kill",),
    "shoal._api.remote.named_actors": ("get_actor",),
    "shoal._api.language": ("Language",),
    "shoal._api.lifecycle": ("SCRIPT_MODE", "WORKER_MODE", "init", "is_initialized", "shutdown"),
    "shoal._api.logging_config": ("LoggingConfig",),
    "shoal._api.objects.operations": ("cancel", "get", "put", "wait"),
    "shoal._api.objects.progress": ("progress",),
    "shoal._api.objects.refs": ("ObjectID", "ObjectRef"),
    "shoal._state.timeline": ("timeline",),
    "shoal._core.protocol.public_ids": (
        "ActorClassID",
        "ActorID",
        "FunctionID",
        "JobID",
        "NodeID",
        "PlacementGroupID",
        "TaskID",
        "UniqueID",
        "WorkerID",
    ),
}

__all__ = [
    "init",
    "shutdown",
    "is_initialized",
    "remote",
    "method",
    "get",
    "put",
    "wait",
    "cancel",
    "kill",
    "get_actor",
    "nodes",
    "cluster_resources",
    "available_resources",
    "update_node_labels",
    "drain_node",
    "explain",
    "Explanation",
    "progress",
    "get_runtime_context",
    "get_gpu_ids",
    "timeline",
    "LoggingConfig",
    "SCRIPT_MODE",
    "WORKER_MODE",
    "ObjectRef",
    "ObjectID",
    "ObjectRefGenerator",
    "DynamicObjectRefGenerator",
    "ActorClassID",
    "ActorID",
    "FunctionID",
    "JobID",
    "NodeID",
    "PlacementGroupID",
    "TaskID",
    "UniqueID",
    "WorkerID",
    "actor",
    "cluster_utils",
    "compat",
    "dag",
    "exceptions",
    "job_config",
    "job_submission",
    "remote_function",
    "runtime_context",
    "runtime_env",
    "tune",
    "util",
    "autoscaler",
    "Language",
    "ENGINE",
    "__version__",
]

# Other modules of Ray's that a program may reach as attributes after `import shoal as ray`.
_RAY_MODULES = ("cloudpickle", "ray_constants", "types", "_private", "_raylet")

sys.meta_path.append(LibraryFinder())
if ENGINE == "ray":
    from shoal.compat import on_ray

    sys.meta_path.insert(0, on_ray.Finder())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if ENGINE == "ray" and _comes_from_the_engine(name):
            globals()[name] = on_ray.core_name(name)
            return globals()[name]
        if name in _RAY_MODULES:
            return importlib.import_module("shoal.compat.seam.modules").replacement(f"ray.{name}")
        if name in LIBRARIES:
            reason = under_rays_name(name)
            raise AttributeError(f"module 'shoal' has no attribute {name!r}: {reason}")
        return import_export(__name__, name, _EXPORTS)

    def _comes_from_the_engine(name: str) -> bool:
        """False for submodules, and for `Explanation`, which programs may name on either engine."""
        if name == "cloudpickle":
            return True
        return name != "Explanation" and defining_module(name, _EXPORTS) is not None

    def __dir__() -> list[str]:
        return __all__
