"""Reads Ray's package, without importing it, for the names that its libraries need of the core.

A use is a dotted path from `ray`, written in an import or as a chain of attributes, perhaps through
an imported name or a variable. The helpers that come from Ray's package are followed too, but only
into the functions and classes that the libraries reach.
"""

import ast
import functools
import gc
from collections import defaultdict
from pathlib import Path

from shoal.compat.seam import modules, package, table

LIBRARIES = ("air", "data", "rllib", "serve", "train", "tune")
CALL = "()"  # A step of a path: the result of calling what is before it.

_FOLDER = Path(package.supported().folder)
_NOT_LIBRARY_CODE = {"benchmarks", "examples", "lint", "tests", "tuned_examples", "utils_test"}
_TELLING_NODES = {
    ast.Attribute,
    ast.Call,
    ast.Import,
    ast.ImportFrom,
    ast.FunctionDef,
    ast.AsyncFunctionDef,
}
_FOLLOWED_CALLS = {"get_runtime_context", "get_serialization_context"}


class Source:
    """One file of Ray's."""

    def __init__(self, path):
        self.name = str(path.relative_to(_FOLDER))
        self.tree = ast.parse(path.read_bytes())
        self.nodes = [node for node in ast.walk(self.tree) if type(node) in _TELLING_NODES]
        self._meanings = {}  # Of the names that imports bind to a path.
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._meanings |= {name: meaning for name, meaning, _ in _imports(node)}
        self._variables = {}  # For each name: its path, and the lines on which it has it.
        for function in self.nodes:
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                self._note_variables(function)

    def _note_variables(self, function):
        for statement in function.body:
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                if path := self._path_of(statement.value):
                    lines = range(statement.end_lineno + 1, function.end_lineno + 1)
                    self._variables.setdefault(statement.targets[0].id, []).append((path, lines))

    def uses(self, nodes):
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (imported for _, _, imported in _imports(node))
            elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Load):
                if path := self._path_of(node):
                    yield path

    def calls(self, nodes):
        """For each call of a path: the path, its number of plain arguments, and its keywords."""
        for node in nodes:
            if isinstance(node, ast.Call) and (path := self._path_of(node.func)):
                count = sum(not isinstance(argument, ast.Starred) for argument in node.args)
                yield path, count, tuple(keyword.arg for keyword in node.keywords if keyword.arg)

    def definition(self, name):
        """The nodes of a top-level function or class, and of those in this file that it names."""
        kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
        unseen = {node.name: node for node in self.tree.body if isinstance(node, kinds)}
        wanted, nodes = [name], []
        while wanted:
            if found := unseen.pop(wanted.pop(), None):
                inside = list(ast.walk(found))
                wanted += [node.id for node in inside if isinstance(node, ast.Name)]
                nodes += inside
        return nodes

    def _path_of(self, node):
        if isinstance(node, ast.Name):
            for path, lines in self._variables.get(node.id, ()):
                if node.lineno in lines:
                    return path
            return self._meanings.get(node.id)
        if isinstance(node, ast.Attribute) and (parent := self._path_of(node.value)):
            return (*parent, node.attr)
        if isinstance(node, ast.Call) and (called := self._path_of(node.func)):
            return (*called, CALL) if called[-1] in _FOLLOWED_CALLS else None
        return None


def _imports(node):
    """For each import from `ray`: the name that it binds, what that means, and what is imported."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            path = tuple(alias.name.split("."))
            name, meaning = (alias.asname, path) if alias.asname else (path[0], path[:1])
        elif node.level == 0:
            path = meaning = (*node.module.split("."), alias.name)
            name = alias.asname or alias.name
        else:
            continue
        if path[0] == "ray":
            yield name, meaning, path


@functools.cache
def source_of(module_path):
    """None if Ray has no such file."""
    base = _FOLDER.joinpath(*module_path[1:])
    for path in base / "__init__.py", base.with_suffix(".py"), base.with_suffix(".pyi"):
        if path.exists():
            return Source(path)
    return None


class Needs:
    """What the libraries need. Each table gives, for each key, the files in which it is used."""

    def __init__(self):
        self.paths = defaultdict(set)  # Those that lead outside the libraries.
        self.calls = defaultdict(set)  # As `Source.calls` gives them.
        self.attributes = defaultdict(set)  # Of anything but `self`.
        gc.disable()  # It would take longer than the parsing.
        try:
            for path in _library_files():
                source = Source(path)
                self._add_paths(source, source.nodes)
                self._add_attributes(source)
        finally:
            gc.enable()

    def _add_paths(self, source, nodes):
        for call in source.calls(nodes):
            self.calls[call].add(source.name)
        for path in source.uses(nodes):
            if len(path) == 1 or path[1] in (*LIBRARIES, "llm"):
                continue
            is_new = path not in self.paths
            self.paths[path].add(source.name)
            if is_new and _is_helper(path[:-1]) and (helper := source_of(path[:-1])):
                self._add_paths(helper, helper.definition(path[-1]))

    def _add_attributes(self, source):
        for node in source.nodes:
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
                self.attributes[node.attr].add(source.name)


def _library_files():
    return [
        path
        for library in LIBRARIES
        for path in sorted((_FOLDER / library).rglob("*.py"))
        if _NOT_LIBRARY_CODE.isdisjoint(path.relative_to(_FOLDER).parts)
        and not path.name.startswith(("test_", "conftest"))
    ]


def _is_helper(module_path):
    name = ".".join(module_path)
    is_generated = name.startswith("ray.core.")
    is_rays = not modules.is_replaced(name) and modules.deciding_entry(name) in table.FROM_PACKAGE
    return is_rays and not is_generated


def members_of(module, class_name):
    """The methods and attributes of one of Ray's own classes."""
    tree = source_of(tuple(module.split("."))).tree
    (definition,) = (node for node in tree.body if getattr(node, "name", None) == class_name)
    names = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            names.add(node.attr)
    return names
