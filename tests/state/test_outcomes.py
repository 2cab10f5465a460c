"""Retries, estimated durations, internal actors, searching and sorting, in lists and commands."""

import json
import os
import time

import pytest
from click.testing import CliRunner
from support import eventually

import shoal
from shoal._state.progress import function_progress, job_progress
from shoal._state.reader import StateReader, connect
from shoal._tools.cli.commands import shoal as command
from shoal.util import state
from shoal.util.queue import Queue

pytestmark = pytest.mark.usefixtures("runtime")


def run(*arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def listed(*arguments):
    return json.loads(run("list", *arguments, "--detail", "--json").stdout)


def test_a_retried_attempt_is_failed_as_in_ray_but_is_told_from_a_failure():
    @shoal.remote(name="thrice", max_retries=2, retry_exceptions=True)
    def fail():
        raise KeyboardLayoutError("first\nlast " + "x" * 300_000)

    class KeyboardLayoutError(Exception):
        pass

    ref = fail.remote()
    shoal.wait([ref])
    attempts = state.get_task(ref)
    assert [each.state for each in attempts] == ["FAILED"] * 3
    assert [each.outcome for each in attempts] == ["FAILED", "RETRIED", "RETRIED"]
    assert attempts[0].error_summary == "KeyboardLayoutError: first"
    table = run("list", "tasks", "-f", "name=thrice", "-f", "state=failed")
    assert table.stdout.count("FAILED (retried)") == 2 and "2 retried. For the 1 " in table.stderr
    heading, *rows = map(str.split, run("summary", "tasks").stdout.splitlines())
    counts = dict(zip(heading, next(row for row in rows if row[0] == "thrice"), strict=True))
    assert (counts["FAILED"], counts["RETRIED"]) == ("1", "2")
    task_id = attempts[0].task_id
    for text in (
        "keyboardlayouterror",
        task_id,
        ref.hex(),
        f"{task_id[16:22]}·{int(task_id[:16], 16)}",
    ):
        assert [row["name"] for row in listed("tasks", "--search", text)] == ["thrice"] * 3
    assert listed("tasks", "-f", f"node_id={attempts[0].node_id[:12]}")


def test_a_call_whose_actor_is_killed_has_a_duration_and_a_place_in_the_timeline():
    @shoal.remote(max_restarts=1, max_task_retries=1)
    class Fragile:
        def crash(self):
            time.sleep(0.1)
            os._exit(1)

    shoal.wait([Fragile.remote().crash.remote()])
    rows = listed("tasks", "-f", "name=Fragile.crash", "--sort=attempt_number")
    assert [row["outcome"] for row in rows] == ["RETRIED", "FAILED"]
    assert all(row["duration_s"] >= 0.1 and row["node_id"] for row in rows)
    assert "the call is retried" in rows[0]["error_message"]
    assert sum(event["name"] == "Fragile.crash" for event in shoal.timeline()) == 2
    durations = [row["duration_s"] for row in listed("tasks", "--sort=-duration_s")]
    assert durations[0] == max(filter(None, durations))
    assert "cannot be sorted" in run("list", "tasks", "--sort=required_resources").stderr


def test_the_commands_hide_internal_actors_and_util_state_lists_them():
    queue = Queue()
    queue.put(1)
    assert state.list_actors(filters=[("is_internal", "=", True)])[0].class_name == "_QueueActor"
    for kind in "actors", "tasks":
        for subcommand in "list", "summary":
            assert "_QueueActor" not in run(subcommand, kind).stdout
            assert "_QueueActor" in run(subcommand, kind, "--internal").stdout
        assert "--internal shows them" in run("list", kind).stderr


def test_progress_counts_each_task_once():
    slow = shoal.remote(name="in progress", num_cpus=shoal.cluster_resources()["CPU"])(time.sleep)
    shoal.get(slow.remote(0))
    refs = [slow.remote(1000) for _ in range(4)]

    def counts():
        (row,) = [
            r for r in function_progress(StateReader(connect(None))) if r["name"] == "in progress"
        ]
        return [row[column] for column in ("total", "finished", "running", "waiting", "cancelled")]

    eventually(lambda: counts() == [5, 1, 1, 3, 0])
    job_id = shoal.get_runtime_context().get_job_id()
    assert job_progress(StateReader(connect(None)))[job_id]["waiting"] == 3
    for ref in reversed(refs):
        shoal.cancel(ref, force=True)
    eventually(lambda: counts() == [5, 1, 0, 0, 4])
