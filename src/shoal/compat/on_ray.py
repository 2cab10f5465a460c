"""With SHOAL_ENGINE=ray, Shoal's names lead to Ray's objects.

They are the very same objects, so references, handles and errors pass freely between the two
spellings. Ray's functions that take options are wrapped, so that an option that only Shoal has
gets an error that says so.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import json
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from shoal._support import ray_shim
from shoal._support.location import PACKAGE_FOLDER

# `shoal.<name>` is `ray.<name>`, with all its submodules.
_RAYS_MODULES = (
    "actor",
    "autoscaler",
    "cluster_utils",
    "dag",
    "job_config",
    "job_submission",
    "remote_function",
    "runtime_context",
    "runtime_env",
    "util",
)
_OURS_IN_UTIL = ("shoal.util", "shoal.util.executor", "shoal.util._dispatch")

WORK_OPTIONS = (
    "gpu_memory",
    "priority",
    "preemptible",
    "preemption_grace_s",
    "timeout_s",
    "schedule_timeout_s",
)
INIT_OPTIONS = ("gpu_memory", "account", "priority", "weight", "quota")
GROUP_OPTIONS = (*WORK_OPTIONS, "fallback_strategy")

_NEW_RUNTIME_OPTIONS = ("num_cpus", "num_gpus", "resources", "labels", "object_store_memory")
_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Set by `ray job submit`.


def only_shoal_has(what: str) -> str:
    return (
        f"Only Shoal has {what}, and SHOAL_ENGINE=ray runs this on Ray. "
        "Do without it, or unset SHOAL_ENGINE."
    )


def core_name(name: str) -> Any:
    """Ray's object of that name, or else a function that says why it cannot be called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(only_shoal_has(f"{name}()"))

    return getattr(ray(), name, refuse)


@functools.cache
def ray() -> types.ModuleType:
    """Imports the real Ray, and wraps its functions."""
    ray_shim.deactivate()
    try:
        module = importlib.import_module("ray")
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise ModuleNotFoundError(
            "SHOAL_ENGINE=ray needs Ray, which is not installed. Run: pip install ray"
        ) from None
    _guard("ray", "init", INIT_OPTIONS, _send_shoal_along)
    _guard("ray", "remote", WORK_OPTIONS)
    _guard("ray", "method", WORK_OPTIONS)
    _guard("ray.remote_function", "RemoteFunction.options", WORK_OPTIONS)
    _guard("ray.actor", "ActorClass.options", WORK_OPTIONS)
    _guard("ray.actor", "ActorMethod.options", WORK_OPTIONS)
    if guarded := _guard(
        "ray.util.placement_group", "placement_group", GROUP_OPTIONS, _refuse_gpu_memory
    ):
        module.util.placement_group = guarded
    return module


def _guard(
    module: str,
    path: str,
    refused: tuple[str, ...],
    amend: Callable[[tuple[Any, ...], dict[str, Any]], None] | None = None,
) -> Callable[..., Any] | None:
    """Wraps a function or method of Ray's in place, so that it refuses the `refused` options.

    `amend` may change the arguments. Returns the wrapper, or None if this Ray lacks the function.
    """
    class_name, _, name = path.rpartition(".")
    holder = sys.modules.get(module)
    if class_name:
        holder = getattr(holder, class_name, None)
    function = getattr(holder, name, None)
    if function is None:
        return None

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        has_options = bool(kwargs)
        for option in refused:
            if kwargs.pop(option, None) is not None:  # None means the default, as in Shoal.
                raise ValueError(only_shoal_has(f"the option {option!r} of {name}()"))
        if name == "remote" and has_options and not (args or kwargs):
            return function  # Ray refuses empty brackets.
        if amend is not None:
            amend(args, kwargs)
        return function(*args, **kwargs)

    setattr(holder, name, guarded)
    return guarded


def _refuse_gpu_memory(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Ray would take it for a custom resource, and the group would wait for ever."""
    bundles = args[0] if args else kwargs.get("bundles")
    for bundle in bundles if isinstance(bundles, list | tuple) else ():
        if isinstance(bundle, dict) and bundle.get("gpu_memory"):
            raise ValueError(only_shoal_has("'gpu_memory' in a bundle"))


def _send_shoal_along(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A cluster's workers need the libraries' code, and may not have Shoal installed."""
    address = args[0] if args else kwargs.get("address")
    if address == "local" or any(kwargs.get(name) is not None for name in _NEW_RUNTIME_OPTIONS):
        return  # A new runtime, whose workers import what the driver can.
    submitted = json.loads(os.environ.get(_JOB_VARIABLE) or "{}").get("runtime_env") or {}
    if "py_modules" in submitted:
        return  # Ray refuses a second list.
    environment = kwargs.get("runtime_env") or getattr(kwargs.get("job_config"), "runtime_env", {})
    if isinstance(environment, dict) and isinstance(environment.get("py_modules", []), list):
        package = PACKAGE_FOLDER.rstrip(os.sep)
        modules = [*environment.get("py_modules", []), package]
        kwargs["runtime_env"] = {**environment, "py_modules": modules}


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds `shoal.<module>` among Ray's modules."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "shoal" or name in _OURS_IN_UTIL:
            return None
        if rest == "exceptions":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            assert spec is not None and spec.origin is not None
            spec.loader = _ExceptionsLoader(name, spec.origin)
            return spec
        if rest.partition(".")[0] in _RAYS_MODULES:
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        ray()
        # The import system takes whatever it finds in sys.modules after this.
        name = module.__name__
        sys.modules[name] = importlib.import_module(f"ray{name.removeprefix('shoal')}")


class _ExceptionsLoader(importlib.machinery.SourceFileLoader):
    """Keeps the errors that Ray lacks, so that an `except` clause can still name them."""

    def exec_module(self, module: types.ModuleType) -> None:
        ray()
        super().exec_module(module)
        for name, value in vars(importlib.import_module("ray.exceptions")).items():
            if isinstance(value, type) and issubclass(value, BaseException):
                setattr(module, name, value)
