"""The morning after: events in node.log, in the lists, and in the state folder of a dead head."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from cluster_tools import Machine
from support import eventually, is_running

from shoal._core.protocol.messages import ClusterEvent, ExitStatus, WorkerRecord
from shoal._formats.control_records import DurableRecords
from shoal._runtime.net.node_folder import running_nodes
from shoal._runtime.node import node_log
from shoal._runtime.node.head.database import read_rows
from shoal._tools.cli.jobs import job_command
from shoal._tools.cli.ray.state import list_command as ray_list_command
from shoal._tools.cli.state import list_command
from shoal.job_submission import JobSubmissionClient
from shoal.util.state import list_cluster_events, list_tasks, list_workers

FORMAT_1 = Path(__file__).parents[2] / "formats" / "state-format-1"

FAULTS = """
import os, time
ray.init(sys.argv[1])
crash = ray.remote(max_retries=0, resources={"far": 1})(lambda: os._exit(7))
slow = ray.remote(timeout_s=0.1)(lambda: time.sleep(60))
ray.wait([crash.remote(), slow.remote()], num_returns=2)

@ray.remote(runtime_env={"env_vars": {"KEY": "a-secret-value"}})
class Broken:
    def __init__(self):
        raise KeyError(os.environ["KEY"])

ray.wait([Broken.remote().__ray_ready__.remote()])
"""


def run(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def events(*flags):
    return json.loads(run(list_command, "events", "--json", *flags).stdout)


def content_of(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes())
        for path in folder.iterdir()
        if path.is_file()
    }


def _has_saved_the_crash(state):
    workers = DurableRecords(read_rows(str(state / "control.db"))).restore("worker", WorkerRecord)
    return any(each.exit and each.exit.status == ExitStatus(code=7) for each in workers.values())


class Night:
    """A cluster loses a worker, a node and then its head, which is started again and stopped."""

    def __init__(self, folder, machine):
        self.state, self.killed = folder / "state", folder / "killed"
        address = machine.start_head(f"--state-dir={self.state}", "--node-timeout=3")
        machine.join(address, '--resources={"far": 1}')
        head, self.node = running_nodes(str(machine.folder))
        command = [sys.executable, "-m", "shoal", "list", "events", "--follow", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
            try:
                self.followed = [json.loads(follower.stdout.readline())]
                self._lose_node(machine, address, head)
                self._lose_head(address, head)
                machine.start_head(f"--state-dir={self.state}", f"--port={address.split(':')[1]}")
                while self.followed[-1]["kind"] != "HEAD_RECOVERED":
                    self.followed.append(json.loads(follower.stdout.readline()))
            finally:
                follower.kill()
        self.records = list_cluster_events(filters=[("severity", "=", "error")], detail=True)
        self.workers = list_workers(detail=True)
        (self.crashed_task,) = list_tasks(filters=[("error_type", "=", "WORKER_DIED")])
        self.lost_job = JobSubmissionClient(address).wait_job("running")
        self.ray_list = run(ray_list_command, "cluster-events", "--format=json").stdout
        machine.shoal("stop")

    def _lose_node(self, machine, address, head):
        machine.python(FAULTS, address)
        eventually(lambda: events("-f", "kind=WORKER_CRASHED"))
        eventually(lambda: events("-f", "kind=TASK_INTERRUPTED"))
        eventually(lambda: _has_saved_the_crash(self.state))
        self.node_log = Path(self.node.site.folder, "node.log").read_text()
        os.kill(self.node.pid, signal.SIGKILL)
        eventually(lambda: events("-f", "kind=NODE_DIED"))
        self.head_log = Path(head.site.folder, "node.log").read_text()

    def _lose_head(self, address, head):
        client = JobSubmissionClient(address)
        client.wait_job(client.submit_job(entrypoint="echo done", submission_id="ended"))
        client.submit_job(entrypoint="echo begun; exec sleep 600", submission_id="running")
        client.submit_job(entrypoint="true", submission_id="queued", entrypoint_num_cpus=99)
        eventually(lambda: client.get_job_logs("running"))
        os.kill(head.pid, signal.SIGKILL)
        self.head_killed_at = time.time()
        (lock,) = self.state.glob("control.db.lock+*")
        eventually(lambda: not is_running(int(lock.name.split("+")[1])))
        shutil.copytree(self.state, self.killed)


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    folder = tmp_path_factory.mktemp("night")
    with Machine(folder / "tmp") as machine, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_TMPDIR", str(machine.folder))
        patch.setenv("HOME", str(folder))
        yield Night(folder, machine)


def test_a_node_logs_its_own_events_and_the_head_all_of_them_once(night):
    assert "ERROR WORKER_CRASHED: Worker" in night.node_log
    assert "exited with status 7" in night.node_log
    lines = night.head_log.splitlines()
    kinds = sorted(line.split()[3].rstrip(":") for line in lines)
    assert kinds == [
        "ACTOR_DIED",
        "HEAD_STARTED",
        "NODE_DIED",
        "NODE_JOINED",
        "TASK_INTERRUPTED",
        "TIME_LIMIT",
        "WORKER_CRASHED",
    ]
    assert night.node.site.key in lines[-1] and lines[-1][:2] == "20"


def test_follow_goes_on_through_a_restart_and_repeats_nothing(night):
    ids = [each["event_id"] for each in night.followed]
    assert len(set(ids)) == len(ids)
    assert {"NODE_DIED", "JOB_SUCCEEDED"} <= {each["kind"] for each in night.followed}
    assert "not clean" in night.followed[-1]["message"]
    assert "away for at most" in night.followed[-1]["message"]


def test_rays_api_and_command_have_rays_fields(night):
    crash, death = [each for each in night.records if each.kind != "ACTOR_DIED"][:2]
    assert (crash.source_type, death["source_type"]) == ("RAYLET", "GCS")
    assert death.custom_fields == {"kind": "NODE_DIED", "node_id": night.node.site.node_id}
    first = json.loads(night.ray_list)[0]
    assert list(first) == ["severity", "time", "source_type", "message", "event_id"]


def test_no_event_shows_the_value_of_a_variable(night):
    (death,) = (each for each in night.records if each.kind == "ACTOR_DIED")
    assert "KeyError: '${KEY}'" in death.message and death.account
    assert "a-secret-value" not in night.head_log + night.ray_list


def test_a_crash_leads_to_its_task_and_its_worker_after_node_and_head_have_died(night):
    (crash,) = (each for each in night.records if each.kind == "WORKER_CRASHED")
    (worker,) = (each for each in night.workers if each.pid == int(crash.pid))
    assert (worker.is_alive, worker.exit_detail) == (False, "exited with status 7")
    assert night.crashed_task.worker_pid == worker.pid
    about_task = events(f"--state-dir={night.state}", "-f", f"task_id={night.crashed_task.task_id}")
    assert [each["kind"] for each in about_task] == ["TASK_INTERRUPTED"]


def test_the_time_that_the_head_was_down_is_not_counted_as_a_jobs_run(night):
    assert night.lost_job.run_time <= night.lost_job.end_time <= 1000 * night.head_killed_at
    assert "last known to be up at" in night.lost_job.message


def test_a_clean_stop_is_on_record_and_is_no_death(night):
    result = run(list_command, "events", "--state-dir", night.state)
    assert "Its head was stopped at" in result.stderr
    assert "INFO HEAD_STOPPED" in result.stdout.splitlines()[-1]


def test_filters_time_ranges_and_the_limit(night):
    folder = f"--state-dir={night.state}"
    of_node = events(folder, "-f", f"node_id={night.node.site.key}")
    kinds = [each["kind"] for each in of_node if each["kind"] != "ACTOR_DIED"]  # It ran anywhere.
    assert sorted(kinds) == ["NODE_DIED", "NODE_JOINED", "TASK_INTERRUPTED", "WORKER_CRASHED"]
    assert events(folder, "--since=1h") == events(folder) != []
    assert events(folder, "--until=1h") == events(folder, "--since=2999-01-01") == []
    assert events(folder, "--limit=1") == events(folder)[-1:]
    assert "NODE_DIED" in run(list_command, "events", folder, "-f", "kind=node_dead").stderr
    assert "only for `shoal list events`" in run(list_command, "tasks", "--since=1h").stderr
    assert "--state-dir is only for" in run(list_command, "objects", folder).stderr
    assert "needs a running cluster" in run(list_command, "events", folder, "--follow").stderr


def test_a_folder_left_by_kill_9_is_read_whole_and_unchanged(night):
    folder, before = f"--state-dir={night.killed}", content_of(night.killed)
    assert (night.killed / "control.db-wal").stat().st_size
    listed = run(job_command, "list", folder, "--json")
    statuses = {job["submission_id"]: job["status"] for job in json.loads(listed.stdout)}
    assert statuses == {"ended": "SUCCEEDED", "running": "UNKNOWN", "queued": "PENDING"}
    assert "had not been stopped" in listed.stderr
    assert "It was running when" in run(job_command, "status", folder, "running").stdout
    assert run(job_command, "logs", folder, "running").stdout == "begun\n"
    assert events(folder)[-1]["submission_id"] == "queued"
    assert content_of(night.killed) == before


def test_failed_tasks_and_dead_actors_and_nodes_are_read_from_a_folder(night):
    def listed(kind, condition):
        result = run(list_command, kind, f"--state-dir={night.killed}", "-f", condition, "--json")
        assert "as the head last saved them" in result.stderr and "restarted" not in result.stderr
        (record,) = json.loads(result.stdout)
        return record

    task = listed("tasks", "error_type=WORKER_DIED")
    assert task["task_id"] == night.crashed_task.task_id and task["worker_pid"]
    assert listed("actors", "state=DEAD")["class_name"] == "Broken"
    assert listed("nodes", "state=DEAD")["node_id"] == night.node.site.node_id


def test_the_default_folder_is_read_when_no_cluster_runs(night, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run(job_command, "list").exit_code == 255
    state = shutil.copytree(night.state, tmp_path / ".shoal" / "lab" / "state")
    result = run(job_command, "list")
    assert f"No cluster is running on this machine. This is read from {state}" in result.stderr
    assert "ended" in result.stdout
    assert run(job_command, "list", f"--address={night.node.site.control}").exit_code == 255


def test_the_releases_folder_is_read_as_it_is(tmp_path):
    state = shutil.copytree(FORMAT_1, tmp_path / "state")
    before = content_of(state)
    state.chmod(0o555)
    jobs = json.loads(run(job_command, "list", "--state-dir", state, "--json").stdout)
    assert jobs and "RUNNING" not in {job["status"] for job in jobs}
    assert "kept no events" in run(list_command, "events", "--state-dir", state).stderr
    assert content_of(state) == before
    with pytest.raises(ValueError, match="state folder: it has no"):
        run(job_command, "list", "--state-dir", tmp_path)


def test_a_log_that_has_grown_too_large_keeps_its_latest_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(node_log, "LARGEST_LOG", 4000)
    log = node_log.NodeLog(str(tmp_path))
    for number in range(200):
        log.write_event(ClusterEvent("", 0.0, "KIND", "INFO", "", f"two\nlines\x1b {number}", {}))
    log.trim()
    note, *lines = Path(log.path).read_text().splitlines()
    assert "Earlier lines were dropped" in note and 10 < len(lines) < 30
    assert lines[-1].endswith(r"INFO KIND: two lines\x1b 199")
