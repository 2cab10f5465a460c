"""Marks a value whose arrays are to arrive writable, for code that expects that of any pickle."""

import operator
from typing import Any


class Writable:
    """Is unpickled as the value itself. All arrays in the same pickle are then copy-on-write."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._value,), 0)
