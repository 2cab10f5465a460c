"""Holds back the warning filters that preloaded packages added, until a worker imports each one.

The newest filter wins, so it matters whether a package adds its own before or after the user does.
"""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from shoal._runtime.worker.preloading.package import packages_being_imported

_warnings: Any = warnings  # Both public functions that add a filter call its `_add_filter`.


class _Filter(NamedTuple):
    entry: tuple[Any, ...]  # As in `warnings.filters`.
    append: bool
    importers: list[str]  # The packages that were being imported when it was added.


class WarningFilters:
    """The filters that imports in a fork server have added."""

    def __init__(self) -> None:
        self._added: list[_Filter] = []
        self._original = list(warnings.filters)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        add_filter, lasting = _warnings._add_filter, warnings.filters

        def noting_add(*entry: Any, append: bool) -> None:
            add_filter(*entry, append=append)
            if warnings.filters is lasting:  # `catch_warnings` puts a copy in its place.
                self._added.append(_Filter(entry, append, packages_being_imported()))

        _warnings._add_filter = noting_add
        yield
        _warnings._add_filter = add_filter

    def hold_back(self, hidden: Collection[str]) -> None:
        """In a new worker: takes out the filters of the packages that it has yet to import."""
        self._added = [
            each
            for each in self._added
            if each.entry in warnings.filters and any(map(hidden.__contains__, each.importers))
        ]
        for entry in {each.entry for each in self._added}.difference(self._original):
            _warnings.filters.remove(entry)

    def add_those_of(self, package: str) -> None:
        for each in self._added:
            if package in each.importers:
                _warnings._add_filter(*each.entry, append=each.append)
        self._added = [each for each in self._added if package not in each.importers]
