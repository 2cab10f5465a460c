"""`breakpoint()` in tasks and actors, and `shoal debug`, on a real cluster."""

import asyncio
import bdb
import json
import linecache
import os
import signal
import subprocess
import sys

import pytest
from debugging_tools import command, live_cluster, wait_for_file  # noqa: F401
from forwarding import Forward
from support import eventually, run_python

import shoal
from shoal.exceptions import ActorDiedError, TaskCancelledError
from shoal.util.state import list_tasks

pytestmark = pytest.mark.usefixtures("live_cluster")


def paused(count=1):
    def listed():
        pauses = json.loads(command("debug", "--json").stdout)
        return len(pauses) == count and [pauses]

    return eventually(listed)[0]


def debug(subject, *lines):
    subject = subject if isinstance(subject, str) else subject.hex()
    return command("debug", subject, typed="".join(f"{line}\n" for line in lines)).stdout


def double(number):
    print("doubling")
    return 2 * number


@shoal.remote(max_retries=0)
def compute(x):
    breakpoint()
    y = double(x)
    return y


def test_a_paused_task_says_so_everywhere_and_can_be_stepped(capsys):
    ref = compute.remote(3)
    task_id = ref.task_id().hex()
    eventually(lambda: f"shoal debug {task_id} --address" in capsys.readouterr().err)
    (pause,) = paused()
    assert (pause["name"], pause["task_id"]) == ("compute", task_id)
    assert shoal.explain(ref).reason == "breakpoint"
    assert [each.reason for each in shoal.explain()] == ["breakpoint"]
    (row,) = list_tasks(filters=[("is_debugger_paused", "=", True)], detail=True)
    assert row.task_id == task_id
    assert "paused" in command("list", "tasks").output
    assert "paused at a breakpoint" in command("stack", task_id).stdout

    said = debug(ref, "x = 20", "where", "restart")  # The input ends, as with Ctrl-D.
    assert "Detached" in said and "cannot be restarted" in said and "_runtime" not in said
    said = debug(ref, "step", "step", "step", "step", "print(number + 1)", "continue")
    assert "21\n" in said and "_runtime" not in said and "no longer paused" in said
    assert shoal.get(ref) == 40
    paused(0)


def test_stepping_out_of_a_task_leaves_its_worker_untraced():
    ref = compute.remote(1)
    paused()
    assert "no longer paused" in debug(ref, "break double", "continue", *["next"] * 9)
    assert shoal.get(ref) == 2
    assert shoal.get(shoal.remote(lambda: (double(1), sys.gettrace())).remote()) == (2, None)


def test_of_several_paused_tasks_one_is_quit_and_one_cancelled():
    quitted = compute.remote(1)
    paused()
    cancelled = compute.remote(2)
    paused(2)
    assert "BdbQuit" in command("debug", typed="7\n0\nquit\n").stdout
    with pytest.raises(bdb.BdbQuit):
        shoal.get(quitted)
    shoal.cancel(cancelled)
    with pytest.raises(TaskCancelledError):
        shoal.get(cancelled)
    paused(0)
    assert "is not paused" in command("debug", cancelled.hex(), status=1).stderr


def test_a_killed_debugger_leaves_it_attachable_and_ctrl_c_stops_it(live_cluster, tmp_path):  # noqa: F811
    @shoal.remote
    def endless():
        import pdb

        pdb.set_trace()
        wait_for_file(tmp_path / "go")
        return "done"

    ref = endless.remote()
    paused()
    arguments = ["debug", "endless", "--address", f"ray://{live_cluster.address}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-m", "shoal", *arguments], **pipes) as debugger:
        debugger.stdin.write(b"until 999\n")
        paused(0)
        debugger.send_signal(signal.SIGINT)
        assert paused()[0]["function"] == "wait_for_file"
        debugger.kill()
    (tmp_path / "go").touch()
    assert "wait_for_file()" in debug(ref, "continue")
    assert shoal.get(ref) == "done"


def test_coroutines_and_threads_of_an_actor_are_debugged_each_by_itself():
    @shoal.remote
    class Coroutines:
        def __init__(self):
            self.event = asyncio.Event()

        async def first(self):
            shoal.util.pdb.set_trace()
            await self.event.wait()
            return "first"

        async def second(self):
            self.event.set()
            return "second"

    actor = Coroutines.remote()
    first = actor.first.remote()
    paused()
    second = actor.second.remote()
    said = debug(first, *["next"] * 3, "break", "continue")
    assert '-> return "first"' in said and "second" not in said
    assert shoal.get([first, second]) == ["first", "second"]

    @shoal.remote(max_concurrency=3)
    class Threads:
        def call(self, name):
            breakpoint()
            return name

    actor = Threads.remote()
    refs = [actor.call.remote(name) for name in "abc"]
    paused(3)
    assert shoal.explain(actor).reason == "breakpoint"
    assert "'b'" in debug(refs[1], "p name", "continue")
    assert shoal.get(refs[1]) == "b"
    shoal.cancel(refs[0])
    with pytest.raises(TaskCancelledError):
        shoal.get(refs[0])
    shoal.kill(actor)
    with pytest.raises(ActorDiedError):
        shoal.get(refs[2])
    paused(0)


def test_a_loop_in_a_script_that_only_the_driver_has():
    source = "def cell():\n    for i in 7, 8:\n        breakpoint()\n        pass  # its line\n"
    linecache.cache["<cell-2>"] = (len(source), None, source.splitlines(True), "<cell-2>")
    names = {}
    exec(compile(source, "<cell-2>", "exec"), names)
    ref = shoal.remote(names["cell"]).remote()
    paused()
    said = debug(ref, "list", "p i", "continue", "p i", "continue")
    assert "# its line" in said and "7\n" in said and "8\n" in said
    shoal.get(ref)


def test_variables_turn_breakpoints_off_and_post_mortem_debugging_on():
    variables = {"PYTHONBREAKPOINT": "0", "SHOAL_DEBUG_POST_MORTEM": "1"}
    options = {"runtime_env": {"env_vars": variables}}
    assert shoal.get(compute.options(**options).remote(1)) == 2
    ref = compute.options(**options).remote(None)
    assert paused()[0]["error"] == "TypeError"
    said = debug(ref, "p [number]", "up", "p [x, 1]", "continue")
    assert "unsupported operand" in said and "[None]" in said and "[None, 1]" in said
    with pytest.raises(TypeError):
        shoal.get(ref)


def test_the_end_of_a_driver_ends_what_it_left_paused(live_cluster):  # noqa: F811
    done = run_python(
        """
        import sys, time, shoal

        class Actor:
            def call(self):
                breakpoint()

        class Async:
            async def call(self):
                breakpoint()

        shoal.init(sys.argv[1])
        actors = [shoal.remote(Actor).options(max_concurrency=n).remote() for n in (1, 2)]
        actors.append(shoal.remote(Async).remote())
        refs = [actor.call.remote() for actor in actors]
        refs.append(shoal.remote(lambda: breakpoint()).remote())
        while {shoal.explain(ref).reason for ref in refs} != {"breakpoint"}:
            time.sleep(0.05)
        """,
        live_cluster.address,
    )
    assert done.stderr.count("is paused at a breakpoint") == 4
    assert "Waiting" not in done.stderr and "Traceback" not in done.stderr
    paused(0)


def test_a_driver_and_a_debugger_that_have_only_the_heads_port(live_cluster, tmp_path):  # noqa: F811
    forward = Forward(live_cluster.address)
    token_file = os.path.join(live_cluster.head_node.get_session_dir_path(), "token")
    (tmp_path / "app.py").write_text(
        f"""if True:
        import linecache, os, subprocess, sys, time, shoal

        shoal.init("ray://{forward.address}")
        linecache.getlines(__file__)
        os.unlink(__file__)

        @shoal.remote
        def far(x):
            breakpoint()
            return x  # its line

        ref = far.remote(1)
        while shoal.explain(ref).reason != "breakpoint":
            time.sleep(0.05)
        for name in "stack", "debug":
            command = [sys.executable, "-m", "shoal", name, "--address", "ray://{forward.address}"]
            subprocess.run(command, input=b"0\\nx = 'changed'\\ncontinue\\n", check=True)
        print(shoal.get(ref))
        """
    )
    variables = {**os.environ, "SHOAL_TOKEN_FILE": token_file, "SHOAL_TMPDIR": str(tmp_path)}
    try:
        done = subprocess.run(
            [sys.executable, tmp_path / "app.py"], env=variables, capture_output=True, text=True
        )
    finally:
        forward.cut()
    assert done.stdout.endswith("changed\n"), done.stderr
    assert done.stdout.count("# its line") == 2 and "subprocess.run(command" in done.stdout
    assert f"--address {forward.address}" in done.stderr


def test_the_prompt_gets_both_streams_of_its_own_thread_only():
    ref = compute.remote(1)
    paused()
    said = debug(
        ref,
        "import logging, sys, threading",
        "print('to', 'stderr', file=sys.stderr)",
        "log = logging.Logger('own'); log.addHandler(logging.StreamHandler(sys.stderr))",
        "log.error('a %s', 'record')",
        "p double(4)",
        "other = threading.Thread(target=print, args=('other', 'thread'))",
        "other.start(); other.join()",
        "continue",
    )
    assert all(text in said for text in ("to stderr", "a record", "doubling\n8"))
    assert "other thread" not in said and shoal.get(ref) == 2
    logged = command("logs", "--tail", "-1").stdout
    assert "other thread" in logged and "to stderr" not in logged


def test_an_idle_debugger_is_told_that_its_worker_has_died(live_cluster):  # noqa: F811
    ref = compute.remote(1)
    (pause,) = paused()
    arguments = [sys.executable, "-m", "shoal", "debug", ref.hex(), "--address"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*arguments, live_cluster.address], **pipes) as debugger:
        said = b""
        while not said.endswith(b"(Pdb) "):
            said += debugger.stdout.read(1) or pytest.fail(said.decode())
        os.kill(pause["pid"], signal.SIGKILL)
        assert debugger.wait(30) == 0
        assert b"Its process has ended." in debugger.stdout.read()
