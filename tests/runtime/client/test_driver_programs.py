"""Whole programs: interrupted, killed, forked, or typed into IPython."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from support import eventually, is_running, run_python


def kill_if_running(process):
    if process.poll() is None:
        process.kill()


@pytest.fixture
def launch(tmp_path):
    """launch(program) starts it in a session of its own, as a terminal would."""
    with contextlib.ExitStack() as stack:

        def launch(program):
            process = psutil.Popen(
                [sys.executable, "-uc", textwrap.dedent(program)],
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
                env={**os.environ, "SHOAL_TMPDIR": str(tmp_path)},
            )
            stack.enter_context(process)
            stack.callback(kill_if_running, process)
            return process

        yield launch


def test_ctrl_c_at_the_terminal_interrupts_only_the_driver(launch):
    driver = launch("""
        import signal, time, shoal as ray
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @ray.remote
        class Keeper:
            pass

        keeper = Keeper.remote()
        ray.get(keeper.__ray_ready__.remote())
        try:
            ray.get(ray.remote(num_cpus=0)(lambda: print("asleep") or time.sleep(600)).remote())
        except KeyboardInterrupt:
            print(ray.get([keeper.__ray_ready__.remote(), ray.remote(lambda: 1).remote()]))
    """)
    assert "asleep" in driver.stdout.readline()
    os.killpg(driver.pid, signal.SIGINT)
    assert driver.stdout.read().endswith("[True, 1]\n") and driver.wait() == 0


@pytest.mark.parametrize("name", ["SIGINT", "SIGALRM"])
def test_interruptions_at_arbitrary_moments_leave_the_runtime_usable(name):
    program = """
        import os, random, signal, subprocess, sys, threading, shoal as ray

        number, armed, stop = getattr(signal, sys.argv[1]), False, False

        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt

        @ray.remote
        class Counter:
            value = 0

            def add(self):
                self.value += 1
                return self.value

        echo, count = ray.remote(lambda x: x), ray.remote(lambda n: (yield from range(n)))
        signal.signal(number, interrupt)
        ray.init("local", num_cpus=2, object_store_memory=2**28)
        counter, large = Counter.remote(), bytes(200_000)

        def work():
            assert ray.get(echo.remote(1)) == 1
            assert ray.get(echo.remote([ray.put(2)]))
            assert ray.get([echo.remote(i) for i in range(5)]) == list(range(5))
            first, second = ray.get([counter.add.remote(), counter.add.remote()])
            assert second == first + 1
            assert ray.get(echo.remote(ray.put(large))) == large
            assert ray.get(ray.wait(list(count.remote(2)), num_returns=2)[0]) == [0, 1]

        def bystander():
            while not stop:
                assert ray.get(echo.remote(3)) == 3

        work()
        thread = threading.Thread(target=bystander)
        thread.start()
        pester = f"while 1: os.kill({os.getpid()}, {number}); time.sleep(random.random() / 200)"
        pest = subprocess.Popen([sys.executable, "-c", "import os, random, time\\n" + pester])
        try:
            for _ in range(600):
                try:
                    armed = True
                    while armed:
                        work()
                except KeyboardInterrupt:
                    assert signal.getsignal(number) is interrupt
        finally:
            pest.kill()
            pest.wait()
            stop = True
        thread.join()
        work()
        print("usable")
    """
    assert run_python(program, name).stdout == "usable\n"


def test_a_killed_driver_leaves_nothing(launch, tmp_path):
    shared_memory = set(os.listdir("/dev/shm"))
    driver = launch("""
        import os, subprocess, time, shoal as ray

        @ray.remote(lifetime="detached")
        class Idler:
            pass

        @ray.remote
        def busy():
            subprocess.Popen(["sleep", "600"])
            print("busy")
            time.sleep(600)

        idler, stored = Idler.remote(), ray.put(bytes(2**20))
        ray.get(idler.__ray_ready__.remote())
        if (child := os.fork()) == 0:
            time.sleep(600)
        print(child)
        ray.get(busy.remote())
    """)
    forked = psutil.Process(int(driver.stdout.readline()))
    try:
        assert "busy" in driver.stdout.readline()
        family = [p.pid for p in driver.children(recursive=True) if p != forked]
        assert len(family) >= 4 and os.listdir(tmp_path)
        driver.kill()
        eventually(lambda: not any(map(is_running, family)) and not os.listdir(tmp_path))
    finally:
        forked.kill()
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_memory if "shoal" in name]


def test_a_program_ends_without_waiting_for_its_tasks_and_says_nothing():
    program = """
        import time, shoal as ray
        sleep = ray.remote(lambda: time.sleep(600))
        refs = [sleep.remote() for _ in range(10)]
        future, actor = refs[0].future(), ray.remote(type("Idler", (), {})).remote()
    """
    done = run_python(program)
    assert (done.stdout, done.stderr) == ("", "")


def test_a_forked_child_shares_the_runtime_or_leaves_it_and_starts_its_own():
    program = """
        import os, sys, shoal as ray
        one = ray.remote(lambda: 1)
        ray.get(one.remote())
        node = ray.nodes()[0]["NodeID"]
        if os.fork() == 0:
            print(ray.get(one.remote()) == 1 and ray.nodes()[0]["NodeID"] == node)
            ray.shutdown()
            print(ray.get(one.remote()) if ray.init()["node_id"] != node else 0)
            sys.exit()
        os.wait()
        print(ray.get(one.remote()) + 1)
    """
    assert run_python(program).stdout.split() == ["True", "1", "2"]


def test_ipython(tmp_path):
    program = """
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        for cell in [
            "import shoal.compat; shoal.compat.install()",
            "import ray",
            "class Box:\\n  size = 1",
            "@ray.remote\\ndef f(box): return box.size",
            "assert ray.get(f.remote(Box())) == 1",
            "class Box:\\n  size = 2",
            "@ray.remote\\ndef f(box): return -box.size",
            "assert await f.remote(Box()) == -2",
            "@ray.remote\\nclass Talker:\\n  def talk(self): print('spoken')",
            "talker = Talker.remote(); talker",
            "Talker",
            "f",
            "ray.get(talker.talk.remote())",
        ]:
            shell.run_cell(cell, store_history=True).raise_error()
    """
    out = run_python(program, env={**os.environ, "IPYTHONDIR": str(tmp_path)}).stdout
    assert "Actor(Talker" in out and "spoken" in out and "Error" not in out


def test_an_error_in_a_script_shows_the_remote_line(tmp_path):
    script = tmp_path / "app.py"
    script.write_text("import shoal\nf = shoal.remote(lambda: 1 / 0)\nshoal.get(f.remote())\n")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=90)
    assert done.returncode == 1 and "lambda: 1 / 0" in done.stderr
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")


def test_a_callback_that_does_not_expect_a_shutdown_prints_nothing():
    done = run_python("""
        import threading, shoal as ray
        ray.init(num_cpus=1)
        threads = []
        called = threading.Event()

        def use(value):
            threads.append(threading.current_thread())
            called.set()
            value.keys()

        ray.remote(resources={"absent": 1})(lambda: {}).remote()._on_completed(use)
        ray.shutdown()
        called.wait()
        threads[0].join()
    """)
    assert "Traceback" not in done.stderr
