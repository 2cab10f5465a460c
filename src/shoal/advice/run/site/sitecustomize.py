"""On the path only under `shoal run --advise`.

Any interpreter that the program starts runs this, so it imports nothing of Shoal's until the
program does.
"""

import atexit
import os
import sys
import time


class _Tripwire:
    """Installs the probes as soon as the package `shoal.api` exists, before any name is taken."""

    def find_spec(self, name, path, target=None):
        if name != "shoal.api":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from shoal.advice.run.probes import install

            install()

        spec.loader.exec_module = execute_and_install
        return spec


def _report(pid, began, command):
    if os.getpid() == pid:
        from shoal.advice.run.report import print_report

        print_report(time.monotonic() - began, command)


def _begin():
    sys.meta_path.insert(0, _Tripwire())
    if os.environ.get("SHOAL_ADVICE", "").startswith(f"/proc/{os.getpid()}/"):
        command = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-c" else ""
        atexit.register(_report, os.getpid(), time.monotonic(), command)


def _give_way():
    """Leaves the path, and runs the `sitecustomize` that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if path != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_begin()
_give_way()
