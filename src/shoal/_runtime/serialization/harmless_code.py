"""Decides whether the user's code is known to change nothing that a heavy import could see.

Only such code is given a warm worker. This cannot follow every call, so the worker checks as well
(`_runtime/worker/preloading/changes.py`).
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType, FunctionType

from shoal._runtime.serialization.code_effects import Effects, effects_within, imported_names
from shoal._support.heavy_packages import (
    HARMLESS_PACKAGES,
    THREAD_VARIABLES,
    package_of,
    top_level,
    variable_prefixes,
)
from shoal._support.module_graph import (
    is_python_or_shoal,
    is_users_file,
    module_globals,
    modules_used_by,
)

_MOST_MODULES_READ = 200


class CodeSurvey:
    """Gathers the code that a worker is to run. `packages` are those that may be preloaded."""

    def __init__(self, packages: frozenset[str]) -> None:
        self._packages = packages
        self._calls: list[Effects] = []  # Of the functions that the worker is given.
        self._modules: list[str] = []
        self._variables_set_already: set[str] = set()
        self._loads_code_during_a_call = False

    def add_code(self, code: CodeType, namespace: dict[str, object]) -> None:
        used = {name: namespace[name] for name in _names_within(code) if name in namespace}
        package = str(namespace.get("__package__") or "")
        self._add_calls(effects_within(code, imported_names(used), package))

    def add_function(self, function: FunctionType) -> None:
        namespace = dict(function.__globals__)
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                namespace[name] = cell.cell_contents
        self.add_code(function.__code__, namespace)

    def add_definition(self, value: object) -> None:
        """A function, or the methods of a class. Only the user's own are read."""
        bases = value.__mro__ if issubclass(type(value), type) else ()  # type: ignore[attr-defined]
        for each in value, *(member for base in bases for member in vars(base).values()):
            if type(each) is FunctionType and is_users_file(each.__code__.co_filename):
                self.add_function(each)

    def add_modules(self, modules: Iterable[str]) -> None:
        self._modules += modules

    def add_script(self) -> None:
        """For a library's worker, which may be sent any function of the script or its modules."""
        self._loads_code_during_a_call = True
        self._variables_set_already.update(os.environ)  # The script has set those for itself.
        first = len(self._calls)
        modules = sorted(modules_used_by(sys.modules.get("__main__")))
        if path := _users_source("__main__"):
            script = _effects_of_file(path, "__main__")
            self._add_calls(script[1:])
            modules += [module for effects in script[:1] for module in effects.imports]
        else:  # As in a notebook.
            for value in list(module_globals(sys.modules.get("__main__")).values()):
                self.add_definition(value)
        self._modules += [name for effects in self._calls[first:] for name in effects.uses]
        self._modules += filter(_users_source, modules)

    def is_harmless(self) -> bool:
        top_levels, functions, unknown_packages = self._read_modules()
        everything = [*self._calls, *top_levels, *functions]
        if len(top_levels) > _MOST_MODULES_READ or any(map(_changes_others, everything)):
            return False
        if any(each.changes_path for each in (*self._calls, *functions)):
            return False
        if any(map(self._may_change_before_import, (*self._calls, *top_levels))):
            return False
        variables = {variable for each in everything for variable in each.variables}
        variables -= self._variables_set_already
        prefixes = tuple(prefix for each in self._packages for prefix in variable_prefixes(each))
        if any(each.startswith(prefixes) for each in variables.difference(THREAD_VARIABLES)):
            return False
        # A worker that finds a change while it is still loading its work is replaced at no cost.
        needs_check = unknown_packages or any(each.changes_path for each in top_levels)
        if any(each.imports_by_name or self._has_heavy(each.imports) for each in self._calls):
            return not (variables or needs_check)
        return not (needs_check and self._loads_code_during_a_call)

    def _may_change_before_import(self, effects: Effects) -> bool:
        before_heavy = [
            call
            for module, calls in effects.calls_before.items()
            if self._has_heavy([module])
            for call in calls
        ]
        is_unchecked = self._has_heavy(effects.submodules_after_changes)
        return is_unchecked or not self._are_harmless_calls(before_heavy)

    def _are_harmless_calls(self, calls: list[str]) -> bool:
        """Whether all are of the user's own code, which in turn calls nothing else of concern."""
        found = list(dict.fromkeys(calls))
        for full_name in found:
            further = self._calls_made_by(full_name)
            if further is None:
                return False
            found += set(further).difference(found)
        return True

    def _calls_made_by(self, full_name: str) -> list[str] | None:
        """None unless it is the user's. An object may do whatever its module does."""
        module, name = full_name, ""
        while module != "__main__" and not _users_source(module):
            module, _, name = module.rpartition(".")
            if not module:
                return None
        if module == "__main__":
            in_module = self._calls
        else:
            in_module = _effects_of_file(_users_source(module), module)
            source = in_module[0].imported.get(name) if in_module else None
            if source not in (None, f"{module}.{name}"):  # The module has only imported it.
                return [str(source)]
        definitions = [each for each in in_module if name in each.name.split(".")]
        return [call for each in definitions or in_module for call in each.calls]

    def _add_calls(self, calls: Iterable[Effects]) -> None:
        for effects in calls:
            self._calls.append(effects)
            self._modules += effects.imports

    def _read_modules(self) -> tuple[list[Effects], list[Effects], set[str]]:
        """The top levels and the functions of the user's modules, and the unknown packages."""
        top_levels: list[Effects] = []
        functions: list[Effects] = []
        unknown_packages = set()
        seen = {"__main__", ""}
        found = list(self._modules)
        for name in found:
            if name in seen or self._is_known(name) or len(top_levels) > _MOST_MODULES_READ:
                continue
            seen.add(name)
            found.append(name.rpartition(".")[0])
            if path := _users_source(name):
                effects = _effects_of_file(path, name)
                top_levels += effects[:1]
                functions += effects[1:]
                if any(map(_changes_others, effects)):
                    break  # That settles it, and reading takes 20 ms for a thousand lines.
                found += [module for each in effects for module in each.imports]
            elif "." not in name and _file_of(name):
                unknown_packages.add(name)
        return top_levels, functions, unknown_packages

    def _is_known(self, module: str) -> bool:
        package = top_level(module)
        is_listed = package in HARMLESS_PACKAGES or package in self._packages
        return is_listed or is_python_or_shoal(package)

    def _has_heavy(self, modules: list[str]) -> bool:
        return any(package_of(module) in self._packages for module in modules)


def _changes_others(effects: Effects) -> bool:
    """Attributes of the user's own modules and classes are nothing to a package."""
    patched = set(map(top_level, effects.patched)).difference(["__main__"])
    return effects.changes_process or not all(map(_users_source, patched))


def _names_within(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for nested in code.co_consts:
        if type(nested) is CodeType:
            yield from _names_within(nested)


def _users_source(module: str) -> str:
    """Empty if it is not a Python file of the user's."""
    path = _file_of(module)
    return path if path.endswith(".py") and is_users_file(path) else ""


def _file_of(module: str) -> str:
    """Found without an import. Empty if there is none."""
    if module in sys.modules:
        return str(module_globals(sys.modules[module]).get("__file__") or "")
    parent, _, name = module.rpartition(".")
    if parent and not _file_of(parent).endswith("__init__.py"):
        return ""
    spec = PathFinder.find_spec(name, [os.path.dirname(_file_of(parent))] if parent else None)
    return spec.origin or "" if spec else ""


@functools.cache
def _effects_of_file(path: str, module: str) -> list[Effects]:
    """Its top level comes first. Empty if no worker could import it either."""
    package = module if path.endswith("__init__.py") else module.rpartition(".")[0]
    loader = SourceFileLoader(module, path)
    try:
        # A script is compiled anew, so that no bytecode file appears beside it.
        is_script = module == "__main__"
        code = (
            compile(loader.get_data(path), path, "exec") if is_script else loader.get_code(module)
        )
    except (OSError, SyntaxError, ImportError):
        return []
    if code is None:
        return []
    defined = (each.co_name for each in code.co_consts if type(each) is CodeType)
    return list(effects_within(code, {name: f"{module}.{name}" for name in defined}, package))
