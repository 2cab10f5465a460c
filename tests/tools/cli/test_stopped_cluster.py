"""What is said of nodes that were drained or stopped on purpose, and of the work that they had."""

import json
import os
import signal
import time

import pytest
from cluster_tools import Machine
from support import eventually, is_running

from shoal._tools.cli import status
from shoal.job_submission import JobSubmissionClient
from shoal.util.state import list_nodes

# Its exit hook keeps its node from ending as early as the head would.
SLOW_ACTOR = """
import atexit, time
ray.init(sys.argv[1])

@ray.remote(num_cpus=0, resources={"slow": 1}, lifetime="detached", name="slow")
class Slow:
    def __init__(self):
        atexit.register(time.sleep, 1.5)

ray.get(Slow.remote().__ray_ready__.remote())
"""

CLUSTER_FILE = """
max_workers: 1
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}}
  base: {resources: {CPU: 1}, min_workers: 1, max_workers: 1}
"""


class Evening:
    """One node is killed, one is drained, and then the cluster is stopped while jobs run."""

    def __init__(self, folder, machine):
        self._machine, self._state = machine, f"--state-dir={folder / 'state'}"
        address = machine.start_head(self._state, "--resources=head=9")
        before = machine.pids()
        machine.join(address, "--node-name=killed")
        (killed,) = set(machine.pids()) - set(before)
        machine.join(address, "--node-name=drained")
        machine.join(address, "--node-name=slow", "--resources=slow=9")
        os.kill(killed, signal.SIGKILL)
        machine.shoal("node", "drain", "drained")
        machine.python(SLOW_ACTOR, address)
        self._start_jobs(JobSubmissionClient(address))
        self.status = machine.shoal("status")
        machine.shoal("stop")

    def _start_jobs(self, client):
        def submit(name, node, **options):
            client.submit_job(
                entrypoint="echo begun; exec sleep 600",
                submission_id=name,
                entrypoint_resources={node: 1},
                **options,
            )

        submit("far", "slow")
        submit("retried", "head", retries=1)
        submit("array", "head", array="0-2%1")
        eventually(lambda: all(map(client.get_job_logs, ["far", "retried", "array_0"])))

    def read(self, *command):
        return json.loads(self._machine.shoal(*command, self._state, "--json"))


@pytest.fixture(scope="module")
def evening(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evening")
    with Machine(folder / "tmp") as machine, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_TMPDIR", str(machine.folder))
        yield Evening(folder, machine)


def test_status_tells_a_drained_node_from_a_dead_one(evening):
    assert ": 2 nodes, 1 dead, 1 drained or stopped\n" in evening.status
    assert "drained at 127.0.0.1: left. It was drained." in evening.status
    assert "killed at 127.0.0.1: dead." in evening.status


def test_the_head_records_the_stop_of_a_node_that_is_slower(evening):
    nodes = {node["node_name"]: node for node in evening.read("list", "nodes")}
    assert (nodes["slow"]["state"], nodes["slow"]["state_message"]) == ("DEAD", "It was stopped.")
    (actor,) = evening.read("list", "actors", "--detail")
    assert "its node has left" in actor["death_summary"] and "drained" not in actor["death_summary"]


def test_no_job_is_unknown_after_a_clean_stop(evening):
    jobs = {job["submission_id"]: job for job in evening.read("job", "list")}
    statuses = {name: job["status"] for name, job in jobs.items()}
    assert statuses == {"far": "FAILED", "retried": "PENDING", "array": "PENDING"}
    assert "has left the cluster" in jobs["far"]["message"]
    assert "had run before" in jobs["retried"]["message"]
    assert jobs["array"]["run_counts"] == {"PENDING": 2, "FAILED": 1}
    assert len(evening.read("job", "list", "--status=pending")) == 2
    assert evening.read("job", "list", "--status=running") == []


def test_a_node_that_ended_while_the_head_was_away_is_not_dated_at_the_restart(
    tmp_path, monkeypatch
):
    state = f"--state-dir={tmp_path / 'state'}"
    with Machine(tmp_path / "tmp") as machine:
        monkeypatch.setenv("SHOAL_TMPDIR", str(machine.folder))
        address = machine.start_head(state)
        (head,) = machine.pids()
        machine.join(address, "--node-name=far")
        (far,) = set(machine.pids()) - {head}
        os.kill(head, signal.SIGINT)
        eventually(lambda: not is_running(head))
        os.kill(far, signal.SIGKILL)
        killed_at = time.time()
        machine.start_head(state, f"--port={address.rpartition(':')[2]}")
        filters = [("node_name", "=", "far"), ("state", "=", "DEAD")]
        (node,) = eventually(lambda: list_nodes(filters=filters, detail=True))
    assert node.end_time_ms <= killed_at * 1000 and "last known to be up" in node.state_message


def test_status_says_in_plain_words_that_the_head_does_not_answer(tmp_path, monkeypatch):
    with Machine(tmp_path / "tmp") as machine:
        monkeypatch.setenv("SHOAL_TMPDIR", str(machine.folder))
        monkeypatch.setattr(status, "_TIMEOUT_S", 0.2)
        address = machine.start_head(f"--state-dir={tmp_path / 'state'}")
        (head,) = machine.pids()
        machine.join(address)
        os.kill(head, signal.SIGKILL)
        eventually(lambda: not is_running(head))
        with pytest.raises(TimeoutError, match=f"The head at {address} did not answer"):
            status.show_status(None, verbose=False, as_json=False)


def test_the_autoscaler_replaces_no_node_that_is_stopped_with_its_head(tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text(CLUSTER_FILE)
    with Machine(tmp_path / "tmp") as machine:
        state = f"--state-dir={tmp_path / 'state'}"
        address = machine.start_head(state, f"--autoscaling-config={file}")
        machine.join(address, "--resources=slow=1")
        machine.python(SLOW_ACTOR, address)
        eventually(lambda: len(machine.pids()) == 3)
        machine.shoal("stop")
        assert machine.pids() == []
        assert machine.shoal("list", "events", state).count("INSTANCE_LAUNCHED") == 1


def test_no_job_is_unknown_after_down(tmp_path):
    file, state = tmp_path / "cluster.yaml", f"--state-dir={tmp_path / 'state'}"
    file.write_text(f"{CLUSTER_FILE}provider: {{type: local, port: 0, directory: {tmp_path}}}")
    with Machine(tmp_path / "tmp") as machine:
        machine.shoal("up", str(file))
        submit = ["job", "submit", "--no-wait", "--submission-id=long", "--entrypoint-num-cpus=1"]
        machine.shoal(*submit, "--", "sh", "-c", "echo begun; exec sleep 600")
        eventually(lambda: "begun" in machine.shoal("job", "logs", "long"))
        machine.shoal("down", str(file))
        (job,) = json.loads(machine.shoal("job", "list", state, "--json"))
        assert job["status"] == "FAILED" and "has left the cluster" in job["message"]
        assert "NODE_DIED" not in machine.shoal("list", "events", state)
