"""Arrays and gangs, while the head or a node fails."""

import re
import subprocess
import sys

import psutil
from job_tools import until
from support import eventually, is_running

from shoal._runtime.net.node_folder import running_nodes
from shoal.job_submission import JobStatus, JobSubmissionClient


def _shoal(*arguments):
    command = [sys.executable, "-m", "shoal", *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=60)


def test_an_array_that_is_half_done_outlasts_its_head(tmp_path):
    start = ("start", "--head", "--num-cpus=2", "--state-dir", tmp_path / "state")
    address = re.search(r"cluster at (\S+)", _shoal(*start, "--port=0"))[1]
    try:
        client = JobSubmissionClient(address)
        done = tmp_path / "done"
        hold = f"[ $i -lt 20 ] || {until(tmp_path / 'go')}"
        line = f"i=$SHOAL_ARRAY_INDEX; echo run $i; {hold}; echo $i >> {done}"
        client.submit_job(
            entrypoint=line, submission_id="a", array=range(40), entrypoint_num_cpus=1
        )
        halfway = {"SUCCEEDED": 20, "RUNNING": 2, "PENDING": 18}
        eventually(lambda: client.get_job_info("a").run_counts == halfway)
        lost = [run.submission_id for run in client.list_jobs(array="a", status="RUNNING")]
        (head,) = [n for n in running_nodes() if n.is_head and n.site.control == address]
        processes = psutil.Process(head.pid).children(recursive=True)
        psutil.Process(head.pid).kill()
        eventually(lambda: not any(is_running(each.pid) for each in processes))

        (tmp_path / "go").touch()
        _shoal(*start, "--port", address.rpartition(":")[2])
        assert client.wait_job("a", 90).run_counts == {"SUCCEEDED": 38, "FAILED": 2}
        assert [run.submission_id for run in client.list_jobs(array="a", status="FAILED")] == lost
        assert client.rerun_job("a") == 2
        assert client.wait_job("a", 90).status is JobStatus.SUCCEEDED
        assert sorted(map(int, done.read_text().split())) == list(range(40))
        assert client.get_job_logs("a_3") == "run 3\n"
    finally:
        _shoal("stop", "--address", address)


def test_a_gang_that_loses_a_node_begins_again_as_a_whole(cluster, tmp_path):
    cluster.add_node(num_cpus=0)
    nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
    client = JobSubmissionClient(cluster.address)
    job = client.submit_job(
        entrypoint="echo $$; [ $SHOAL_JOB_ATTEMPT = 1 ] || exec sleep 600",
        entrypoint_num_cpus=1,
        nodes=2,
        retries=1,
        output=tmp_path / "%n.out",
    )
    pids = [int(eventually(lambda n=n: client.get_job_logs(job, rank=n))) for n in (0, 1)]
    cluster.remove_node(nodes[0], allow_graceful=False)
    eventually(lambda: client.get_job_status(job) is JobStatus.PENDING)
    eventually(lambda: not any(map(is_running, pids)))
    cluster.add_node(num_cpus=1)
    details = client.wait_job(job, 90)
    assert details.status is JobStatus.SUCCEEDED and details.attempts == 2
    for rank, pid in enumerate(pids):
        written = (tmp_path / f"{rank}.out").read_text()
        assert re.fullmatch(rf"{pid}\n\n\[Attempt 2 begins]\n\d+\n", written)
