"""Sorts the rows of a list, for the pages and the commands alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from shoal._support.spelling import unknown

T = TypeVar("T")

SortKeys = Mapping[str, Callable[[T], Any]]
"""By a column's name: a row's value in that column, or None if it has none."""


def sorted_rows(rows: Sequence[T], order: str, sort_keys: SortKeys[T]) -> list[T]:
    """`order` is a key, with "-" before it for descending. Rows without a value come last."""
    name = order.removeprefix("-")
    if name not in sort_keys:
        raise ValueError(unknown("column to sort by", name[:100], list(sort_keys)))
    values = [sort_keys[name](row) for row in rows]
    positions = [position for position, value in enumerate(values) if value is not None]
    positions.sort(key=values.__getitem__, reverse=order.startswith("-"))
    positions += [position for position, value in enumerate(values) if value is None]
    return [rows[position] for position in positions]
