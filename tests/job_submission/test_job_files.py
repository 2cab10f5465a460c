"""A job's own folder, and what is kept of it."""

import os
import random
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from job_tools import ended, output, python, run_job_command, running, until
from support import eventually, run_python

import shoal
from shoal._core.protocol.messages import DrainNode
from shoal._runtime.net.client import ask_control
from shoal._runtime.net.node_folder import running_nodes
from shoal.cluster_utils import AutoscalingCluster, Cluster
from shoal.job_submission import JobErrorType, JobSubmissionClient


@pytest.fixture
def app(tmp_path):
    folder = tmp_path / "app"
    folder.mkdir()
    (folder / "input").write_text("uploaded")
    return folder


def _submit(client, app, entrypoint, **arguments):
    return client.submit_job(entrypoint=entrypoint, runtime_env={"working_dir": app}, **arguments)


def _fetched(client, job, folder):
    names = client.fetch_job_files(job, folder)
    assert sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()) == names
    return {name: (folder / name).read_text() for name in names}


def _site(node_id):
    return next(note.site for note in running_nodes() if note.site.node_id == node_id)


def _bytes_in(folder):
    return sum(
        os.path.getsize(os.path.join(parent, name))
        for parent, _, names in os.walk(folder)
        for name in names
    )


def test_no_job_sees_what_another_wrote(client, app, tmp_path):
    jobs = [_submit(client, app, f"[ -e ckpt ] || echo {n} > ckpt; cat ckpt") for n in (5, 50, 500)]
    assert [ended(client, job).status for job in jobs] == ["SUCCEEDED"] * 3
    assert [client.get_job_logs(job) for job in jobs] == ["5\n", "50\n", "500\n"]
    assert _fetched(client, jobs[1], tmp_path / "out") == {"ckpt": "50\n"}
    assert "`shoal job fetch` gets 1 file (3 B)" in client.get_job_info(jobs[1]).message
    assert os.listdir(app) == ["input"]


def test_tasks_share_the_copy_on_their_node_and_every_copy_is_kept(client, app, tmp_path, caplog):
    program = """
        import os, pathlib, ray

        def write(text):
            seen = sorted(os.listdir())
            for name, content in (text, text), ("both", text), ("same", "same"):
                pathlib.Path(name).write_text(content)
            return seen

        pathlib.Path("driver").write_text("driver")
        print(ray.get(ray.remote(write).remote("near")))
        print(ray.get(ray.remote(num_cpus=0, resources={"desk": 1})(write).remote("far")))
    """
    job = _submit(client, app, python(program))
    assert ended(client, job).status == "SUCCEEDED"
    assert client.get_job_logs(job) == "['driver', 'input']\n['input']\n"
    files = _fetched(client, job, tmp_path / "out")
    assert "gets up to 7 files" in client.get_job_info(job).message and len(files) == 6
    (other,) = [name for name in files if name.startswith("from-node-")]
    assert other.endswith("/both") and files.pop(other) == "near" and other in caplog.text
    assert files == {name: name for name in ("driver", "near", "far", "same")} | {"both": "far"}


def test_a_script_in_a_subfolder_has_its_neighbours_on_every_node(client, app):
    program = """
        import os, ray
        def look():
            import neighbour
            return os.path.relpath(neighbour.__file__)
        print(ray.get(ray.remote(num_cpus=0, resources={"desk": 1})(look).remote()))
    """
    (app / "src").mkdir()
    (app / "src/neighbour.py").touch()
    (app / "src/main.py").write_text(textwrap.dedent(program))
    log = output(client, entrypoint="python src/main.py", runtime_env={"working_dir": app})
    assert log == "src/neighbour.py\n"


def test_drivers_with_one_working_dir_have_a_copy_each(client, app):
    program = """
        import os, sys, shoal as ray
        ray.init(sys.argv[1], runtime_env={"working_dir": sys.argv[2]})
        print(ray.get(ray.remote(lambda: os.listdir()).remote()))
        ray.get(ray.remote(max_calls=1)(lambda: open("mark", "w").close()).remote())
        assert "mark" in ray.get(ray.remote(lambda: os.listdir()).remote())
    """
    for _ in range(2):
        assert run_python(program, client.get_address(), app).stdout == "['input']\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [("exit 3", "FAILED"), ("kill -KILL $PPID; sleep 600", "FAILED"), ("sleep 600", "STOPPED")],
)
def test_files_are_kept_however_the_job_ends(client, app, tmp_path, ending, status):
    job = _submit(client, app, f"echo saved > result; echo up; {ending}")
    if status == "STOPPED":
        eventually(lambda: client.get_job_logs(job))
        with pytest.raises(RuntimeError, match="has not ended"):
            client.fetch_job_files(job, tmp_path / "out")
        client.stop_job(job)
    assert ended(client, job).status == status
    assert _fetched(client, job, tmp_path / "out") == {"result": "saved\n"}


def test_a_detached_actor_keeps_its_folder_and_the_status_warns_of_it(client, app, tmp_path):
    program = """
        import os, ray
        class Keeper:
            def add(self, name):
                open(name, "w").close()
                return sorted(os.listdir())
        keeper = ray.remote(Keeper).options(name="keeper", namespace="n", lifetime="detached")
        ray.get(keeper.remote().add.remote("early"))
    """
    job = _submit(client, app, python(program))
    assert "What they wrote later is not kept" in ended(client, job).message
    assert _fetched(client, job, tmp_path / "out") == {"early": ""}
    with shoal.init(client.get_address()):
        keeper = shoal.get_actor("keeper", namespace="n")
        assert shoal.get(keeper.add.remote("late")) == ["early", "input", "late"]
        shoal.kill(keeper)


def test_the_actors_that_a_library_detaches_for_itself_bring_no_warning(client, app):
    program = """
        import ray
        class Stats:
            __module__ = "ray.data._internal.stats"
            def ready(self):
                pass
        stats = ray.remote(Stats).options(name="stats", namespace="n", lifetime="detached")
        ray.get(stats.remote().ready.remote())
    """
    job = _submit(client, app, python(program))
    assert ended(client, job).message == "Its command exited with status 0."
    with shoal.init(client.get_address()):
        shoal.kill(shoal.get_actor("stats", namespace="n"))


def test_files_come_back_as_they_were_written(client, app, tmp_path):
    program = """
        import os, random
        os.makedirs("deep/er")
        open("deep/er/big", "wb").write(random.Random(0).randbytes(5_000_000))
        open(b"caf\\xe9 %41\\n", "w").close()
        open("input", "r+").write("UPLOADED")
        os.close(os.open("run", os.O_CREAT, 0o755))
        os.symlink(os.path.abspath("deep/er"), "latest")
        os.mkfifo("pipe")
        os.utime("run", ns=(0, 1_234_567_000))
    """
    job, out = _submit(client, app, python(program)), tmp_path / "out"
    ended(client, job)
    names = [os.fsdecode(b"caf\xe9 %41\n"), "deep/er/big", "input", "latest", "run"]
    for _ in range(2):
        assert client.fetch_job_files(job, out) == names
    assert (out / "latest/big").read_bytes() == random.Random(0).randbytes(5_000_000)
    assert (out / "input").read_text() == "UPLOADED" and os.access(out / "run", os.X_OK)
    assert (out / "run").stat().st_mtime_ns == 1_234_567_000


def test_fetching_overwrites_nothing_unless_told_to(client, app):
    job = _submit(client, app, "echo changed > input; echo new > added")
    ended(client, job)
    done = run_job_command(client.get_address(), "fetch", job, app)
    assert done.returncode == 1 and "differ from the job's: input." in done.stderr
    assert os.listdir(app) == ["input"] and (app / "input").read_text() == "uploaded"
    (app / "added").mkdir()
    with pytest.raises(IsADirectoryError):
        client.fetch_job_files(job, app, overwrite=True)
    (app / "added").rmdir()
    done = run_job_command(client.get_address(), "fetch", "--overwrite", job, app)
    assert "Fetched 2 files" in done.stdout and (app / "input").read_text() == "changed\n"


def test_past_the_limit_the_status_and_the_log_say_what_was_not_kept(client, app, tmp_path):
    line = "head -c 3072 /dev/zero > model.bin; echo 1 > loss; printf done"
    flags = ("--submission-id=big", f"--working-dir={app}", "--max-kept-size=2K")
    done = run_job_command(client.get_address(), "submit", *flags, line)
    note = "Not kept, past the limit of 2 KiB (--max-kept-size): model.bin (3 KiB)."
    assert done.returncode == 0 and done.stdout == f"done\n[{note}]\n" and note in done.stderr
    assert _fetched(client, "big", tmp_path / "out") == {"loss": "1\n"}
    with pytest.raises(RuntimeError, match="SHOAL_KEPT_FILES_LIMIT"):
        client.submit_job(entrypoint="true", max_kept_bytes=2**40)


def test_a_job_whose_node_lacks_the_submitters_folder_has_an_empty_one(
    client, app, tmp_path, monkeypatch
):
    hold = client.submit_job(entrypoint=until(tmp_path / "go"), entrypoint_num_cpus=2)
    running(client, hold)
    with monkeypatch.context() as patch:
        patch.chdir(app)
        job = client.submit_job(entrypoint="ls -A; echo 1 > result", entrypoint_num_cpus=1)
    app.rename(tmp_path / "elsewhere")
    (tmp_path / "go").touch()
    assert f"lacks {app}, so it ran in an empty folder of its own" in ended(client, job).message
    assert client.get_job_logs(job) == ""
    assert _fetched(client, job, tmp_path / "out") == {"result": "1\n"}


def test_submission_says_what_was_left_out(client, app):
    (app / ".gitignore").write_text("input")
    done = run_job_command(client.get_address(), "submit", f"--working-dir={app}", "ls")
    assert done.stderr.splitlines()[0] == f"Left out of the upload of {app}: input (by .gitignore)."


def test_variables_can_name_the_job(client):
    program = """
        import os, ray
        read = ray.remote(num_cpus=0, resources={"desk": 1})(lambda: os.environ["OUT"])
        print(os.environ["OUT"], ray.get(read.remote()))
    """
    environment = {"env_vars": {"OUT": "/scratch/${SHOAL_JOB_ID}/"}}
    for name in "one", "two":
        log = output(
            client, entrypoint=python(program), submission_id=name, runtime_env=environment
        )
        assert log == f"/scratch/{name}/ /scratch/{name}/\n"


def test_uploads_and_files_do_not_pile_up(cluster, app):
    head = cluster.add_node(num_cpus=2)
    client, folder = JobSubmissionClient(cluster.address), Path(_site(head.node_id).folder)
    jobs = []
    for _ in range(10):
        (app / "input").write_bytes(os.urandom(100_000))
        jobs.append(ended(client, _submit(client, app, "cp input output")).submission_id)
    assert _bytes_in(folder / "job-files") > 1_000_000
    for job in jobs:
        client.delete_job(job)
    assert not os.listdir(folder / "job-files")
    eventually(lambda: not os.listdir(folder / "work"))
    eventually(lambda: len(os.listdir(folder / "environments")) == 2)


def test_the_oldest_files_make_room_on_a_full_head(cluster, app, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_KEPT_FILES_LIMIT", "5K")
    cluster.add_node(num_cpus=1)
    client = JobSubmissionClient(cluster.address)
    for name in "abc":
        ended(client, _submit(client, app, "head -c 2048 /dev/zero > out", submission_id=name))
    assert "deleted to make room" in client.get_job_info("a").message
    with pytest.raises(RuntimeError, match="deleted to make room"):
        client.fetch_job_files("a", tmp_path / "a")
    ended(client, _submit(client, app, "head -c 9000 /dev/zero > out"))  # It takes no room.
    assert [client.fetch_job_files(name, tmp_path / name) for name in "bc"] == [["out"]] * 2


def test_files_outlast_a_node_that_idles_out(app, tmp_path):
    types = {"one": {"resources": {"CPU": 1}, "max_workers": 1, "node_config": {}}}
    cluster = AutoscalingCluster({"CPU": 0}, types, idle_timeout_minutes=0.005)
    cluster.start()
    try:
        client = JobSubmissionClient(cluster.address)
        job = ended(client, _submit(client, app, "echo 5 > ckpt", entrypoint_num_cpus=1))
        eventually(lambda: all(n.site.node_id != job.driver_node_id for n in running_nodes()))
        assert _fetched(client, job.submission_id, tmp_path / "out") == {"ckpt": "5\n"}
    finally:
        cluster.shutdown()


def test_a_drain_gives_a_job_time_to_save(cluster, app, tmp_path):
    cluster.add_node(num_cpus=0)
    node = cluster.add_node(num_cpus=2)
    client = JobSubmissionClient(cluster.address)
    lines = ["trap 'echo saved > ckpt; exit 0' TERM", "trap '' TERM; echo old > ckpt"]
    saves, ignores = (
        _submit(client, app, f"{line}; echo up; {until(tmp_path / 'never')}", entrypoint_num_cpus=1)
        for line in lines
    )
    eventually(lambda: client.get_job_logs(saves) and client.get_job_logs(ignores))
    for deadline_s in 600, 2:
        assert ask_control(client._head.site, DrainNode(node.node_id, deadline_s)) is None
    for job, code in (saves, 0), (ignores, -9):
        details = ended(client, job)
        assert (details.status, details.driver_exit_code) == ("FAILED", code)
        assert details.error_type is JobErrorType.JOB_NODE_DRAINED
    eventually(lambda: all(note.site.node_id != node.node_id for note in running_nodes()))
    assert _fetched(client, saves, tmp_path / "a") == {"ckpt": "saved\n"}
    assert _fetched(client, ignores, tmp_path / "b") == {"ckpt": "old\n"}


def test_a_node_that_leaves_sends_what_tasks_wrote_and_one_that_dies_is_named(
    cluster, app, tmp_path
):
    cluster.add_node(num_cpus=0)
    leaves, dies = (cluster.add_node(num_cpus=1, resources={name: 1}) for name in "ab")
    client = JobSubmissionClient(cluster.address)
    program = """
        import os, ray, sys
        write = ray.remote(lambda name: open(name, "w").close())
        ray.get([write.options(resources={name: 1}).remote(name) for name in "ab"])
        print("written")
        os.system(sys.argv[1])
    """
    job = _submit(client, app, python(program, until(tmp_path / "go")))
    eventually(lambda: client.get_job_logs(job))
    assert ask_control(client._head.site, DrainNode(leaves.node_id, 600)) is None
    eventually(lambda: all(note.site.node_id != leaves.node_id for note in running_nodes()))
    cluster.remove_node(dies, allow_graceful=False)
    (tmp_path / "go").touch()
    note = f"Any files that it wrote on node {dies.node_id[:12]} were not kept: the node died"
    assert note in ended(client, job).message and note in client.get_job_logs(job)
    assert _fetched(client, job, tmp_path / "out") == {"a": ""}


def test_untouched_content_is_not_output_and_a_result_beside_a_venv_is(client, app, tmp_path):
    for name in "edited", "script":
        (app / name).write_text("1")
    line = (
        "chmod -R u+w .; touch input; chmod +x script; printf 2 > edited; touch -r input edited;"
        "python -m venv --without-pip out; printf 3 > out/result"
    )
    job = ended(client, _submit(client, app, line)).submission_id
    files = _fetched(client, job, tmp_path / "out")
    assert files == {"edited": "2", "script": "1", "out/result": "3"}


def test_a_drivers_tasks_have_an_empty_folder_where_its_own_is_missing(client, app):
    program = """
        import os, sys, shoal as ray
        ray.init(sys.argv[1])
        os.rename(os.getcwd(), os.getcwd() + "-moved")
        look = ray.remote(num_cpus=0, resources={"desk": 1}, max_calls=1)(lambda: os.listdir())
        print([ray.get(look.remote()) for _ in range(2)])
    """
    done = run_python(program, client.get_address(), cwd=app)
    assert done.stdout == "[[], []]\n" and done.stderr.count(f"lacks {app}, so") == 1


def test_a_node_that_is_stopped_sends_a_running_jobs_files(cluster, app, tmp_path):
    cluster.add_node(num_cpus=0)
    node = cluster.add_node(num_cpus=1)
    client = JobSubmissionClient(cluster.address)
    job = _submit(client, app, "echo 5 > ckpt; echo up; sleep 600", entrypoint_num_cpus=1)
    eventually(lambda: client.get_job_logs(job))
    os.kill(node.pid, signal.SIGINT)
    assert ended(client, job).status == "FAILED"
    assert _fetched(client, job, tmp_path / "out") == {"ckpt": "5\n"}


def test_a_node_that_was_given_up_leaves_a_jobs_files_where_the_status_says(app, tmp_path):
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=0, node_timeout_s=2)
        node = cluster.add_node(num_cpus=1)
        client = JobSubmissionClient(cluster.address)
        line = f"echo 5 > ckpt; echo up; {until(tmp_path / 'go')}"
        job = _submit(client, app, line, entrypoint_num_cpus=1)
        eventually(lambda: client.get_job_logs(job))
        os.kill(node.pid, signal.SIGSTOP)
        try:
            (tmp_path / "go").touch()
            left = Path(re.search(r"leaves them in (\S+)\.", ended(client, job).message)[1])
        finally:
            os.kill(node.pid, signal.SIGCONT)
        eventually((left / "ckpt").exists)
        assert os.listdir(left) == ["ckpt"] and (left / "ckpt").read_text() == "5\n"
    finally:
        cluster.shutdown()


def test_a_driver_is_told_of_the_files_that_its_tasks_wrote(cluster, app):
    cluster.add_node(num_cpus=0, resources={"stays": 1})
    node = cluster.add_node(num_cpus=0, resources={"leaves": 1})
    program = """
        import os, signal, sys, time, shoal as ray
        ray.init(sys.argv[1], runtime_env={"working_dir": sys.argv[2]})
        write = ray.remote(num_cpus=0)(lambda name: open(name, "w").close())
        ray.get([write.options(resources={name: 1}).remote(name) for name in ("stays", "leaves")])
        os.kill(int(sys.argv[3]), signal.SIGTERM)
        while all(node["Alive"] for node in ray.nodes()):
            time.sleep(0.02)
    """
    said = run_python(program, cluster.address, app, node.pid).stderr
    left = Path(re.search(r"a day: stays in (\S+) on node", said)[1])
    assert os.listdir(re.search(r"there: leaves. They are left in (\S+)\.", said)[1]) == ["leaves"]
    cluster.shutdown()
    assert os.listdir(left) == ["stays"]


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_what_tasks_wrote_outlasts_the_programs_own_runtime(app, tmp_path, monkeypatch, ending):
    monkeypatch.setenv("SHOAL_TMPDIR", str(tmp_path / "tmp"))
    program = f"""if True:
        import os, shoal as ray
        ray.init("local", num_cpus=1, runtime_env={{"working_dir": "{app}"}})
        line = "mkdir out; printf 5 > out/model; ln -s $PWD/out/model latest; chmod -w out"
        ray.get(ray.remote(lambda: os.system(line)).remote())
        {ending}
    """
    subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    (folder,) = (tmp_path / "tmp").iterdir()
    eventually(lambda: os.listdir(folder) == ["files"])
    (left,) = (folder / "files").iterdir()
    assert sorted(os.listdir(left)) == ["latest", "out"] and (left / "latest").read_text() == "5"


def test_a_node_that_is_killed_leaves_only_what_was_written(boot, cluster, app):
    _, node = boot({"num_cpus": 0}, {"num_cpus": 1}, runtime_env={"working_dir": str(app)})
    copy = shoal.get(shoal.remote(lambda: Path("model").write_text("5") and Path.cwd()).remote())
    cluster.remove_node(node, allow_graceful=False)
    folder = copy.parents[2]
    eventually(lambda: os.listdir(folder) == ["files"])
    assert [path.name for path in folder.glob("files/*/*")] == ["model"]
