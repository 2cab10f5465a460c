"""Works out which heavy packages a function or a class will import in a worker.

Unless its code is known to be harmless to their import, it is to start cold.
"""

import dis
import functools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

from shoal._core.protocol.messages import NO_IMPORTS, ExpectedImports
from shoal._runtime.serialization.harmless_code import CodeSurvey
from shoal._support.heavy_packages import (
    IMPORTED_LATER,
    package_of,
    packages_to_preload,
    top_level,
)
from shoal._support.module_graph import (
    is_python_or_shoal,
    module_defining,
    modules_used_by,
)

_MOST_MODULES_SEARCHED = 200
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def expected_imports(target: object, contents: list[object]) -> ExpectedImports:
    """`contents` are all the objects in the pickle of `target`."""
    packages = packages_to_preload(os.environ)
    if not packages:
        return NO_IMPORTS
    codes = [each for each in contents if type(each) is CodeType]
    in_bodies = [module for code in codes for module in _imported_by(code)]
    named = [module_defining(each) for each in contents if _is_named(each, codes)]
    roots = dict.fromkeys(named + in_bodies)
    modules = tuple(dict.fromkeys(module for root in roots for module in _reach(root, packages)))
    is_from_library = any(module.startswith("ray.") for module in modules)
    runs_its_arguments = is_from_library or module_defining(target).startswith("shoal.")
    in_script = _reach("__main__", packages) if runs_its_arguments else ()
    if modules or in_script:
        survey = CodeSurvey(packages)
        survey.add_modules(named)
        for each in contents:
            survey.add_definition(each)
        if runs_its_arguments:
            survey.add_script()
        if not survey.is_harmless():
            return ExpectedImports(starts_cold=True)
    likely: tuple[str, ...] = ()
    if is_from_library:
        likely = (*in_script, *filter(sys.modules.__contains__, IMPORTED_LATER))
    return ExpectedImports(str(getattr(target, "__name__", "")), modules, likely)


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


def _reach(root: str, packages: frozenset[str]) -> tuple[str, ...]:
    """The heavy modules that importing this one leads to."""
    return _search(root, packages, len(sys.modules))


@functools.lru_cache(maxsize=4096)
def _search(root: str, packages: frozenset[str], module_count: int) -> tuple[str, ...]:
    """Follows the globals of loaded modules, as far as the heavy ones. The count ages the cache."""
    heavy: list[str] = []
    found = [root]
    searched = 0
    for name in found:
        if package_of(name) in packages:
            heavy.append(name)
        elif _may_lead_to_heavy_modules(name):
            found += sorted(modules_used_by(sys.modules.get(name)).difference(found, ["__main__"]))
            searched += 1
            if searched == _MOST_MODULES_SEARCHED:
                break
    return tuple(heavy)


def _may_lead_to_heavy_modules(module: str) -> bool:
    is_core = is_python_or_shoal(top_level(module)) or top_level(module) == "ray"
    return not is_core or module.startswith("shoal.rl.")
