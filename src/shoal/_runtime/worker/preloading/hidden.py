"""Keeps preloaded packages out of `sys.modules` until the worker's own code imports them.

So a worker looks as if it had imported nothing, and at each import there is a chance to see whether
the preloaded package is still what a real import would give.
"""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from shoal._runtime.worker.thread_pools import resize_thread_pools
from shoal._support.heavy_packages import THREAD_VARIABLES, top_level, variable_prefixes
from shoal._support.module_graph import module_globals, modules_used_by


class PreloadedPackage:
    """A top-level package or module, with all that has been imported under it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self.spec = spec
        self.modules: dict[str, ModuleType] = {}
        self.uses: set[str] = set()  # Top-level names.
        self.variables_read: set[str] = set()  # By its Python code.

    def add(self, name: str, module: ModuleType) -> None:
        self.modules[name] = module
        self.uses.update(map(top_level, modules_used_by(module)))

    def depends_on(self, variable: str) -> bool:
        prefixes = variable_prefixes(self.spec.name)
        return variable in self.variables_read or variable.startswith(prefixes)


class HiddenPackages:
    """An import finder for packages that it has taken out of `sys.modules`.

    `variables` are those under which they were imported, and `output` is what that printed.
    `on_stale` is given a package that is being imported, and the variables that came too late.
    """

    def __init__(
        self,
        packages: dict[str, PreloadedPackage],
        variables: dict[str, str],
        output: str,
        on_stale: Callable[[str, list[str]], None],
    ) -> None:
        self._hidden = dict(packages)
        self._variables = variables
        self._output = output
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

    def reveal(self, name: str) -> None:
        """Puts a package in `sys.modules`, with all that its import would have brought."""
        revealed = []
        names = [name]
        while names:
            package = self._hidden.get(names.pop())
            if package is not None and package.spec.name not in sys.modules:
                sys.modules.update(package.modules)
                revealed.append(package)
                names += package.uses
        for package in revealed:
            self._hidden.pop(package.spec.name, None)
        output, self._output = self._output, ""
        if output:
            sys.stderr.write(output)
        self._check_variables(name, revealed)

    def _check_variables(self, name: str, revealed: list[PreloadedPackage]) -> None:
        changed = {variable for variable, _ in os.environ.items() ^ self._variables.items()}
        if changed.intersection(THREAD_VARIABLES):
            resize_thread_pools()
        late = [
            variable
            for variable in sorted(changed.difference(THREAD_VARIABLES))
            if any(package.depends_on(variable) for package in revealed)
        ]
        if late:
            self._on_stale(name, late)


class _RevealingLoader:
    """Loads a package by revealing it. For all else it stands in for the package's own loader."""

    def __init__(self, hidden: HiddenPackages, package: PreloadedPackage) -> None:
        self._hidden = hidden
        self._package = package

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._hidden.reveal(spec.name)
        return self._package.modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        module_globals(module)["__spec__"] = self._package.spec

    def __getattr__(self, name: str) -> Any:
        return getattr(self._package.spec.loader, name)
