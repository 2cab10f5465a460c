"""Finds `ray.<module>` among Shoal's modules, so that both names lead to the same objects."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Sequence
from typing import Any

import shoal
from shoal.absent import FINDER, OUT_OF_SCOPE, out_of_scope
from shoal.spelling import suggestion
from shoal.version import RAY_VERSION

_SAME_NAME = (
    *("actor", "cluster_utils", "exceptions", "job_config", "remote_function", "runtime_context"),
    *("runtime_env", "util", "util.accelerators", "util.check_serialize", "util.placement_group"),
    *("util.scheduling_strategies", "util.serialization", "job_submission"),
    *("util.actor_pool", "util.executor", "util.helpers", "util.joblib", "util.multiprocessing"),
    *("util.multiprocessing.pool", "util.queue", "dag", "dag.input_node", "dag.output_node"),
    *("util.metrics", "util.state", "util.state.api", "util.state.common", "util.state.exception"),
    *("autoscaler", "autoscaler.sdk"),
    *("tune", "tune.analysis", "tune.callback", "tune.error", "tune.logger", "tune.result_grid"),
    *("tune.experiment", "tune.experiment.trial", "tune.progress_reporter", "tune.stopper"),
    *("tune.schedulers", "tune.schedulers.async_hyperband", "tune.schedulers.pbt", "tune.tuner"),
    *("tune.schedulers.trial_scheduler", "tune.search", "tune.search.basic_variant"),
    *("tune.search.optuna", "tune.search.sample", "tune.search.searcher", "tune.trainable"),
)
_MODULES = {
    **{f"ray.{name}": f"shoal.{name}" for name in _SAME_NAME},
    **{f"ray.dag.{kind}_node": "shoal.dag" for kind in ("class", "dag", "function")},
    "ray.tune.execution": "shoal.tune",
    "ray.tune.execution.placement_groups": "shoal.tune._resources",
    "ray.tune.registry": "shoal.tune._wrappers",
    "ray.tune.search.concurrency_limiter": "shoal.tune.search.searcher",
    "ray.tune.tune_config": "shoal.tune._config",
    "ray.cloudpickle": "cloudpickle",
    "ray.data": "shoal.compat.data",
    "ray.types": "shoal.compat.raylet",
    "ray._raylet": "shoal.compat.raylet",
    "ray.ray_constants": "shoal.compat.private.ray_constants",
    "ray._private": "shoal.compat.private",
    **{
        f"ray._private.{name}": f"shoal.compat.private.{name}"
        for name in ("ray_constants", "services", "state", "worker")
    },
}
_PACKAGES = ("ray.", "shoal.util.", "shoal.compat.private.")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if _may_import(name) else None

    def exec_module(self, module: types.ModuleType) -> None:
        # The import system takes whatever it finds in sys.modules after this.
        real = sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])
        # Were a submodule imported under its alias, it would be bound on its package again, and
        # the module `util.placement_group` would replace the function.
        for alias, name in _MODULES.items():
            is_child = alias.rpartition(".")[0] == module.__name__
            if is_child and name.startswith(f"{real.__name__}.") and name in sys.modules:
                sys.modules[alias] = sys.modules[name]


def _may_import(name: str) -> bool:
    """Modin imports one function of Ray Data, and seldom calls it. For others it is absent."""
    if name != "ray.data":
        return name in _MODULES
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", __name__)):
        frame = frame.f_back
    return "from_pandas_refs" in frame.f_code.co_names


def become_ray(namespace: dict[str, Any]) -> None:
    def __getattr__(name: str) -> Any:
        if _may_import(f"ray.{name}"):
            return importlib.import_module(f"ray.{name}")
        if name in shoal.__all__:
            namespace[name] = getattr(shoal, name)
            return namespace[name]
        if name in OUT_OF_SCOPE:
            hint = f" {out_of_scope(name)}"
        else:
            hint = "" if name.startswith("_") else suggestion(name, shoal.__all__)
        raise AttributeError(f"module 'ray' has no attribute {name!r}: `ray` is Shoal here.{hint}")

    if shoal.ENGINE == "ray":
        from shoal.compat import on_ray

        del sys.modules["ray"]
        on_ray.ray()  # The import system takes whatever it finds in sys.modules after this.
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    FINDER.packages = _PACKAGES
    namespace.update(
        __getattr__=__getattr__,
        __dir__=lambda: shoal.__all__,
        __all__=shoal.__all__,
        __version__=RAY_VERSION,
    )
