"""Logs, progress bars, and the commands that show the cluster's state."""

import io
import json
import os
import re
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from support import eventually

import shoal
from shoal._tools.cli.commands import shoal as command
from shoal.job_submission import JobSubmissionClient
from shoal.util import state
from shoal.util.state.exception import RayStateApiException

pytestmark = pytest.mark.usefixtures("runtime")


def run(*arguments, status=0):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@shoal.remote
def say(text):
    print(text)
    print(f"{text} went wrong", file=sys.stderr)


@shoal.remote(max_restarts=1)
class Speaker:
    def __init__(self):
        print("awake")

    def say(self, text):
        print(text)

    def write(self, data):
        os.write(1, data)


def test_a_tasks_log_is_its_own():
    ids = [ref.task_id().hex() for ref in shoal.progress([say.remote("one"), say.remote("two")])]
    assert list(state.get_log(task_id=ids[0])) == ["one\n"]
    assert list(state.get_log(task_id=ids[1], suffix="err", encoding=None)) == [b"two went wrong\n"]
    assert re.fullmatch(r"\(say pid=\d+\) two\n", run("logs", ids[1], "--out").stdout)
    as_on_pages = f"{ids[1][16:22]}·{int(ids[1][:16], 16)}"
    assert run("logs", as_on_pages).stdout == run("logs", ids[1]).stdout
    pieces = as_json("logs", "--task", ids[0])
    assert [(p["stream"], p["task_id"]) for p in pieces] == [("stdout", ids[0]), ("stderr", ids[0])]
    assert "one" in run("logs", "--node", pieces[0]["node_id"][:6]).stdout
    names = state.list_logs(glob_filter=f"*-{pieces[0]['pid']}.*")
    assert "one\n" in "".join(state.get_log(filename=names["worker_out"][0]))


def test_an_actors_log_spans_its_restarts_and_outlasts_it():
    actor = Speaker.options(name="speaker", max_task_retries=-1).remote()
    actor_id = actor._actor_id.hex()
    following = state.get_log(actor_id=actor_id, follow=True)
    assert next(following) == "awake\n"
    shoal.get(actor.write.remote(b"from C\n"))
    assert next(following) == "from C\n"
    shoal.kill(actor, no_restart=False)
    assert next(following) == "awake\n"
    shoal.get(actor.say.remote("a\nb\nc"))
    shoal.kill(actor)
    assert "".join(state.get_log(actor_id=actor_id, tail=2)) == "b\nc\n"
    lines = [line.partition(") ")[2] for line in run("logs", "speaker").stdout.splitlines()]
    assert lines == ["awake", "from C", "awake", "a", "b", "c"]


def test_lists_as_tables_and_as_json():
    def fail():
        raise OSError("disk on fire")

    ref = shoal.remote(name="red\x1b[31m\nname")(fail).remote()
    with pytest.raises(OSError):
        shoal.get(ref)
    failed = ("list", "tasks", "--filter", "state=failed", "-f", "name!=say")
    heading, row = run(*failed).stdout.splitlines()
    assert heading.split()[:4] == ["TASK_ID", "ATTEMPT_NUMBER", "NAME", "STATE"]
    assert row.split()[:4] == [ref.task_id().hex(), "0", r"red\x1b[31m\nname", "FAILED"]
    assert "OSError: disk on fire" in run(*failed, "--detail").stdout
    assert as_json(*failed, "--detail") == [state.get_task(ref).asdict()]
    assert "Showing 0 of 1" in run(*failed, "--limit", 0).stderr
    assert as_json("list", "jobs")[0]["status"] == "RUNNING"
    assert "4 CPU" in run("list", "nodes").stdout
    assert run("list", "placement_groups").stdout == "No placement groups.\n"
    for kind in "actors", "objects", "workers":
        assert isinstance(as_json("list", kind), list)
    assert as_json("summary", "tasks") == state.summarize_tasks()
    assert re.search(r"TASKS +FAILED", run("summary").stdout)


def test_the_id_of_a_submitted_job_leads_to_its_log():
    client = JobSubmissionClient()
    client.wait_job(client.submit_job(entrypoint="true", submission_id="backup"))
    for arguments in ["backup"], ["--job", "backup"]:
        assert "`shoal job logs backup`" in run("logs", *arguments, status=1).stderr


def test_mistakes_are_named():
    assert "Did you mean 'tasks'" in run("list", "taks", status=2).stderr
    assert "KEY=VALUE" in run("list", "tasks", "-f", "state", status=2).stderr
    assert "Did you mean 'state'" in run("list", "tasks", "-f", "stat=x", status=1).stderr
    assert "no actor 'nobody'" in run("logs", "nobody", status=1).stderr
    assert "No runtime is running" in run("memory", "--address", "/nowhere", status=1).stderr
    with pytest.raises(RayStateApiException, match="Give one of"):
        state.get_log()


def test_memory_says_who_keeps_each_object(monkeypatch):
    @shoal.remote
    class Keeper:
        def keep(self, refs):
            self.refs = refs

    keeper, kept = Keeper.remote(), shoal.put(np.zeros(2**18))
    shoal.get(keeper.keep.remote([kept]))
    made = shoal.remote(name="make")(lambda: np.zeros(2**17)).remote()
    monkeypatch.setattr(sys.modules["__main__"], "results", [made], raising=False)
    view, kept_id = shoal.get(shoal.put(np.zeros(2**16))), kept.hex()
    shoal.wait([made])
    del kept
    first, second, third = as_json("memory")[:3]
    assert (first["object_id"], first["made_by"], first["place"]) == (kept_id, "put", "store")
    assert first["owner"] == f"driver (pid {os.getpid()})"
    assert [holder["process"].split(" (")[0] for holder in first["holders"]] == ["actor Keeper"]
    assert (second["made_by"], second["holders"][0]["reason"]) == (
        "make",
        "1 reference: results[...]",
    )
    assert third["size"] >= view.nbytes
    assert [holder["reference_type"] for holder in third["holders"]] == ["PINNED_IN_MEMORY"]
    assert "3.5 MiB in the store" in run("memory").stdout
    shoal.kill(keeper)
    eventually(lambda: kept_id not in run("memory").stdout)


def test_the_timeline_has_the_tasks_of_workers_at_once(tmp_path):
    shoal.get(shoal.remote(lambda: shoal.get(say.options(name="inner").remote("x"))).remote())
    assert "Wrote" in run("timeline", tmp_path / "trace.json").stdout
    events = json.loads((tmp_path / "trace.json").read_text())
    (inner,) = [event for event in events if event["name"] == "inner"]
    assert inner["ph"] == "X" and inner["dur"] > 0
    assert events == as_json("timeline") == shoal.timeline()


def test_progress_shows_rate_and_time_left_and_counts_failures(gate, tmp_path):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            (tmp_path / "drawn").touch()
            if re.search(r" 2/3 .*\d/s .* \d+:\d\d left", text):
                gate.open()
            return super().write(text)

    terminal = Terminal()

    @shoal.remote
    class Steps:
        def step(self, number):
            eventually((tmp_path / "drawn").exists)
            if number == 1:
                raise ValueError
            if number == 2:
                gate.wait()
            return number

    actor = Steps.remote()
    refs = shoal.progress((actor.step.remote(n) for n in range(3)), "steps", file=terminal)
    last = terminal.getvalue().split("\r")[-1]
    assert re.match(r"steps  \[#+\] 100%  3/3  1 failed", last) and last.endswith("\n")
    assert shoal.get(refs[::2]) == [0, 2]
    with pytest.raises(ValueError):
        shoal.get(refs[1])
    assert shoal.progress([], file=terminal) == []
    with pytest.raises(TypeError, match="takes ObjectRefs"):
        shoal.progress([1])
