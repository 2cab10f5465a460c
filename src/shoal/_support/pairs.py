"""Reads the mappings that people type: `CPU=2,GPU=1`, or the same as a JSON object.

These functions check only the syntax. Whether the names and amounts are allowed is for the caller.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from shoal._support.sizes import SMALLEST_MEMORY, parse_size

IN_BYTES = ("memory", "object_store_memory", "gpu_memory")
"""The resources whose amounts may have a unit, as in 4G."""

_SEPARATOR = re.compile(r",(?![^(]*\))")  # Not the commas of a selector's in(a,b).


def parse_json_object(text: str) -> dict[str, Any]:
    """Its errors do not quote the text, which may hold secrets."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"This is not valid JSON ({error}).") from None
    if not isinstance(value, dict):
        raise ValueError('This must be a JSON object, as in {"key": ...}.')
    return value


def parse_pairs(text: str) -> dict[str, Any]:
    """From `key=value` pairs, whose values stay text, or from a JSON object."""
    if _is_json(text):
        return parse_json_object(text)
    return _without_repeats(split_pair(part) for part in _SEPARATOR.split(text) if part.strip())


def split_pair(pair: str) -> tuple[str, str]:
    key, equals, value = pair.partition("=")
    if not equals:
        raise ValueError(f"{pair.strip()[:100]!r} is not of the form key=value.")
    return key.strip(), value.strip()


def parse_resources(text: str, smallest_memory: int = SMALLEST_MEMORY) -> dict[str, Any]:
    """Amounts by name. A value that JSON gave another type is left for the caller to refuse."""
    amounts = parse_pairs(text)
    for name, value in amounts.items():
        if name in IN_BYTES or not _is_json(text):
            amounts[name] = parse_amount(name, str(value), smallest_memory)
    return amounts


def parse_amount(name: str, text: str, smallest_memory: int = SMALLEST_MEMORY) -> float:
    """The amount of one resource. Memory below `smallest_memory` must have a unit."""
    if name in IN_BYTES:
        return parse_size(text, smallest_memory)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"The amount of {name} must be a number, not {text[:100]!r}.") from None


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"The key {key[:100]!r} is given twice, with different values.")
        result[key] = value
    return result
