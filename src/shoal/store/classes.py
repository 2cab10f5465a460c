"""Spares instances of a script's own classes the cost of pickling the class each time.

Such a class cannot be imported by a worker, so it travels by value with every instance, which
costs a hundred times more than the instance. A snapshot keeps the class's pickle, and is used for
as long as nothing that went into it has changed: the class's attributes, and the globals, cells
and defaults of its methods. A receiver unpickles each snapshot once, and again only if some
other copy of the class has overwritten it with something different.
"""

import contextlib
import io
import os
import pickle
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter, is_
from typing import Any

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS as _tracking_ids
from cloudpickle.cloudpickle import _class_setstate

_MOST_KEPT = 256
_CONSTANT_TYPES = (
    *(int, float, complex, str, bytes, type(None), type, range),
    *(types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
    *(staticmethod, classmethod, property),
)
# Python's own records of a class, which are fixed once it is made.
_BOOKKEEPING = frozenset(
    {
        *("__annotations__", "__dataclass_fields__", "__slotnames__", "__slots__"),
        *("_member_map_", "_member_names_", "_value2member_map_", "_unhashable_values_"),
        *("_hashable_values_", "_unhashable_values_map_", "__protocol_attrs__"),
    }
)
_defaults_of = attrgetter("__defaults__")


class _Fingerprinter(pickle.Pickler):
    """Pickles data, but stands an identity in for each class and function."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is not int and isinstance(obj, type | types.FunctionType):
            return int, (id(obj),)
        return NotImplemented


class _Snapshot:
    def __init__(self, cls: type) -> None:
        self.reduction: tuple[Any, ...] | None = None
        self._cls = cls  # Its id must not pass to another.
        self._namespaces: list[Mapping[str, object]] = []
        self._functions: list[types.FunctionType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._cells: list[types.CellType] = []
        self._data: list[object] = []

    def watch(self, definition: Any) -> None:
        namespace = vars(definition)
        if namespace:
            self._namespaces.append(namespace)
        found = [value for name, value in namespace.items() if not _is_internal(name, value)]
        if not isinstance(definition, type):
            self._functions.append(definition)
            scope = definition.__globals__
            names = {name for name in global_names(definition.__code__) if name != "__builtins__"}
            cells = [cell for cell in definition.__closure__ or () if cell != types.CellType()]
            self._globals += [(scope, name) for name in names]
            self._cells += cells
            found += [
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
        bindings += map(_defaults_of, self._functions)
        for namespace in self._namespaces:
            bindings += namespace.values()
        for cell in self._cells:
            bindings.append(cell.cell_contents)
        return bindings

    def _fingerprint(self) -> bytes:
        file = io.BytesIO()
        _Fingerprinter(file, 5).dump(self._data)
        return file.getvalue()


_snapshots: dict[int, _Snapshot] = {}  # By the id of a class, which its snapshot keeps alive.
_loaded: dict[bytes, tuple[type, int]] = {}  # By version, with the digest that it had here.
_in_force: dict[bytes, type] = {}  # The versions known to match, since a class was last written.
_unfit: weakref.WeakSet[type] = weakref.WeakSet()
_defined_here: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def has_travelled(cls: type) -> bool:
    return cls in _tracking_ids


def guarded(cls: type, reduction: tuple[Any, ...], is_new: bool) -> tuple[Any, ...]:
    """Cloudpickle's reduction of a class, changed so that the receiver notices what it writes."""
    if is_new and cls in _tracking_ids:
        _defined_here[_tracking_ids[cls]] = cls
    return (*reduction[:-1], _set_state) if reduction[-1] is _class_setstate else reduction


def cached_reduction(definition: object) -> tuple[Any, ...] | None:
    snapshot = _snapshots.get(id(definition))
    if snapshot is not None and snapshot.is_current():
        return snapshot.reduction
    return None


def remember(
    cls: type, pickle_class: Callable[[type, Callable[[Any], None]], bytes | None]
) -> tuple[Any, ...] | None:
    """Takes a snapshot of a class that travels by value. None if it is not fit for one."""
    if cls not in _tracking_ids or cls in _unfit:
        return None
    snapshot = _Snapshot(cls)
    pickled = pickle_class(cls, snapshot.watch)
    if pickled is not None:
        with contextlib.suppress(Exception):  # Its data may need more than the plain pickler.
            snapshot.seal()
            snapshot.reduction = _load, (_tracking_ids[cls], os.urandom(12), pickled)
    if snapshot.reduction is None:  # Holding on to it could keep an object or an actor alive.
        _unfit.add(cls)
        _snapshots.pop(id(cls), None)
        return None
    if len(_snapshots) >= _MOST_KEPT:
        _snapshots.clear()
    _snapshots[id(cls)] = snapshot
    return snapshot.reduction


def forget_snapshots() -> None:
    _snapshots.clear()
    _unfit.clear()


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


def _set_state(cls: type, state: Any) -> None:
    # A class that comes home is not overwritten by its copy, whose methods have other globals.
    if _defined_here.get(_tracking_ids.get(cls, "")) is not cls:
        _in_force.clear()
        _class_setstate(cls, state)


def _load(tracking_id: str, version: bytes, pickled: bytes) -> type:
    cls = _in_force.get(version)
    if cls is None:
        if len(_loaded) >= _MOST_KEPT or len(_in_force) >= _MOST_KEPT:
            _loaded.clear()
            _in_force.clear()
        cls = _defined_here.get(tracking_id)
        if cls is None:
            cls, digest = _loaded.get(version, (None, 0))
            if cls is None or _digest(cls) != digest:
                cls = pickle.loads(pickled)
                _loaded[version] = cls, _digest(cls)
        _in_force[version] = cls
    return cls


def _digest(cls: type) -> int:
    from shoal.store.serialization import dumps_whole

    try:
        return hash(dumps_whole(cls)[0])
    except Exception:
        return hash(os.urandom(16))


def _is_internal(name: str, value: object) -> bool:
    if name in _BOOKKEEPING or name == "_abc_impl":
        return True
    return name.startswith("_") and name.endswith("_") and type(value) not in (dict, list, set)
