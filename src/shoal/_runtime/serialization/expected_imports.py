"""Works out which heavy packages a function or a class will import in a worker.

It also looks for code that sets environment variables which such a package reads when it is
imported. For that code the package must not have been imported beforehand.
"""

import dis
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from types import CodeType, FunctionType
from typing import NamedTuple

from shoal._core.protocol.messages import NO_IMPORTS, ExpectedImports
from shoal._support.heavy_packages import (
    IMPORTED_LATER,
    THREAD_VARIABLES,
    package_of,
    packages_to_preload,
    top_level,
    variable_prefixes,
)
from shoal._support.module_graph import (
    is_python_or_shoal,
    is_users_file,
    module_defining,
    module_globals,
    modules_used_by,
)

_MOST_MODULES_SEARCHED = 200
_IMPORT_HOOKS = frozenset({"meta_path", "path_hooks"})  # Of `sys`. A preloaded import skips them.
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_STORE_SUBSCR = dis.opmap["STORE_SUBSCR"]

_SETS_NAMED_VARIABLE = (
    r"""environ\[["'](\w+)["']\]\s*=[^=]|(?:environ\.setdefault|putenv)\(\s*["'](\w+)"""
)
_SETS_ANY_VARIABLE = r"""environ(?:\.update\(|\s*\|=|\[[^"'\]][^\]]*\]\s*=[^=]|\.setdefault\(\w)"""


class _Reach(NamedTuple):
    """What importing a module leads to."""

    heavy_modules: tuple[str, ...]
    variables_set: frozenset[str]  # By the user's modules among them.


def expected_imports(target: object, contents: list[object]) -> ExpectedImports:
    """`contents` are all the objects in the pickle of `target`."""
    packages = packages_to_preload(os.environ)
    if not packages:
        return NO_IMPORTS
    codes = [each for each in contents if type(each) is CodeType]
    in_bodies = [module for code in codes for module in _imported_by(code)]
    named = [module_defining(each) for each in contents if _is_named(each, codes)]
    reaches = [_reach(module, packages) for module in dict.fromkeys(named + in_bodies)]
    modules = tuple(dict.fromkeys(module for reach in reaches for module in reach.heavy_modules))

    variables = {variable for reach in reaches for variable in reach.variables_set}
    sets_variables = any(map(_sets_variables, codes))
    if sets_variables or any(_IMPORT_HOOKS.intersection(code.co_names) for code in codes):
        if any(_reach(module, packages).heavy_modules for module in in_bodies):
            return ExpectedImports(starts_cold=True)
    if sets_variables:
        variables.update(each for each in contents if type(each) is str)
        variables.update(text for code in codes for text in code.co_consts if type(text) is str)
    likely: tuple[str, ...] = ()
    is_from_library = any(module.startswith("ray.") for module in modules)
    if is_from_library or module_defining(target).startswith("shoal."):
        # It runs code that it gets as an argument, which may be any of the script's.
        script = _reach("__main__", packages)
        # What is set here already, the script has set for itself.
        variables.update(script.variables_set.difference(os.environ))
        if is_from_library:
            likely = (*script.heavy_modules, *filter(sys.modules.__contains__, IMPORTED_LATER))
    prefixes = tuple(prefix for package in packages for prefix in variable_prefixes(package))
    if any(each.startswith(prefixes) and each not in THREAD_VARIABLES for each in variables):
        return ExpectedImports(starts_cold=True)

    name = str(getattr(target, "__name__", ""))
    return ExpectedImports(name, modules, likely)


def _is_named(value: object, codes: list[CodeType]) -> bool:
    """Whether unpickling it imports its module, which is not so if it travels by value."""
    kind = type(value)
    if kind is FunctionType:
        return not any(value.__code__ is code for code in codes)  # type: ignore[attr-defined]
    cls: type = value if issubclass(kind, type) else kind  # type: ignore[assignment]
    return "<locals>" not in cls.__qualname__ and module_defining(value) != "__main__"


def _imported_by(code: CodeType) -> Iterator[str]:
    """The modules in its import statements. For `from a import b`, these are `a` and `a.b`."""
    if _IMPORT_NAME in code.co_code[::2]:
        module = ""
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                module = instruction.argval
                yield module
            elif instruction.opname == "IMPORT_FROM":
                yield f"{module}.{instruction.argval}"


def _sets_variables(code: CodeType) -> bool:
    names = set(code.co_names)
    may_write = _STORE_SUBSCR in code.co_code[::2] or bool(names & {"update", "setdefault", "pop"})
    return "putenv" in names or ("environ" in names and may_write)


def _reach(root: str, packages: frozenset[str]) -> _Reach:
    return _search(root, packages, len(sys.modules))


@functools.lru_cache(maxsize=4096)
def _search(root: str, packages: frozenset[str], module_count: int) -> _Reach:
    """Follows the globals of loaded modules, as far as the heavy ones. The count ages the cache."""
    heavy: list[str] = []
    variables: set[str] = set()
    found = [root]
    searched = 0
    for name in found:
        if package_of(name) in packages:
            heavy.append(name)
        elif _may_lead_to_heavy_modules(name):
            variables.update(_variables_set_in(_file_of(name)))
            found += sorted(modules_used_by(sys.modules.get(name)).difference(found, ["__main__"]))
            searched += 1
            if searched == _MOST_MODULES_SEARCHED:
                break
    return _Reach(tuple(heavy), frozenset(variables))


def _may_lead_to_heavy_modules(module: str) -> bool:
    is_core = is_python_or_shoal(top_level(module)) or top_level(module) == "ray"
    return not is_core or module.startswith("shoal.rl.")


def _file_of(module: str) -> str:
    """Empty if that is not known without an import."""
    if module in sys.modules:
        return str(module_globals(sys.modules[module]).get("__file__") or "")
    spec = PathFinder.find_spec(module) if module.isidentifier() else None
    return spec.origin or "" if spec else ""


@functools.cache
def _variables_set_in(path: str) -> Iterable[str]:
    """By a file of the user's. Where it computes a name, any word in capitals may be that."""
    if not (path.endswith(".py") and is_users_file(path)):
        return ()
    try:
        with open(path, errors="replace") as file:
            source = file.read()
    except OSError:
        return ()
    if "environ" not in source and "putenv" not in source:
        return ()
    if re.search(_SETS_ANY_VARIABLE, source):
        return re.findall(r"\b[A-Z][A-Z0-9_]+\b", source)
    return ["".join(groups) for groups in re.findall(_SETS_NAMED_VARIABLE, source)]
