"""Imports packages in a fork server as a worker would, and hands them over to each worker."""

import contextlib
import gc
import importlib
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

from shoal._core.protocol.messages import StopPreloading
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.linux.files import open_files
from shoal._runtime.linux.portable import memfd_create
from shoal._runtime.worker.devices import VisibleDevices
from shoal._runtime.worker.preloading.hidden import HiddenPackages, LateChanges, PreloadedPackage
from shoal._runtime.worker.preloading.safety import UsersModuleGuard, check_can_fork
from shoal._runtime.worker.preloading.warning_filters import WarningFilters
from shoal._support.heavy_packages import (
    HEAVY_PACKAGES,
    PRELOAD_VARIABLE,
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
from shoal.exceptions import RayError


class Preloaded:
    """What a fork server has imported. It must have entered its workers' environment."""

    def __init__(self, devices: VisibleDevices, threads: int) -> None:
        self.devices = devices
        self._threads = threads
        self._packages: dict[str, PreloadedPackage] = {}
        self._named: set[str] = set()  # Packages that the user has vouched for.
        self._variables: dict[str, str] = {}
        self._output = ""
        self._filters = WarningFilters()
        self._unseeded: list[random.Random] = []

    def has(self, module: str) -> bool:
        package = self._packages.get(top_level(module))
        return module in (package.modules if package else sys.modules)

    def add(self, modules: list[str]) -> None:
        """Imports the modules. If this raises, the process must not be used."""
        self._named.update(set(map(package_of, modules)).difference(HEAVY_PACKAGES))
        for package in self._packages.values():
            sys.modules.update(package.modules)
        known = set(sys.modules)
        files = open_files()
        reads: list[tuple[str, str]] = []
        gc.disable()  # Imports make little garbage.
        with (
            self._with_thread_count(),
            self._keeping_output(),
            self._noting_unseeded_generators(),
            self._filters.noting(),
            _noting_variables(reads),
            _with_finder(UsersModuleGuard(self._named)),
        ):
            for module in modules:
                _import_if_module(module)
        check_can_fork(files, {variable for _, variable in reads})
        self._hide([name for name in sys.modules if name not in known])
        for reader, variable in reads:
            if reader in self._packages:
                self._packages[reader].variables_read.add(variable)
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

    def hand_over(self, shell: OwnerShell) -> None:
        """In a new worker: gives it random numbers of its own, and lets it import the packages."""
        for generator in self._unseeded:
            generator.seed()
        if self.has("numpy.random"):
            self._module("numpy.random").seed()
        if self.has("torch"):
            self._module("torch").default_generator.seed()
        if "tempfile" in sys.modules:  # An import has made it choose, and TMPDIR may yet change.
            vars(sys.modules["tempfile"])["tempdir"] = None
        self._filters.hold_back(self._packages)
        on_stale = partial(_report_late_changes, shell)
        hidden = HiddenPackages(
            self._packages, self._variables, self._output, self._filters, on_stale
        )
        sys.meta_path.insert(0, hidden)

    def _is_heavy(self, package: str) -> bool:
        return package in self._named or package in HEAVY_PACKAGES

    def _module(self, name: str) -> Any:
        package = self._packages.get(top_level(name))
        return package.modules[name] if package else sys.modules[name]

    def _hide(self, new_modules: list[str]) -> None:
        for name in new_modules:
            spec = module_globals(sys.modules[name]).get("__spec__")
            if not isinstance(spec, ModuleSpec) or is_python_or_shoal(name):
                continue
            if spec.name == name == top_level(name):
                prefixes = variable_prefixes(name) if self._is_heavy(name) else ()
                self._packages[name] = PreloadedPackage(spec, prefixes)
        for name in new_modules:
            if package := self._packages.get(top_level(name)):
                package.add(name, sys.modules[name])
        for package in self._packages.values():
            for name in package.modules:
                sys.modules.pop(name, None)

    @contextlib.contextmanager
    def _with_thread_count(self) -> Iterator[None]:
        """A worker sets the variable when it gets its lease, unless the user has."""
        is_users = "OMP_NUM_THREADS" in os.environ
        os.environ.setdefault("OMP_NUM_THREADS", str(self._threads))
        yield
        self._variables = dict(os.environ)
        if not is_users:
            del os.environ["OMP_NUM_THREADS"]

    @contextlib.contextmanager
    def _keeping_output(self) -> Iterator[None]:
        """Such as a package's warnings, which belong in each worker's output."""
        saved = {fd: os.dup(fd) for fd in (1, 2)}
        with open(memfd_create("shoal-import-output"), "rb") as file:
            for fd in saved:
                os.dup2(file.fileno(), fd)
            yield
            sys.stdout.flush()
            sys.stderr.flush()
            file.seek(0)
            self._output += file.read().decode(errors="replace")
        for fd, original in saved.items():
            os.dup2(original, fd)
            os.close(original)

    @contextlib.contextmanager
    def _noting_unseeded_generators(self) -> Iterator[None]:
        """Python seeds its own generator anew after a fork, but not those that packages make."""
        seed = random.Random.seed

        def noting_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._unseeded = [other for other in self._unseeded if other is not generator]
            if a is None:
                self._unseeded.append(generator)
            seed(generator, a, version)

        with _replacing(random.Random, "seed", noting_seed):
            yield


def _skip_torchs_finalizers() -> None:
    """At exit they only unregister operators, which takes a worker longer than its start does."""
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        if (call := finalizer.peek()) and module_defining(call[1]) == "torch.library":
            finalizer.atexit = False


def _report_late_changes(shell: OwnerShell, package: str, late: LateChanges) -> None:
    remedy = f"set {PRELOAD_VARIABLE}=0"
    if late.modules:
        change = f"blocked or replaced {', '.join(late.modules)}"
    else:
        change = f"set {', '.join(late.variables)}"
        remedy = f"give the variable in the env_vars of a runtime_env, or {remedy}"
    print(
        f"This worker has {change} before importing {package}, but Shoal had imported that in "
        "advance, so the change may have no effect here. The job's further workers on this node "
        f"will import it themselves. To be sure from the start, {remedy}.",
        file=sys.stderr,
    )
    with contextlib.suppress(RayError):  # As in a forked child of the worker.
        shell.tell(shell.agent, StopPreloading(shell.job.driver))


def _import_if_module(name: str) -> None:
    """The name may come from `from package import name`, and be that of a function."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if name == package_of(name) or not f"{name}.".startswith(f"{error.name}."):
            raise


def _noting_variables(reads: list[tuple[str, str]]) -> contextlib.AbstractContextManager[None]:
    """Lists each variable that is read, after the top-level package whose import reads it."""
    read = os._Environ.__getitem__

    def noting_read(environ: Any, variable: str | bytes) -> Any:
        frame: FrameType | None = sys._getframe(1)
        if frame and frame.f_code.co_name not in ("__iter__", "copy"):  # These go through all.
            while frame and frame.f_code.co_name != "<module>":
                frame = frame.f_back
            reader = frame.f_globals.get("__name__", "") if frame else ""
            reads.append((top_level(reader), os.fsdecode(variable)))
        return read(environ, variable)  # type: ignore[type-var]

    return _replacing(os._Environ, "__getitem__", noting_read)


@contextlib.contextmanager
def _replacing(cls: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    original = vars(cls)[name]
    setattr(cls, name, method)
    yield
    setattr(cls, name, original)


@contextlib.contextmanager
def _with_finder(finder: UsersModuleGuard) -> Iterator[None]:
    sys.meta_path.insert(0, finder)
    yield
    sys.meta_path.remove(finder)
