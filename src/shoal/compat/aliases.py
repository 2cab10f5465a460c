"""Finds `ray.<module>` among Shoal's modules, so that both names lead to the same objects."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Sequence
from typing import Any

import shoal
from shoal.spelling import suggestion
from shoal.version import RAY_VERSION

_SAME_NAME = (
    *("actor", "cluster_utils", "exceptions", "job_config", "remote_function", "runtime_context"),
    *("runtime_env", "util", "util.accelerators", "util.check_serialize", "util.placement_group"),
    *("util.scheduling_strategies", "util.serialization"),
)
_MODULES = {
    **{f"ray.{name}": f"shoal.{name}" for name in _SAME_NAME},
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
        return importlib.machinery.ModuleSpec(name, self) if name in _MODULES else None

    def exec_module(self, module: types.ModuleType) -> None:
        # The import system takes whatever it finds in sys.modules after this.
        real = sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])
        # Were a submodule imported under its alias, it would be bound on its package again, and
        # the module `util.placement_group` would replace the function.
        for alias, name in _MODULES.items():
            if alias.rpartition(".")[0] == module.__name__ and name.startswith(real.__name__):
                sys.modules[alias] = importlib.import_module(name)


class _Absent(importlib.abc.MetaPathFinder):
    """Says why a part of Ray is missing, yet lets `find_spec` answer that it is."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> None:
        if not name.startswith(_PACKAGES):
            return
        importers = _importers()
        if "find_spec" not in importers:
            # `from ray import x` replaces an error that bears the module's name with its own.
            known_as = None if "_handle_fromlist" in importers else name
            raise ModuleNotFoundError(_lacking(name), name=known_as)


def _importers() -> list[str]:
    """The functions of the import system through which a finder has been called."""
    names = []
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("importlib"):
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return names


def _lacking(name: str) -> str:
    return (
        f"No module named {name!r}: `ray` is Shoal here, and Shoal does not have this part of Ray"
    )


def become_ray(namespace: dict[str, Any]) -> None:
    def __getattr__(name: str) -> Any:
        if f"ray.{name}" in _MODULES:
            return importlib.import_module(f"ray.{name}")
        if name in shoal.__all__:
            namespace[name] = getattr(shoal, name)
            return namespace[name]
        hint = "" if name.startswith("_") else suggestion(name, shoal.__all__)
        raise AttributeError(f"module 'ray' has no attribute {name!r}: `ray` is Shoal here.{hint}")

    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        sys.meta_path.append(_Absent())
    namespace.update(
        __getattr__=__getattr__,
        __dir__=lambda: shoal.__all__,
        __all__=shoal.__all__,
        __version__=RAY_VERSION,
    )
