"""Tells the agent of the heavy packages that this process imports, as each import begins."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, ModuleType

from shoal._core.protocol.messages import DriverImporting, Message, WorkerImporting
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.serialization.harmless_code import CodeSurvey
from shoal._support.heavy_packages import (
    THREAD_VARIABLES,
    package_of,
    packages_to_preload,
    top_level,
    variable_prefixes,
)
from shoal._support.module_graph import is_users_file

_WORKERS_MAIN = "shoal._runtime.worker.main"
_IMPORT_SYSTEM = ("importlib", "_frozen_importlib", "shoal")  # Shoal has finders of its own.


class ImportReporter:
    """An import finder that finds nothing. `running_code` is None in a driver.

    In a worker it gives the name of the function or actor class that is running.
    """

    def __init__(self, shell: OwnerShell, running_code: Callable[[], str] | None = None) -> None:
        self._shell = shell
        self._running_code = running_code
        self._packages = packages_to_preload(os.environ)
        self._first_variables = dict(os.environ)

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        if self._running_code is None:
            # A script may have other packages only for itself, but Ray's libraries need workers.
            for package in sorted(self._packages.intersection(sys.modules)):
                if package.startswith("ray."):
                    self._tell_agent(DriverImporting(self._shell.job, package))

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if package_of(name) not in self._packages or not self._is_news(sys._getframe(1)):
            return
        job = self._shell.job
        if self._running_code is not None:
            if not self._has_set_variables_of(package_of(name)) and self._are_callers_harmless():
                self._tell_agent(WorkerImporting(job.driver, self._running_code(), name))
        elif package_of(name) != "numpy":  # Too quick to import for a guess to pay.
            self._tell_agent(DriverImporting(job, name))

    def _is_news(self, frame: FrameType) -> bool:
        """Not if `find_spec` was a mere question, or if one heavy package is importing another.

        Of what their functions import when they are called, only a worker's imports are news.
        """
        is_import = False
        for module, function in _callers(frame):
            if top_level(module) in _IMPORT_SYSTEM:
                is_import = is_import or function == "_find_and_load"
            elif not is_import:
                return False
            elif package_of(module) in self._packages:
                if function == "<module>" or self._running_code is None:
                    return False
        return is_import

    def _are_callers_harmless(self) -> bool:
        """Whether the code that has led to this import is fit for a warm worker."""
        survey = CodeSurvey(self._packages)
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") == _WORKERS_MAIN:
                break
            if frame.f_globals.get("__spec__"):  # A function that came by value has none.
                survey.add_modules([frame.f_globals["__spec__"].name])
            if is_users_file(frame.f_code.co_filename):
                survey.add_code(frame.f_code, frame.f_globals)
        return survey.is_harmless()

    def _has_set_variables_of(self, package: str) -> bool:
        changed = {variable for variable, _ in os.environ.items() - self._first_variables.items()}
        prefixes = variable_prefixes(package)
        return any(name.startswith(prefixes) for name in changed.difference(THREAD_VARIABLES))

    def _tell_agent(self, message: Message) -> None:
        """A finder holds Python's import lock, so it must not wait for that of the machines."""
        releases = self._shell.owner.release_queue
        releases.queue.append((self._shell.agent, message))
        releases.wake()


def _callers(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """The module and the function of each frame, from this one outwards."""
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame.f_code.co_name
        frame = frame.f_back
