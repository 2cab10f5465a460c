"""Launch scripts that were written for Ray, with Shoal as their `ray`."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml
from cluster_tools import Machine, address_in
from support import PATIENCE_S, eventually, is_running

import shoal

OUR_RAY = [sys.executable, "-m", "shoal._tools.cli.ray"]  # Never a `ray` that the PATH has.
SMALL = ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--num-gpus=0"]
WHO_IS_RAY = "import ray, shoal; print(ray.ObjectRef is shoal.ObjectRef)"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run(machine, *command, status=0, **options):
    options.setdefault("env", machine.environment)
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=90, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def ray(machine, *arguments, **options):
    return run(machine, *OUR_RAY, *arguments, **options)


def shoal_run(machine, *arguments, **options):
    return run(machine, sys.executable, "-m", "shoal", "run", *arguments, **options)


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "m") as machine:
        yield machine


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two nodes. The head is not at 127.0.0.1, as on a real machine."""
    with Machine(tmp_path_factory.mktemp("pair")) as machine:
        port = free_port()
        join = [*OUR_RAY, "start", f"--address=localhost:{port}", "--num-cpus=1", "--num-gpus=2"]
        with subprocess.Popen(join, env=machine.environment, stderr=subprocess.PIPE) as member:
            assert b"Could not reach" in member.stderr.readline()  # It waits for the head.
            flags = ["--node-ip-address", "127.0.0.2", "--num-cpus=1", "--num-gpus", "8"]
            ray(machine, "start", "--head", f"--port={port}", *flags, "--disable-usage-stats")
            assert member.wait(PATIENCE_S) == 0
        yield machine


def test_a_launch_script_runs_a_job_whose_tasks_have_shoal_as_ray(pair, tmp_path):
    folder = tmp_path / "my project"
    folder.mkdir()
    program = """
        import os, subprocess, sys
        import ray

        @ray.remote(num_gpus=1)
        def ask():
            return subprocess.getoutput("ray --help | grep -c Shoal")

        print("result", ray.get(ask.remote()), os.environ["MODE"], sys.argv[1:])
    """
    (folder / "train.py").write_text(textwrap.dedent(program))
    script = r"""
        set -eu
        export PYTHONPATH=/nowhere
        ray status | grep -c node_
        ray status | grep GPU | cut -d ' ' -f2
        ray list nodes | grep -c ALIVE
        ray list nodes | grep Total | awk '{print $2}'
        python3 -c 'import ray; ray.init(); print(len(ray.nodes()))'
        ray job submit --address="http://127.0.0.1:8265" \
            --runtime-env-json='{"working_dir": ".", "env_vars": {"PYTHONPATH": "/nowhere"}}' \
            -- MODE=fast python train.py "two words" '{"a": 1}'
    """
    (folder / "launch.sh").write_text(script)
    lines = shoal_run(pair, "launch.sh", cwd=folder).stdout.splitlines()
    assert lines[:5] == ["2", "0.0/10.0", "2", "2", "2"]
    assert """result 1 fast ['two words', '{"a": 1}']""" in lines
    assert lines[-1].startswith("Job 'raysubmit_") and lines[-1].endswith("' succeeded")


def test_a_job_can_be_watched_stopped_and_deleted(pair):
    at = {"env": pair.environment | {"RAY_ADDRESS": "http://localhost:8265"}}
    submit = ["job", "submit", "--submission-id=long", "--no-wait", "--verify=false"]
    done = ray(pair, *submit, "--", "echo begun; sleep 600", **at)
    assert "Job 'long' submitted successfully" in done.stdout
    eventually(lambda: ray(pair, "job", "logs", "long", **at).stdout == "begun\n")
    assert "Status for job 'long': RUNNING" in ray(pair, "job", "status", "long", **at).stdout
    assert "submission_id='long'" in ray(pair, "job", "list", **at).stdout
    assert "Job 'long' was stopped" in ray(pair, "job", "stop", "long", **at).stdout
    ray(pair, "job", "delete", "long", **at)
    assert "long" in ray(pair, "job", "status", "long", status=1, **at).stderr
    assert "' failed" in ray(pair, "job", "submit", "--", "exit", "3", status=1).stdout


def test_the_state_commands_have_rays_formats(pair, tmp_path):
    listed = ray(pair, "list", "nodes", "--format=json", "-f", "is_head_node=True").stdout
    (head,) = json.loads(listed)
    assert head["resources_total"]["GPU"] == 8
    (found,) = yaml.safe_load(ray(pair, "get", "nodes", head["node_id"]).stdout)
    assert found["node_ip"] == "127.0.0.2"
    assert "No resource" in ray(pair, "list", "placement-groups").stdout
    assert ray(pair, "summary", "objects", "--timeout=20").stdout
    assert "--units has no effect" in ray(pair, "memory", "--stats-only", "--units=GB").stderr
    ray(pair, "timeline", cwd=tmp_path)
    assert len(list(tmp_path.glob("timeline-*.json"))) == 1
    ray(pair, "health-check")


def test_status_shows_what_is_in_use_and_what_waits(pair):
    program = f"""
        import subprocess
        ray.init()
        ray.get(ray.util.placement_group([{{"GPU": 8}}]).ready())
        waiting = ray.util.placement_group([{{"GPU": 8}}])
        subprocess.run({[*OUR_RAY, "status", "-v"]})
    """
    status = pair.python(program)
    assert "\n 8.0/10.0 GPU\n" in status and "\n 0.0/2.0 GPU\n" in status
    assert status.partition("Idle:")[0].count("node_") == 1
    assert "1 placement group" in status.partition("Pending Demands:")[2]


def test_a_head_takes_the_token_that_a_script_has_generated(machine):
    machine.variables["HOME"] = machine.folder
    assert "--generate" in ray(machine, "get-auth-token", status=1).stderr
    token = ray(machine, "get-auth-token", "--generate").stdout
    ray(machine, "start", "--head", "--port=0", "--include-dashboard=false", *SMALL)
    assert machine.token_file().read_text() == f"{token}\n"
    (machine.folder / ".ray/auth_token").unlink()
    assert ray(machine, "get-auth-token").stdout == token


def test_a_node_without_the_token_cannot_join(pair, machine):
    address = pair.shoal("status").split()[2].rstrip(":")
    machine.variables["SHOAL_TOKEN_FILE"] = token_file = machine.folder / "token"
    token_file.write_text("not the token of that cluster")
    assert "refused the token" in ray(machine, "start", f"--address={address}", status=1).stderr


def test_stop_ends_the_nodes_that_start_made_and_no_others(machine):
    assert "No cluster" in ray(machine, "stop", "--force").stdout
    flags = ["--head", "--port=0", *SMALL]
    first = ray(machine, "start", *flags, "--redis-password=secret", "--plasma-directory", "x")
    assert "--redis-password has no effect" in first.stderr and "secret" not in first.stderr
    assert "--plasma-directory has no effect" in first.stderr
    second = ray(machine, "start", *flags)
    started = machine.pids()
    program = f"""
        import subprocess
        ray.init("local", num_cpus=1)
        subprocess.run({[*OUR_RAY, "stop", "-g", "20"]}, check=True)
        print(ray.get(ray.remote(lambda: "still here").remote()))
    """
    printed = machine.python(program)
    assert address_in(first.stdout) in printed and address_in(second.stdout) in printed
    assert printed.endswith("still here")
    assert len(started) == 2 and not any(map(is_running, started))
    assert "Could not find" in ray(machine, "health-check", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ("start --head --enable-resource-isolation", 1, "does not support --enable-resource"),
        ("start --head --redis-port=6379", 1, "Nor does Ray any longer. Write --port."),
        ("health-check --component=x", 1, "does not support --component"),
        ("list runtime-envs", 1, "keeps no list of runtime-envs"),
        ("up cluster.yaml", 2, "shoal up"),
    ],
)
def test_what_is_not_served_is_refused(machine, arguments, status, said):
    assert said in ray(machine, *arguments.split(), status=status).stderr
    assert machine.pids() == []


def test_shoal_run_takes_commands_and_scripts(machine, tmp_path):
    assert shoal_run(machine, "ray", "--version").stdout == "ray, version 2.61.0\n"
    script = tmp_path / "launch"
    script.write_text('#!/usr/bin/env sh\necho "$1"\nyes | head -1\nexit 7\n')
    for command in [script], ["sh", script], [shutil.which("sh"), script]:
        done = shoal_run(machine, *command, "a b", status=7)
        assert (done.stdout, done.stderr) == ("a b\ny\n", "")
    assert "is not one" in shoal_run(machine, "--advise", script, status=2).stderr
    script.write_text(f"#!/usr/bin/env python3\n{WHO_IS_RAY}")
    assert shoal_run(machine, script).stdout == "True\n"


def test_the_script_of_an_installed_ray_is_shoal_too(machine):
    program = "from ray.scripts.scripts import main; main()"
    assert "Shoal never" in shoal_run(machine, "-c", program, "disable-usage-stats").stdout


@pytest.mark.parametrize("shell", ["bash", "dash", "zsh"])
def test_shoal_env_makes_a_shell_use_shoal(machine, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    home = tmp_path / "it's $my folder"
    shutil.copytree(Path(shoal.__file__).parent, home / "shoal")
    other = tmp_path / "other"  # Another Python and another `ray` come first on the PATH.
    other.mkdir()
    for name in "python", "python3", "ray":
        (other / name).write_text("#!/bin/sh\necho other\n")
        (other / name).chmod(0o755)
    variables = {"PYTHONPATH": str(home), "PATH": f"{other}:{os.environ['PATH']}"}
    script = f"""
        eval "$({shlex.quote(sys.executable)} -m shoal env)"
        once="$PATH $PYTHONPATH"
        eval "$(python -m shoal env)"
        [ "$once" = "$PATH $PYTHONPATH" ] && echo same
        printf '%s\\n' "${{PATH%%:*}}"
        ray --version
        PYTHONPATH= python -c '{WHO_IS_RAY}'
    """
    done = run(machine, shell, "-c", script, env=machine.environment | variables)
    commands = str(home / "shoal" / "compat" / "bin")
    assert done.stdout.splitlines() == ["same", commands, "ray, version 2.61.0", "True"]
