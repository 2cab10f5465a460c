"""Times a driver that has only one port, `ray://`, on Shoal and with Ray Client.

    benchmarks/isolated python benchmarks/remote.py

Each engine starts a head of two CPUs, and the driver connects to its second port over loopback.
It exits with 1 when a case fails or misses its target.
"""

import argparse
import contextlib
import importlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time

import numpy as np
from harness import CASES, case, expect, pin_to_two_cores, rate, report, require_isolation

CLIENT_PORT = 10001
LARGE = 2**26
COMMANDS = {"shoal": ["-m", "shoal"], "ray": ["-m", "ray.scripts.scripts"]}


def round_trips(ray, submit):
    return rate(lambda: [expect(ray.get(submit(i)), i) for i in range(20)], 20, seconds=2)


@case("remote", "/s", 5)
def task_rtt(ray):
    return round_trips(ray, ray.remote(lambda x: x).remote)


@case("remote", "/s", 5)
def actor_rtt(ray):
    actor = ray.remote(type("Echo", (), {"echo": lambda self, x: x})).remote()
    return round_trips(ray, actor.echo.remote)


@case("remote", "GiB/s", 5)
def put_64mib(ray):
    """A task reads each array, so that it must have reached the cluster."""
    data = np.ones(LARGE, np.uint8)
    last = ray.remote(lambda array: int(array[-1]))
    return rate(lambda: expect(ray.get(last.remote(ray.put(data))), 1), LARGE / 2**30, seconds=3)


@case("remote", "GiB/s", 5)
def get_64mib(ray):
    """A task makes each array anew, so that the driver has no copy of it."""

    @ray.remote
    class Source:
        def __init__(self):
            self.data = np.ones(LARGE, np.uint8)

        def read(self):
            return self.data

    source = Source.remote()
    return rate(lambda: expect(ray.get(source.read.remote())[-1], 1), LARGE / 2**30, seconds=3)


def measure(engine):
    ray = importlib.import_module(engine)
    ray.init(f"ray://127.0.0.1:{CLIENT_PORT}")
    print(json.dumps({name: each.function(ray) for name, each in CASES.items()}))


@contextlib.contextmanager
def head(engine, folder):
    flags = ["--num-cpus=2", "--include-dashboard=false", f"--ray-client-server-port={CLIENT_PORT}"]
    command = [sys.executable, *COMMANDS[engine], "start", "--head", "--block", *flags]
    # Its own temporary folder, or Shoal's driver would find the head on this machine.
    variables = os.environ | {"SHOAL_TMPDIR": folder}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=variables, **quiet) as process:
        try:
            while process.poll() is None and not is_listening():
                time.sleep(0.2)
            yield
        finally:
            process.send_signal(signal.SIGTERM)


def is_listening():
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", CLIENT_PORT)) == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=COMMANDS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)
    require_isolation()
    pin_to_two_cores()
    figures = [{name: [] for name in CASES} for _ in COMMANDS]
    with tempfile.TemporaryDirectory() as folder:
        token_file = os.path.join(folder, "token")
        os.environ.update(
            SHOAL_TOKEN_FILE=token_file, RAY_AUTH_TOKEN_PATH=token_file, RAY_AUTH_MODE="token"
        )
        with open(token_file, "w") as file:
            file.write(secrets.token_hex())
        for _ in range(arguments.rounds):
            for engine, into in zip(COMMANDS, figures, strict=True):
                with head(engine, folder):
                    command = [sys.executable, __file__, "--measure", engine]
                    output = subprocess.check_output(command, text=True)
                for name, figure in json.loads(output.splitlines()[-1]).items():
                    into[name].append(figure)
    return report(list(CASES), list(COMMANDS), figures, arguments.rounds)


if __name__ == "__main__":
    sys.exit(main())
