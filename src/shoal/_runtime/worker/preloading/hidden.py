"""Keeps preloaded packages out of `sys.modules` until the worker's own code imports them.

So a worker looks as if it had imported nothing, and at each import there is a chance to see whether
the preloaded package is still what a real import would give.
"""

import copy
import importlib
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any

from shoal._runtime.worker.preloading.changes import ImportConditions
from shoal._runtime.worker.preloading.import_output import ImportOutput
from shoal._runtime.worker.preloading.package import PreloadedPackage
from shoal._runtime.worker.preloading.stale import StaleImports
from shoal._runtime.worker.preloading.warning_filters import WarningFilters
from shoal._runtime.worker.thread_pools import resize_thread_pools
from shoal._support.heavy_packages import THREAD_VARIABLES, top_level
from shoal._support.module_graph import is_python_or_shoal, module_globals


class HiddenPackages:
    """An import finder for packages that have been taken out of `sys.modules`."""

    def __init__(
        self,
        packages: dict[str, PreloadedPackage],
        conditions: ImportConditions,
        output: ImportOutput,
        filters: WarningFilters,
        stale: StaleImports,
    ) -> None:
        self._packages = packages
        self._hidden = dict(packages)
        self._checked: set[str] = set()  # Those that have been revealed, or are about to be.
        self._has_imported_others = False
        self._conditions = conditions
        self._output = output
        self._filters = filters
        self._stale = stale

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """This may be a mere question, so the package is revealed only when the spec is loaded."""
        package = self._hidden.get(name)
        if package is None:
            if top_level(name) not in self._packages and not is_python_or_shoal(top_level(name)):
                self._has_imported_others = True
            return None
        on_path = PathFinder.find_spec(name)
        if on_path is not None and on_path.origin != package.spec.origin:
            return None  # The worker has changed `sys.path`, and means another module.
        spec = copy.copy(package.spec)
        spec.loader = _RevealingLoader(self, package)  # type: ignore[assignment]
        return spec

    def begin_import(self, package: PreloadedPackage) -> None:
        """Submodules come first, or a thread that sees the package would import one anew."""
        if package.name not in self._checked:
            self._check(package)
        self._hidden.pop(package.name, None)
        sys.modules.update({name: each for name, each in package.modules.items() if "." in name})

    def finish_import(self, package: PreloadedPackage) -> None:
        """Does what the real import would have done besides."""
        for name in sorted(package.uses.intersection(self._hidden)):
            if name not in sys.modules:
                importlib.import_module(name)
        self._filters.add_those_of(package.name)
        self._output.replay(package.name)
        if package.variable_prefixes:
            if self._conditions.changed_variables().intersection(THREAD_VARIABLES):
                resize_thread_pools()

    def check_imports_of(self, function: object) -> None:
        """Finds what earlier tasks have changed while a task can still move at no cost."""
        if type(function) is FunctionType and not self._stale.is_at_start_of_work():
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            for name in set(map(top_level, code.co_names)).intersection(self._hidden):
                self._give_up_if_changed(self._with_unchecked(self._packages[name]))

    def _check(self, package: PreloadedPackage) -> None:
        """Returns only if it, and the hidden packages that it uses, are as an import would be."""
        packages = self._with_unchecked(package)
        names = [each.name for each in packages]
        # The search takes as long as the rest of a worker's start, and mostly nothing has run yet.
        if self._has_imported_others or not self._stale.is_at_start_of_work():
            self._give_up_if_changed(packages)
        try:
            self._output.replay_warnings(names)
        except Warning as warning:
            self._stale.give_up(package.name, f"made an error of {warning!r}")
        self._checked.update(names)

    def _give_up_if_changed(self, packages: list[PreloadedPackage]) -> None:
        for change in self._conditions.changes_seen_by(packages):
            self._stale.give_up(packages[0].name, change)

    def _with_unchecked(self, package: PreloadedPackage) -> list[PreloadedPackage]:
        """The package, and then the unchecked ones that it uses, directly or not."""
        packages = [package]
        for each in packages:
            names = each.uses.intersection(self._packages).difference(self._checked)
            packages += {self._packages[name] for name in names}.difference(packages)
        return packages


class _RevealingLoader:
    """Loads a package by revealing it. For all else it stands in for the package's own loader."""

    def __init__(self, hidden: HiddenPackages, package: PreloadedPackage) -> None:
        self._hidden = hidden
        self._package = package

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._hidden.begin_import(self._package)
        return self._package.modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        module_globals(module)["__spec__"] = self._package.spec
        self._hidden.finish_import(self._package)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._package.spec.loader, name)
