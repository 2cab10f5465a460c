"""Measures what is pickled: large arguments that were sent before, and functions and classes."""

import contextlib
import functools
import itertools
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

from shoal._runtime.serialization.layout import Buffer, Pickled
from shoal._runtime.serialization.pickling import INLINE_LIMIT
from shoal._tools.advice.run.kinds import CAPTURED, DEFINED, REPEATED, Captured, Defined, Repeated
from shoal._tools.advice.run.stacks import CallSites, caller
from shoal._tools.advice.run.tallies import Figures, open_tally

_LARGE_DEFINITION = 2**20
_LARGE_PART = 2**15
_SAMPLED_BYTES = 256
_PARTS_COMPARED = 16
_FULL_COMPARISONS = 2
_MOST_REMEMBERED = 10_000


class _SentBuffers:
    """Recognises large buffers by their content, without keeping them.

    A sample of the bytes picks out candidates. All of the bytes are then compared a few times, in
    case the value is being changed in place; after that the sample is trusted.
    """

    def __init__(self) -> None:
        self._checksums: dict[tuple[int, bytes], list[int]] = {}

    def repeated_bytes(self, pickled: Pickled) -> int:
        parts = [part for _, part in pickled.parts if len(part) >= _LARGE_PART]
        if len(parts) > _PARTS_COMPARED:  # The frames of a long pickle: some stand for all.
            chosen = sorted(parts, key=len, reverse=True)[:_PARTS_COMPARED]
        else:
            chosen = parts
        distinct = {_sample_of(part): part for part in chosen}
        if len(self._checksums) > _MOST_REMEMBERED:
            self._checksums.clear()
        repeated = sum(len(part) for key, part in distinct.items() if self._is_repeat(key, part))
        if not repeated:
            return 0
        return repeated * sum(map(len, parts)) // sum(map(len, distinct.values()))

    def _is_repeat(self, key: tuple[int, bytes], part: Buffer) -> bool:
        checksums = self._checksums.get(key)
        if checksums is None:
            self._checksums[key] = []
            return False
        if len(checksums) < _FULL_COMPARISONS:
            checksums.append(zlib.crc32(part))
        return checksums[0] == checksums[-1]


def _sample_of(part: Buffer) -> tuple[int, bytes]:
    stride = len(part) // _SAMPLED_BYTES | 1  # Odd, so that it meets every byte of a number.
    return len(part), bytes(part[::stride])


class RepeatedArguments:
    """Counts the large arguments that are copied again, where one `put` would have done."""

    def __init__(self) -> None:
        self._sent = _SentBuffers()
        self._sites = CallSites(REPEATED)

    def note(self, name: str, arguments: Pickled) -> None:
        repeated = self._sent.repeated_bytes(arguments)
        if repeated > INLINE_LIMIT:
            figures = self._sites.at(caller(), name)
            figures[Repeated.COUNT] += 1
            figures[Repeated.BYTES] += repeated


class Definitions:
    """Counts how often the same code is made remote, and notes code that captures a large value."""

    def __init__(self) -> None:
        self._sites = CallSites(DEFINED)
        # For each piece of code, the tally and the file and line of its latest definition.
        self._latest: dict[object, tuple[Figures, str, int]] = {}

    def note_defined(self, target: object, took_s: float) -> None:
        frame = caller()
        identity = _identity(target)
        figures = self._sites.at(frame, _name_of(target), identity)
        figures[Defined.COUNT] += 1
        figures[Defined.SECONDS] += took_s
        if len(self._latest) > _MOST_REMEMBERED:
            self._latest.clear()
        self._latest[identity] = (figures, frame.f_code.co_filename, frame.f_lineno)

    def note_pickled(self, target: object, size: int, took_s: float) -> None:
        latest = self._latest.get(_identity(target))
        if latest is None:  # It was defined in another process.
            return
        figures, path, line = latest
        figures[Defined.SECONDS] += took_s
        figures[Defined.BYTES] += size
        if size >= _LARGE_DEFINITION:
            subject = f"{_name_of(target)} {_largest_capture(target)}"
            captured = open_tally(CAPTURED, subject, ((path, line, 0, 0),))
            captured[Captured.BYTES] = size
            captured[Captured.PICKLING_S] = took_s


def _unwrapped(target: Any) -> Any:
    while isinstance(target, functools.partial):
        target = target.func
    return target


def _name_of(target: Any) -> str:
    target = _unwrapped(target)
    return str(getattr(target, "__name__", type(target).__name__))


def _functions_of(target: Any) -> list[types.FunctionType]:
    target = _unwrapped(target)
    members = vars(target).values() if isinstance(target, type) else [target]
    return [member for member in members if isinstance(member, types.FunctionType)]


def _cells_of(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is still empty.
            yield name, cell.cell_contents


def _identity(target: Any) -> tuple[object, ...]:
    """The same for the same code. One wrapper around different functions is different code."""
    functions = _functions_of(target)
    cells = [value for function in functions for _, value in _cells_of(function)]
    functions += [value for value in cells if isinstance(value, types.FunctionType)]
    bases = [base.__qualname__ for base in target.__bases__] if isinstance(target, type) else []
    places = [(f.__code__.co_filename, f.__code__.co_firstlineno) for f in functions]
    return (_name_of(target), *bases, *places)


def _largest_capture(target: Any) -> str:
    """The name of the variable that seems to make a definition large, or ""."""
    captures = dict(vars(target)) if isinstance(target, type) else {}
    for function in _functions_of(target):
        codes = [function.__code__]
        for code in codes:
            codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
            captures |= {name: function.__globals__.get(name) for name in code.co_names}
        captures |= _cells_of(function)
    sizes = {name: _rough_size(value, 3) for name, value in captures.items()}
    name = max(sizes, key=sizes.__getitem__, default="")
    return name if sizes.get(name, 0) > _LARGE_DEFINITION // 2 else ""


def _rough_size(value: Any, depth: int) -> int:
    """An estimate from a few items, because pickling the value again would double the cost."""
    if isinstance(value, types.ModuleType | types.FunctionType | type):
        return 0
    with contextlib.suppress(Exception):  # The program's own code may run here.
        if isinstance(size := getattr(value, "nbytes", None), int):
            return size
        items = (
            value
            if isinstance(value, list | tuple | set | dict)
            else getattr(value, "__dict__", ())
        )
        first = list(itertools.islice(items.values() if isinstance(items, dict) else items, 16))
        inside = sum(_rough_size(item, depth - 1) for item in first) if depth else 0
        return sys.getsizeof(value) + inside * len(items) // max(1, len(first))
    return 0
