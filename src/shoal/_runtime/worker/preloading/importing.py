"""Imports packages in a fork server as a worker would, and hands them over to each worker."""

import contextlib
import gc
import importlib
import logging
import os
import sys
import weakref
from collections.abc import Iterator
from importlib.machinery import ModuleSpec

from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.linux.files import open_files
from shoal._runtime.worker.devices import VisibleDevices
from shoal._runtime.worker.preloading.changes import ImportConditions
from shoal._runtime.worker.preloading.hidden import HiddenPackages
from shoal._runtime.worker.preloading.import_output import ImportOutput
from shoal._runtime.worker.preloading.noting import InputRecorder
from shoal._runtime.worker.preloading.package import PreloadedPackage
from shoal._runtime.worker.preloading.randomness import UnseededGenerators, refusing_seeds
from shoal._runtime.worker.preloading.safety import NotPreloadable, UsersModuleGuard, check_can_fork
from shoal._runtime.worker.preloading.stale import StaleImports
from shoal._runtime.worker.preloading.warning_filters import WarningFilters
from shoal._runtime.worker.runner import MainRunner
from shoal._support.heavy_packages import (
    HEAVY_PACKAGES,
    package_of,
    top_level,
    variable_prefixes,
)
from shoal._support.module_graph import (
    is_python_or_shoal,
    is_users_file,
    module_defining,
    module_globals,
)


class Preloaded:
    """What a fork server has imported. It must have entered its workers' environment."""

    def __init__(self, devices: VisibleDevices, threads: int) -> None:
        self.devices = devices
        self._threads = threads
        self._packages: dict[str, PreloadedPackage] = {}
        self._named: set[str] = set()  # Packages that the user has vouched for.
        self._variables: dict[str, str] = {}
        self._conditions: ImportConditions  # Set by each `add`.
        self._hidden: HiddenPackages  # Set by `hand_over`.
        self._inputs = InputRecorder()
        self._output = ImportOutput()
        self._filters = WarningFilters()
        self._generators = UnseededGenerators()

    def has(self, module: str) -> bool:
        package = self._packages.get(top_level(module))
        return module in (package.modules if package else sys.modules)

    def add(self, modules: list[str]) -> None:
        """Imports the modules. If this raises, the process must not be used."""
        named = set(map(package_of, modules)).difference(HEAVY_PACKAGES)
        self._named |= named
        for package in self._packages.values():
            sys.modules.update(package.modules)
        known = set(sys.modules)
        files = open_files()
        root_handlers = list(logging.root.handlers)
        gc.disable()  # Imports make little garbage.
        with (
            self._with_thread_count(),
            self._output.keeping(),
            self._generators.noting(),
            refusing_seeds() if named else contextlib.nullcontext(),
            self._filters.noting(),
            self._inputs.noting_variables(),
            # Ray's libraries change the folder, and the usual packages work the same in any.
            self._inputs.noting_folder() if named else contextlib.nullcontext(),
            _with_finders(self._inputs, UsersModuleGuard(self._named)),
        ):
            for module in modules:
                _import_if_module(module)
        inputs = self._inputs.by_package.values()
        check_can_fork(files, {variable for each in inputs for variable in each.variables})
        if logging.root.handlers != root_handlers:  # A worker's `basicConfig` would do nothing.
            raise NotPreloadable("it sets up the root logger")
        self._sort_into_packages([name for name in sys.modules if name not in known])
        self._conditions = ImportConditions(list(self._packages.values()), self._variables)
        for package in self._packages.values():
            for name in package.modules:
                sys.modules.pop(name, None)
        _skip_torchs_finalizers()
        gc.freeze()
        gc.enable()

    def heavy_packages(self) -> list[str]:
        return [package for package in (*HEAVY_PACKAGES, *self._named) if self.has(package)]

    def modification_times(self) -> dict[str, int]:
        """Of the files and folders that change when one of the packages is replaced."""
        paths = {folder for folder in sys.path if not is_users_file(folder)}
        for name, package in self._packages.items():
            if self._is_heavy(name):
                paths.add(package.spec.origin or "")
        return {path: os.stat(path).st_mtime_ns for path in paths if os.path.exists(path)}

    def hand_over(self, shell: OwnerShell, runner: MainRunner) -> None:
        """In a new worker: gives it random numbers of its own, and lets it import the packages."""
        self._generators.seed_anew()
        if "tempfile" in sys.modules:  # An import has made it choose, and TMPDIR may yet change.
            vars(sys.modules["tempfile"])["tempdir"] = None
        self._filters.hold_back(self._packages)
        stale = StaleImports(shell, runner)
        self._hidden = HiddenPackages(
            self._packages, self._conditions, self._output, self._filters, stale
        )
        sys.meta_path.insert(0, self._hidden)

    def check_imports_of(self, function: object) -> None:
        self._hidden.check_imports_of(function)

    def _is_heavy(self, package: str) -> bool:
        return package in self._named or package in HEAVY_PACKAGES

    def _sort_into_packages(self, new_modules: list[str]) -> None:
        for name in new_modules:
            spec = module_globals(sys.modules[name]).get("__spec__")
            if not isinstance(spec, ModuleSpec) or is_python_or_shoal(name):
                continue
            if spec.name == name == top_level(name):
                prefixes = variable_prefixes(name) if self._is_heavy(name) else ()
                self._packages[name] = PreloadedPackage(
                    spec, self._inputs.by_package[name], prefixes
                )
        for name in new_modules:
            if package := self._packages.get(top_level(name)):
                package.add(name, sys.modules[name])
        for package in self._packages.values():
            package.uses |= package.inputs.modules.intersection(new_modules)

    @contextlib.contextmanager
    def _with_thread_count(self) -> Iterator[None]:
        """A worker sets the variable when it gets its lease, unless the user has."""
        is_users = "OMP_NUM_THREADS" in os.environ
        os.environ.setdefault("OMP_NUM_THREADS", str(self._threads))
        yield
        self._variables = dict(os.environ)
        if not is_users:
            del os.environ["OMP_NUM_THREADS"]


def _skip_torchs_finalizers() -> None:
    """At exit they only unregister operators, which takes a worker longer than its start does."""
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        if (call := finalizer.peek()) and module_defining(call[1]) == "torch.library":
            finalizer.atexit = False


def _import_if_module(name: str) -> None:
    """The name may come from `from package import name`, and be that of a function."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if name == package_of(name) or not f"{name}.".startswith(f"{error.name}."):
            raise


@contextlib.contextmanager
def _with_finders(*finders: InputRecorder | UsersModuleGuard) -> Iterator[None]:
    sys.meta_path[:0] = finders
    yield
    for finder in finders:
        sys.meta_path.remove(finder)
