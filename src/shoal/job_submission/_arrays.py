"""The indices of an array, as Slurm writes them: 0-999, 1,3,5-7, 0-15:4 or 0-999%8."""

import itertools
import re
from collections.abc import Iterable

from shoal._core.protocol.messages import MOST_RUNS_PER_ARRAY, ArraySpec
from shoal._support.value_checks import check_integer

_HIGHEST_INDEX = 10**12
_PART = re.compile(r"(\d{1,15})(?:-(\d{1,15})(?::(\d{1,15}))?)?", re.ASCII)
_EXAMPLES = "0-999, 1,3,5-7, 0-15:4 (every fourth) or 0-999%8 (eight at a time)"


def make_array(given: object) -> ArraySpec:
    """From text, or from the indices themselves. An index that is named twice runs once."""
    throttle = 0
    if isinstance(given, str):
        parts, throttle = _parse(given)
    elif isinstance(given, range):
        parts = [given if given.step > 0 else given[::-1]]
    elif isinstance(given, Iterable) and not isinstance(given, bytes):
        some = itertools.islice(given, MOST_RUNS_PER_ARRAY + 1)
        parts = [range(index, index + 1) for index in (check_integer("array", i, 0) for i in some)]
    else:
        raise TypeError(f"array must be text such as '0-9', a range or a list, not {given!r:.200}")
    if not any(parts):
        raise ValueError("An array needs at least one index")
    if any(part[0] < 0 or part[-1] > _HIGHEST_INDEX for part in parts):
        raise ValueError(f"An array's indices must be from 0 to {_HIGHEST_INDEX:,}")
    if sum(map(len, parts)) > MOST_RUNS_PER_ARRAY:
        raise ValueError(f"An array can have {MOST_RUNS_PER_ARRAY:,} runs at most")
    if len(parts) > 1:
        parts = _ranges_of(sorted({index for part in parts for index in part}))
    return ArraySpec([(part.start, part.stop, part.step) for part in parts], throttle)


def format_array(array: ArraySpec) -> str:
    """Text from which `make_array` makes the same array."""
    parts = []
    for part in itertools.starmap(range, array.ranges):
        step = f":{part.step}" if part.step > 1 else ""
        parts.append(f"{part[0]}-{part[-1]}{step}" if len(part) > 1 else str(part[0]))
    return ",".join(parts) + (f"%{array.throttle}" if array.throttle else "")


def _parse(text: str) -> tuple[list[range], int]:
    def mistake(what: str) -> ValueError:
        return ValueError(f"The array {text!r:.100} {what}. Write one such as {_EXAMPLES}.")

    indices, percent, throttle = (each.strip() for each in text.partition("%"))
    if percent and not re.fullmatch(r"0*[1-9][0-9]{0,8}", throttle):
        raise mistake("needs a number of at least 1 after the %")
    parts = []
    for part in indices.removeprefix("[").removesuffix("]").split(","):
        found = _PART.fullmatch(part.strip())
        if found is None:
            raise mistake(f"has {part!r:.40} where an index or a range should be")
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if last < first or step == 0:
            raise mistake(f"has the range {found[0]}, which does not count upwards")
        parts.append(range(first, last + 1, step))
    return parts, int(throttle or 0)


def _ranges_of(indices: list[int]) -> list[range]:
    """Joins consecutive numbers of an ascending list."""
    ranges = []
    first = last = indices[0]
    for index in indices[1:]:
        if index != last + 1:
            ranges.append(range(first, last + 1))
            first = index
        last = index
    return [*ranges, range(first, last + 1)]
