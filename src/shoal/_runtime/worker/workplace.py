"""Gives a process the variables, `sys.path` and working folder of its job's workers."""

import os
import re
import sys

from shoal._runtime.environments.description import COPY_PREFIX
from shoal._runtime.node.config import ForkServerSetup, Workplace
from shoal._runtime.worker.devices import VisibleDevices
from shoal._support import ray_shim
from shoal._support.heavy_packages import RUN_TIME_VARIABLES
from shoal._support.module_graph import IN_AN_INSTALLATION


def enter_workplace(workplace: Workplace, server: ForkServerSetup) -> VisibleDevices:
    """Returns the node's devices, as they were before the environment could hide any."""
    devices = VisibleDevices()
    os.environ.update(workplace.variables)
    sys.path[:] = _import_path(workplace, server)
    _enter_folder(workplace)
    if workplace.working_dir or workplace.modules:
        inherited = os.environ.get("PYTHONPATH", "")
        paths = filter(None, [workplace.working_dir, *workplace.modules, inherited])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    if workplace.job.as_ray:
        ray_shim.activate()
    return devices


def reenter_workplace(workplace: Workplace) -> None:
    """For a worker whose fork server has entered it, but for what no import depends on."""
    os.environ.update(pair for pair in workplace.variables if pair[0] in RUN_TIME_VARIABLES)
    _enter_folder(workplace)  # It may have been made anew meanwhile.


def _enter_folder(workplace: Workplace) -> None:
    folder = workplace.working_dir or workplace.job.cwd
    if os.path.isdir(folder):
        os.chdir(folder)


def _import_path(workplace: Workplace, server: ForkServerSetup) -> list[str]:
    """The environment's own code comes first. An isolated one's packages precede the driver's."""
    job, working_dir = workplace.job, workplace.working_dir
    drivers = [_in_this_copy(path, working_dir) for path in job.sys_path]
    drivers = [path for path in drivers if os.path.exists(path)]
    if not server.sees_drivers_packages:
        drivers = [path for path in drivers if not re.search(IN_AN_INSTALLATION, path)]
    if working_dir:  # The upload stands in for the folder that the driver runs in.
        drivers = [path for path in drivers if path != job.cwd]
    paths = [working_dir, *workplace.modules]
    paths += dict(workplace.variables).get("PYTHONPATH", "").split(os.pathsep)
    paths += sys.path + drivers if server.is_isolated else drivers + sys.path
    return list(dict.fromkeys(path for path in paths if path))


def _in_this_copy(path: str, working_dir: str) -> str:
    """A job's driver runs in a copy of the upload, which has the same name on every node."""
    name = os.path.basename(working_dir)
    _, found, rest = path.partition(f"/{name}")
    return working_dir + rest if found and name.startswith(COPY_PREFIX) else path
