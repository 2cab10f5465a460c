"""Builds runtime environments on a node: uploaded code, installed packages, and other Pythons.

Building runs in threads, and its result is posted back to the event loop. Programs share uploaded
modules and installed packages, but each has its own copy of a working_dir.
"""

import contextlib
import hashlib
import json
import os
import re
import signal
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shoal._core.protocol.messages import Job
from shoal._core.protocol.questions import Questions
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Site, can_enter
from shoal._runtime.node.launch import code_command
from shoal._runtime.node.runtime_envs.cache import FolderCache
from shoal._runtime.node.runtime_envs.commands import CommandRunner
from shoal._runtime.node.runtime_envs.environment import BuildFailed, Environment
from shoal._runtime.node.runtime_envs.existing_python import ExistingPython
from shoal._runtime.node.runtime_envs.installer import PipInstaller, UvInstaller
from shoal._runtime.node.runtime_envs.packages import Packages
from shoal._runtime.node.runtime_envs.program_folders import ProgramFolders, ProgramOnNode, Warn
from shoal._support.package_uris import LOCAL_SCHEME, package_name
from shoal._support.redaction import redact_values

_DEFAULT_TIMEOUT_S = 600
_MAX_REMEMBERED = 1000
_SPARE_VENVS = 8  # How many are kept when no program needs them.
_WORKING_DIR_VARIABLE = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
_JOB_VARIABLE = "SHOAL_JOB_ID"


OnBuilt = Callable[[Environment | BuildFailed], None]
"""Is given the environment, or why it could not be built."""


class _Key(NamedTuple):
    program: ProgramOnNode
    description: str  # The runtime_env, as JSON.
    driver_folder: str


class EnvironmentBuilder:
    """Builds each of a program's environments once, however many workers ask for it."""

    def __init__(
        self,
        loop: EventLoop,
        questions: Questions,
        site: Site,
        warn: Warn,
        hosts_library_helper: Callable[[str], bool],
    ) -> None:
        self.folders = ProgramFolders(
            loop, questions, site, self._release, warn, hosts_library_helper
        )
        self._loop = loop
        folder = os.path.join(site.folder, "environments")
        self._code = Packages(folder, self.folders)
        self._venvs = FolderCache(folder, _SPARE_VENVS)
        self._built: dict[_Key, Environment] = {}
        self._building: dict[_Key, list[OnBuilt]] = {}
        self._command_pids: set[int] = set()

    def prepare(self, worker: str, job: Job, description: str, on_built: OnBuilt) -> None:
        """The environment lasts at least until the worker is removed from `folders`."""
        program = self.folders.add_worker(worker, job)
        key = _Key(program, description, job.cwd)
        if key in self._built:
            self._loop.clock.after(0, on_built, self._built[key])
        elif key in self._building:
            self._building[key].append(on_built)
        else:
            self.folders.in_thread(program, partial(self._build_and_post, key, job))
            self._building[key] = [on_built]

    def close(self) -> None:
        for pid in list(self._command_pids):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        self.folders.close()

    def _release(self, program: ProgramOnNode) -> None:
        self._code.release(program)
        self._venvs.release(program)

    def _build_and_post(self, key: _Key, job: Job) -> None:
        result: Environment | BuildFailed
        try:
            result = self._build(key.program, job, json.loads(key.description or "{}"))
        except BuildFailed as error:
            result = error
        except Exception as error:
            result = BuildFailed(repr(error))
        self._loop.post(self._on_built, key, result)

    def _on_built(self, key: _Key, result: Environment | BuildFailed) -> None:
        if len(self._built) >= _MAX_REMEMBERED:
            self._built.clear()
        if isinstance(result, Environment):
            self._built[key] = result
        for on_built in self._building.pop(key):
            on_built(result)

    def _build(self, program: ProgramOnNode, job: Job, spec: dict[str, Any]) -> Environment:
        uri = spec.get("working_dir", "")
        folder_of = partial(self._code.folder_of, program, timeout_s=_timeout_s(spec))
        modules = [folder_of(module) for module in spec.get("py_modules", ())]
        working_dir = folder_of(uri) if uri.startswith(LOCAL_SCHEME) else ""
        known = {_JOB_VARIABLE: job.job_id, **os.environ}
        if job.submission is not None:
            known[_JOB_VARIABLE] = job.submission.submission_id
        installed = self._install(program, spec, known) if _packages(spec) else ""
        if uri and not working_dir:
            # An installation may have built extensions in its own copy.
            source = f"{installed}/source" if installed else folder_of(uri)
            working_dir = self.folders.copy_for(program, package_name(uri), source)
        elif not uri and not can_enter(job.cwd):
            working_dir = self.folders.copy_for(program, "", "")
            self._loop.post(self.folders.warn_of_missing_folder, program, job.cwd)
        variables = _variables(spec, known | {_WORKING_DIR_VARIABLE: working_dir})
        environment = Environment((), variables, working_dir, modules)
        if "py_executable" in spec or "conda" in spec:
            return self._with_existing_python(program, spec, environment, working_dir or job.cwd)
        if not installed:
            return environment
        venv = os.path.join(installed, "venv")
        path = variables.get("PATH") or os.environ.get("PATH", os.defpath)
        variables = {**variables, "VIRTUAL_ENV": venv, "PATH": f"{venv}/bin{os.pathsep}{path}"}
        python = os.path.join(venv, "bin", "python")
        return environment._replace(command=code_command(python), variables=variables)

    def _with_existing_python(
        self, program: ProgramOnNode, spec: dict[str, Any], base: Environment, folder: str
    ) -> Environment:
        def acquire(name: str, make: Callable[[str], None]) -> str:
            return self._venvs.acquire(name, program, make)

        py_executable, conda_name = spec.get("py_executable", ""), spec.get("conda", "")
        try:
            python = ExistingPython(py_executable, conda_name, base.variables, folder)
            return python.prepare(base, self._runner("Starting its Python", spec), acquire)
        except BuildFailed as error:
            raise BuildFailed(redact_values(str(error), base.variables)) from None

    def _runner(self, activity: str, spec: dict[str, Any]) -> CommandRunner:
        return CommandRunner(activity, _timeout_s(spec), self._command_pids)

    def _install(self, program: ProgramOnNode, spec: dict[str, Any], known: dict[str, str]) -> str:
        """Returns a folder with the packages in "venv", and a copied working_dir in "source"."""
        uri = spec.get("working_dir", "")
        digest = self._code.digest_of(program, uri, _timeout_s(spec)) if uri else ""
        packages = _packages(spec)
        tool = UvInstaller if spec.get("uv") else PipInstaller

        def make(folder: str) -> None:
            source = ""
            if uri.startswith(LOCAL_SCHEME):
                source = uri.removeprefix(LOCAL_SCHEME)
            elif uri:
                source = os.path.join(folder, "source")
                self._code.copy(program, uri, _timeout_s(spec), source)
            variables, lines, options = _requirements(spec, known | {_WORKING_DIR_VARIABLE: source})
            checks = bool(packages.get("pip_check") or packages.get("uv_check"))
            installer = tool(variables, source, self._runner("Installing", spec))
            try:
                installer.install(os.path.join(folder, "venv"), lines, options, checks)
            except BuildFailed as error:
                raise BuildFailed(redact_values(str(error), variables)) from None

        variables, lines, options = _requirements(spec, known | {_WORKING_DIR_VARIABLE: digest})
        settings = {k: value for k, value in variables.items() if k.startswith(("PIP_", "UV_"))}
        identity = json.dumps(
            [tool.name, lines, options, packages, digest, settings], sort_keys=True
        )
        name = "venv-" + hashlib.sha256(identity.encode()).hexdigest()[:16]
        return self._venvs.acquire(name, program, make)


def _timeout_s(spec: dict[str, Any]) -> float:
    timeout_s: float = spec.get("config", {}).get("setup_timeout_seconds", _DEFAULT_TIMEOUT_S)
    return timeout_s


def _packages(spec: dict[str, Any]) -> dict[str, Any]:
    return spec.get("uv") or spec.get("pip") or {}


def _variables(spec: dict[str, Any], known: dict[str, str]) -> dict[str, str]:
    return {name: _expand_variable(text, known) for name, text in spec.get("env_vars", {}).items()}


def _requirements(
    spec: dict[str, Any], known: dict[str, str]
) -> tuple[dict[str, str], list[str], list[str]]:
    """The installer's variables, lines and options."""
    variables = _variables(spec, known)
    packages = _packages(spec)
    options = packages.get("uv_pip_install_options") or packages.get("pip_install_options", [])
    expand = partial(_expand_requirement, known=known | variables)
    return variables, list(map(expand, packages["packages"])), list(map(expand, options))


def _expand_variable(text: str, known: dict[str, str]) -> str:
    """Fills in $NAME and ${NAME}. As in Ray, an unset one is kept, unless it is ${UPPER_CASE}."""

    def value(match: re.Match[str]) -> str:
        vanishes = re.fullmatch(r"\$\{[A-Z0-9_]+\}", match[0])
        return known.get(match[1] or match[2], "" if vanishes else match[0])

    return re.sub(r"\$(\w+)|\$\{(\w+)\}", value, text)


def _expand_requirement(text: str, known: dict[str, str]) -> str:
    """Fills in only ${NAME}, as pip does."""
    return re.sub(r"\$\{(\w+)\}", lambda match: known.get(match[1], ""), text)
