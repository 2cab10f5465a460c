"""Runs scripts on another machine, and copies files there, with the system's `ssh` and `rsync`.

A script travels on standard input, so nothing in it shows in any machine's list of processes.
No call asks the user anything, accepts an unknown host key, or waits without a limit.
"""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shoal._runtime.providers.base import ProviderError

CONNECT_TIMEOUT_S = 10
_LOGIN_TIMEOUT_S = 30.0
_SSH_FAILED = 255  # The exit status by which ssh tells its own failure from the command's.
_LINES_SHOWN = 4
_LONGEST_SHOWN = 700
_LONGEST_LINE = 2**20
_READ_SCRIPT = """exec bash --norc -c 'IFS= read -r -d "" script && eval "$script"'"""
_OPTIONS = {
    "BatchMode": "yes",
    "StrictHostKeyChecking": "yes",
    "NoHostAuthenticationForLocalhost": "no",
    "UpdateHostKeys": "no",
    "ConnectTimeout": CONNECT_TIMEOUT_S,
    "ServerAliveInterval": 5,
    "ServerAliveCountMax": 3,
    "ControlMaster": "no",
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "RequestTTY": "no",
    "RemoteCommand": "none",
    "LogLevel": "ERROR",
}
# ssh's hint for a changed host key would name the head's copy of known_hosts, which `up` replaces.
_REMOVAL_HINTS = ("remove with:", "ssh-keygen -f ", "Offending ", "Add correct host key in ")
_ADVICE = {  # By what ssh has said.
    "Host key verification failed": (
        "Check the machine's key, add it to your known_hosts, and run `shoal up` again."
    ),
    "Permission denied": (
        "Shoal cannot type a password or a passphrase, so the machine must accept a key."
    ),
}


class Login(NamedTuple):
    """The `auth` of a cluster.yaml. What is empty is left to ssh's own configuration."""

    user: str = ""
    key_file: str = ""
    port: int | None = None
    known_hosts: tuple[str, ...] = ()
    proxy_command: str = ""

    def flags(self) -> list[str]:
        flags = ["-l", self.user] if self.user else []
        if self.port:
            flags += ["-p", str(self.port)]
        if self.key_file:
            flags += ["-o", f"IdentityFile={_in_option(self.key_file)}", "-o", "IdentitiesOnly=yes"]
        if self.known_hosts:
            flags += ["-o", f"UserKnownHostsFile={' '.join(map(_in_option, self.known_hosts))}"]
        if self.proxy_command:
            flags += ["-o", f"ProxyCommand={self.proxy_command}"]
        return flags


class Connection:
    """The way to one machine. `on_step` is told of each step that begins there."""

    def __init__(
        self, host: str, login: Login, timeout_s: float, on_step: Callable[[str], object]
    ) -> None:
        self.host = host
        self._ssh = ["ssh", *(f"-o{key}={value}" for key, value in _OPTIONS.items())]
        self._ssh += login.flags()
        self._timeout_s = timeout_s
        self._on_step = on_step

    def run(self, script: str) -> dict[str, str]:
        """Runs a script that uses `step` and `result` of machine.sh, and returns its results."""
        results: dict[str, str] = {}
        said: deque[str] = deque(maxlen=_LINES_SHOWN)
        step = ""
        began = time.monotonic()

        def time_left_s() -> float:
            return began + (self._timeout_s if step else _LOGIN_TIMEOUT_S) - time.monotonic()

        with _started([*self._ssh, "--", self.host, _READ_SCRIPT]) as process:
            try:
                for line in _exchange(process, script.encode() + b"\0", time_left_s):
                    kind, _, rest = line.partition(" ")
                    if kind == "shoal-step":
                        said.clear()
                        self._on_step(step := rest)
                    elif kind == "shoal-result":
                        key, _, results[key] = rest.partition(" ")
                    elif line.strip() and not line.strip().startswith(_REMOVAL_HINTS):
                        said.append(line.strip()[:_LONGEST_SHOWN])
            except TimeoutError:
                if not step:
                    problem = f"Logging in took over {_LOGIN_TIMEOUT_S:g} s. {' '.join(said)}"
                    raise ProviderError(problem.strip()) from None
                raise self._too_slow(step) from None
        if process.returncode == 0 and step:
            return results
        raise _failure(step, process.returncode, " ".join(said))

    def copy(self, source: str, target: str, flags: Sequence[str]) -> None:
        """Copies a file, or the content of a folder, to an absolute path. Nothing is deleted."""
        self._on_step(step := f"copying {target}")
        source = os.path.realpath(source) + ("/" if os.path.isdir(source) else "")
        shell = " ".join(
            "'" + word.replace("'", "''") + "'" for word in self._ssh
        )  # As rsync reads.
        host = f"[{self.host}]" if ":" in self.host else self.host
        rsync = ["rsync", "-rlpt", "--protect-args", f"--rsh={shell}", *flags]
        deadline = time.monotonic() + self._timeout_s
        with _started([*rsync, "--", source, f"{host}:{target}"]) as process:
            try:
                said = list(_exchange(process, b"", lambda: deadline - time.monotonic()))
            except TimeoutError:
                raise self._too_slow(step) from None
        if process.returncode:
            raise _failure(step, process.returncode, " ".join(said[:_LINES_SHOWN]))

    def _too_slow(self, step: str) -> ProviderError:
        return ProviderError(
            f"The step {step!r} had not ended after {self._timeout_s:g} s. To allow more, raise "
            "provider.launch_timeout_minutes."
        )


def known_host_keys(login: Login, hosts: Sequence[str]) -> str:
    """The lines of this user's known_hosts for these machines."""
    files = list(login.known_hosts)
    if hosts and not files:
        for line in _output(["ssh", "-G", *login.flags(), "--", hosts[0]]).splitlines():
            key, *values = line.split()
            if key in ("userknownhostsfile", "globalknownhostsfile"):
                files += map(os.path.expanduser, values)
    names = hosts if login.port in (None, 22) else [f"[{host}]:{login.port}" for host in hosts]
    return "".join(
        _output(["ssh-keygen", "-q", "-F", name.lower(), "-f", file])
        for file in filter(os.path.isfile, files)
        for name in names
    )


def _in_option(path: str) -> str:
    return '"' + path.replace("%", "%%") + '"'


def _failure(step: str, status: int, said: str) -> ProviderError:
    if step and status != _SSH_FAILED:
        return ProviderError(f"The step {step!r} failed with status {status}. {said}".strip())
    what = f"The connection broke in the step {step!r}." if step else "Cannot log in."
    advice = [text for phrase, text in _ADVICE.items() if phrase in said]
    return ProviderError(" ".join([what, said.rstrip(".") + "." if said else "", *advice]).strip())


def _output(command: list[str]) -> str:
    deadline = time.monotonic() + _LOGIN_TIMEOUT_S
    with _started(command) as process:
        lines = list(_exchange(process, b"", lambda: deadline - time.monotonic()))
    return "" if process.returncode else "".join(f"{line}\n" for line in lines if line.strip())


@contextlib.contextmanager
def _started(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """In a session of its own, so that not even a proxy command has a terminal to ask on."""
    try:
        process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
            start_new_session=True,
        )
    except FileNotFoundError:
        raise ProviderError(f"{command[0]} is not installed on {os.uname().nodename}.") from None
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _exchange(
    process: subprocess.Popen[bytes], data: bytes, time_left_s: Callable[[], float]
) -> Iterator[str]:
    """Sends `data`, and yields lines of output until the process ends. Its input stays open."""
    assert process.stdin and process.stdout
    unfinished = b""
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        if data:
            os.set_blocking(process.stdin.fileno(), False)
            selector.register(process.stdin, selectors.EVENT_WRITE)
        while time_left_s() > 0:
            ready = [key.fileobj for key, _ in selector.select(min(time_left_s(), 1))]
            if process.stdin in ready:
                try:
                    data = data[os.write(process.stdin.fileno(), data) :]
                except BrokenPipeError:
                    data = b""
                if not data:
                    selector.unregister(process.stdin)
            if process.stdout in ready and (received := process.stdout.read(2**16)):
                *lines, unfinished = (unfinished[-_LONGEST_LINE:] + received).split(b"\n")
                yield from (line.decode(errors="replace").rstrip("\r") for line in lines)
            elif process.stdout in ready or process.poll() is not None:  # A proxy may outlive it.
                yield unfinished.decode(errors="replace")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(time_left_s())
                    return
    raise TimeoutError(f"{process.args!r} took too long.")
