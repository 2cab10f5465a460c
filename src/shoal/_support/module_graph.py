"""Tells where a loaded module comes from, and which others it uses."""

import re
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType

from shoal._support.location import PACKAGE_FOLDER

IN_AN_INSTALLATION = r"/lib(64)?/python3[^/]*(/|$)"  # The standard library, and site-packages.

_DEFINITIONS = (type, FunctionType, BuiltinFunctionType)


def is_users_file(path: str) -> bool:
    """Whether it belongs neither to Python, nor to an installed package, nor to Shoal."""
    return not (
        path.startswith((PACKAGE_FOLDER, "<frozen ")) or re.search(IN_AN_INSTALLATION, path)
    )


def is_python_or_shoal(top_level: str) -> bool:
    return top_level in sys.stdlib_module_names or top_level == "shoal"


def module_defining(value: object) -> str:
    """The name of a module itself, or of the module of a function, a class or an object's class."""
    kind = type(value)  # Unlike `isinstance`, this runs no code of a lazy proxy.
    try:
        if issubclass(kind, ModuleType):
            name = module_globals(value).get("__name__")
        else:
            name = (value if issubclass(kind, _DEFINITIONS) else kind).__module__
    except Exception:  # A metaclass may do anything.
        return ""
    return name if type(name) is str else ""


def module_globals(module: object) -> dict[str, object]:
    """Without making a lazy module load itself. Empty for anything but a module."""
    if not issubclass(type(module), ModuleType):
        return {}
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def modules_used_by(module: object) -> set[str]:
    """Those from which it has something among its globals."""
    return set(map(module_defining, list(module_globals(module).values())))
