"""Decides which heavy packages are imported in fork servers, and where each worker is forked.

Workers that would import in the same way have the same `PreloadKey`, and share a `Preload`. Its
server never imports anything more: a fork of it does, one package at a time, and takes its place if
all goes well. So workers can be forked meanwhile, and an import that fails spoils nothing.

A worker that is expected to import nothing heavy comes from the plain fork server, at once.
"""

import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import ExpectedImports
from shoal._support.heavy_packages import (
    HEAVY_PACKAGES,
    IMPORTED_LATER,
    NAMED_PACKAGE,
    package_of,
)

PLAIN_SERVER = 0  # In place of a server's number: the one that has imported only the runtime.

MOST_PRELOADS = 4
IDLE_S = 300.0  # How long a preload is kept when no worker is forked from it.
IMPORT_TIMEOUT_S = 60.0
PAUSE_S = 30.0  # How long nothing is preloaded after memory was short.

_SHARED_NAMES = ("", "<lambda>")  # They do not tell one function from another.


class PreloadKey(NamedTuple):
    """All that may make a difference to an import."""

    driver: str
    setting: Hashable  # The interpreter, folders and variables. Only the host reads it.


class PreloadHost(Protocol):
    """The fork servers of a node, which are known by number."""

    def begin_import(self, server: int, parent: int, key: PreloadKey, modules: list[str]) -> None:
        """Forks a new server from the parent, to import these. The outcome is reported later."""

    def release_server(self, server: int) -> None:
        """Ends it when its workers have ended, even in the middle of an import."""

    def fork_worker(self, name: str, server: int) -> None: ...


class _Import(NamedTuple):
    """An import that is under way."""

    server: int
    package: str
    modules: list[str]


class _Waiter(NamedTuple):
    """A worker that waits for imports."""

    code: str  # The name of its function or actor class.
    needed: list[str]


class Preload:
    """What has been imported for one key, and what is still to be."""

    def __init__(self, key: PreloadKey) -> None:
        self.key = key
        self.server = PLAIN_SERVER
        self.packages: set[str] = set()  # Those that the server has.
        self.settled: set[str] = set()  # Modules that it has, or that could not be imported.
        self.asked_for: set[str] = set()  # Modules that some worker has needed.
        self.refused: set[str] = set()  # Packages of which nothing could be imported.
        self.queue: dict[str, None] = {}  # Modules, in order.
        self.under_way: _Import | None = None
        self.waiting: dict[str, _Waiter] = {}  # By the worker's name.
        self.used_at = 0.0

    def has_only_package_of(self, module: str) -> bool:
        """Whether the server has the module's package, and has yet to begin on the module."""
        return package_of(module) in self.packages and not self.is_importing(module)

    def is_importing(self, module: str) -> bool:
        """Whether the import under way is of this module, or of one that contains it."""
        begun = self.under_way.modules if self.under_way else []
        return any(f"{module}.".startswith(f"{parent}.") for parent in begun)

    def missing(self, modules: Iterable[str]) -> list[str]:
        return [m for m in modules if m not in self.settled and package_of(m) not in self.refused]


class Preloader:
    """Keeps the preloads of one node."""

    def __init__(self, clock: Clock, host: PreloadHost) -> None:
        self._clock = clock
        self._host = host
        self._preloads: dict[PreloadKey, Preload] = {}
        self._learned: dict[str, dict[str, dict[str, None]]] = {}  # By driver and name: modules.
        self._cold_drivers: set[str] = set()
        self._paused_until = 0.0
        self._numbers = itertools.count(PLAIN_SERVER + 1)

    def place_worker(self, name: str, key: PreloadKey, imports: ExpectedImports) -> None:
        """Has the host fork the worker, now or when its modules have been imported."""
        learned = self._learned.get(key.driver, {}).get(imports.name, ())
        needed = [*imports.modules, *learned]
        preload = self._use(key) if needed else None
        if preload is None:
            self._host.fork_worker(name, PLAIN_SERVER)
            return
        # One more module of a package is mostly quick to import, and not worth a new server until
        # a second worker needs it.
        first_asked = set(needed) - preload.asked_for
        preload.asked_for |= first_asked
        needed = [
            package_of(m) if m in first_asked and preload.has_only_package_of(m) else m
            for m in needed
        ]
        preload.waiting[name] = _Waiter(imports.name, needed)
        if not imports.may_wait:  # The other work may get any of this function's workers.
            for other, waiter in list(preload.waiting.items()):
                if waiter.code == imports.name:
                    self._fork_waiting(preload, other)
        self._enqueue(preload, [*needed, *imports.likely])

    def import_ahead(self, key: PreloadKey, module: str) -> None:
        if (preload := self._use(key)) is not None:
            self._enqueue(preload, [module])

    def learn(self, driver: str, name: str, module: str) -> None:
        """It is imported only when another worker is needed for that name, which may be never."""
        if name not in _SHARED_NAMES:
            self._learned.setdefault(driver, {}).setdefault(name, {})[module] = None

    def server_for(self, key: PreloadKey) -> int:
        return self._preloads[key].server if key in self._preloads else PLAIN_SERVER

    def import_succeeded(self, server: int, packages: list[str], *, is_new: bool) -> None:
        """If nothing new was imported, the parent has all that was asked for."""
        for preload in self._importing_in(server):
            preload.packages.update(packages)
            preload.settled.update(packages)
            if is_new:
                server, preload.server = preload.server, server
            self._end_import(preload, spare_server=server)

    def server_failed(self, server: int) -> None:
        """Its import has failed or was unsafe, or it has died."""
        for preload in self._importing_in(server):
            assert preload.under_way is not None
            if preload.under_way.package not in preload.packages:
                preload.refused.add(preload.under_way.package)
            self._end_import(preload, spare_server=server)
        for preload in list(self._preloads.values()):
            if preload.server == server:
                self.discard(preload.key)

    def discard(self, key: PreloadKey) -> None:
        """The workers that were waiting for it start cold."""
        preload = self._preloads.pop(key)
        for name in preload.waiting:
            self._host.fork_worker(name, PLAIN_SERVER)
        if preload.under_way is not None:
            self._host.release_server(preload.under_way.server)
        if preload.server != PLAIN_SERVER:
            self._host.release_server(preload.server)

    def stop_for(self, driver: str) -> None:
        """All further workers of this job start cold."""
        self.driver_ended(driver)
        self._cold_drivers.add(driver)

    def driver_ended(self, driver: str) -> None:
        self._learned.pop(driver, None)
        self._cold_drivers.discard(driver)
        for key in [key for key in self._preloads if key.driver == driver]:
            self.discard(key)

    def free_memory(self) -> bool:
        """Discards every preload, and makes none for a while. Returns whether there were any."""
        self._paused_until = self._clock.now() + PAUSE_S
        keys = list(self._preloads)
        for key in keys:
            self.discard(key)
        return bool(keys)

    def check(self) -> None:
        assert len(self._preloads) <= MOST_PRELOADS
        for preload in self._preloads.values():
            assert preload.under_way or not (preload.waiting or preload.queue), "nothing imports"

    def _use(self, key: PreloadKey) -> Preload | None:
        """The preload for a key, which is made if need be. None if there is to be none."""
        now = self._clock.now()
        if key.driver in self._cold_drivers or now < self._paused_until:
            return None
        if key not in self._preloads:
            if len(self._preloads) == MOST_PRELOADS:
                spare = [preload for preload in self._preloads.values() if not preload.waiting]
                if not spare:
                    return None
                self.discard(min(spare, key=lambda preload: preload.used_at).key)
            self._preloads[key] = Preload(key)
            self._clock.after(IDLE_S, self._discard_if_idle, self._preloads[key])
        self._preloads[key].used_at = now
        return self._preloads[key]

    def _discard_if_idle(self, preload: Preload) -> None:
        if self._preloads.get(preload.key) is not preload:
            return
        left_s = preload.used_at + IDLE_S - self._clock.now()
        if left_s > 0:
            self._clock.after(max(left_s, 1.0), self._discard_if_idle, preload)
        else:
            self.discard(preload.key)

    def _enqueue(self, preload: Preload, modules: list[str]) -> None:
        preload.queue |= dict.fromkeys(modules)
        self._advance(preload)

    def _advance(self, preload: Preload) -> None:
        """Forks the workers that need wait no longer, and begins the next import."""
        for name, waiter in list(preload.waiting.items()):
            if not _is_worth_waiting(preload, preload.missing(waiter.needed)):
                self._fork_waiting(preload, name)
        if preload.under_way is None:
            self._begin_next_import(preload)

    def _fork_waiting(self, preload: Preload, name: str) -> None:
        needed = preload.waiting.pop(name).needed
        is_useful = not preload.packages.isdisjoint(map(package_of, needed))
        self._host.fork_worker(name, preload.server if is_useful else PLAIN_SERVER)

    def _begin_next_import(self, preload: Preload) -> None:
        queued = preload.missing(preload.queue)
        preload.queue = dict.fromkeys(queued)
        if not queued:
            return
        awaited = preload.missing(
            module for waiter in preload.waiting.values() for module in waiter.needed
        )
        package = package_of((awaited or queued)[0])
        modules = [module for module in queued if package_of(module) == package]
        modules += [later for module in modules for later in IMPORTED_LATER.get(module, ())]
        server = next(self._numbers)
        preload.under_way = _Import(server, package, modules)
        self._clock.after(IMPORT_TIMEOUT_S, self._fail_if_importing, server)
        self._host.begin_import(server, preload.server, preload.key, modules)

    def _importing_in(self, server: int) -> list[Preload]:
        """One preload, or none if the import has ended or has been given up."""
        preloads = self._preloads.values()
        return [each for each in preloads if each.under_way and each.under_way.server == server]

    def _fail_if_importing(self, server: int) -> None:
        if self._importing_in(server):
            self.server_failed(server)

    def _end_import(self, preload: Preload, spare_server: int) -> None:
        assert preload.under_way is not None
        preload.settled.update(preload.under_way.modules)
        preload.under_way = None
        if spare_server != PLAIN_SERVER:
            self._host.release_server(spare_server)
        self._advance(preload)


def _is_worth_waiting(preload: Preload, missing: list[str]) -> bool:
    """Whether a worker is likely to be ready sooner if it leaves these imports to the server."""
    under_way = preload.under_way
    if not missing or under_way is None:
        return bool(missing)
    if any(map(preload.is_importing, missing)):
        return True
    # On average, half of the import that is in the way is still to come.
    packages = set(map(package_of, missing)) - preload.packages
    return sum(map(_import_s, packages)) >= _import_s(under_way.package) / 2


def _import_s(package: str) -> float:
    return HEAVY_PACKAGES.get(package, NAMED_PACKAGE).import_s
