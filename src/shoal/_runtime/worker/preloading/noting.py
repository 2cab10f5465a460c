"""Notes what each package asks of the process while a fork server imports it."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

from shoal._runtime.worker.preloading.package import Inputs, packages_being_imported
from shoal._support.heavy_packages import top_level

_PASSES_FOLDER_ON = ("os", "posixpath", "pathlib")
_READS_FOLDER_FOR_ITSELF = ("inspect", "importlib", "multiprocessing")


class InputRecorder:
    """Also an import finder, which finds nothing."""

    def __init__(self) -> None:
        self.by_package: defaultdict[str, Inputs] = defaultdict(Inputs)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if path is None:
            self._current().modules.add(name)

    def noting_variables(self) -> contextlib.AbstractContextManager[None]:
        read = os._Environ.__getitem__

        def noting_read(environ: Any, variable: str | bytes) -> Any:
            if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # These go through all.
                self._current().variables.add(os.fsdecode(variable))
            return read(environ, variable)  # type: ignore[type-var]

        return replacing(os._Environ, "__getitem__", noting_read)

    def noting_folder(self) -> contextlib.AbstractContextManager[None]:
        getcwd = os.getcwd

        def noting_getcwd() -> str:
            frame: FrameType = sys._getframe(1)
            while _package_of(frame) in _PASSES_FOLDER_ON and frame.f_back is not None:
                frame = frame.f_back
            if _package_of(frame) not in _READS_FOLDER_FOR_ITSELF:
                self._current().has_read_folder = True
            return getcwd()

        return replacing(os, "getcwd", noting_getcwd)

    def _current(self) -> Inputs:
        return self.by_package[next(iter(packages_being_imported()), "")]


@contextlib.contextmanager
def replacing(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, function)
    yield
    setattr(owner, name, original)


def _package_of(frame: FrameType) -> str:
    return top_level(str(frame.f_globals.get("__name__")))
