"""What a freshly forked worker does before it serves."""

import contextlib
import faulthandler
import os
import pickle
import re
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

from shoal._core.protocol.messages import ExitReason, FollowMembers, WorkerExiting, WorkerReady
from shoal._core.protocol.tickets import WorkerGate
from shoal._runtime import logs
from shoal._runtime.client import current
from shoal._runtime.client.client import Client
from shoal._runtime.client.context import InheritedOptions
from shoal._runtime.client.process_report import ProcessReporter
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.environments.description import COPY_PREFIX, run_setup_hook
from shoal._runtime.limits import shortage_in
from shoal._runtime.linux.shared_word import shared_word
from shoal._runtime.node.config import SHORTAGE_STATUS, ForkServerSetup, WorkerSetup
from shoal._runtime.worker.devices import VisibleDevices
from shoal._runtime.worker.runner import MainRunner
from shoal._support import ray_shim
from shoal.exceptions import RuntimeEnvSetupError

_IN_AN_INSTALLATION = r"/lib(64)?/python3[^/]*(/|$)"  # The standard library, and site-packages.


def run_worker(server: ForkServerSetup, setup: WorkerSetup, gate_fd: int) -> NoReturn:
    """Enters the job's environment, connects to the agent, and serves until the worker ends."""
    faulthandler.enable(2, all_threads=False)
    job = setup.job
    devices = VisibleDevices()
    os.environ.update(setup.variables)
    _enter_folders(setup, server)
    with _exiting_at_a_limit():
        shell = OwnerShell(server.site, server.agent, job, setup.name)
        client = Client(shell, InheritedOptions(setup.environment))
        runner = MainRunner(shell, client, WorkerGate(shared_word(gate_fd)), devices)
        shell.endpoint.router.add(ProcessReporter(shell))
        shell.start(runner.role)
    current.client = client
    shell.tell(shell.agent, FollowMembers())
    if job.as_ray:
        ray_shim.activate()
    if job.log_format is not None:
        logs.configure_root_logger(*job.log_format)
    try:
        run_setup_hook(setup.environment)
    except BaseException:
        error = RuntimeEnvSetupError(f"worker_process_setup_hook failed:\n{traceback.format_exc()}")
        runner.exit.leave(WorkerExiting(ExitReason.SETUP_RAISED, pickle.dumps(error)))
    shell.tell(shell.agent, WorkerReady())
    runner.serve()


@contextlib.contextmanager
def _exiting_at_a_limit() -> Iterator[None]:
    """Exits quietly if a system limit is hit. The agent tries again, and tells the driver."""
    try:
        yield
    except Exception as error:
        if code := shortage_in(error):
            os._exit(SHORTAGE_STATUS + code)
        raise


def _enter_folders(setup: WorkerSetup, server: ForkServerSetup) -> None:
    """Sets `sys.path` and the working folder."""
    sys.path[:] = _import_path(setup, server)
    folder = setup.working_dir or setup.job.cwd
    if os.path.isdir(folder):
        os.chdir(folder)
    if setup.working_dir or setup.modules:
        inherited = os.environ.get("PYTHONPATH", "")
        paths = filter(None, [setup.working_dir, *setup.modules, inherited])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def _import_path(setup: WorkerSetup, server: ForkServerSetup) -> list[str]:
    """The environment's own code comes first. An isolated one's packages precede the driver's."""
    drivers = [_in_this_copy(path, setup.working_dir) for path in setup.job.sys_path]
    drivers = [path for path in drivers if os.path.exists(path)]
    if not server.sees_drivers_packages:
        drivers = [path for path in drivers if not re.search(_IN_AN_INSTALLATION, path)]
    if setup.working_dir:  # The upload stands in for the folder that the driver runs in.
        drivers = [path for path in drivers if path != setup.job.cwd]
    paths = [setup.working_dir, *setup.modules]
    paths += setup.variables.get("PYTHONPATH", "").split(os.pathsep)
    paths += sys.path + drivers if server.is_isolated else drivers + sys.path
    return list(dict.fromkeys(path for path in paths if path))


def _in_this_copy(path: str, working_dir: str) -> str:
    """A job's driver runs in a copy of the upload, which has the same name on every node."""
    name = os.path.basename(working_dir)
    _, found, rest = path.partition(f"/{name}")
    return working_dir + rest if found and name.startswith(COPY_PREFIX) else path
