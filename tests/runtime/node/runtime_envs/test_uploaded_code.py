"""Runtime environments without packages: variables, folders, modules and the setup hook."""

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import PATIENCE_S, run_python

import shoal as ray
from shoal._runtime.environments import packaging
from shoal.cluster_utils import Cluster
from shoal.exceptions import RuntimeEnvSetupError


@pytest.fixture(scope="module", autouse=True)
def address():
    """All work runs on a node that is not the driver's."""
    cluster = Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 0})
    cluster.add_node(num_cpus=2)
    yield cluster.address
    cluster.shutdown()


def run(function, **environment):
    task = ray.remote(function).options(runtime_env=environment)
    return ray.get(task.remote(), timeout=PATIENCE_S)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder)


def shipped(folder, **environment):
    def listing():
        return {str(path) for path in Path().rglob("*") if path.is_file()}

    return run(listing, working_dir=folder, **environment)


def test_variables_stay_with_their_task():
    read = ray.remote(lambda: os.environ.get("FLAVOUR"))
    assert ray.get(read.options(runtime_env={"env_vars": {"FLAVOUR": "salt"}}).remote()) == "salt"
    assert ray.get([read.remote() for _ in range(20)]) == [None] * 20


def test_children_inherit_variables_key_by_key():
    @ray.remote
    class Child:
        def read(self):
            return os.environ["A"], os.environ["B"]

    def parent():
        return ray.get(Child.options(runtime_env={"env_vars": {"B": "own"}}).remote().read.remote())

    assert run(parent, env_vars={"A": "1", "B": "2"}) == ("1", "own")


def test_variables_may_name_the_nodes_own():
    text = "${PATH}:$PATH:${NOT_SET}:$NOT_SET:${not_set}"
    path = os.environ["PATH"]
    expanded = run(lambda: os.environ["X"], env_vars={"X": text})
    assert expanded == f"{path}:{path}::$NOT_SET:${{not_set}}"


def test_variables_that_only_a_new_interpreter_reads():
    assert run(lambda: sys.flags.optimize, env_vars={"PYTHONOPTIMIZE": "2"}) == 2
    started_with = run(
        lambda: Path("/proc/self/environ").read_bytes(), env_vars={"LD_LIBRARY_PATH": "/opt/x"}
    )
    assert b"LD_LIBRARY_PATH=/opt/x" in started_with.split(b"\0")


def test_a_working_dir_is_copied_entered_and_importable(tmp_path):
    folder = write(tmp_path, {"local.py": "N = 7", "dätä/a b": "x", "run": "#!/bin/sh\necho ran"})
    (tmp_path / "run").chmod(0o755)

    def look():
        child = [sys.executable, "-P", "-c", "import local; print(local.N)"]
        said = [subprocess.check_output(command) for command in (["./run"], child)]
        nested = ray.get(ray.remote(lambda: __import__("local").N).remote())
        return os.getcwd(), Path("dätä/a b").read_text(), said, nested

    cwd, *rest = run(look, working_dir=folder)
    assert cwd != folder and rest == ["x", [b"ran\n", b"7\n"], 7]


def test_a_package_is_named_by_its_content_and_packed_once(tmp_path):
    files = {"one": "same", "two": "same", "three": "other"}
    folders = [write(tmp_path / name, {"file": text}) for name, text in files.items()]
    os.utime(tmp_path / "two/file", (0, 0))
    one, two, three = (run(os.getcwd, working_dir=folder) for folder in folders)
    assert one == two != three
    (tmp_path / "one/file").write_text("changed")
    assert run(os.getcwd, working_dir=folders[0]) == one


def test_ignore_files_and_excludes(tmp_path):
    kept = [".gitignore", ".rayignore", "sub/.gitignore", "keep.log", "sub/top", "b.tmp", "x/build"]
    left = ["a.log", "top", "build/x", "sub/b.tmp", "big/x", "sub/c.bin", ".git/HEAD", "private"]
    rules = {
        ".gitignore": "# Notes\r\n*.log\r\n!keep.log\r\n/top\r\nbuild/ \r\n!\r\n".encode(
            "utf-8-sig"
        ),
        "sub/.gitignore": "*.tmp",
        ".rayignore": "private",
    }
    folder = write(tmp_path, dict.fromkeys(kept + left, "") | rules)
    assert shipped(folder, excludes=["/big/", "*.bin"]) == set(kept)


def test_links_are_followed_and_odd_files_passed_over(tmp_path):
    folder = write(tmp_path / "app", {"a": ""})
    (tmp_path / "app/linked").symlink_to(write(tmp_path / "elsewhere", {"b": ""}))
    (tmp_path / "app/loop").symlink_to(folder)
    (tmp_path / "app/broken").symlink_to("nowhere")
    (tmp_path / "app/itself").symlink_to("itself")
    os.mkfifo(tmp_path / "app/pipe")
    assert shipped(folder) == {"a", "linked/b"}


def test_a_file_name_that_is_not_text_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"caf.*not UTF-8.*excludes"):
        shipped(write(tmp_path, {os.fsdecode(b"caf\xe9"): ""}))


def test_a_working_dir_may_be_a_zip_file_or_empty(tmp_path):
    archive = shutil.make_archive(tmp_path / "app", "zip", write(tmp_path / "app", {"a/b": ""}))
    assert shipped(archive) == {"a/b"}
    (tmp_path / "empty").mkdir()
    assert shipped(tmp_path / "empty") == set()


def test_a_folder_over_the_limit_names_its_largest_file(tmp_path, monkeypatch):
    monkeypatch.setattr(packaging, "LARGEST_PACKAGE", 2**20)
    folder = write(tmp_path, {"weights": bytes(2**21), "app.py": ""})
    with pytest.raises(ValueError, match=r"weights \(2 MiB\).*excludes"):
        shipped(folder)
    assert shipped(folder, excludes=["weights"]) == {"app.py"}


def test_modules_as_folders_files_wheels_and_objects(tmp_path, monkeypatch):
    files = {"folder/__init__.py": "N = 1", "file.py": "N = 2", "lib/given/__init__.py": "N = 4"}
    write(tmp_path, files | {"folder/.gitignore": "secret.py", "folder/secret.py": ""})
    with zipfile.ZipFile(tmp_path / "packed-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("packed.py", "N = 3")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    given = importlib.import_module("given")
    del sys.modules["given"]

    def look():
        numbers = [__import__(name).N for name in ("folder", "file", "packed", "given")]
        return numbers, importlib.util.find_spec("folder.secret")

    modules = [f"{tmp_path}/folder/", tmp_path / "file.py", wheel.filename, given]
    assert run(look, py_modules=modules) == ([1, 2, 3, 4], None)


def test_modules_within_a_namespace_keep_their_full_names(tmp_path, monkeypatch):
    files = {"a/firm/billing/__init__.py": "N = 1", "a/firm/one.py": "N = 2", "a/firm/other.py": ""}
    write(tmp_path, files | {"a/spread/x.py": "N = 3", "b/spread/y.py": "N = 4"})
    with monkeypatch.context() as patch:  # Or workers would find them on the driver's path.
        for part in "ab":
            patch.syspath_prepend(tmp_path / part)
        given = [importlib.import_module(name) for name in ("firm.billing", "firm.one", "spread")]

    def look():
        names = ("firm.billing", "firm.one", "spread.x", "spread.y")
        numbers = [importlib.import_module(name).N for name in names]
        return numbers, importlib.util.find_spec("firm.other")

    assert run(look, py_modules=given) == ([1, 2, 3, 4], None)
    task = ray.remote(runtime_env={"py_modules": given})(look).options(num_cpus=0.5)
    assert ray.get(task.remote(), timeout=PATIENCE_S) == ([1, 2, 3, 4], None)


def test_the_setup_hook_runs_once_in_a_worker_before_its_tasks():
    def hook():
        os.environ["HOOKED"] = os.environ.get("HOOKED", "") + "x"

    for _ in range(3):
        assert run(lambda: os.environ["HOOKED"], worker_process_setup_hook=hook) == "x"
    assert "HOOKED" not in os.environ


def test_a_jobs_environment_reaches_all_its_work(address, tmp_path):
    hooks = "import os\ndef setup(): os.environ['HOOKED'] = os.environ['FLAVOUR']"
    write(tmp_path, {"hooks.py": hooks, "skipped.py": ""})
    program = """
        import importlib.util, os, sys, shoal as ray
        ray.init(sys.argv[1], runtime_env={
            "working_dir": ".", "excludes": ["skipped.py"], "env_vars": {"FLAVOUR": "salt"},
            "worker_process_setup_hook": "hooks.setup",
        })
        def look(*_):
            return os.environ["HOOKED"], importlib.util.find_spec("skipped")
        actor = ray.remote(type("Actor", (), {"look": look})).remote()
        again = ray.remote(look).options(runtime_env=ray.get_runtime_context().runtime_env)
        print(ray.get([ray.remote(look).remote(), actor.look.remote(), again.remote()]))
    """
    assert run_python(program, address, cwd=tmp_path).stdout.strip() == str([("salt", None)] * 3)


@pytest.mark.parametrize(
    ("hook", "cause"),
    [(lambda: 1 / 0, "ZeroDivisionError"), ("no_such.hook", "no_such"), (sys.exit, "SystemExit")],
)
def test_a_failed_hook_fails_tasks_and_actors(hook, cause):
    with pytest.raises(RuntimeEnvSetupError, match=cause):
        run(os.getpid, worker_process_setup_hook=hook)
    kind = ray.remote(type("Actor", (), {}))
    actor = kind.options(max_restarts=-1, runtime_env={"worker_process_setup_hook": hook}).remote()
    with pytest.raises(RuntimeEnvSetupError, match=cause):
        ray.get(actor.__ray_ready__.remote(), timeout=PATIENCE_S)


def test_eager_install_is_said_to_have_no_effect(caplog):
    logger = logging.getLogger("shoal")
    logger.addHandler(caplog.handler)
    try:
        assert run(lambda: 1, config={"eager_install": True}) == 1
    finally:
        logger.removeHandler(caplog.handler)
    assert "eager_install has no effect" in caplog.text


@pytest.mark.parametrize(
    ("environment", "complaint"),
    [
        ({"env_var": {}}, "Did you mean 'env_vars'"),
        ({"env_vars": {"A": 1}}, "dict of strings"),
        ({"env_vars": {"A=B": "1"}}, "cannot be set"),
        ({"env_vars": {"A": "x" * 10**5}}, "working_dir"),
        ({"image_uri": "python"}, "does not support 'image_uri'"),
        ({"conda": {"dependencies": ["numpy"]}}, "does not build conda"),
        ({"conda": "environment.yml"}, "does not build conda"),
        ({"conda": "base", "pip": ["a"]}, "not both"),
        ({"py_executable": ["python"]}, "must be a string"),
        ({"working_dir": "/no/such/folder"}, "does not exist"),
        ({"working_dir": ""}, "empty"),
        ({"working_dir": "s3://bucket/app.zip"}, "signed https:// URL"),
        ({"working_dir": "https://host/app"}, "must name a .zip"),
        ({"working_dir": "local://app"}, "absolute path"),
        ({"working_dir": __file__}, "a folder or a .zip"),
        ({"py_modules": "."}, "must be a list"),
        ({"excludes": "*.log"}, "list of strings"),
        ({"pip": "numpy"}, "give a list"),
        ({"pip": {"package": ["a"]}}, "Did you mean 'packages'"),
        ({"pip": ["a"], "uv": ["a"]}, "not both"),
        ({"worker_process_setup_hook": "setup"}, "module.function"),
        ({"config": {"setup_timeout_seconds": 0}}, "positive"),
    ],
)
def test_a_malformed_environment_is_refused_where_it_is_written(environment, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        ray.remote(runtime_env=environment)(print)
