"""`JobSubmissionClient`, against a real cluster."""

import asyncio
import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from job_tools import ended, output, python, running, until
from support import eventually, is_running

from shoal._core.protocol.messages import LOG_BYTES_PER_JOB
from shoal._runtime.net.node_folder import running_nodes
from shoal.exceptions import AuthenticationError
from shoal.job_submission import JobErrorType, JobStatus, JobSubmissionClient


def test_a_job_is_described_from_submission_to_deletion(client):
    line, metadata = "echo out; echo err >&2; exit 7", {"owner": "me"}
    job = client.submit_job(
        entrypoint=line, submission_id="mine/1", metadata=metadata, entrypoint_num_cpus=0.5
    )
    details = ended(client, job)
    assert (job, details.status, details.driver_exit_code) == ("mine/1", "FAILED", 7)
    assert details.error_type is JobErrorType.JOB_ENTRYPOINT_COMMAND_ERROR
    assert details.message == "Its command exited with status 7. Its last line was: err"
    assert (details.entrypoint, details.metadata) == (line, metadata)
    assert details.entrypoint_num_cpus == 0.5
    assert 1.7e12 < details.start_time <= details.run_time <= details.end_time
    assert client.get_job_logs(job) == "out\nerr\n"
    assert client.list_jobs() == [details]
    assert not client.stop_job(job)
    with pytest.raises(RuntimeError, match="already exists"):
        client.submit_job(entrypoint="true", submission_id=job)
    with pytest.raises(RuntimeError, match=r"does not exist\. Did you mean 'mine/1'"):
        client.get_job_status("mine/2")
    assert client.delete_job(job) and not client.list_jobs()
    assert output(client, entrypoint="echo again", submission_id=job) == "again\n"


_USES_ITS_ENVIRONMENT = """
import json, os, ray, helper
ray.init(runtime_env={"env_vars": {"OWN": "own"}})

@ray.remote(num_cpus=0, resources={"desk": 1})
def look():
    import helper, ray
    return [helper.WORD, open("data.txt").read(), os.environ["GIVEN"], os.environ["OWN"]]

client = ray.get_runtime_context()._client
policy = [client.inherited.priority, client.job.job_policy.weight, client.job.job_policy.quota]
print(json.dumps([ray.get(look.remote()), policy, ray.get_runtime_context().get_job_id()]))
"""


def test_a_program_joins_the_cluster_with_the_environment_and_policy_of_its_job(client, tmp_path):
    (tmp_path / "app.py").write_text(_USES_ITS_ENVIRONMENT)
    (tmp_path / "helper.py").write_text("WORD = 'word'")
    (tmp_path / "data.txt").write_text("data")
    environment = {"working_dir": tmp_path, "env_vars": {"GIVEN": "given"}}
    policy = {"priority": 4, "weight": 3, "quota": {"CPU": 1}}
    log = output(client, entrypoint="python app.py", runtime_env=environment, **policy)
    seen, policy, job_id = json.loads(log)
    assert seen == ["word", "data", "given", "own"]
    assert policy == [4, 3.0, [["CPU", 10_000]]]
    (details,) = client.list_jobs()
    assert details.job_id == details.driver_info.id == job_id
    (tmp_path / "data.txt").write_text("changed")
    assert output(client, entrypoint="cat data.txt", runtime_env=environment) == "changed"


def test_a_runtime_of_its_own_inherits_nothing(client, tmp_path):
    (tmp_path / "file").touch()
    program = (
        "import ray; ray.init('local', num_cpus=1); print(ray.get(ray.remote(len).remote('')))"
    )
    environment = {"working_dir": tmp_path}
    assert output(client, entrypoint=python(program), runtime_env=environment) == "0\n"


def test_a_job_runs_where_its_resources_are(client):
    program = """
        import os, ray
        labels = ray.get_runtime_context().get_node_labels()
        print(labels["zone"], os.environ["CUDA_VISIBLE_DEVICES"])
    """
    assert output(client, entrypoint=python(program), entrypoint_num_gpus=1) == "b 0\n"
    output(client, entrypoint="true", entrypoint_label_selector={"zone": "b"})
    output(client, entrypoint="true")
    on_gpu, by_label, plain = (job.driver_node_id for job in client.list_jobs())
    assert on_gpu == by_label != plain


def test_jobs_without_cpus_run_a_few_at_a_time_and_leave_the_cpus_to_tasks(client, tmp_path):
    first = client.submit_job(entrypoint=until(tmp_path / "never"))
    needs_all = "import ray; print(ray.get(ray.remote(num_cpus=2)(lambda: 1).remote()))"
    assert output(client, entrypoint=python(needs_all)) == "1\n"
    running(client, client.submit_job(entrypoint=until(tmp_path / "never")))
    given = {"a": None, "b": 5, "c": -1, "d": 5, "e": 0}
    for name, priority in given.items():
        line = f"echo {name} >> {tmp_path}/order"
        client.submit_job(entrypoint=line, submission_id=name, priority=priority)
    expected = "Jobs that hold no CPU run 2 at a time. 4 jobs are ahead of it."
    eventually(lambda: client.get_job_info("c").message == expected)
    assert client.stop_job("e") and client.get_job_status("e") is JobStatus.STOPPED
    client.stop_job(first)
    ended(client, "c")
    assert (tmp_path / "order").read_text().split() == ["b", "d", "a", "c"]


def test_a_large_job_is_not_overtaken_but_one_that_cannot_run_is(client, tmp_path):
    def submit(name, **asks):
        line = f"echo {name} >> {tmp_path}/order"
        return client.submit_job(entrypoint=line, submission_id=name, **asks)

    running(client, client.submit_job(entrypoint=until(tmp_path / "go"), entrypoint_num_cpus=1))
    reasons = {
        submit("huge", entrypoint_num_cpus=3): "It needs 3 CPU. The largest node has 2 CPU.",
        submit("typo", entrypoint_resources={"dsek": 1}): "Did you mean 'desk'?",
        submit("zone", entrypoint_label_selector={"zone": "c"}): "No node has zone=c; there is 'b'",
        submit("large", entrypoint_num_cpus=2): "It waits for 2 CPU, which jobs",
        submit("small", entrypoint_num_cpus=1): "It waits for its turn",
    }
    ended(client, submit("other", entrypoint_resources={"desk": 1}))
    for job, reason in reasons.items():
        assert reason in client.get_job_info(job).message
    with pytest.raises(RuntimeError, match="has not ended"):
        client.delete_job("large")
    submit("urgent", entrypoint_num_cpus=2, priority=1)
    (tmp_path / "go").touch()
    ended(client, "small")
    assert (tmp_path / "order").read_text().split() == ["other", "urgent", "large", "small"]


_NEEDS_CPUS = """
    import ray
    from ray.util import placement_group

    @ray.remote(num_cpus=1)
    class Counter:
        def count(self):
            return 1

    ray.init()
    group = placement_group([{"CPU": 1}])
    assert group.wait(60)
    ray.util.remove_placement_group(group)
    length = ray.get(ray.remote(num_cpus=2)(len).remote("ab"))
    print(length, ray.get(Counter.remote().count.remote()))
"""


@pytest.mark.parametrize("quota", [None, {"CPU": 2}])
def test_programs_finish_although_their_commands_hold_every_cpu(client, quota):
    program, cpus = python(_NEEDS_CPUS), 2 if quota else 1
    jobs = [
        client.submit_job(entrypoint=program, entrypoint_num_cpus=cpus, quota=quota)
        for _ in range(2 // cpus + 1)
    ]
    *first, last = [ended(client, job) for job in jobs]
    assert [client.get_job_logs(job) for job in jobs] == ["2 1\n"] * len(jobs)
    assert last.run_time >= min(job.end_time for job in first), "it has taken what was lent"


def _family(folder, last):
    """A line that starts a child and a daemon, and a function that waits for their pids."""
    line = f"sleep 600 & echo $! > {folder}/a; (setsid sleep 600 & echo $! > {folder}/b); {last}"

    def pids():
        return [int(eventually(lambda p=folder / n: p.exists() and p.read_text())) for n in "ab"]

    return line, pids


def test_rays_variables_say_how_a_job_is_stopped(client):
    def submit(**variables):
        line = "trap 'echo interrupted' INT; echo $$; while :; do sleep 0.1; done"
        return client.submit_job(entrypoint=line, runtime_env={"env_vars": variables})

    job = submit(RAY_JOB_STOP_SIGNAL="SIGINT", RAY_JOB_STOP_WAIT_TIME_S="600")
    eventually(lambda: client.get_job_logs(job))
    client.stop_job(job)
    eventually(lambda: "interrupted" in client.get_job_logs(job))
    psutil.Process(int(client.get_job_logs(job).split()[0])).terminate()
    assert client.wait_job(job).driver_exit_code == -signal.SIGTERM
    assert "RAY_JOB_STOP_SIGNAL" in client.wait_job(submit(RAY_JOB_STOP_SIGNAL="SIGHUP")).message


def test_stopping_asks_first_and_then_kills_the_whole_tree(client, tmp_path):
    line, pids = _family(tmp_path, "trap 'echo asked' TERM; echo up; while :; do sleep 1; done")
    job = client.submit_job(entrypoint=line)
    eventually(lambda: client.get_job_logs(job))
    assert client.stop_job(job)
    details = ended(client, job)
    assert (details.status, details.driver_exit_code) == ("STOPPED", -signal.SIGKILL)
    assert "asked" in client.get_job_logs(job)
    assert not any(map(is_running, pids()))


def test_nothing_outlives_the_command(client, tmp_path):
    line, pids = _family(tmp_path, "trap '' TERM; kill 0")
    output(client, entrypoint=line)
    assert not any(map(is_running, pids()))


def test_the_time_limit_counts_only_running(client, tmp_path):
    running(client, client.submit_job(entrypoint="sleep 600", entrypoint_num_cpus=2))
    waits = client.submit_job(entrypoint="true", entrypoint_num_cpus=1, time_limit_s=0.05)
    late = ended(client, client.submit_job(entrypoint="sleep 600", time_limit_s=0.1))
    assert (late.status, late.error_type) == ("FAILED", "JOB_TIME_LIMIT_EXCEEDED")
    assert client.get_job_status(waits) is JobStatus.PENDING


def test_a_killed_supervisor_fails_its_job_and_leaves_nothing(client, tmp_path):
    line, pids = _family(tmp_path, "wait")
    job = client.submit_job(entrypoint=line)
    psutil.Process(pids()[0]).parent().parent().kill()
    assert ended(client, job).error_type is JobErrorType.JOB_SUPERVISOR_ACTOR_DIED
    eventually(lambda: not any(map(is_running, pids())))


def test_an_environment_that_cannot_be_built_fails_the_job(client):
    job = client.submit_job(entrypoint="true", runtime_env={"working_dir": "shoal://absent"})
    details = ended(client, job)
    assert details.error_type is JobErrorType.RUNTIME_ENV_SETUP_FAILURE
    assert "absent" in details.message


def test_a_log_is_followed_as_it_grows_with_its_characters_whole(client, tmp_path):
    job = client.submit_job(entrypoint=f"printf 'a\\303'; {until(tmp_path / 'go')}; printf '\\251'")

    async def follow():
        pieces = []
        async for piece in client.tail_job_logs(job):
            pieces.append(piece)
            (tmp_path / "go").touch()
        return pieces

    assert asyncio.run(follow()) == ["a", "é"]


def test_of_a_flood_the_end_is_kept(client):
    log = output(client, entrypoint=f"yes | head -c {4 * LOG_BYTES_PER_JOB}; echo end")
    note, _, kept = log.partition("\n")
    assert kept.endswith("y\nend\n") and LOG_BYTES_PER_JOB <= len(kept) <= 2.1 * LOG_BYTES_PER_JOB
    assert note == f"[{4 * LOG_BYTES_PER_JOB + 4 - len(kept):,} bytes of this log were not kept]"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"entrypoint": " "}, "empty"),
        ({"entrypoint": 3}, "entrypoint must be"),
        ({"entrypoint": "a\0"}, "NUL"),
        ({"entrypoint": "a" * 200_000}, "at most"),
        ({"submission_id": "a\nb"}, "printable"),
        ({"submission_id": ""}, "printable"),
        ({"metadata": {"a": 1}}, "dict of strings"),
        ({"runtime_env": {"workingdir": "."}}, "'working_dir'"),
        ({"entrypoint_num_cpus": -1}, "entrypoint_num_cpus"),
        ({"entrypoint_resources": {"CPU": 1}}, "num_cpus"),
        ({"priority": 1.5}, "integer"),
        ({"weight": 0}, "greater than 0"),
        ({"quota": {"cpu": 1}}, "'CPU'"),
        ({"time_limit_s": 0}, "greater than 0"),
    ],
)
def test_a_bad_job_is_refused_at_once(client, arguments, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        client.submit_job(**{"entrypoint": "true", **arguments})
    assert not client.list_jobs()


def test_a_client_on_another_machine_needs_the_token(client, tmp_path, monkeypatch):
    address = client.get_address()
    token_file = next(n.site.token_file for n in running_nodes() if n.site.control == address)
    monkeypatch.setenv("SHOAL_TMPDIR", str(tmp_path))
    with pytest.raises(AuthenticationError, match="no token"):
        JobSubmissionClient(address)
    (tmp_path / "wrong").write_text("x" * 32)
    monkeypatch.setenv("SHOAL_TOKEN_FILE", str(tmp_path / "wrong"))
    with pytest.raises(AuthenticationError, match="refused the token"):
        JobSubmissionClient(address)
    monkeypatch.setenv("SHOAL_TOKEN_FILE", token_file)
    assert output(JobSubmissionClient(address), entrypoint="echo far") == "far\n"
    with socket.socket() as closed, pytest.raises(ConnectionError, match="Could not reach"):
        closed.bind(("127.0.0.1", 0))
        JobSubmissionClient(f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_rays_names_work_on_the_runtime_of_a_plain_init():
    program = """
import time, ray
from ray.job_submission import JobStatus, JobSubmissionClient
ray.init("local", num_cpus=1)
client = JobSubmissionClient()
job = client.submit_job(entrypoint="python -c 'import ray; ray.init(); print(len(ray.nodes()))'")
while client.get_job_status(job) not in {JobStatus.SUCCEEDED, JobStatus.FAILED}:
    time.sleep(0.01)
print(client.get_job_status(job), client.get_job_logs(job))
"""
    command = [sys.executable, "-m", "shoal", "run", "-c", program]
    assert subprocess.check_output(command, text=True, timeout=90).split() == ["SUCCEEDED", "1"]
