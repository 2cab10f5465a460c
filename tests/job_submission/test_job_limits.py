"""What a command may use on its node, and where its whole log goes."""

import re
import shutil

import pytest
from job_tools import output, python, running
from support import eventually

from shoal.job_submission import JobErrorType, JobStatus

MIB = 2**20


def test_the_memory_of_all_a_jobs_processes_counts_together(client):
    program = """
        import os, time
        if os.fork() == 0 and os.fork():
            os._exit(0)  # Its child is now a daemon.
        held = b"x" * (40 * 2**20)
        time.sleep(600)
    """
    job = client.wait_job(client.submit_job(entrypoint=python(program), entrypoint_memory=64 * MIB))
    assert job.error_type is JobErrorType.JOB_OUT_OF_MEMORY and job.driver_exit_code == -9
    held = re.search(r"it held ([\d.]+) MiB, more than the 64 MiB that it asked for", job.message)
    assert 64 < float(held[1]) < 110


def test_pages_that_processes_share_count_once(client):
    program = """
        import os, subprocess, time
        held = b"x" * (40 * 2**20)
        for _ in range(4):
            if os.fork() == 0:
                time.sleep(600)
        end = time.monotonic() + 0.5  # Long enough to be measured several times.
        while time.monotonic() < end:
            subprocess.run("true")
    """
    output(client, entrypoint=python(program), entrypoint_memory=64 * MIB)


def test_a_command_sees_only_its_own_gpus_and_its_tasks_see_theirs(client):
    program = """
        import os, ray
        show = lambda: os.environ["CUDA_VISIBLE_DEVICES"]
        print([show(), ray.get(ray.remote(num_cpus=0, num_gpus=1)(show).remote())])
    """
    assert output(client, entrypoint=python(program)) == "['', '0']\n"
    assert output(client, entrypoint="echo $CUDA_VISIBLE_DEVICES", entrypoint_num_gpus=1) == "0\n"


def test_commands_share_a_gpu_by_its_memory(client, job):
    holder = running(client, client.submit_job(entrypoint="sleep 600", entrypoint_gpu_memory=2**35))
    details = client.get_job_info(holder)
    assert (details.entrypoint_gpu_memory, details.entrypoint_num_gpus) == (2**35, None)
    assert (
        job("submit", "--entrypoint-gpu-memory=48G", "echo $CUDA_VISIBLE_DEVICES").stdout == "0\n"
    )
    large = job("submit", "--no-wait", "--entrypoint-gpu-memory=49G", "true").stdout.strip()
    eventually(lambda: "It waits for 49 GiB" in client.get_job_info(large).message)
    capped = client.submit_job(entrypoint="true", entrypoint_gpu_memory=2**35, quota={"GPU": 0.25})
    assert "whole quota of 0.25 GPU" in client.get_job_info(capped).message
    client.stop_job(holder)
    assert client.wait_job(large).status is JobStatus.SUCCEEDED
    misplaced = job("submit", "--entrypoint-resources=gpu_memory=1G", "true")
    assert "Use --entrypoint-gpu-memory" in misplaced.stderr
    with pytest.raises(ValueError, match="not both"):
        client.submit_job(entrypoint="true", entrypoint_num_gpus=1, entrypoint_gpu_memory=2**30)


def test_the_output_file_has_more_than_the_head_keeps(client, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path)
    job = client.submit_job(
        entrypoint=f"echo first; head -c {20 * MIB} /dev/zero; echo last >&2",
        runtime_env={"working_dir": "code"},
        submission_id="noisy",
        output="logs/%j.out",
    )
    details = client.wait_job(job)
    assert details.status is JobStatus.SUCCEEDED and details.output == "logs/noisy.out"
    assert (tmp_path / details.output).read_bytes() == b"first\n" + bytes(20 * MIB) + b"last\n"
    kept = client.get_job_logs(job)
    assert "were not kept" in kept[:100] and kept.endswith("last\n")


def test_output_that_cannot_be_written_fails_the_job(client, tmp_path):
    (tmp_path / "file").touch()
    line = f"touch {tmp_path}/ran"
    job = client.wait_job(client.submit_job(entrypoint=line, output=tmp_path / "file" / "out"))
    assert job.error_type is JobErrorType.JOB_OUTPUT_FAILED and "Not a directory" in job.message
    assert not (tmp_path / "ran").exists()

    job = client.wait_job(client.submit_job(entrypoint="echo result", output="/dev/full"))
    assert job.error_type is JobErrorType.JOB_OUTPUT_FAILED and job.driver_exit_code == 0
    assert "lacks 7 B of its log: No space left on device" in job.message
    assert client.get_job_logs(job.submission_id) == "result\n"


def test_on_a_node_without_the_submitters_folder_the_output_is_fetched(
    client, tmp_path, monkeypatch
):
    (tmp_path / "laptop").mkdir()
    monkeypatch.chdir(tmp_path / "laptop")
    blocker = client.submit_job(entrypoint="sleep 600", entrypoint_num_cpus=2)
    job = client.submit_job(entrypoint="echo hi", entrypoint_num_cpus=1, output="run.log")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "laptop")
    client.stop_job(blocker)
    assert f"run.log is among the files of `shoal job fetch {job}`" in client.wait_job(job).message
    client.fetch_job_files(job, "fetched")
    assert (tmp_path / "fetched" / "run.log").read_text() == "hi\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"output": "out.log", "array": "0-3"}, "write over each other.*out-%a.log"),
        ({"output": "%a.log", "array": "0-3", "nodes": 2}, "%a-%n.log"),
        ({"output": "%a.log"}, "not an array"),
        ({"output": "%x.log"}, "means nothing"),
        ({"output": "."}, "is a folder"),
        ({"output": "file/out"}, "file is not a folder"),
        ({"output": "/dev/stdout"}, "must be a file"),
        ({"output": ""}, "empty"),
    ],
)
def test_a_bad_output_file_is_refused_at_once(client, tmp_path, monkeypatch, arguments, complaint):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=complaint):
        client.submit_job(entrypoint="true", **arguments)
