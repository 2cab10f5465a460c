"""What a worker does when a preloaded package is stale: a real import of it could differ.

Compiled packages cannot be imported twice in a process, so the work moves to a cold worker. That is
free while the work is being unpickled or has only imported. Later it takes a retry or a restart.
"""

import contextlib
import dis
import itertools
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from shoal._core.protocol.messages import ExitReason, StopPreloading, WorkerExiting
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.worker.arguments import load_arguments, load_function
from shoal._runtime.worker.runner import MainRunner
from shoal._support.heavy_packages import PRELOAD_VARIABLE
from shoal.exceptions import ActorDiedError, RaySystemError

_PARTS_OF_IMPORTS = frozenset(
    {"RESUME", "NOP", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG", "LOAD_CONST", "LOAD_SMALL_INT"}
    | {"IMPORT_NAME", "IMPORT_FROM", "STORE_FAST", "STORE_DEREF", "POP_TOP", "SWAP"}
)
_RUNTIME = ("shoal._runtime.", "importlib.")
# Without the modules that pickle a result, which may import when the call has run.
_CALLER_AND_IMPORTS = ("shoal._runtime.worker.threads", f"{__package__}.", "importlib.")


class StaleImports:
    """Gives up the work of this worker."""

    def __init__(self, shell: OwnerShell, runner: MainRunner) -> None:
        self._shell = shell
        self._runner = runner
        self._pid = os.getpid()

    def is_at_start_of_work(self) -> bool:
        """Whether the worker is unpickling its first work, or that has done nothing but import."""
        if self._runner.has_finished_a_call:
            return False
        return _call_has_only_imported(_RUNTIME) or _is_within(load_function)

    def give_up(self, package: str, change: str) -> NoReturn:
        """`change` completes a sentence about the worker."""
        text = (
            f"This worker has {change} before importing {package}, but Shoal had imported that in "
            "advance, without the change. Make the change in a worker_process_setup_hook or in the "
            f"env_vars of a runtime_env, or set {PRELOAD_VARIABLE}=0."
        )
        if os.getpid() == self._pid:  # A forked child only gets the error.
            self._move_work(text)
        raise RaySystemError(text)

    def _move_work(self, text: str) -> None:
        shell, runner = self._shell, self._runner
        has_state = runner.role.info is not None and runner.has_finished_a_call
        is_unpickling = _is_within(load_function) or _is_within(load_arguments)
        has_begun = has_state or not (is_unpickling or _call_has_only_imported(_CALLER_AND_IMPORTS))
        if has_begun:
            with contextlib.suppress(OSError):
                os.write(2, f"{text} If it may, the work begins again in a cold worker.\n".encode())
        shell.tell(shell.agent, StopPreloading(shell.job.driver))
        if (actor := runner.role.info) is None:
            runner.abandon_task(pickle.dumps(RaySystemError(text)), has_begun)
        else:
            reason = ExitReason.STALE_IMPORT if has_begun else ExitReason.STALE_IMPORT_AT_START
            error = ActorDiedError(f"Actor {actor.class_name}: {text}", actor.actor_id.hex())
            runner.exit.leave(WorkerExiting(reason, pickle.dumps(error)))


def _call_has_only_imported(ignored_modules: tuple[str, ...]) -> bool:
    """Whether this is the main thread's call, and its frames have run only import statements."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module == MainRunner.__module__:
            return True
        if not module.startswith(ignored_modules) and not _has_only_imported(frame):
            break
    return False


def _has_only_imported(frame: FrameType) -> bool:
    instructions = dis.get_instructions(frame.f_code)
    done = itertools.takewhile(lambda each: each.offset < frame.f_lasti, instructions)
    return all(each.opname in _PARTS_OF_IMPORTS for each in done)


def _is_within(function: Callable[..., object]) -> bool:
    stack = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is function.__code__ for frame, _ in stack)
