"""`shoal stack` and `shoal profile`, on a real cluster."""

import asyncio
import ctypes
import json
import linecache
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest
from debugging_tools import command, live_cluster, wait_for_file  # noqa: F401
from support import eventually

import shoal
from shoal.job_submission import JobSubmissionClient

pytestmark = pytest.mark.usefixtures("live_cluster")


def stacks(*arguments):
    return json.loads(command("stack", *arguments, "--json").stdout)


def sources(row):
    return [frame["source"] for stack in row["stacks"] for frame in stack["frames"]]


@shoal.remote
def waits(folder):
    (folder / "began").write_text(str(os.getpid()))
    wait_for_file(folder / "go")  # here
    return "done"


@shoal.remote
def holds_the_gil(folder):
    """The C library's `poll` returns -1 if a signal interrupts it."""
    handled = []
    for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGPROF:
        signal.signal(number, lambda number, _: handled.append(number))
    reading = os.open(folder / "pipe", os.O_RDWR)
    (folder / "began").touch()
    watched = (ctypes.c_int * 2)(reading, 1)
    return ctypes.PyDLL(None).poll(watched, 1, -1), handled  # with the GIL


def test_a_task_is_found_by_any_name_and_shows_only_its_own_frames(tmp_path):
    ref = waits.remote(tmp_path)
    pid = eventually(lambda: (tmp_path / "began").exists() and (tmp_path / "began").read_text())
    task_id = ref.task_id().hex()
    short = f"{task_id[16:22]}·{int(task_id[:16], 16)}"
    for subject in task_id, task_id[:20], ref.hex(), short, "waits", pid:
        (row,) = stacks(subject)
        (stack,) = row["stacks"]
        assert (row["pid"], stack["task_ids"]) == (int(pid), [task_id])
        assert [frame["function"] for frame in stack["frames"]] == ["waits", "wait_for_file"]
    text = command("stack").stdout
    assert 'wait_for_file(folder / "go")  # here' in text and "Driver of job" in text

    (row,) = json.loads(command("profile", "waits", "-d", "0.2", "--json").stdout)
    (call,) = row["tree"]
    assert call["seconds"] > 0 and call["children"][0]["source"].endswith("# here")
    assert "100%  waits (test_stacks.py:" in command("profile", "waits", "-d", "0.1").stdout
    assert ";waits;waits (test_stacks.py:" in command("profile", "-d", ".1", "--folded").stdout

    behind = shoal.remote(lambda _: None).remote(ref)
    assert "It has not started" in command("stack", behind.hex(), status=1).stdout
    (tmp_path / "go").touch()
    assert shoal.get([ref, behind]) == ["done", None]
    assert "It has finished" in command("stack", task_id, status=1).stdout
    assert "knows of no task" in command("stack", "nobody", status=1).stderr


def test_a_call_that_holds_the_gil_is_seen_and_not_interrupted(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    ref = holds_the_gil.remote(tmp_path)
    eventually((tmp_path / "began").exists)
    row = eventually(lambda: next((r for r in stacks() if "GIL" in r["note"]), None))
    assert sources(row)[-1].endswith("# with the GIL")
    assert f"holds_the_gil ({ref.task_id().hex()})" in row["note"]
    (tmp_path / "pipe").write_text("x")
    assert shoal.get(ref) == (1, [])
    assert command("logs", "--pid", str(row["pid"])).stdout == ""


def test_a_call_that_takes_the_gil_among_others_is_not_said_to_wait(tmp_path):
    @shoal.remote(max_concurrency=2)
    class Threads:
        def first(self):
            (tmp_path / "first").touch()
            wait_for_file(tmp_path / "go")

        def second(self):
            (tmp_path / "second").touch()
            ctypes.PyDLL(None).pause()  # with the GIL

    actor = Threads.options(name="gil").remote()
    actor.first.remote()
    eventually((tmp_path / "first").exists)
    second = actor.second.remote()
    eventually((tmp_path / "second").exists)
    (row,) = eventually(lambda: [r for r in stacks(second.hex()) if "GIL" in r["note"]])
    assert "not known" not in row["note"]
    assert len({stack["title"] for stack in row["stacks"]}) == 2

    os.kill(row["pid"], signal.SIGSTOP)
    (row,) = stacks("gil")
    assert "has been stopped" in row["note"] and second.task_id().hex() in row["note"]
    assert any(line.endswith("# with the GIL") for line in sources(row))
    os.kill(row["pid"], signal.SIGKILL)


def test_each_call_of_a_concurrent_actor_has_its_own_stack(tmp_path):
    @shoal.remote(max_concurrency=2)
    class Threads:
        def one(self):
            wait_for_file(tmp_path / "go")  # one

        def two(self):
            wait_for_file(tmp_path / "go")  # two

    @shoal.remote
    class Coroutines:
        async def outer(self):
            async for _ in self.inner():  # outer
                pass

        async def inner(self):
            yield await asyncio.Event().wait()  # inner

    threads, coroutines = Threads.options(name="pair").remote(), Coroutines.remote()
    one, _ = threads.one.remote(), threads.two.remote()
    calls = [coroutines.outer.remote() for _ in range(2)]
    eventually(lambda: command("stack", "pair", status=None).stdout.count("in wait_for_file") == 2)
    assert "could mean Task " in command("stack", "0" * 8, status=1).stderr
    (row,) = stacks(one.hex())
    assert [line[-5:] for line in sources(row) if "#" in line] == ["# one"]

    eventually(lambda: command("stack", "Coroutines", status=None).stdout.count("# inner"))
    (stack,) = eventually(
        lambda: [s for s in stacks("Coroutines")[0]["stacks"] if len(s["task_ids"]) == 2]
    )
    assert stack["title"] == "Coroutines.outer, awaiting"
    assert set(stack["task_ids"]) == {call.task_id().hex() for call in calls}
    assert [frame["source"][-7:] for frame in stack["frames"][:2]] == ["# outer", "# inner"]

    (tmp_path / "go").touch()
    eventually(lambda: "It is idle" in stacks("pair")[0]["note"])
    pid = stacks("pair")[0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    assert "has been stopped" in command("stack", "pair", status=1).stdout
    shoal.kill(threads)
    eventually(lambda: "It is dead" in command("stack", "pair", status=1).stdout)
    shoal.kill(coroutines)


def test_a_replica_is_found_by_its_deployment_and_its_coroutines_are_counted():
    async def handle(self):
        await asyncio.gather(*[wait() for _ in range(3)])

    async def wait():
        await asyncio.Event().wait()

    replica = shoal.remote(type("ServeReplica:default:Model", (), {"handle": handle})).remote()
    replica.handle.remote()
    eventually(lambda: "3 coroutines, awaiting" in command("stack", "Model", status=None).stdout)
    shoal.kill(replica)


def test_the_subprocesses_of_a_task_are_shown(tmp_path):
    @shoal.remote
    def starts_others():
        forked = multiprocessing.get_context("fork").Process(target=wait_for_file, args=(go,))
        forked.start()
        with subprocess.Popen(["cat", "-"], stdin=subprocess.PIPE):
            forked.join()

    go = tmp_path / "go"
    ref = starts_others.remote()
    eventually(lambda: "(cat), with no Python" in command("stack", ref.hex(), status=None).stdout)
    eventually(lambda: "in wait_for_file" in command("stack", ref.hex()).stdout)
    assert "wait_for_file (debugging" in command("profile", ref.hex(), "-d", "0.1").stdout
    go.touch()
    shoal.get(ref)


def test_a_job_that_is_no_shoal_program_and_a_driver_that_holds_the_gil(tmp_path):
    (tmp_path / "plain.py").write_text("import signal\nsignal.pause()  # plain\n")
    (tmp_path / "gil.py").write_text(
        "import ctypes, shoal\nshoal.init()\nctypes.PyDLL(None).pause()  # with the GIL\n"
    )
    jobs = JobSubmissionClient()
    plain, gil = (
        jobs.submit_job(entrypoint=f"{sys.executable} {tmp_path / script}")
        for script in ("plain.py", "gil.py")
    )
    eventually(lambda: "# plain" in command("stack", plain, status=None).stdout)
    eventually(lambda: "# with the GIL" in command("stack", gil, status=None).stdout)
    everything = command("stack").stdout
    assert everything.count("# plain") == everything.count("# with the GIL") == 1
    for job in plain, gil:
        jobs.stop_job(job)


def test_a_script_that_only_the_driver_has_is_shown_with_its_lines(tmp_path):
    source = "def cell(wait, path):\n    wait(path)  # in a notebook\n"
    linecache.cache["<cell-1>"] = (len(source), None, source.splitlines(True), "<cell-1>")
    names = {}
    exec(compile(source, "<cell-1>", "exec"), names)
    ref = shoal.remote(names["cell"]).remote(wait_for_file, tmp_path / "go")
    eventually(lambda: "# in a notebook" in command("stack", ref.hex(), status=None).stdout)
    (tmp_path / "go").touch()
    shoal.get(ref)


def test_an_actor_is_found_by_a_function_that_one_of_its_threads_runs(tmp_path):
    def objective():
        wait_for_file(tmp_path / "go")

    @shoal.remote(num_cpus=0)
    class Trial:
        def __init__(self, function):
            threading.Thread(target=function, daemon=True).start()

    actors = Trial.remote(objective), Trial.remote(lambda: wait_for_file(tmp_path / "go"))
    shoal.get([actor.__ray_ready__.remote() for actor in actors])
    (row,) = stacks("objective")
    assert actors[0]._actor_id.hex() in row["title"]
