"""The `shoal job` commands."""

import json
import os
import signal
import subprocess
from functools import partial

import pytest
from job_tools import ended, job_command, python, run_job_command, running, until

from shoal._api.options.runtime_env_file import read_runtime_env
from shoal._tools.cli.parsing import parse_time


def test_arguments_reach_the_program_intact(client, tmp_path):
    words = [
        "a b",
        "",
        "--no-wait",
        "--",
        "$HOME",
        "*",
        "it's",
        '"',
        "x\ny",
        "é",
        os.fsdecode(b"\xff"),
    ]
    echo = python("import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv[1:]]))", *words)
    done = run_job_command(client.get_address(), "submit", "--", *echo, cwd=tmp_path)
    assert done.returncode == 0 and json.loads(done.stdout) == [str(tmp_path), *words]


@pytest.mark.parametrize(
    ("arguments", "status", "remark"),
    [
        (["--", "true"], 0, "SUCCEEDED"),
        (["--", "sh", "-c", "exit 42"], 42, "exited with status 42"),
        (["true && exit 3"], 3, "FAILED"),
        (["--", "sh", "-c", "kill -USR1 $$"], 128 + signal.SIGUSR1, "killed by SIGUSR1"),
        (["--", "no-such-program", "x"], 127, "Cannot run 'no-such-program'"),
        (["--", "/", "x"], 126, "Permission denied"),
        (["--time-limit=0.1s", "--", "sleep", "600"], 124, "time limit of 0.1 s"),
    ],
)
def test_the_exit_status_is_passed_on(job, arguments, status, remark):
    done = job("submit", *arguments)
    assert done.exit_code == status and remark in done.stderr


def test_every_flag_reaches_the_job(job, tmp_path):
    script = tmp_path / "my script"
    script.write_text("#!/bin/sh\necho $SHOAL_JOB_ID $FAST $SHOAL_JOB_QUOTA")
    script.chmod(0o755)
    (tmp_path / "env.yaml").write_text("working_dir: /\nenv_vars:\n  FAST: no\n")
    done = job(
        "submit",
        "--submission-id=all",
        f"--working-dir={tmp_path}",
        "--priority",
        "-2",
        f"--runtime-env={tmp_path}/env.yaml",
        '--metadata-json={"a": "b"}',
        "--weight=2",
        "--entrypoint-num-gpus=0.5",
        '--entrypoint-resources={"desk": 1}',
        "--quota=CPU=8,GPU=1",
        "--entrypoint-memory=1000B",
        '--entrypoint-label-selector={"zone": "b"}',
        "--time-limit=1h30m",
        "--",
        "./my script",
    )
    assert done.stdout == 'all no {"CPU": 8.0, "GPU": 1.0}\n'
    details = json.loads(job("status", "--json", "all").stdout)
    assert json.loads(job("list", "--json").stdout) == [details]
    expected = {
        "status": "SUCCEEDED",
        "priority": -2,
        "weight": 2,
        "time_limit_s": 5400,
        "metadata": {"a": "b"},
        "entrypoint_num_gpus": 0.5,
        "entrypoint_memory": 1000,
        "entrypoint_resources": {"desk": 1},
    }
    assert expected.items() <= details.items()


def test_a_job_is_listed_read_stopped_and_deleted(client, job):
    name = running(client, job("submit", "--no-wait", "echo hi\nsleep 600").stdout.strip())
    job("submit", "--no-wait", "--submission-id=big", "--entrypoint-num-cpus=9", "true")
    _, first, second = job("list").stdout.splitlines()
    assert first.split()[:2] == [name, "RUNNING"] and second.split()[:2] == ["big", "PENDING"]
    assert job("status", "big").stdout.startswith("Job big: PENDING. It needs 9 CPU")
    follows = job_command(client.get_address(), "logs", "--follow", name)
    with subprocess.Popen(follows, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"hi\n"
        assert job("logs", name).stdout == "hi\n"
        assert "Stop it first" in job("delete", name).stderr
        assert job("stop", name).stdout == f"Job {name}: STOPPED. It was stopped.\n"
        assert follower.wait(30) == 0
    assert job("delete", name).exit_code == 0
    assert "does not exist" in job("logs", name).stderr


def test_a_waiting_submitter_is_told_why_and_may_leave(client, tmp_path):
    hold = partial(client.submit_job, entrypoint=until(tmp_path / "go"))
    running(client, hold(entrypoint_num_cpus=2))
    flags = ("--submission-id=next", "--entrypoint-num-cpus=1", "true")
    command = job_command(client.get_address(), "submit", *flags)
    hears_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=hears_ctrl_c) as submitter:
        assert submitter.stderr.readline() == b"Submitted job next.\n"
        assert b"PENDING. It waits for 1 CPU" in submitter.stderr.readline()
        submitter.send_signal(signal.SIGINT)
        assert b"The job goes on" in submitter.stderr.read() and submitter.wait() == 130
    (tmp_path / "go").touch()
    assert ended(client, "next").status == "SUCCEEDED"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--quota=CPU"], "Write --quota=CPU=8"),
        (["--quota=CPU=1,CPU=2"], "given twice"),
        (['--quota={"CPU": "x"}'], "must be a number"),
        (["--time-limit=10 minutes"], "such as 90"),
        (["--time-limit=5:30"], "write 5m30s. For hours and minutes, write 5h30m"),
        (["--runtime-env-json={pip: []}"], "not valid JSON"),
        (["--runtime-env={}"], "--runtime-env-json"),
        (["--runtime-env=a", "--runtime-env-json={}"], "not both"),
        (["--metadata-json=[]"], "JSON object"),
        (["--working-dir=/no/such/folder"], "does not exist"),
    ],
)
def test_a_bad_flag_is_named(client, job, flags, complaint):
    done = job("submit", *flags, "--", "true")
    assert done.exit_code and complaint in done.stderr
    assert not client.list_jobs()


def test_times_as_people_write_them():
    written = ("90", "90s", "1.5m", "1m30s", "0:01:30", " 1M 30S ", "90000 ms", "9e1")
    assert {parse_time("--time-limit", text) for text in written} == {90}


def test_a_mistake_in_an_environment_file_has_its_line(tmp_path):
    path = tmp_path / "env.yaml"
    path.write_bytes(b"\xef\xbb\xbfpip: [numpy]\r\n\r\nenv_var: {}\r\n")
    with pytest.raises(ValueError, match=r"env.yaml, line 3: env_var: .*Did you mean 'env_vars'"):
        read_runtime_env(str(path))
