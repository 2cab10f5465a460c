"""Finds what a worker has changed since its fork that the import of a package could have seen."""

import contextlib
import functools
import operator
import os
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any

from shoal._runtime.linux.libc import c_variables
from shoal._runtime.worker.preloading.package import PreloadedPackage
from shoal._support.heavy_packages import THREAD_VARIABLES, top_level
from shoal._support.module_graph import (
    is_python_or_shoal,
    is_users_file,
    module_defining,
    module_globals,
)

_ABSENT = object()
_IMMUTABLE_TYPE = 1 << 8  # Of `type.__flags__`.

# Programs change these as a matter of course. The import's output and warnings are replayed.
_ROUTINELY_CHANGED = {
    "sys": {"stdin", "stdout", "stderr", "path", "meta_path", "argv", "excepthook"}
    | {"unraisablehook", "last_type", "last_value", "last_traceback", "last_exc"},
    "warnings": {"filters", "showwarning", "_showwarnmsg_impl"},
}


class ImportConditions:
    """The state of a fork server after its imports. It is made while `sys.modules` has them."""

    def __init__(self, packages: list[PreloadedPackage], variables: dict[str, str]) -> None:
        self._variables = variables
        self._c_variables = c_variables()
        self._folder = os.getcwd()
        self._path = list(sys.path)
        self._import_hooks = [*sys.meta_path, *sys.path_hooks]
        self._modules = dict(sys.modules)
        self._pythons_modules = [
            name for name in sys.modules if top_level(name) in sys.stdlib_module_names
        ]
        used = [name for package in packages for name in _used_of_others(package)]
        self._attributes: dict[str, dict[str, object]] = {}  # By module.
        self._classes: dict[str, list[tuple[type, dict[str, object]]]] = {}  # Likewise.
        for name in sys.modules.keys() & {*self._pythons_modules, *used}:
            attributes = dict(module_globals(sys.modules[name]))
            if attributes.get("__spec__") is None:  # Such as the one in which Cython keeps types.
                continue
            self._attributes[name] = attributes
            classes: list[Any] = [each for each in attributes.values() if _is_open_class(each)]
            self._classes[name] = [(cls, dict(vars(cls))) for cls in classes]

    def changed_variables(self) -> set[str]:
        changed = {variable for variable, _ in os.environ.items() ^ self._variables.items()}
        in_c = (entry.partition(b"=")[0] for entry in c_variables() ^ self._c_variables)
        return changed.union(set(map(os.fsdecode, in_c)).difference(THREAD_VARIABLES))

    def changes_seen_by(self, packages: list[PreloadedPackage]) -> Iterator[str]:
        """For packages that are still hidden. Each completes a sentence about the worker."""
        for variable in sorted(self.changed_variables().difference(THREAD_VARIABLES)):
            if any(package.depends_on(variable) for package in packages):
                yield f"changed the variable {variable}"
        if any(each.inputs.has_read_folder for each in packages) and os.getcwd() != self._folder:
            yield "changed its working folder"
        for hook in *sys.meta_path, *sys.path_hooks:
            if hook not in self._import_hooks and _is_users(hook):
                yield "installed an import hook"
        for name in self._replaced_modules(packages):
            yield f"blocked, added or replaced the module {name}"
        for name in self._patched_attributes(packages):
            yield f"patched {name}"

    def _replaced_modules(self, packages: list[PreloadedPackage]) -> Iterator[str]:
        """Through `sys.modules` or `sys.path`."""
        names: set[str] = set()
        for package in packages:
            names.update(
                package.modules, package.uses, package.used_modules, package.inputs.modules
            )
        is_path_changed = sys.path != self._path
        for name in names.difference(["__main__", ""]):
            module = sys.modules.get(name, _ABSENT)
            if module is _ABSENT:
                if is_path_changed and _origin(name, sys.path) != _origin(name, self._path):
                    yield name
            elif name in self._modules:
                if module is not self._modules[name]:
                    yield name
            elif "." not in name and not is_python_or_shoal(name):  # The import only looked for it.
                origin = None if module is None else module_globals(module).get("__file__", "")
                if origin != _origin(name, self._path):
                    yield name

    def _patched_attributes(self, packages: list[PreloadedPackage]) -> Iterator[str]:
        used = {name for package in packages for name in _used_of_others(package)}
        for name in *self._pythons_modules, *used:
            if name not in sys.modules or name not in self._attributes:
                continue
            module = self._modules[name]
            for attribute, old, new in _differences(self._attributes[name], module_globals(module)):
                # Installed packages patch much that no import of these has any use for.
                if _is_patch(module, attribute, old, new):
                    if _is_users(new) or _is_mentioned(attribute, packages):
                        yield f"{name}.{attribute}"
            for cls, before in self._classes[name]:
                for attribute, _, new in _differences(before, vars(cls)):
                    if _is_users(new) and _is_mentioned(attribute, packages):
                        yield f"{name}.{cls.__name__}.{attribute}"


def _is_open_class(value: Any) -> bool:
    return issubclass(type(value), type) and not value.__flags__ & _IMMUTABLE_TYPE


def _differences(
    before: Mapping[str, object], now: Mapping[str, object]
) -> list[tuple[str, object, object]]:
    """Each attribute that differs, with its old and its new value."""
    if len(now) == len(before) and all(map(operator.is_, [*now.values()], before.values())):
        return []
    pairs = ((name, before.get(name, _ABSENT), now.get(name, _ABSENT)) for name in {*before, *now})
    return [(name, old, new) for name, old, new in pairs if old is not new]


def _used_of_others(package: PreloadedPackage) -> list[str]:
    used = (package.used_modules | package.uses).difference(package.modules)
    return [name for name in used if not is_python_or_shoal(top_level(name))]


def _is_patch(module: ModuleType, attribute: str, old: object, new: object) -> bool:
    """Not if the module may have made the change itself, or if Ray's libraries have."""
    namespace = module_globals(module)
    name = str(namespace.get("__name__"))
    if attribute in _ROUTINELY_CHANGED.get(name, ()):
        return False
    if attribute.startswith("_") and not callable(old):
        return False
    if new is sys.modules.get(f"{name}.{attribute}", _ABSENT) is not _ABSENT:
        return False
    source = top_level(_module_with_code_of(new))
    if source in ("shoal", "ray"):
        return False
    if source == top_level(name) and getattr(new, "__name__", attribute) == attribute:
        return False  # Another of the package's modules has put it there.
    if old is _ABSENT and callable(make_lazily := namespace.get("__getattr__")):
        with contextlib.suppress(Exception):
            if make_lazily(attribute) is new:
                return False
    return attribute not in _assigned_by_own_functions(str(namespace.get("__file__")))


def _is_users(value: object) -> bool:
    """Whether the user's code has defined it, or has made it as a mock."""
    module = _module_with_code_of(value)
    path = module_globals(sys.modules.get(module)).get("__file__")
    return module in ("__main__", "unittest.mock") or (type(path) is str and is_users_file(path))


def _module_with_code_of(value: object) -> str:
    """A wrapper may have taken on the `__module__` of the function that it wraps."""
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__"))
    return module_defining(value)


def _is_mentioned(attribute: str, packages: list[PreloadedPackage]) -> bool:
    word = re.compile(rf"\b{re.escape(attribute)}\b")
    modules = (module for package in packages for module in package.modules.values())
    sources = (_source(str(module_globals(module).get("__file__"))) for module in modules)
    return any(attribute in source and word.search(source) for source in sources)


@functools.cache
def _assigned_by_own_functions(path: str) -> set[str]:
    statements = re.findall(r"^\s+global ([\w, ]+)", _source(path), re.MULTILINE)
    return set(" ".join(statements).replace(",", " ").split())


def _source(path: str) -> str:
    """Empty for a module that has none."""
    if path.endswith(".py"):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            return file.read()
    return ""


def _origin(name: str, path: list[str]) -> str | None:
    """The file of a top-level module, if the path has one."""
    spec = None if "." in name else PathFinder.find_spec(name, path)
    return spec.origin if spec else None
