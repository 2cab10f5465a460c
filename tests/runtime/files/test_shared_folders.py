"""Experiments and state folders on file systems such as NFS, whose locks fail or are local."""

import contextlib
import errno
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import eventually

from shoal import tune
from shoal._runtime.files import databases, locks
from shoal._runtime.net.node_folder import PREFIX, temp_root
from shoal._runtime.node.head.database import Database
from shoal.tune._database import Database as TuneDatabase
from shoal.tune._database import lock_folder

# A seccomp filter, by which flock and the locking commands of fcntl return this error number.
# With 0 they succeed and do nothing, as they seem to from another machine where locks are local.
WITHOUT_LOCKS = """
import ctypes, os, struct, sys
fcntl, flock = {"x86_64": (72, 73), "aarch64": (25, 32)}[os.uname().machine]
load, equal, answer = 0x20, 0x15, 0x06
commands = [5, 6, 7, 36, 37, 38]
steps = [(load, 0, 0, 0), (equal, 9, 0, flock), (equal, 0, 7, fcntl), (load, 0, 0, 24)]
steps += [(equal, 6 - n, 0, command) for n, command in enumerate(commands)]
steps += [(answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | int(sys.argv[1]))]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0 and prctl(22, word(2), program) == 0
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""
EXPERIMENT = """
    import os, sys, time
    from shoal import tune

    def train(config):
        for step in range(3):
            tune.report({"step": step})
        while not os.path.exists(config["go"]):
            time.sleep(0.02)

    folder = sys.argv[1]
    if tune.Tuner.can_restore(f"{folder}/e"):
        tuner = tune.Tuner.restore(f"{folder}/e", train)
    else:
        run = tune.RunConfig(name="e", storage_path=folder, verbose=0)
        tuner = tune.Tuner(train, param_space={"go": f"{folder}/go"}, run_config=run)
    print(tuner.fit().num_terminated)
"""
# The process seems to be on another machine.
ELSEWHERE = """
    from shoal._runtime.files import locks
    here = locks._this_process
    locks._this_process = lambda inode: here(inode)._replace(namespace="other", host="node7")
    locks.EXPIRY_S, locks._RENEWAL_S = 1.0, 0.05
"""


@pytest.fixture
def python(tmp_path):
    """Starts Python with these arguments, and with locks that give this error, if not None."""
    with contextlib.ExitStack() as cleanup:

        def start(number, *arguments):
            filtering = [] if number is None else ["-c", WITHOUT_LOCKS, number]
            line = [sys.executable, *filtering, *arguments]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen([textwrap.dedent(str(a)) for a in line], text=True, **pipes)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield start


def test_the_filter_makes_sqlite_fail(python, tmp_path):
    program = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('CREATE TABLE t (x)')"
    assert "disk I/O error" in python(errno.ENOSYS, "-c", program, tmp_path / "f").communicate()[1]


def steps_in(folder):
    with contextlib.suppress(tune.TuneError):
        return [
            r["step"] for trial in tune.ExperimentAnalysis(folder).trials for r in trial.history
        ]


@pytest.mark.parametrize("number", [errno.ENOSYS, 0])
def test_an_experiment_has_one_driver_and_outlives_it(python, tmp_path, number):
    first = python(number, "-c", EXPERIMENT, tmp_path)
    eventually(lambda: steps_in(tmp_path / "e") == [0, 1, 2], 60)
    assert not list(tmp_path.rglob("*-shm"))
    refusal = python(number, "-c", EXPERIMENT, tmp_path).communicate()[1]
    assert f"running in another process (process {first.pid} on" in refusal
    first.kill()
    first.wait()
    assert steps_in(tmp_path / "e") == [0, 1, 2]
    (tmp_path / "go").touch()
    output, errors = python(number, "-c", EXPERIMENT, tmp_path).communicate()
    assert output == "1\n", errors
    assert sorted(f.name for f in (tmp_path / "e").iterdir() if f.is_file()) == [
        ".lock",
        "experiment.db",
    ]


@pytest.mark.parametrize("first, second", [(0, None), (errno.ENOLCK, None), (None, 0)])
def test_a_node_without_locks_neither_loses_its_folder_nor_clears_another(python, first, second):
    program = """
        import shoal
        shoal.init(num_cpus=1)
        print(flush=True)
        input()
        print(shoal.get(shoal.remote(lambda: "done").remote()))
    """
    running = python(first, "-c", program)
    assert running.stdout.readline() == "\n"
    folders = list(Path(temp_root()).glob(f"{PREFIX}*"))
    output, errors = python(second, "-c", program).communicate("\n")
    assert output == "\ndone\n", errors
    assert folders and all(folder.exists() for folder in folders)
    output, errors = running.communicate("\n")
    assert output == "done\n", errors


def test_a_state_folder_has_one_head_and_outlives_it(python, tmp_path):
    def start():
        flags = ["--head", "--block", "--port=0", "--num-cpus=0", f"--state-dir={tmp_path}/state"]
        return python(errno.ENOLCK, "-u", "-m", "shoal", "start", *flags)

    def jobs_after_another():
        python(errno.ENOLCK, "-c", "import shoal; shoal.init('auto')").communicate()
        program = "from shoal.util.state import list_jobs; print(len(list_jobs()))"
        return python(errno.ENOLCK, "-c", program).communicate()[0]

    head = start()
    assert "Started" in head.stdout.readline()
    assert jobs_after_another() == "1\n"
    assert "in use by another head (process " in start().communicate()[1]
    head.send_signal(signal.SIGINT)  # Its control service is killed.
    head.wait()
    head = start()
    assert "Started" in head.stdout.readline()
    assert jobs_after_another() == "2\n"
    head.send_signal(signal.SIGINT)
    head.wait()


def test_a_holder_on_another_machine_counts_until_it_falls_silent(python, tmp_path, monkeypatch):
    program = """
    import sys
    from shoal.tune._database import Database, lock_folder
    with lock_folder(sys.argv[1]) as lock:
        database = Database.create(sys.argv[1], {}, lock)
        try:
            with database.writing():
                while True:
                    database.put_part("writer", "first")
                    database.commit()
                    print(flush=True)
                    input()
        finally:
            database.close()
    """
    first = python(0, "-c", ELSEWHERE + program, tmp_path)
    first.stdout.readline()
    with pytest.raises(tune.TuneError, match="on node7"), lock_folder(tmp_path):
        pass
    first.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(locks, "EXPIRY_S", 1.0)
    monkeypatch.setattr(locks, "_RENEWAL_S", 0.05)
    with lock_folder(tmp_path) as lock:
        database = TuneDatabase.open(tmp_path, lock=lock)
        with contextlib.closing(database), database.writing():
            database.put_part("writer", "second")
            database.commit()
            before = [file.read_bytes() for file in sorted(tmp_path.glob("experiment.db*"))]
            first.send_signal(signal.SIGCONT)
            assert "has lost its lock" in first.communicate("\n")[1]
            assert before == [file.read_bytes() for file in sorted(tmp_path.glob("experiment.db*"))]


def test_a_copy_of_a_locked_folder_is_free(tmp_path):
    (tmp_path / "a").mkdir()
    lock = locks.FileLock(f"{tmp_path}/a/.lock")
    with pytest.raises(locks.LockedError):
        locks.FileLock(f"{tmp_path}/a/.lock")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    locks.FileLock(f"{tmp_path}/b/.lock").release()
    lock.release()
    assert os.listdir(tmp_path / "a") == os.listdir(tmp_path / "b") == [".lock"]


def test_a_snapshot_is_of_one_commit_however_busy_the_writer(python, tmp_path):
    writer = """
        import itertools, sys, time
        from shoal._runtime.files import databases
        connection = databases.connect(sys.argv[1])
        connection.executescript('''
            PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 100;
            CREATE TABLE t (id PRIMARY KEY, n, padding)''')
        for n in itertools.count():
            with connection:
                rows = [(row, n, bytes([n % 256]) * 3000) for row in range(30)]
                connection.executemany("REPLACE INTO t VALUES (?, ?, ?)", rows)
            if not n:
                print(flush=True)
            time.sleep(0.0002)
    """
    python(errno.ENOLCK, "-c", writer, tmp_path / "f").stdout.readline()
    seen = set()
    while len(seen) < 100:
        with databases.snapshot(f"{tmp_path}/f") as copy:
            assert copy.execute("PRAGMA integrity_check").fetchone() == ("ok",)
            [(n, count)] = copy.execute("SELECT n, count(*) FROM t GROUP BY n")
        assert count == 30 and n >= max(seen, default=0)
        seen.add(n)


def test_a_log_that_ordinary_sqlite_left_is_replayed(tmp_path):
    """That is how the first release wrote both kinds of file."""
    path, left = tmp_path / "control.db", tmp_path / "left"
    database = Database(str(path), survives_power_loss=False)
    database.write({("kind", "old"): b"1", ("kind", "gone"): b"2"})
    with pytest.raises(sqlite3.OperationalError, match="locked"):
        with contextlib.closing(sqlite3.connect(path, timeout=0)) as other:
            other.execute("SELECT * FROM records")
    database.close()
    left.mkdir()
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("DELETE FROM records WHERE key = 'gone'")
        for suffix in "", "-wal", "-shm":
            shutil.copy(f"{path}{suffix}", left)
    with databases.snapshot(f"{left}/control.db") as copy:
        assert copy.execute("SELECT key FROM records").fetchall() == [("old",)]
    for _ in "from the log", "from the file":
        database = Database(f"{left}/control.db", survives_power_loss=False)
        assert database.rows == {("kind", "old"): b"1"}
        database.close()
