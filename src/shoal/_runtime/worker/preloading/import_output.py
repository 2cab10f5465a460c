"""Holds back what preloaded packages printed, warned of and logged, until a worker imports them.

It then goes through the streams, warning filters and log handlers that the worker has by that time.
"""

import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from shoal._runtime.linux.portable import memfd_create
from shoal._runtime.worker.preloading.noting import replacing
from shoal._runtime.worker.preloading.package import packages_being_imported
from shoal._support.heavy_packages import top_level

_SHOW_ALL = ("always", None, Warning, None, 0)  # As in `warnings.filters`.


class _Warning(NamedTuple):
    package: str
    warning: warnings.WarningMessage
    module: str | None  # The one that it is attributed to.


class _LoggerSettings(NamedTuple):
    logger: logging.Logger
    level: int
    propagates: bool
    handlers: list[logging.Handler]


class ImportOutput:
    """The output of the imports in a fork server."""

    def __init__(self) -> None:
        self._printed = {1: "", 2: ""}  # By descriptor.
        self._warnings: list[_Warning] = []
        self._records: list[tuple[str, logging.Logger, logging.LogRecord]] = []
        self._loggers: dict[str, list[_LoggerSettings]] = {}  # By package.
        self._default_filters = list(warnings.filters)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        with self._keeping_printed(1), self._keeping_printed(2):
            with self._keeping_warnings(), self._keeping_records():
                yield
            sys.stdout.flush()
            sys.stderr.flush()
        self._loggers = {}
        for name, logger in logging.root.manager.loggerDict.items():
            if isinstance(logger, logging.Logger):
                settings = _LoggerSettings(
                    logger, logger.level, logger.propagate, logger.handlers[:]
                )
                self._loggers.setdefault(top_level(name), []).append(settings)

    def replay_warnings(self, packages: Collection[str]) -> None:
        """Raises a `Warning` that one of the worker's filters makes an error."""
        shown: dict[Any, Any] = {}
        for package, each, module in self._warnings:
            if package in packages:
                place = each.filename, each.lineno, module
                warnings.warn_explicit(each.message, each.category, *place, shown)

    def replay(self, package: str) -> None:
        """The rest. What was printed has no known package, and comes with the first."""
        for descriptor, stream in (1, sys.stdout), (2, sys.stderr):
            if text := self._printed.pop(descriptor, ""):
                stream.write(text)
        for logger, level, propagates, handlers in self._loggers.get(package, ()):
            logger.disabled = False  # `dictConfig` disables those that exist already.
            if level not in (logging.NOTSET, logger.level):
                logger.setLevel(level)
            logger.propagate &= propagates
            for handler in handlers:
                logger.addHandler(handler)
        for importer, logger, record in self._records:
            if importer == package and logger.isEnabledFor(record.levelno):
                record.process = os.getpid()
                logger.handle(record)

    @contextlib.contextmanager
    def _keeping_printed(self, descriptor: int) -> Iterator[None]:
        original = os.dup(descriptor)
        with open(memfd_create("shoal-import-output"), "rb") as file:
            os.dup2(file.fileno(), descriptor)
            yield
            file.seek(0)
            self._printed[descriptor] += file.read().decode(errors="replace")
        os.dup2(original, descriptor)
        os.close(original)

    @contextlib.contextmanager
    def _keeping_warnings(self) -> Iterator[None]:
        """All that the packages' own filters let pass."""

        def keep(warning: warnings.WarningMessage) -> None:
            modules = (
                frame.f_globals.get("__name__")
                for frame, _ in traceback.walk_stack(sys._getframe())
                if frame.f_code.co_filename == warning.filename
            )
            self._warnings.append(_Warning(_importer(), warning, next(modules, warning.filename)))

        filters: Any = warnings.filters
        defaults = (at for at, entry in enumerate(filters) if entry in self._default_filters)
        filters.insert(next(defaults, len(filters)), _SHOW_ALL)
        with replacing(warnings, "_showwarnmsg_impl", keep):
            yield
        filters[:] = [entry for entry in filters if entry is not _SHOW_ALL]

    @contextlib.contextmanager
    def _keeping_records(self) -> Iterator[None]:
        """Those of every level. A package that asks for its logger's level gets the true answer."""
        is_enabled_for = logging.Logger.isEnabledFor

        def is_to_be_made(logger: logging.Logger, level: int) -> bool:
            return sys._getframe(1).f_globals is vars(logging) or is_enabled_for(logger, level)

        def keep(logger: logging.Logger, record: logging.LogRecord) -> None:
            self._records.append((_importer(), logger, record))

        with (
            replacing(logging.Logger, "isEnabledFor", is_to_be_made),
            replacing(logging.Logger, "handle", keep),
        ):
            yield


def _importer() -> str:
    return next(iter(packages_being_imported()), "")
