"""Arrays, dependencies, gangs and other users' jobs, through the commands and on real processes."""

import importlib.util
import json
import re

import pytest
from job_tools import running
from namespaces import Network
from support import eventually

ALL_REDUCE = """
import torch, torch.distributed as group
group.init_process_group("gloo")
total = torch.tensor([group.get_rank() + 1])
group.all_reduce(total)
print("total", total.item(), "of", group.get_world_size())
group.destroy_process_group()
"""


def _ids(listing):
    return [each["submission_id"] for each in json.loads(listing.stdout)]


def test_an_array_has_a_log_for_each_run_and_its_failed_runs_go_again(job, tmp_path):
    line = f"i=$SHOAL_ARRAY_INDEX; printf run$i; [ $i != 4 -o -e {tmp_path}/mended ]"
    flags = ("--submission-id=sweep", "--array=0-4:2,9%2", f"--output={tmp_path}/%A-%2a.out")
    done = job("submit", *flags, line)
    assert done.exit_code == 1
    assert done.stdout == "\n".join(f"==> sweep_{i} <==\nrun{i}" for i in (0, 2, 4, 9))
    assert job("logs", "sweep_9").stdout == "run9"
    assert "1 failed" in job("list").stdout
    assert _ids(job("list", "--array=sweep", "--status=failed", "--json")) == ["sweep_4"]
    assert f"Output:    {tmp_path}/sweep-04.out" in job("status", "sweep_4").stdout

    (tmp_path / "mended").touch()
    assert job("rerun", "sweep").stdout == "Queued 1 run of job sweep again.\n"
    assert job("wait", "sweep").exit_code == 0
    assert (tmp_path / "sweep-02.out").read_text() == "run2"
    assert (tmp_path / "sweep-04.out").read_text() == "run4\n[Attempt 2 begins]\nrun4"
    assert job("rerun", "sweep").exit_code == 1


def test_each_run_has_its_own_files(job, tmp_path):
    (tmp_path / "code").mkdir()
    flags = ("--submission-id=fit", "--array=1-2", f"--working-dir={tmp_path}/code")
    assert job("submit", *flags, "echo $SHOAL_ARRAY_INDEX > result").exit_code == 0
    assert json.loads(job("fetch", "--json", "fit", tmp_path).stdout) == ["1/result", "2/result"]
    job("fetch", "fit_1", tmp_path)
    assert [(tmp_path / name).read_text() for name in ("result", "2/result")] == ["1\n", "2\n"]


def test_runs_are_stopped_by_id_or_by_filter(client, job):
    client.submit_job(entrypoint="sleep 600", submission_id="a", array="0-9", entrypoint_num_cpus=1)
    running(client, "a_1")
    waiting = json.loads(job("status", "--json", "a_2").stdout)
    assert waiting["status"] == "PENDING" and waiting["place"] == 1
    done = job("stop", "a_0", "nonesuch", "a_2")
    assert done.exit_code == 1 and "'nonesuch' does not exist" in done.stderr
    assert re.findall(r"Job (\w+): STOPPED", done.stdout) == ["a_0", "a_2"]
    running(client, "a_3")
    assert job("stop", "--array=a", "--status=pending").stdout == "Stopped 6 runs.\n"
    assert _ids(job("list", "--array=a", "--status=running", "--json")) == ["a_1", "a_3"]


def test_a_waiting_job_has_a_place_and_an_estimated_start(client, job):
    whole = {"entrypoint": "sleep 600", "entrypoint_num_cpus": 2, "time_limit_s": 3600}
    first = client.get_job_info(running(client, client.submit_job(**whole)))
    client.submit_job(**whole)
    third = client.submit_job(**whole)
    start_ms = eventually(lambda: client.get_job_info(third).estimated_run_time)
    assert (start_ms - first.run_time) / 1000 == pytest.approx(7200, abs=120)
    assert re.search(r"Place: +2 in the queue\n +Starts: .* estimated", job("status", third).stdout)
    assert client.list_jobs()[-1].message.startswith("It waits for 2 CPU")
    assert job("wait", "--timeout=0", third).exit_code == 254


def test_a_job_after_one_that_fails_is_cancelled(job):
    for name, after, line in ("a", (), "true"), ("b", "a", "exit 3"), ("c", "ab", "true"):
        flags = [f"--after={each}" for each in after]
        job("submit", "--no-wait", f"--submission-id={name}", *flags, line)
    done = job("wait", "--json", "a", "b", "c")
    assert done.exit_code == 3
    *_, last = jobs = json.loads(done.stdout)
    assert [each["status"] for each in jobs] == ["SUCCEEDED", "FAILED", "STOPPED"]
    assert last["run_time"] is None and re.search(r"\bb\b", last["message"])
    assert "does not exist" in job("submit", "--after=nonesuch", "true").stderr


def test_another_users_job_is_stopped_only_by_force(client, job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("LOGNAME", "ada")
        job("submit", "--no-wait", "--submission-id=hers", "--account=vision", "sleep 600")
    monkeypatch.setenv("LOGNAME", "bo")
    job("submit", "--no-wait", "--submission-id=his", "sleep 600")
    for flag, found in ("--user=ada", "hers"), ("--account=vision", "hers"), ("--me", "his"):
        assert _ids(job("list", flag, "--json")) == [found]
    for arguments in ["hers"], ["--account=vision"], ["--user="], []:
        assert job("stop", *arguments).exit_code
    assert json.loads(job("stop", "--status=pending,running", "--json").stdout) == ["his"]
    running(client, "hers")
    assert job("stop", "--force", "hers").exit_code == 0
    status = job("status", "hers").stdout
    assert "by ada, for the account vision" in status and "Stopped:   by bo" in status
    assert "--force" in job("delete", "hers").stderr
    assert job("delete", "--force", "hers", "his").exit_code == 0


def test_each_rank_of_a_gang_has_its_lines_and_its_file(job, tmp_path):
    flags = ("--submission-id=pair", "--nodes=2", f"--output={tmp_path}/%j.out")
    done = job("submit", *flags, "echo $SHOAL_NODE_RANK of $SHOAL_NUM_NODES")
    assert sorted(done.stdout.splitlines()) == ["[rank 0] 0 of 2", "[rank 1] 1 of 2"]
    assert job("logs", "--rank=1", "pair").stdout == "1 of 2\n"
    assert (tmp_path / "pair.1.out").read_text() == "1 of 2\n"
    assert len(set(json.loads(job("status", "--json", "pair").stdout)["node_ids"])) == 2
    assert "ranks 0 to 1" in job("logs", "--rank=2", "pair").stderr


def test_torchrun_needs_no_flags_in_a_gang_on_two_hosts(tmp_path):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch")
    (tmp_path / "train.py").write_text(ALL_REDUCE)
    with Network(tmp_path) as network:
        head, member = network.add_host(), network.add_host()
        member.join(head.start_head("--num-cpus=1"), "--num-cpus=1")
        log = head.shoal("job", "submit", "--nodes=2", "--", "torchrun", tmp_path / "train.py")
    assert "[rank 0] total 3 of 2\n" in log and "[rank 1] total 3 of 2\n" in log
