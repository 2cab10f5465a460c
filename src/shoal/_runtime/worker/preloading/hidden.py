"""Keeps preloaded packages out of `sys.modules` until the worker's own code imports them.

So a worker looks as if it had imported nothing, and at each import there is a chance to see whether
the preloaded package is still what a real import would give.
"""

import copy
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from shoal._runtime.worker.preloading.warning_filters import WarningFilters
from shoal._runtime.worker.thread_pools import resize_thread_pools
from shoal._support.heavy_packages import THREAD_VARIABLES, top_level
from shoal._support.module_graph import module_globals, modules_used_by


class PreloadedPackage:
    """A top-level package or module, with all that has been imported under it."""

    def __init__(self, spec: ModuleSpec, variable_prefixes: tuple[str, ...]) -> None:
        self.spec = spec
        self.modules: dict[str, ModuleType] = {}
        self.uses: set[str] = set()  # Top-level names.
        self.variables_read: set[str] = set()  # By its Python code.
        self.variable_prefixes = variable_prefixes  # Of those that its compiled code may read.

    def add(self, name: str, module: ModuleType) -> None:
        self.modules[name] = module
        self.uses.update(map(top_level, modules_used_by(module)))

    def depends_on(self, variable: str) -> bool:
        return variable in self.variables_read or variable.startswith(self.variable_prefixes)


class LateChanges(NamedTuple):
    """What a worker changed before it imported a package, which the preloaded one never saw."""

    variables: list[str]
    modules: list[str]  # Blocked or replaced, through `sys.modules` or `sys.path`.


class HiddenPackages:
    """An import finder for packages that it has taken out of `sys.modules`.

    `variables` are those under which they were imported, and `output` is what that printed.
    `on_stale` is given a package that is being imported, and why a real import might differ.
    """

    def __init__(
        self,
        packages: dict[str, PreloadedPackage],
        variables: dict[str, str],
        output: str,
        filters: WarningFilters,
        on_stale: Callable[[str, LateChanges], None],
    ) -> None:
        self._hidden = dict(packages)
        self._variables = variables
        self._output = output
        self._filters = filters
        self._on_stale = on_stale

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """This may be a mere question, so the package is revealed only when the spec is loaded."""
        package = self._hidden.get(name)
        if package is None:
            return None
        on_path = PathFinder.find_spec(name)
        if on_path is not None and on_path.origin != package.spec.origin:
            return None  # The worker has changed `sys.path`, and means another module.
        spec = copy.copy(package.spec)
        spec.loader = _RevealingLoader(self, package)  # type: ignore[assignment]
        return spec

    def reveal_submodules(self, package: PreloadedPackage) -> None:
        """They come first, or a thread that sees the package would import one of them anew."""
        self._hidden.pop(package.spec.name, None)
        sys.modules.update({name: each for name, each in package.modules.items() if "." in name})

    def finish_import(self, package: PreloadedPackage) -> None:
        """Does what the real import would have done besides."""
        output, self._output = self._output, ""
        if output:
            sys.stderr.write(output)
        for name in sorted(package.uses.intersection(self._hidden)):
            if name not in sys.modules:  # None is there if the worker has blocked it.
                importlib.import_module(name)
        self._filters.add_those_of(package.spec.name)
        replaced = sorted(package.uses.intersection(self._hidden))
        late = LateChanges(self._check_variables(package), replaced)
        if late.variables or late.modules:
            self._on_stale(package.spec.name, late)

    def _check_variables(self, package: PreloadedPackage) -> list[str]:
        """Follows a changed thread count, and returns the changed variables that it cannot."""
        if not package.variables_read and not package.variable_prefixes:
            return []
        changed = {variable for variable, _ in os.environ.items() ^ self._variables.items()}
        if package.variable_prefixes and changed.intersection(THREAD_VARIABLES):
            resize_thread_pools()
        return sorted(filter(package.depends_on, changed.difference(THREAD_VARIABLES)))


class _RevealingLoader:
    """Loads a package by revealing it. For all else it stands in for the package's own loader."""

    def __init__(self, hidden: HiddenPackages, package: PreloadedPackage) -> None:
        self._hidden = hidden
        self._package = package

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._hidden.reveal_submodules(self._package)
        return self._package.modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        module_globals(module)["__spec__"] = self._package.spec
        self._hidden.finish_import(self._package)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._package.spec.loader, name)
