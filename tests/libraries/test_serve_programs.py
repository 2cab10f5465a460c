"""Whole Serve programs: how they end, and the `serve` command."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from support import eventually

PATIENCE_S = 120
SERVE = ("-m", "ray.serve.scripts")

GREETER = """
    from ray import serve

    @serve.deployment
    class Greeter:
        greeting = "hello"

        def reconfigure(self, config):
            self.greeting = config["greeting"]

        def __call__(self, request):
            return self.greeting

    app = Greeter.bind()
"""


@pytest.fixture
def world(tmp_path):
    """An environment whose runtimes, and their files, are apart from those of other tests."""
    with tempfile.TemporaryDirectory(prefix="serve-") as folder:
        (tmp_path / "greeter.py").write_text(textwrap.dedent(GREETER))
        yield {**os.environ, "SHOAL_TMPDIR": folder, "PWD": str(tmp_path)}


def processes_in(world):
    """Those that this test has started, found by their working folder."""
    return [
        process
        for process in psutil.process_iter(["cwd", "status"])
        if process.info["cwd"] == world["PWD"] and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def greeting():
    time.sleep(0.1)
    try:
        response = httpx.get("http://127.0.0.1:8000/", timeout=PATIENCE_S)
    except httpx.TransportError:
        return None
    return response.text if response.is_success else None


def test_the_example_ends_cleanly_and_leaves_nothing_behind(run_example, world):
    done = run_example("serve_sentiment.py", env=world)
    assert "+3 Great and fast\n+0 Good but slow\n-2 Awful\n" in done.stdout
    assert "\nTraceback" not in done.stderr  # The lines of workers begin with their names.
    eventually(lambda: not processes_in(world))
    assert greeting() is None
    assert list(Path(world["SHOAL_TMPDIR"]).glob("*/*/*")) == []


def test_the_serve_command_says_when_there_is_no_cluster(shoal_run, world):
    assert "Could not find any running" in shoal_run(*SERVE, "status", status=1, env=world).stderr


def test_an_application_outlives_the_commands_that_manage_it(shoal_run, world, tmp_path):
    def shoal(*arguments):
        command = [sys.executable, "-m", "shoal", *arguments]
        subprocess.run(command, env=world, cwd="/", check=True, timeout=PATIENCE_S)

    def serve(*arguments):
        return shoal_run(*SERVE, *arguments, env=world).stdout

    deployment = {"name": "Greeter", "user_config": {"greeting": "welcome"}}
    application = {"import_path": "greeter:app", "deployments": [deployment]}
    archive = shutil.make_archive(f"{world['SHOAL_TMPDIR']}/code", "zip", tmp_path)
    application["runtime_env"] = {"working_dir": f"file://{archive}"}
    (tmp_path / "config.yaml").write_text(yaml.dump({"applications": [application]}))
    application["runtime_env"] = {"working_dir": "s3://bucket/code.zip"}
    (tmp_path / "bucket.yaml").write_text(yaml.dump({"applications": [application]}))
    shoal("start", "--head", "--port=0", "--num-cpus=2")
    try:
        serve("run", "--non-blocking", "--working-dir=.", "greeter:app")
        assert greeting() == "hello"
        assert yaml.safe_load(serve("status"))["applications"]["default"]["status"] == "RUNNING"
        refused = shoal_run(*SERVE, "deploy", "bucket.yaml", status=1, env=world)
        assert "Cannot deploy 'default'" in refused.stderr
        serve("deploy", "config.yaml")
        eventually(lambda: greeting() == "welcome", PATIENCE_S)
        serve("shutdown", "--yes")
        assert greeting() is None
    finally:
        shoal("stop")
