"""Turns values into bytes, with cloudpickle. `layout.py` has the form of those, and loads them."""

import contextlib
import copyreg
import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cloudpickle
from cloudpickle.cloudpickle import _is_registered_pickle_by_value, _lookup_module_and_qualname

from shoal._runtime.serialization import classes
from shoal._runtime.serialization.annotations import (
    deferred_annotations,
    reduce_forward_reference,
    with_readable_annotations,
)
from shoal._runtime.serialization.class_state import travels_by_value
from shoal._runtime.serialization.layout import ALIGNMENT, Pickled, ScatteredBuffer
from shoal._support.pickle_names import entry_point, find, is_private, stable_path
from shoal._support.tracked import Tracked
from shoal._support.writable import Writable

if TYPE_CHECKING:
    from shoal._runtime.serialization.tensors.table import TensorTable

_LARGEST_LISTED = 2**20
INLINE_LIMIT = 100 * 1024
"""Larger values go to the object store."""

ATOMS = frozenset({int, float, bool, type(None), complex})
"""Types that plain `pickle`, which is faster, writes just as this module would."""

_ARROW_SLACK = 1.25
_REUSE_LIMIT = 8192  # A pickler's memo never shrinks, and clearing a large one is slow.
_CACHED_FUNCTION = type(functools.cache(print))
_CLOUDPICKLE_REDUCERS = cloudpickle.Pickler.dispatch_table.maps[0]

# For each class, the serializer and deserializer that the program has registered.
_custom_serializers: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle's pickler, with Shoal's references, custom serializers and handling of classes.

    The C pickler calls `reducer_override` only for what is not of a built-in type.
    """

    def __init__(self, file: Any, buffers: list[pickle.PickleBuffer] | None = None) -> None:
        super().__init__(file, 5, None if buffers is None else buffers.append)
        self.contained: list[Tracked] = []
        self.left_out: list[type] | None = None  # If a list, it collects the script's classes.
        self.overwrites_originals = False
        self.tensors: TensorTable | None = None  # Made for the first tensor.
        self.is_writable = False  # Whether the value is marked as `Writable`.
        self._is_out_of_band = buffers is not None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in _custom_serializers:
            return reduce_by_custom_serializer(obj)
        if issubclass(kind, Tracked):
            self.contained.append(obj)
            return obj.reduce_tracked()
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if isinstance(obj, types.FunctionType):
            return _reduce_by_stable_path(obj) or self._reduce_definition(obj)
        if kind is _CACHED_FUNCTION:
            return _reduce_cached_function(obj)
        if kind is types.CodeType:
            return reduce_code(obj)
        if kind in _CLOUDPICKLE_REDUCERS or kind in copyreg.dispatch_table:
            return NotImplemented
        if kind is Writable:
            self.is_writable = True
        elif type(kind) is not type and self._is_out_of_band and _is_tensor_class(kind):
            return self._reduce_tensor(obj)
        elif self.is_writable and _is_read_only_array(obj):
            obj = obj.copy("A")  # Pickle would keep it read-only.
        elif kind.__module__ == "pyarrow.lib":
            obj = _trim_arrow(obj)
        elif kind.__module__ == "annotationlib" and kind.__name__ == "ForwardRef":
            return reduce_forward_reference(obj)
        return obj.__reduce_ex__(5)  # Faster than letting cloudpickle search its table in vain.

    def _dynamic_function_reduce(self, func: types.FunctionType) -> Any:
        reduction = super()._dynamic_function_reduce(with_readable_annotations(func))
        # Cloudpickle lists each module that the function might reach, going by the names in its
        # code. `shoal` and `self._state` in one function must not name a private module.
        _, slots = reduction[2]
        modules = slots["_cloudpickle_submodules"]
        modules[:] = [module for module in modules if not is_private(module.__name__)]
        return reduction

    def _reduce_tensor(self, tensor: Any) -> Any:
        if self.tensors is None:
            # Imported late, because it imports PyTorch.
            from shoal._runtime.serialization.tensors.table import TensorTable

            self.tensors = TensorTable()
        return self.tensors.reduce(tensor)

    def _reduce_class(self, cls: type) -> Any:
        if not travels_by_value(cls):
            return _reduce_by_stable_path(cls) or super().reducer_override(cls)
        if self.left_out is not None:
            self.left_out.append(cls)
            return classes.reference_to(cls)
        classes.track(cls)
        return self._reduce_definition(cls)

    def _reduce_definition(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            return reduced
        if isinstance(obj, type) and (annotations := deferred_annotations(obj)):
            attributes, _ = reduced[2]
            attributes["__annotations__"] = annotations
        return classes.with_own_setter(obj, reduced, self.overwrites_originals)


class _ReusablePickler:
    """A pickler and the lists that it fills, kept between values because it is slow to make."""

    __slots__ = ("chunks", "buffers", "write", "pickler")

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.write = self.chunks.append
        self.pickler = _Pickler(types.SimpleNamespace(write=self.write), self.buffers)
        self.pickler.left_out = []

    def take_result(self) -> Pickled:
        buffers: list[memoryview | ScatteredBuffer] = [buffer.raw() for buffer in self.buffers]
        writable = range(0)
        pickler, tensors = self.pickler, self.pickler.tensors
        if tensors is not None and tensors.placeholder in self.buffers:
            position = self.buffers.index(tensors.placeholder)
            buffers[position] = tensors.pack()
            writable = range(position, position + 1)
        if pickler.is_writable:
            writable = range(len(buffers))
        result = Pickled(self.chunks, buffers, pickler.contained, writable)
        pickler.contained = []
        pickler.tensors = None
        self.buffers.clear()
        return result


_idle_picklers: list[_ReusablePickler] = []


def dumps(value: object, preamble: bytes = b"") -> bytes | Pickled:
    """Plain bytes for a small value without buffers or references, and otherwise a `Pickled`.

    It runs user code, so the caller must hold no lock. It is on the path of every task, and is
    written for speed.
    """
    if type(value) in ATOMS and not preamble:
        data = pickle.dumps(value, 5)
        if len(data) <= INLINE_LIMIT:
            return data
    try:
        reusable = _idle_picklers.pop()
    except IndexError:
        reusable = _ReusablePickler()
    pickler, chunks = reusable.pickler, reusable.chunks
    pickler.dump(value)
    if pickler.left_out:
        reusable, preamble = _add_classes(reusable, value, preamble)
        pickler, chunks = reusable.pickler, reusable.chunks
    is_reusable = len(chunks) == 1 and len(chunks[0]) < _REUSE_LIMIT
    if preamble:
        chunks[0] = preamble + chunks[0]
    result: bytes | Pickled
    if reusable.buffers or pickler.contained or len(chunks) > 1 or len(chunks[0]) > INLINE_LIMIT:
        result = reusable.take_result()
    else:
        result = chunks[0]
    if is_reusable:
        chunks.clear()
        pickler.is_writable = False
        pickler.clear_memo()
        pickler.globals_ref.clear()
        _idle_picklers.append(reusable)
    return result


def dumps_standalone(value: object) -> tuple[bytes, list[Any]]:
    """One pickle with nothing cached or out of band, and the tracked objects in it.

    Code is sent this way, because functions share their globals only within one pickle.
    """
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.contained


def dumps_with_contents(value: object) -> tuple[bytes, list[Any], list[object]]:
    """Like `dumps_standalone`, followed by every object that the pickle holds or names.

    A large pickle may hold millions, so for that the list has only the value itself.
    """
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    is_small = file.tell() <= _LARGEST_LISTED
    contents = [each for _, each in sorted(pickler.memo.copy().values())] if is_small else [value]
    return file.getvalue(), pickler.contained, contents


def register(
    cls: type, serializer: Callable[[Any], Any], deserializer: Callable[[Any], Any]
) -> None:
    """Has instances of exactly this class pickled as what the serializer returns."""
    _custom_serializers[cls] = (serializer, deserializer)
    classes.forget()


def deregister(cls: type) -> None:
    _custom_serializers.pop(cls, None)
    classes.forget()


def reduce_by_custom_serializer(obj: object) -> tuple[Any, ...] | None:
    """None if the program has registered none for the object's class."""
    if type(obj) not in _custom_serializers:
        return None
    serializer, deserializer = _custom_serializers[type(obj)]
    return _apply_deserializer, (deserializer, serializer(obj))


def _add_classes(
    reusable: _ReusablePickler, value: object, preamble: bytes
) -> tuple[_ReusablePickler, bytes]:
    """Adds the classes that were left out of a value's pickle, as a preamble if that is safe."""
    pickler = reusable.pickler
    left_out = pickler.left_out or []
    pickler.left_out = []
    apart = classes.pickle_apart(left_out, _pickle_classes)
    sharing = apart.shared_with(pickler.memo.copy(), pickler.globals_ref)
    if sharing is classes.Sharing.NOTHING:
        pickler.contained += apart.contained
        return reusable, preamble + apart.preamble
    # The value and its classes share an object, which stays one object only within one pickle.
    reusable = _ReusablePickler()
    pickler = reusable.pickler
    pickler.left_out = None
    pickler.overwrites_originals = sharing is classes.Sharing.MUTABLE
    pickler.dump(value)
    pickler.left_out = []
    pickler.overwrites_originals = False
    return reusable, preamble


def _pickle_classes(left_out: list[type]) -> tuple[bytes, list[Any], classes.Memo]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(left_out)
    return file.getvalue(), pickler.contained, pickler.memo.copy()


def _reduce_by_stable_path(definition: Any) -> tuple[Any, ...] | None:
    """Names one of Shoal's own classes or functions by its public path."""
    module = definition.__module__
    if type(module) is not str or not module.startswith("shoal."):
        return None
    path = stable_path(module, definition.__qualname__)
    # `functools.wraps` gives a program's function the module and name of another.
    if path is None or find(*path) is not definition:
        return None
    return find, (path[0], path[1])  # A new tuple, which a value does not share with its classes.


def _reduce_cached_function(function: Any) -> Any:
    """A `functools.cache` function that cannot be imported goes by value, with an empty cache."""
    found = _lookup_module_and_qualname(function)
    if found is not None and not _is_registered_pickle_by_value(found[0]):
        return NotImplemented
    attributes = dict(vars(function))
    parameters = attributes.pop("cache_parameters")()
    arguments = function.__wrapped__, parameters["maxsize"], parameters["typed"]
    return _make_cached_function, arguments, attributes


@entry_point("make_cached_function")
def _make_cached_function(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """Puts back the name of the file, which cloudpickle drops and tracebacks need."""
    make, fields = _CLOUDPICKLE_REDUCERS[types.CodeType](code)
    return make, tuple(
        code.co_filename if type(field) is str and field == "<dynamic-code>" else field
        for field in fields
    )


def _is_tensor_class(kind: type) -> bool:
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return isinstance(tensor_class, type) and issubclass(kind, tensor_class)


def _is_read_only_array(value: Any) -> bool:
    array_class = getattr(sys.modules.get("numpy"), "ndarray", None)
    return type(value) is array_class and not value.flags.writeable


def _trim_arrow(value: Any) -> Any:
    """A slice of Arrow data pickles the whole of its buffers, so a small one is copied first."""
    arrow = sys.modules["pyarrow"]
    # Tables and chunked arrays pickle as the arrays within them.
    if isinstance(value, arrow.Array):
        with contextlib.suppress(arrow.ArrowException):  # A few layouts cannot be measured.
            if value.get_total_buffer_size() > value.nbytes * _ARROW_SLACK + ALIGNMENT:
                return arrow.concat_arrays([value])
    return value


@entry_point("apply_deserializer")
def _apply_deserializer(function: Callable[[Any], Any], argument: object) -> Any:
    return function(argument)
