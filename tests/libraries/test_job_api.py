"""Ray's own job clients against Shoal's head. No process of Ray's runs, apart from the clients."""

import os
import re
import subprocess
import sys
import textwrap

import pytest
from cluster_tools import Machine

TOKEN = "the-token-of-these-tests"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("head"), RAY_AUTH_TOKEN=TOKEN) as machine:
        flags = ["--head", "--port=0", "--node-ip-address=127.0.0.1", "--num-cpus=2"]
        started = machine._run(True, "-m", "shoal._tools.cli.ray", "start", *flags).stdout
        yield re.search(r"Dashboard: (http://[^/]+)", started)[1]


def with_rays_package(folder, *arguments):
    """Without the PYTHONPATH of `shoal run`, `import ray` finds Ray itself."""
    variables = os.environ | {"PYTHONPATH": "", "RAY_AUTH_TOKEN": TOKEN}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def test_rays_client_uploads_submits_follows_stops_and_deletes(url, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/__init__.py").write_text("WORD = 'größer'")
    (tmp_path / "app/main.py").write_text(
        "import os, ray, helpers\n"
        "print(ray.get(ray.remote(lambda: helpers.WORD).remote()), os.environ['KEY'])"
    )
    program = """
        import asyncio, sys
        import pytest, ray
        from ray.job_submission import JobStatus, JobSubmissionClient

        assert "shoal" not in sys.modules
        client = JobSubmissionClient(sys.argv[1])

        async def follow(job):
            return "".join([text async for text in client.tail_job_logs(job)])

        environment = {
            "working_dir": "app",
            "py_modules": ["helpers"],
            "env_vars": {"KEY": "a-secret"},
            "config": ray.runtime_env.RuntimeEnvConfig(setup_timeout_seconds=200),
        }
        job = client.submit_job(
            entrypoint="python main.py",
            runtime_env=environment,
            metadata={"by": "ray"},
            entrypoint_num_cpus=0.5,
            entrypoint_memory=2**30,
        )
        assert asyncio.run(follow(job)) == client.get_job_logs(job) == "größer a-secret\\n"
        info = client.get_job_info(job)
        assert (info.status, info.metadata) == (JobStatus.SUCCEEDED, {"by": "ray"})
        assert client.get_job_info(info.job_id).submission_id == job
        assert client.list_jobs() == [info] and "a-secret" not in str(info)

        waiting = client.submit_job(
            entrypoint="true", entrypoint_resources={"none": 1}, runtime_env={"pip": ["six"]}
        )
        assert client.get_job_status(waiting) == JobStatus.PENDING
        assert client.stop_job(waiting) and asyncio.run(follow(waiting)) == ""
        assert client.delete_job(waiting)
        with pytest.raises(RuntimeError, match="404"):
            client.get_job_info(waiting)
        with pytest.raises(RuntimeError, match=r"413.*100 MiB"):
            client._raise_error(
                client._do_request("PUT", "/api/packages/gcs/a.zip", data=bytes(101 * 2**20))
            )
        with pytest.raises(ray.exceptions.AuthenticationError, match="not the cluster's token"):
            JobSubmissionClient(sys.argv[1], headers={"Authorization": "Bearer wrong"})
    """
    done = with_rays_package(tmp_path, "-c", textwrap.dedent(program), url)
    assert done.returncode == 0, done.stderr


def test_rays_command_shows_a_jobs_output_and_its_failure(url, tmp_path):
    (tmp_path / "data").write_text("uploaded\n")
    submit = ["job", "submit", f"--address={url}", "--working-dir=.", "--", "cat", "data", "none"]
    done = with_rays_package(tmp_path, "-m", "ray.scripts.scripts", *submit)
    assert done.returncode == 1 and "uploaded\n" in done.stdout, done.stdout + done.stderr
    assert re.search(r"Job 'raysubmit_\w+' failed", done.stdout + done.stderr)
