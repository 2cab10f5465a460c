"""Makes a virtual environment with uv, on top of the packages that the node has already."""

import contextlib
import glob
import os
import shutil
import signal
import site
import subprocess
import sys
import time
from collections.abc import Iterator

CONSTRAINT = "--constrain "
"""Marks a line that comes from a constraints file, which the node may not have."""

_LINES_SHOWN = 20
_STAND_IN = "shoal-stand-in"
_PIP_SOURCES = {
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS": "UV_FIND_LINKS",
}


class BuildFailed(Exception):
    pass


class Installer:
    def __init__(
        self, variables: dict[str, str], working_dir: str, timeout_s: float, pids: set[int]
    ) -> None:
        """A negative timeout is none. `pids` is kept up to date with the running processes."""
        self._variables = _for_uv(dict(os.environ)) | _for_uv(variables)
        self._working_dir = working_dir
        self._timeout_s = timeout_s
        self._deadline = 0.0
        self._pids = pids

    def install(self, folder: str, lines: list[str], options: list[str], checks: bool) -> None:
        self._deadline = time.monotonic() + self._timeout_s
        self._uv("venv", "--no-project", "--python", sys.executable, folder)
        version = f"python{sys.version_info[0]}.{sys.version_info[1]}"
        packages = os.path.join(folder, "lib", version, "site-packages")
        target = ("--python", os.path.join(folder, "bin", "python"))
        wanted = [line for line in lines if not line.startswith(CONSTRAINT)]
        limits = [line.removeprefix(CONSTRAINT) for line in lines if line.startswith(CONSTRAINT)]
        arguments = ["-r", _write(folder, "requirements.txt", wanted), *options]
        if limits:
            arguments += ["-c", _write(folder, "constraints.txt", limits)]
        no_index = self._variables.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on")
        if no_index and "--no-index" not in options:
            arguments.append("--no-index")
        inherit = [f"import site; site.addsitedir({home!a})" for home in _node_folders()]
        _write(packages, "zz-node.pth", inherit)  # Last, so the environment's own come first.
        with _stand_ins(packages):
            self._uv("pip", "install", *target, *arguments)
            if checks:
                self._uv("pip", "check", *target)

    def _uv(self, *arguments: str) -> None:
        with subprocess.Popen(
            [_find_uv(), "--color", "never", "--no-python-downloads", *arguments],
            env=self._variables,
            cwd=self._working_dir or None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        ) as process:
            self._pids.add(process.pid)
            try:
                left_s = None if self._timeout_s < 0 else self._deadline - time.monotonic()
                output, _ = process.communicate(timeout=left_s)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise BuildFailed(
                    f"Installing took over {self._timeout_s} s. Raise config.setup_timeout_seconds."
                ) from None
            finally:
                self._pids.discard(process.pid)
        if process.returncode:
            last_lines = "\n".join(output.strip().splitlines()[-_LINES_SHOWN:])
            raise BuildFailed(f"uv ended with status {process.returncode}:\n{last_lines}")


def _for_uv(variables: dict[str, str]) -> dict[str, str]:
    """uv does not read pip's variables, which is where many sites name their mirror."""
    translated = {
        ours: ("," if theirs == "PIP_FIND_LINKS" else " ").join(variables[theirs].split())
        for theirs, ours in _PIP_SOURCES.items()
        if variables.get(theirs)
    }
    return translated | variables


def _find_uv() -> str:
    with contextlib.suppress(ImportError, FileNotFoundError):
        import uv

        return str(uv.find_uv_bin())
    found = shutil.which("uv")
    if found is None:
        raise BuildFailed(
            f"Installing packages needs uv: run `{sys.executable} -m pip install uv`."
        )
    return found


def _node_folders() -> list[str]:
    """Where the node's packages are installed, in the order that imports find them."""
    sites = {site.getusersitepackages(), *site.getsitepackages()}
    return [home for home in sys.path if home in sites or _records_in(home)]


def _records_in(home: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(home), "*.dist-info", "METADATA"))


@contextlib.contextmanager
def _stand_ins(packages: str) -> Iterator[None]:
    """Shows uv the node's packages, as records that own no files.

    uv does not look through a .pth file. It would install the newest numpy over the node's, and
    the driver might then be unable to unpickle a task's arrays.
    """
    seen = set()
    for home in _node_folders():
        for source in _records_in(home):
            name = os.path.basename(os.path.dirname(source))
            project = name.partition("-")[0].lower().replace(".", "_")
            if project not in seen:
                seen.add(project)
                folder = os.path.join(packages, name)
                os.mkdir(folder)
                shutil.copyfile(source, os.path.join(folder, "METADATA"))
                with contextlib.suppress(FileNotFoundError):
                    wheel = os.path.join(os.path.dirname(source), "WHEEL")
                    shutil.copyfile(wheel, os.path.join(folder, "WHEEL"))
                _write(folder, _STAND_IN, [])
                _write(folder, "RECORD", [])
                _write(folder, "RECORD", [f"{name}/{file},," for file in os.listdir(folder)])
    yield
    for mark in glob.glob(os.path.join(glob.escape(packages), "*.dist-info", _STAND_IN)):
        shutil.rmtree(os.path.dirname(mark))


def _write(folder: str, name: str, lines: list[str]) -> str:
    path = os.path.join(folder, name)
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)
    return path
