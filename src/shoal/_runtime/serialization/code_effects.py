"""Reads bytecode for what it may do to its process, of the kind that a later import could see.

`harmless_code.py` decides from that whether work may have a warm worker.
"""

import contextlib
import dis
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

from shoal._support.heavy_packages import package_of
from shoal._support.module_graph import module_defining

_LOADS_LOCAL = ("LOAD_DEREF", "LOAD_FAST")  # How the names begin.
_LOADS_NAME = ("LOAD_GLOBAL", "LOAD_NAME", *_LOADS_LOCAL)
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_READS_ITEM = ("BINARY_SUBSCR", "BINARY_OP")

_SHARED_STATE = ("os.environ", "os.environb", "sys.modules", "sys.path")
_READING_METHODS = ("get", "copy", "items", "keys", "values")
_RUNS_TEXT = ("exec", "eval")
_TAKES_ATTRIBUTES = ("setattr", "delattr", "vars")
_CHANGING_NAMES = frozenset(
    {"putenv", "unsetenv", "chdir", "fchdir", "meta_path", "path_hooks", "addsitedir", "__dict__"}
    | {"mock", "patch", "patch_all", "monkey_patch", "load_dotenv"}
)
_IMPORTS_BY_NAME = ("importlib.import_module", "__import__")
_RUN_TIME_SETTINGS = ("torch.backends.", "pandas.options.")  # No import reads these.

# What may be used before an import. Warm workers follow changes to warnings and logging.
_HARMLESS_TO_USE = (
    *("os.path.", "os.getpid.", "os.getenv.", "os.getcwd.", "os.makedirs.", "os.cpu_count."),
    *("sys.version_info.", "sys.platform.", "sys.argv.", "sys.stdout.", "sys.stderr."),
    *("argparse.", "datetime.", "matplotlib.use."),
    *("abc.", "collections.", "dataclasses.", "enum.", "functools.", "itertools.", "typing."),
    *("asyncio.", "concurrent.", "importlib.", "json.", "math.", "pathlib.", "re.", "time."),
    *("logging.", "warnings.", "ray.", "shoal."),
)


class Effects:
    """What one code object does, without those that are nested in it."""

    def __init__(self, code: CodeType, imported: dict[str, str], package: str) -> None:
        """`imported` has the full name for each imported name in scope, and gets the code's own."""
        self.name = code.co_qualname
        self.changes_process = False  # Its import system, its folder, or unknown variables.
        self.changes_path = False  # `sys.path`.
        self.patched: set[str] = set()  # Full names of things whose attributes it sets.
        self.variables: set[str] = set()  # That it sets in `os.environ`.
        self.imports: list[str] = []  # For `from a import b`, both `a` and `a.b`.
        self.calls: list[str] = []  # Those of `uses` that are not known to be harmless.
        self.calls_before: dict[str, list[str]] = {}  # For each of `imports`.
        self.submodules_after_changes: list[str] = []  # See `_note_possible_change`.
        self.imports_by_name = False
        self.uses: set[str] = set()  # Full names.
        self.imported = imported
        self._package = package
        self._has_loaded_local = False
        self._packages_before_change: set[str] = set()
        self._instructions = [
            each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"
        ]
        for index, instruction in enumerate(self._instructions):
            if instruction.opname == "IMPORT_NAME":
                self._read_import(index)
            elif instruction.opname.startswith(_LOADS_NAME):
                if instruction.argval == "__name__" and self._at(index + 1).argval == "__main__":
                    break  # No worker runs a module as a script.
                self._read_name(index)
            elif instruction.opname.startswith("CALL") and self._has_loaded_local:
                self._note_possible_change()  # It may be calling one of its arguments.

    def _note_possible_change(self) -> None:
        """A warm worker checks a package only once, and not again for a later submodule."""
        self._packages_before_change.update(map(package_of, self.imported.values()))

    def _at(self, index: int) -> dis.Instruction:
        return self._instructions[min(index, len(self._instructions) - 1)]

    def _read_import(self, index: int) -> None:
        level, names, module = (self._at(at).argval for at in range(index - 2, index + 1))
        if level:
            with contextlib.suppress(ImportError):  # Then the statement itself will fail.
                module = importlib.util.resolve_name("." * level + module, self._package)
        modules = [module, *(f"{module}.{name}" for name in names or () if name != "*")]
        self.imports += modules
        for each in modules:
            self.calls_before[each] = list(self.calls)
            if each != package_of(each) and package_of(each) in self._packages_before_change:
                self.submodules_after_changes.append(each)
        if names is None:
            is_renamed = self._at(index + 1).opname == "IMPORT_FROM"
            modules = [module if is_renamed else module.partition(".")[0]]
        else:
            del modules[0]
        stores = (each for each in self._instructions[index:] if each.opname.startswith("STORE_"))
        for full_name, store in zip(modules, stores, strict=False):
            self.imported[_names_in(store)[0]] = full_name

    def _read_name(self, index: int) -> None:
        name = _names_in(self._at(index))[-1]
        if name in self.imported:
            self._read_use(*self._with_attributes(index))
        elif name in _RUNS_TEXT:
            self.changes_process = True
        elif name in _IMPORTS_BY_NAME:
            self.imports_by_name = True
        elif name in _TAKES_ATTRIBUTES:
            argument = index + 2 if self._at(index + 1).opname == "PUSH_NULL" else index + 1
            if _names_in(self._at(argument))[-1] in self.imported:
                self.patched.add(self._with_attributes(argument)[0])
        elif self._at(index).opname.startswith(_LOADS_LOCAL):
            self._has_loaded_local = True

    def _with_attributes(self, index: int) -> tuple[str, int]:
        """The full name of an expression such as `np.random.seed`, and the index after it."""
        full_name = self.imported[_names_in(self._at(index))[-1]]
        index += 1
        while self._at(index).opname in (*_LOADS_ATTRIBUTE, "PUSH_NULL"):
            if self._at(index).opname != "PUSH_NULL":
                full_name += f".{self._at(index).argval}"
            index += 1
        return full_name, index

    def _read_use(self, full_name: str, after: int) -> None:
        self.uses.add(full_name)
        self.imports_by_name |= full_name in _IMPORTS_BY_NAME
        if ".".join(full_name.split(".")[:2]) in _SHARED_STATE:
            self._read_use_of_state(full_name, after)
        elif self._at(after).opname in ("STORE_ATTR", "DELETE_ATTR"):
            if not f"{full_name}.".startswith(_RUN_TIME_SETTINGS):
                self.patched.add(full_name)
        elif _CHANGING_NAMES.intersection(full_name.split(".")):
            self.changes_process = True
        elif not f"{full_name}.".startswith(_HARMLESS_TO_USE):
            self.calls.append(full_name)

    def _read_use_of_state(self, full_name: str, after: int) -> None:
        """Anything but a plain read, or a write to a variable of a constant name, is a change."""
        operand, operation = self._at(after), self._at(after + 1).opname
        is_read = operand.opname == "CONTAINS_OP" or operation in _READS_ITEM
        if full_name.rpartition(".")[2] in _READING_METHODS or (
            is_read and full_name in _SHARED_STATE and full_name != "sys.path"
        ):
            return
        sets_variable = full_name == "os.environ.setdefault" or (
            full_name == "os.environ" and operation == "STORE_SUBSCR"
        )
        if sets_variable and operand.opname == "LOAD_CONST":
            self.variables.add(str(operand.argval))
        elif full_name.startswith("sys.path"):
            self.changes_path = True
            self._note_possible_change()
        else:
            self.changes_process = True


def effects_within(code: CodeType, imported: dict[str, str], package: str) -> Iterator[Effects]:
    """Those of the code itself, and then of all that is nested in it."""
    imported = dict(imported)
    yield Effects(code, imported, package)
    for nested in code.co_consts:
        if type(nested) is CodeType:
            yield from effects_within(nested, imported, package)


def imported_names(namespace: dict[str, object]) -> dict[str, str]:
    """The full names of the modules, functions and classes in it, and of the process's state."""
    states = {
        id(os.environ): "os.environ",
        id(sys.modules): "sys.modules",
        id(sys.path): "sys.path",
    }
    imported = {}
    for name, value in list(namespace.items()):
        if id(value) in states:
            imported[name] = states[id(value)]
        elif issubclass(type(value), ModuleType):
            imported[name] = module_defining(value)
        elif issubclass(type(value), (type, FunctionType, BuiltinFunctionType)):
            imported[name] = f"{module_defining(value)}.{value.__name__}"  # type: ignore[attr-defined]
    return imported


def _names_in(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may load or store two."""
    operand = instruction.argval
    return operand if type(operand) is tuple and operand else (str(operand),)
