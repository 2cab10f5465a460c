"""Makes `pdb.set_trace()` and `pdb.post_mortem()` in a worker wait for `shoal debug`.

They are replaced when pdb is imported. `breakpoint()` needs nothing more: Python's own hook calls
`pdb.set_trace`, unless PYTHONBREAKPOINT says otherwise.
"""

import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from shoal._core.worker.machine import WorkerMachine
from shoal._runtime.client.shell import OwnerShell
from shoal._support.location import PACKAGE_FOLDER
from shoal._support.variables import is_post_mortem_enabled

if TYPE_CHECKING:  # It imports pdb, which is slow.
    from shoal._runtime.worker.debuggers import Debuggers


class Breakpoints:
    """A worker's ways into the debugger. It is also the import finder that watches for pdb."""

    def __init__(self, shell: OwnerShell, worker: WorkerMachine) -> None:
        self._shell = shell
        self._worker = worker
        self._pid = os.getpid()
        self._debuggers: Debuggers | None = None

    def install(self) -> None:
        if "pdb" in sys.modules:
            self.replace_functions(sys.modules["pdb"])
        sys.meta_path.insert(0, self)

    def after_error(self, error: BaseException) -> None:
        """Pauses at an exception that is about to fail a call, if the user has asked for that."""
        if is_post_mortem_enabled() and isinstance(error, Exception):
            self._load_debuggers().post_mortem(error, error.__traceback__)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "pdb":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _ReplacingLoader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def replace_functions(self, pdb: Any) -> None:
        """A forked child is no worker, and keeps the usual behaviour."""
        usual_post_mortem = pdb.post_mortem

        @functools.wraps(pdb.set_trace)
        def set_trace(*, header: str | None = None, commands: Sequence[str] | None = None) -> None:
            frame = sys._getframe(1)
            if frame.f_code.co_filename.startswith(PACKAGE_FOLDER):  # It is `util.pdb`.
                frame = sys._getframe(2)
            if os.getpid() == self._pid:
                self._load_debuggers().set_trace(frame, header, commands or ())
            else:
                pdb.Pdb().set_trace(frame)

        @functools.wraps(usual_post_mortem)
        def post_mortem(t: TracebackType | BaseException | None = None) -> None:
            error = t if isinstance(t, BaseException) else sys.exception()
            traceback = t if isinstance(t, TracebackType) else error and error.__traceback__
            if os.getpid() == self._pid and isinstance(traceback, TracebackType):
                self._load_debuggers().post_mortem(error, traceback)
            else:
                usual_post_mortem(t)

        pdb.set_trace, pdb.post_mortem = set_trace, post_mortem

    def _load_debuggers(self) -> "Debuggers":
        from shoal._runtime.worker.debuggers import Debuggers

        def create() -> Debuggers:  # In a step, since two threads may come at once.
            self._debuggers = self._debuggers or Debuggers(self._shell, self._worker)
            return self._debuggers

        return self._shell.reactor.step(create)


class _ReplacingLoader:
    """Stands in for pdb's own loader, and replaces the functions once that has run."""

    def __init__(self, usual: Any, breakpoints: Breakpoints) -> None:
        self._usual = usual
        self._breakpoints = breakpoints

    def exec_module(self, module: Any) -> None:
        if module.__loader__ is self:
            module.__spec__.loader = module.__loader__ = self._usual
        self._usual.exec_module(module)
        if hasattr(module, "Pdb"):  # A program may have a module of its own by that name.
            self._breakpoints.replace_functions(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)
