"""Spares instances of a script's own classes the cost of pickling the class each time.

Such a class cannot be imported by a worker, so it travels by value with every instance, which
costs a hundred times more than the instance. A snapshot keeps the class's pickle, and is used for
as long as nothing that went into it has changed: the class's attributes, and the globals, cells
and defaults of its methods. A receiver unpickles each snapshot once.
"""

import io
import os
import pickle
import types
import weakref
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS as _tracking_ids

_MOST_KEPT = 256
_CONSTANT_TYPES = (
    *(int, float, complex, str, bytes, type(None), type, range),
    *(types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
    *(staticmethod, classmethod, property),
)


class _Fingerprinter(pickle.Pickler):
    """Pickles data, but stands an identity in for each class and function."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is not int and isinstance(obj, type | types.FunctionType):
            return int, (id(obj),)
        return NotImplemented


class _Snapshot:
    def __init__(self) -> None:
        self.reduction: tuple[Any, ...] | None = None  # None if the class cannot be cached.
        self._classes: list[type] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._cells: list[types.CellType] = []
        self._data: list[object] = []

    def watch(self, definition: Any) -> None:
        found: list[object]
        if isinstance(definition, type):
            self._classes.append(definition)
            found = [value for name, value in vars(definition).items() if not _is_internal(name)]
        else:
            scope = definition.__globals__
            names = {name for name in _global_names(definition.__code__) if name != "__builtins__"}
            cells = [cell for cell in definition.__closure__ or () if cell != types.CellType()]
            self._globals += [(scope, name) for name in names]
            self._cells += cells
            found = [
                *(scope.get(name) for name in names),
                *(cell.cell_contents for cell in cells),
                *(definition.__defaults__ or ()),
                *(definition.__kwdefaults__ or {}).values(),
            ]
        self._data += [value for value in found if not isinstance(value, _CONSTANT_TYPES)]

    def seal(self) -> None:
        self._seen = self._bindings()
        self._seen_data = self._fingerprint()

    def is_current(self) -> bool:
        try:
            bindings = self._bindings()
            if len(bindings) != len(self._seen) or not all(map(is_, bindings, self._seen)):
                return False
            return not self._data or self._fingerprint() == self._seen_data
        except Exception:
            return False

    def _bindings(self) -> list[object]:
        bindings = [scope.get(name) for scope, name in self._globals]
        for cls in self._classes:
            bindings += vars(cls).values()
        for cell in self._cells:
            bindings.append(cell.cell_contents)
        return bindings

    def _fingerprint(self) -> bytes:
        file = io.BytesIO()
        _Fingerprinter(file, 5).dump(self._data)
        return file.getvalue()


_snapshots: dict[int, _Snapshot] = {}  # By the id of a class, which its snapshot keeps alive.
_loaded: dict[bytes, type] = {}
_defined_here: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def has_travelled(cls: type) -> bool:
    return cls in _tracking_ids


def note_defined_here(cls: type) -> None:
    """A class that comes home is not overwritten by its copy."""
    if cls in _tracking_ids:
        _defined_here[_tracking_ids[cls]] = cls


def cached_reduction(definition: object) -> tuple[Any, ...] | None:
    snapshot = _snapshots.get(id(definition))
    if snapshot is not None and snapshot.reduction and snapshot.is_current():
        return snapshot.reduction
    return None


def remember(
    cls: type, pickle_class: Callable[[type, Callable[[Any], None]], bytes | None]
) -> tuple[Any, ...] | None:
    """Takes a snapshot of a class that travels by value. None if it is not fit for one."""
    known = _snapshots.get(id(cls))
    if cls not in _tracking_ids or (known is not None and known.reduction is None):
        return None
    snapshot = _Snapshot()
    pickled = pickle_class(cls, snapshot.watch)
    if pickled is not None:
        try:
            snapshot.seal()
            snapshot.reduction = _load, (_tracking_ids[cls], os.urandom(12), pickled)
        except Exception:  # Its data needs more than the plain pickler.
            snapshot.reduction = None
    if len(_snapshots) >= _MOST_KEPT:
        _snapshots.clear()
    _snapshots[id(cls)] = snapshot
    return snapshot.reduction


def forget_snapshots() -> None:
    _snapshots.clear()


def _load(tracking_id: str, version: bytes, pickled: bytes) -> type:
    cls = _loaded.get(version)
    if cls is None:
        cls = _defined_here.get(tracking_id)
        if cls is None:
            cls = pickle.loads(pickled)
        if len(_loaded) >= _MOST_KEPT:
            _loaded.clear()
        _loaded[version] = cls
    return cls


def _is_internal(name: str) -> bool:
    """Python's own bookkeeping, such as `__annotations__` or an enum's `_member_map_`."""
    return name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
