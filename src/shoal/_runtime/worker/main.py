"""What a freshly forked worker does before it serves."""

import contextlib
import faulthandler
import os
import pickle
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from shoal._core.protocol.messages import ExitReason, FollowMembers, WorkerExiting, WorkerReady
from shoal._core.protocol.tickets import WorkerGate
from shoal._runtime import logs
from shoal._runtime.client import current
from shoal._runtime.client.children.joining import serve_children
from shoal._runtime.client.client import Client
from shoal._runtime.client.context import InheritedOptions
from shoal._runtime.client.import_reports import ImportReporter
from shoal._runtime.client.process_report import ProcessReporter
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.debugging.call_table import CallTable
from shoal._runtime.environments.description import run_setup_hook
from shoal._runtime.limits import shortage_in
from shoal._runtime.linux.shared_word import shared_word
from shoal._runtime.linux.this_process import interpreter_landmarks
from shoal._runtime.node.config import SHORTAGE_STATUS, ForkServerSetup, WorkerSetup
from shoal._runtime.worker.runner import MainRunner
from shoal._runtime.worker.workplace import enter_workplace, reenter_workplace
from shoal.exceptions import RuntimeEnvSetupError

if TYPE_CHECKING:  # Only a fork server that preloads packages imports it.
    from shoal._runtime.worker.preloading.importing import Preloaded


def run_worker(
    server: ForkServerSetup, setup: WorkerSetup, gate_fd: int, preloaded: "Preloaded | None"
) -> NoReturn:
    """Enters the job's environment, connects to the agent, and serves until the worker ends."""
    faulthandler.enable(2, all_threads=False)
    job = setup.workplace.job
    if preloaded is None:
        devices = enter_workplace(setup.workplace, server)
    else:
        devices = preloaded.devices
        reenter_workplace(setup.workplace)
    with _exiting_at_a_limit():
        shell = OwnerShell(server.site, server.agent, job, setup.name)
        client = Client(shell, InheritedOptions(setup.environment))
        check_function = preloaded.check_imports_of if preloaded else None
        gate = WorkerGate(shared_word(gate_fd))
        runner = MainRunner(shell, client, gate, CallTable(gate_fd), devices, check_function)
        shell.endpoint.router.add(ProcessReporter(shell))
        serve_children(shell, client)
        shell.start(runner.role)
    _allow_stack_dumps(gate_fd)
    current.client = client
    shell.tell(shell.agent, FollowMembers())
    ImportReporter(shell, runner.role.running_code).start()
    if preloaded is not None:
        preloaded.hand_over(shell, runner)
    runner.breakpoints.install()
    if job.log_format is not None:
        logs.configure_root_logger(*job.log_format)
    try:
        run_setup_hook(setup.environment)
    except BaseException:
        error = RuntimeEnvSetupError(f"worker_process_setup_hook failed:\n{traceback.format_exc()}")
        runner.exit.leave(WorkerExiting(ExitReason.SETUP_RAISED, pickle.dumps(error)))
    shell.tell(shell.agent, WorkerReady())
    runner.serve()


def _allow_stack_dumps(gate_fd: int) -> None:
    """Tells the agent where to find the frames in this process's memory: `debugging/dumps.py`."""
    landmarks = b"%d %d %d" % interpreter_landmarks()
    with contextlib.suppress(OSError):
        os.pwrite(gate_fd, landmarks, 0)  # Leaves alone the file's offset, which is the gate.


@contextlib.contextmanager
def _exiting_at_a_limit() -> Iterator[None]:
    """Exits quietly if a system limit is hit. The agent tries again, and tells the driver."""
    try:
        yield
    except Exception as error:
        if code := shortage_in(error):
            os._exit(SHORTAGE_STATUS + code)
        raise
