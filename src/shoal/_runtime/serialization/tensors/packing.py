"""Packs what some tensors use of one storage into a new one, and says where each then lies.

Two tensors have an element in common afterwards exactly if they had before. Tensors that fill their
part of the storage, as most do, are not copied here.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shoal._runtime.serialization.layout import ScatteredBuffer
from shoal._runtime.serialization.tensors.storages import bytes_of

# Elements are moved as plain bits, which works for every dtype.
_DTYPE_OF_SIZE = {
    1: torch.uint8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
    16: torch.complex128,
}


class View(NamedTuple):
    """Where a tensor lies in its storage. The offset and the stride count elements."""

    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    item_size: int

    @property
    def start(self) -> int:
        """In bytes."""
        return self.offset * self.item_size

    @property
    def end(self) -> int:
        """In bytes. 0 if it has no elements."""
        if 0 in self.size:
            return 0
        last = sum((count - 1) * step for count, step in zip(self.size, self.stride, strict=True))
        return (self.offset + last + 1) * self.item_size

    @property
    def stored_size(self) -> tuple[int, ...]:
        """Its size without the repeats that `expand` makes."""
        pairs = zip(self.size, self.stride, strict=True)
        return tuple([count if step else 1 for count, step in pairs])


Views = dict[int, View]
"""By the tensors' numbers."""

_Piece = tuple[memoryview, Views]
"""Some bytes, and the views that lie in them."""


def pack_storage(storage: torch.UntypedStorage, views: Views) -> tuple[ScatteredBuffer, Views]:
    packed = ScatteredBuffer()
    moved = {number: view._replace(offset=0) for number, view in views.items() if 0 in view.size}
    for start, end, run in _overlapping_runs(views):
        alignment = max(view.item_size for view in run.values())
        start -= start % alignment
        for data, inside in _pieces(bytes_of(storage)[start:end], _shifted(run, -start)):
            moved |= _shifted(inside, packed.add(data, alignment))
    return packed, moved


def _overlapping_runs(views: Views) -> Iterator[tuple[int, int, Views]]:
    """Groups the views whose ranges of bytes overlap, and gives each group's start and end."""
    start = end = 0
    run: Views = {}
    for number, view in sorted(views.items(), key=lambda item: item[1].start):
        if view_end := view.end:
            if run and view.start >= end:
                yield start, end, run
                run = {}
            if not run:
                start = view.start
            end = max(end, view_end)
            run[number] = view
    if run:
        yield start, end, run


def _shifted(views: Views, byte_count: int) -> Views:
    if not byte_count:
        return views
    return {
        number: view._replace(offset=view.offset + byte_count // view.item_size)
        for number, view in views.items()
    }


def _pieces(data: memoryview, views: Views) -> list[_Piece]:
    """Leaves out the elements that no view has, unless no strides could then describe the views."""
    item_size, *other_sizes = {view.item_size for view in views.values()}
    count = len(data) // item_size
    if other_sizes or any(_fills(view, count) for view in views.values()):
        return [(data, views)]
    elements = torch.frombuffer(data, dtype=_DTYPE_OF_SIZE[item_size])
    if len(views) == 1 and all(map(_has_distinct_elements, views.values())):
        return [_gather(elements, number, view) for number, view in views.items()]
    is_used = torch.zeros(count, dtype=torch.bool, device="cpu")
    for view in views.values():
        _select(is_used, view).fill_(True)
    used_count = int(is_used.count_nonzero())
    if used_count == count:
        return [(data, views)]
    if used_count == sum(math.prod(view.stored_size) for view in views.values()):  # None is shared.
        return [_gather(elements, number, view) for number, view in views.items()]
    used = is_used.nonzero().view(-1)
    moved = {number: found for number, view in views.items() if (found := _view_among(used, view))}
    if len(moved) < len(views):
        return [(data, views)]
    return [(bytes_of(elements[used].untyped_storage()), moved)]


def _fills(view: View, count: int) -> bool:
    return math.prod(view.stored_size) == count and _has_distinct_elements(view)


def _has_distinct_elements(view: View) -> bool:
    """True if each dimension steps over all the finer ones. Repeats by `expand` do not count."""
    reach = 0
    for step, count in sorted(zip(view.stride, view.stored_size, strict=True)):
        if count > 1 and step <= reach:
            return False
        reach += (count - 1) * step
    return True


def _select(elements: torch.Tensor, view: View) -> torch.Tensor:
    return elements.as_strided(view.stored_size, view.stride, view.offset)


def _gather(elements: torch.Tensor, number: int, view: View) -> _Piece:
    """Copies a view's elements together. Its dimensions keep their order in memory."""
    copy = _select(elements, view).clone()
    stride = tuple(new if old else 0 for old, new in zip(view.stride, copy.stride(), strict=True))
    return bytes_of(copy.untyped_storage()), {number: view._replace(offset=0, stride=stride)}


def _view_among(used: torch.Tensor, view: View) -> View | None:
    """The same elements, in a storage of only those at the positions `used`."""
    offset = int(torch.searchsorted(used, view.offset))
    stride = tuple(
        int(torch.searchsorted(used, view.offset + step)) - offset for step in view.stride
    )
    moved = view._replace(offset=offset, stride=stride)
    if moved.end > len(used) * view.item_size or moved.stored_size != view.stored_size:
        return None
    positions = torch.tensor(view.offset, device="cpu")
    for count, step in zip(view.stored_size, view.stride, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(count, device="cpu") * step
    return moved if torch.equal(_select(used, moved), positions) else None
