"""Makes `import ray` and every `import ray.x` follow `table`."""

import functools
import sys
import types
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, ModuleSpec, SourceFileLoader
from typing import Any

import shoal
from shoal._support.missing_parts import LIBRARIES, missing_module
from shoal._support.spelling import suggestion
from shoal._support.version import RAY_VERSION
from shoal.compat.seam import modin_import, modules, package, table
from shoal.compat.seam.subjects import top_level


class _Finder:
    """Answers for every module under `ray`, and loads those that Shoal replaces.

    It has no base class, since `importlib.abc` is slow to load.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("ray."):
            return None
        if modules.is_replaced(name) or (name == "ray.data" and modin_import.is_under_way()):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        entry = modules.deciding_entry(name)
        if entry is None:
            return missing_module(name, "`ray` is Shoal here, and Shoal does not have this part.")
        if entry in table.REFUSED:
            return missing_module(name, f"Shoal leaves it out, since {table.REFUSED[entry]}.")
        found = package.supported()
        if found is None:
            return missing_module(name, package.how_to_install(name))
        spec = package.find_spec(found, name)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PackageLoader(name, spec.loader.path)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's empty module will do, as `exec_module` replaces it."""

    def exec_module(self, module: types.ModuleType) -> None:
        name = module.__name__
        real = modin_import.StandIn(name) if name == "ray.data" else modules.replacement(name)
        # The import system takes whatever it finds in sys.modules after this. Another thread that
        # has been waiting for this import still gets the empty module.
        sys.modules[name] = real
        vars(module)["__getattr__"] = functools.partial(getattr, real)


class _PackageLoader(SourceFileLoader):
    """Runs a file of Ray's. Unlike a finder it holds no global lock, so it may import others."""

    def exec_module(self, module: types.ModuleType) -> None:
        package.prepare(for_module=self.name)
        super().exec_module(module)
        if self.name in table.GUARDED:
            from shoal.compat.seam import guards  # Slow to import.

            getattr(guards, table.GUARDED[self.name])(module)


def become_ray(namespace: dict[str, Any]) -> None:
    """Fills in the globals of the `ray` package in `site/`, and installs the finder."""

    def __getattr__(name: str) -> Any:
        namespace[name] = _attribute_of_ray(name)
        return namespace[name]

    if shoal.ENGINE == "ray":
        from shoal.compat import on_ray  # Only this engine needs it.

        del sys.modules["ray"]
        on_ray.ray()  # The import system takes whatever it finds in sys.modules after this.
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(sys.meta_path.index(BuiltinImporter), _Finder())
    namespace.update(
        __getattr__=__getattr__,
        __dir__=lambda: shoal.__all__,
        __all__=shoal.__all__,
        __version__=RAY_VERSION,
    )


def _attribute_of_ray(name: str) -> Any:
    full_name = f"ray.{name}"
    # As in Ray, these must be imported first. Pickle asks every module for a function's name, and
    # one called `train` must not load a library.
    if name in LIBRARIES and name != "data" and package.supported():
        raise AttributeError(f"module 'ray' has no attribute {name!r} until `import {full_name}`.")
    if (child := modules.child_module(full_name)) is not None:
        return child
    if name in shoal.__all__:
        return getattr(shoal, name)
    if name in top_level.__all__:
        return getattr(top_level, name)
    if full_name in table.FROM_PACKAGE:
        hint = f" {package.how_to_install(full_name)}"
    else:
        hint = "" if name.startswith("_") else suggestion(name, shoal.__all__)
    raise AttributeError(f"module 'ray' has no attribute {name!r}: `ray` is Shoal here.{hint}")
