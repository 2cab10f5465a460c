"""Reacts to objects becoming garbage, without running any Python code.

Python runs a signal's handler between any two instructions, those of a `__del__` method or a weak
reference's callback included, and there it discards what the handler raises. A Ctrl-C or a task's
cancellation would be lost, and the clean-up with it. Built-in callables cannot be interrupted.
"""

import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Finalizer:
    """Calls its actions in order when it becomes garbage, unless it has been cancelled.

    The actions must be built-in callables, or partials of them, that return None.
    """

    __slots__ = ("__del__",)  # As a slot, it can differ between instances.
    __del__: Callable[[], object]

    def __init__(self, *actions: Callable[[], object]) -> None:
        # `any` drives the iterator to its end, since every action returns None.
        self.__del__ = partial(any, map(call, actions))

    def cancel(self) -> None:
        self.__del__ = tuple  # A built-in callable that does nothing.


class _Entry(weakref.ref[V]):
    """A weak reference that knows its key."""

    __slots__ = ("key",)
    key: object


class WeakValues(Generic[K, V]):
    """Like `WeakValueDictionary`, but it removes dead entries when the next one is added."""

    def __init__(self) -> None:
        self._entries: dict[K, _Entry[V]] = {}
        self._dead: list[_Entry[V]] = []
        self._note_death = self._dead.append

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return None if entry is None else entry()

    def __contains__(self, key: K) -> bool:
        return self.get(key) is not None

    def is_empty(self) -> bool:
        return all(entry() is None for entry in list(self._entries.values()))

    def __setitem__(self, key: K, value: V) -> None:
        if self._dead:
            self._remove_dead()
        entry = _Entry(value, self._note_death)
        entry.key = key
        self._entries[key] = entry

    def clear(self) -> None:
        self._entries.clear()

    def pop_oldest(self) -> V | None:
        while self._entries:
            value = self._entries.pop(next(iter(self._entries)))()
            if value is not None:
                return value
        return None

    def _remove_dead(self) -> None:
        try:
            while True:  # Atomically, since another thread may have given the key a new value.
                _remove_dead_weakref(self._entries, self._dead.pop().key)
        except IndexError:
            return
