"""A package that a fork server has imported, and what its import depended on."""

import sys
import traceback
from importlib.machinery import ModuleSpec
from types import ModuleType

from shoal._support.heavy_packages import top_level
from shoal._support.module_graph import is_python_or_shoal, modules_used_by


class Inputs:
    """What a package's import has asked of the process."""

    def __init__(self) -> None:
        self.variables: set[str] = set()  # Those that its Python code has read.
        self.modules: set[str] = set()  # Top-level names that it looked for, found or not.
        self.has_read_folder = False  # The working folder's name.


class PreloadedPackage:
    """A top-level package or module, with all that has been imported under it."""

    def __init__(
        self, spec: ModuleSpec, inputs: Inputs, variable_prefixes: tuple[str, ...]
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.inputs = inputs
        self.variable_prefixes = variable_prefixes  # Of those that its compiled code may read.
        self.modules: dict[str, ModuleType] = {}
        self.used_modules: set[str] = set()  # Those from which it has something among its globals.
        self.uses: set[str] = set()  # Their top-level names.

    def add(self, name: str, module: ModuleType) -> None:
        self.modules[name] = module
        used = modules_used_by(module)
        self.used_modules |= used
        self.uses.update(map(top_level, used))

    def depends_on(self, variable: str) -> bool:
        return variable in self.inputs.variables or variable.startswith(self.variable_prefixes)


def packages_being_imported() -> list[str]:
    """Their top-level names, innermost first, without those of Python and Shoal."""
    names = (
        top_level(str(frame.f_globals.get("__name__")))
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "<module>"
    )
    return [name for name in names if not is_python_or_shoal(name)]
