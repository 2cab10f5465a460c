"""Takes the tensors' data out of a value's pickle, and puts it back.

PyTorch itself says how a tensor is pickled, so its class, attributes and flags arrive as they do
from a plain pickle. Only the storage, and the tensor's place in it, are replaced by a number in a
table. The table is filled in when the whole value has been seen, since a later tensor may share a
storage with an earlier one. It travels as one writable buffer: the size of its index, the index,
and the storages.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any

import torch

from shoal._runtime.serialization.layout import ALIGNMENT, ScatteredBuffer
from shoal._runtime.serialization.tensors.packing import View, pack_storage
from shoal._runtime.serialization.tensors.storages import storage_over
from shoal._support.pickle_names import entry_point

# These all begin with a storage, an offset, a size and a stride. Parameters and sparse tensors
# are pickled as the plain tensors within them.
_STRIDED_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
_SEVERAL_TO_A_BYTE = (torch.quint4x2, torch.quint2x4)
_INDEX_SIZE = struct.Struct("<Q")

_Entry = tuple[torch.UntypedStorage, int, tuple[int, ...], tuple[int, ...]]
"""A received tensor's storage, offset, size and stride."""


class TensorTable:
    """The tensors of one value that is being pickled."""

    def __init__(self) -> None:
        self.placeholder = pickle.PickleBuffer(bytearray())  # Stands where `pack()` is to go.
        # By identity: each storage, and the views of it by their numbers.
        self._storages: dict[int, tuple[torch.UntypedStorage, dict[int, View]]] = {}
        self._count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_table, (self.placeholder,)

    def reduce(self, tensor: Any) -> Any:
        reduction = tensor.__reduce_ex__(5)
        if reduction[0] is torch._tensor._rebuild_from_type_v2:  # It has a subclass or attributes.
            rebuild, kind, arguments, state = reduction[1]
            rebuild, arguments = self._take_out_storage(rebuild, arguments)
            return reduction[0], (rebuild, kind, arguments, state), *reduction[2:]
        if _is_strided(reduction[0]):
            return *self._take_out_storage(*reduction[:2]), *reduction[2:]
        return reduction

    def pack(self) -> ScatteredBuffer:
        data = ScatteredBuffer()
        index = []
        for storage, views in self._storages.values():
            packed, moved = pack_storage(storage, views)
            places = {
                number: (view.offset, view.size, view.stride) for number, view in moved.items()
            }
            index.append((data.add(packed, ALIGNMENT), len(packed), places))
        pickled_index = pickle.dumps(index, 5)
        table = ScatteredBuffer()
        table.add(_INDEX_SIZE.pack(len(pickled_index)) + pickled_index)
        table.add(data, ALIGNMENT)
        return table

    def _take_out_storage(self, rebuild: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        if not _is_strided(rebuild):
            return rebuild, arguments
        storage, offset, size, stride, *others = arguments
        if isinstance(storage, torch.UntypedStorage):  # The newer dtypes have no typed storage.
            storage_dtype, dtype = torch.uint8, others[2]
        else:
            storage_dtype = dtype = storage.dtype
            storage = storage._untyped_storage
        view = View(offset, size, stride, dtype.itemsize)
        # Sharded training empties the storages of tensors that it is not using.
        is_whole = view.end <= storage.nbytes()
        if storage.device.type != "cpu" or dtype in _SEVERAL_TO_A_BYTE or not is_whole:
            return rebuild, arguments
        number = self._count
        self._count += 1
        _, views = self._storages.setdefault(storage._cdata, (storage, {}))
        views[number] = view
        return _rebuild_tensor, (self, number, storage_dtype, rebuild, *others)


def _is_strided(rebuild: Any) -> bool:
    """Before version 2.1, PyTorch lacks what this package needs, so it pickles the data itself."""
    is_torchs = getattr(rebuild, "__module__", None) == "torch._utils"
    return (
        is_torchs and rebuild.__name__ in _STRIDED_REBUILDERS and hasattr(torch.dtype, "itemsize")
    )


@entry_point("load_tensor_table")
def _load_table(table: memoryview) -> dict[int, _Entry]:
    index_end = _INDEX_SIZE.size + _INDEX_SIZE.unpack_from(table)[0]
    data = table[index_end + -index_end % ALIGNMENT :]
    entries = {}
    for start, size, places in pickle.loads(table[_INDEX_SIZE.size : index_end]):
        storage = storage_over(data[start : start + size])
        for number, (offset, shape, stride) in places.items():
            entries[number] = (storage, offset, shape, stride)
    return entries


@entry_point("rebuild_tensor")
def _rebuild_tensor(
    table: dict[int, _Entry],
    number: int,
    storage_dtype: torch.dtype,
    rebuild: Callable[..., torch.Tensor],
    *others: Any,
) -> torch.Tensor:
    storage, *place = table[number]
    typed = torch.TypedStorage(wrap_storage=storage, dtype=storage_dtype, _internal=True)  # type: ignore[no-untyped-call]
    return rebuild(typed, *place, *others)
