"""`pip` and `uv` environments, from wheels that are made here. No registry is asked."""

import importlib.metadata
import importlib.util
import os
import shutil
import socket
import sys
import zipfile

import numpy as np
import pytest
from support import PATIENCE_S

import shoal as ray
from shoal._runtime.environments.requirements import read_requirements
from shoal._runtime.node.runtime_envs import installer
from shoal._runtime.node.runtime_envs.commands import CommandRunner
from shoal.cluster_utils import Cluster
from shoal.exceptions import RuntimeEnvSetupError

pytest.importorskip("uv")


def make_wheel(folder, name, version, *needs, python=">=3"):
    info = f"{name}-{version}.dist-info"
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
    requires += f"Requires-Python: {python}\n"
    files = {
        f"{name}.py": f"VERSION = {version!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return wheel.filename


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for version in "1.0", "2.0":
        make_wheel(folder, "minnow", version)
    make_wheel(folder, "pike", "1.0", "minnow<2", "numpy")
    make_wheel(folder, "psutil", "999.0")  # The tests need the real one, and workers do not.
    return folder


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            patch.delenv(name)
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("PIP_INDEX_URL", tmp_path_factory.mktemp("empty").as_uri())
        patch.setenv("PIP_NO_CACHE_DIR", "1")
        patch.setenv("UV_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("UV_NO_CONFIG", "1")
        patch.setenv("UV_OFFLINE", "1")
        cluster = Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 0})
        cluster.add_node(num_cpus=2)
    yield
    cluster.shutdown()


def local(wheels, *packages):
    return ["--no-index", f"--find-links {wheels}", *packages]


def run(function, **environment):
    task = ray.remote(function).options(runtime_env=environment)
    return ray.get(task.remote(), timeout=PATIENCE_S)


def minnow():
    return __import__("minnow").VERSION


@pytest.mark.parametrize("field", ["pip", "uv"])
def test_two_versions_side_by_side(wheels, field):
    for version in "1.0", "2.0":
        assert run(minnow, **{field: local(wheels, f"minnow=={version}")}) == version
    assert run(lambda: importlib.util.find_spec("minnow")) is None


def test_a_wheel_by_its_path(tmp_path):
    assert run(minnow, pip=[make_wheel(tmp_path, "minnow", "3.0")]) == "3.0"


def test_a_wheel_in_the_working_dir(tmp_path):
    make_wheel(tmp_path, "minnow", "4.0")
    (tmp_path / "requirements.txt").write_text("./minnow-4.0-py3-none-any.whl")
    listed = ["-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/requirements.txt"]
    assert run(minnow, working_dir=tmp_path, pip=listed) == "4.0"


@pytest.mark.parametrize("uri", ["file://{}.zip", "local://{}"])
def test_a_wheel_in_a_working_dir_that_is_not_uploaded(tmp_path, uri):
    (folder := tmp_path / "app").mkdir()
    make_wheel(folder, "minnow", "5.0")
    shutil.make_archive(folder, "zip", folder)
    listed = ["./minnow-5.0-py3-none-any.whl"]
    assert run(minnow, working_dir=uri.format(folder), uv=listed) == "5.0"


@pytest.mark.parametrize("field", ["pip", "uv"])
def test_the_nodes_packages_count_as_installed(wheels, field):
    def look():
        return minnow(), __import__("numpy").__file__, bool(importlib.metadata.files("numpy")[20:])

    assert run(look, **{field: local(wheels, "pike", "numpy")}) == ("1.0", np.__file__, True)


def test_another_version_of_a_nodes_package_hides_it_without_harming_it(wheels):
    def version():
        return getattr(__import__("psutil"), "VERSION", 0), importlib.metadata.version("psutil")

    before = version()
    for field in "pip", "uv":
        assert run(version, **{field: local(wheels, "psutil>=999")}) == ("999.0", "999.0")
    assert run(version) == before


def test_an_environment_is_built_once_on_a_node(tmp_path):
    wheel = make_wheel(tmp_path, "minnow", "5.0")
    task = ray.remote(lambda: sys.prefix).options(runtime_env={"pip": [wheel]})
    (prefix,) = set(ray.get([task.remote() for _ in range(4)], timeout=PATIENCE_S))
    (tmp_path / wheel).unlink()
    assert run(lambda: sys.prefix, pip=[wheel], env_vars={"A": "1"}) == prefix != sys.prefix


def test_children_and_actors_inherit_packages(wheels):
    def parent():
        actor = ray.remote(type("Actor", (), {"minnow": lambda _: minnow()})).remote()
        return ray.get([ray.remote(minnow).remote(), actor.minnow.remote()])

    assert run(parent, uv=local(wheels, "minnow")) == ["2.0", "2.0"]


def test_install_options_and_pips_variables(wheels):
    options = ["--no-index", "--find-links", str(wheels)]
    assert run(minnow, pip={"packages": ["minnow"], "pip_install_options": options}) == "2.0"
    assert run(minnow, uv={"packages": ["minnow"], "uv_pip_install_options": options}) == "2.0"
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    assert run(minnow, uv=["minnow"], env_vars=variables) == "2.0"
    assert run(minnow, pip=["minnow"], env_vars={"UV_FIND_LINKS": str(wheels)}) == "2.0"


def make_index(folder, *versions):
    """Of minnow alone."""
    (folder / "minnow").mkdir(parents=True)
    names = [os.path.basename(make_wheel(folder / "minnow", "minnow", each)) for each in versions]
    (folder / "minnow/index.html").write_text("".join(f'<a href="{n}">{n}</a>' for n in names))
    return folder.as_uri()


def test_pip_takes_the_best_version_of_all_indexes(tmp_path):
    main, extra = make_index(tmp_path / "main", "2.0"), make_index(tmp_path / "extra", "1.0")
    assert run(minnow, pip=[f"-i {main}", f"--extra-index-url {extra}", "minnow"]) == "2.0"


def test_pips_own_settings_and_rules_apply(tmp_path):
    make_wheel(tmp_path, "minnow", "1.0")
    make_wheel(tmp_path, "minnow", "2.0rc1")
    make_wheel(tmp_path, "minnow", "3.0", python="<3.9")
    make_wheel(tmp_path, "minnow", "4.0")
    (tmp_path / "limits.txt").write_text("minnow<4")
    settings = f"no-index = yes\nfind-links = {tmp_path}\ntarget = {tmp_path}/elsewhere"
    (tmp_path / "pip.conf").write_text(f"[install]\n{settings}")
    variables = {
        "PIP_CONFIG_FILE": f"{tmp_path}/pip.conf",
        "PIP_CONSTRAINT": f"{tmp_path}/limits.txt",
    }
    assert run(minnow, pip=["--pre", "minnow"], env_vars=variables) == "2.0rc1"


def test_a_node_without_pip_uses_the_one_that_comes_with_python(wheels, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(installer, "_node_folders", list)
    installer.PipInstaller({}, "", CommandRunner("Installing", 60, set())).install(
        str(tmp_path), local(wheels, "minnow"), [], checks=True
    )
    assert len(list(tmp_path.rglob("minnow.py"))) == 1


def test_the_check_finds_a_missing_dependency(wheels):
    settings = {"packages": local(wheels, "pike"), "pip_install_options": ["--no-deps"]}
    assert run(lambda: __import__("pike").VERSION, pip=settings) == "1.0"
    with pytest.raises(RuntimeEnvSetupError, match="minnow"):
        run(minnow, pip=settings | {"pip_check": True})


def test_a_requirements_file_travels_with_the_files_that_it_names(wheels, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.txt").write_text("minnow\n-c ../limits.txt\n")
    (tmp_path / "limits.txt").write_text("minnow<2\nnever-installed==1\n")
    (tmp_path / "all.txt").write_text("\n".join(local(wheels, "-r sub/base.txt")))
    task = ray.remote(minnow).options(runtime_env={"pip": str(tmp_path / "all.txt")})
    (tmp_path / "limits.txt").unlink()
    assert ray.get(task.remote(), timeout=PATIENCE_S) == "1.0"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_requirements_file_as_editors_save_it(tmp_path, encoding):
    text = "# Größe\r\n\r\na==1  # why\r\nb==2 \\\r\n--hash=x\r\n# odd \\\r\nc @ file:///c#egg=c"
    (tmp_path / "all.txt").write_bytes(text.encode(encoding))
    lines = [" ".join(line.split()) for line in read_requirements(str(tmp_path / "all.txt"))]
    assert lines == ["a==1", "b==2 --hash=x", "c @ file:///c#egg=c"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_requirements_file_that_is_not_utf8_is_refused(tmp_path, encoding):
    (tmp_path / "all.txt").write_bytes("# Größe\na==1".encode(encoding))
    with pytest.raises(ValueError, match=r"all\.txt is not UTF-8"):
        read_requirements(str(tmp_path / "all.txt"))


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_find_links_is_beside_its_requirements_file(tmp_path, tool):
    project = tmp_path / "my project"
    for folder, version in (project / "wheels", "1.0"), (project / "req/wheels", "2.0"):
        folder.mkdir(parents=True)
        make_wheel(folder, "minnow", version)
    (project / "req/all.txt").write_text("--no-index -f wheels\nminnow")
    assert run(minnow, **{tool: str(project / "req/all.txt")}) == "2.0"

    lines = read_requirements(str(project / "req/all.txt"))
    moved = project.rename(tmp_path / "moved")  # As on a node that lacks the program's folder.
    assert run(minnow, working_dir=str(moved), **{tool: lines}) == "2.0"
    with pytest.raises(RuntimeEnvSetupError, match="which this node does not have"):
        run(minnow, **{tool: [*lines, "pike"]})


def test_a_requirements_file_that_includes_itself(tmp_path):
    (tmp_path / "all.txt").write_text("-r all.txt")
    with pytest.raises(ValueError, match="includes itself"):
        read_requirements(str(tmp_path / "all.txt"))


def test_a_failed_build_gives_the_installers_words_and_is_tried_again(tmp_path):
    environment = {"pip": local(tmp_path, "minnow==6.0")}
    task = ray.remote(minnow).options(runtime_env=environment)
    actor = ray.remote(type("Actor", (), {})).options(runtime_env=environment).remote()
    for ref in *[task.remote() for _ in range(8)], actor.__ray_ready__.remote():
        with pytest.raises(RuntimeEnvSetupError, match=r"No matching distribution.* minnow==6\.0"):
            ray.get(ref, timeout=PATIENCE_S)
    make_wheel(tmp_path, "minnow", "6.0")
    assert ray.get(task.remote(), timeout=PATIENCE_S) == "6.0"


def test_a_build_that_hangs_is_ended():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/minnow-1.0-py3-none-any.whl"
        with pytest.raises(RuntimeEnvSetupError, match="setup_timeout_seconds"):
            run(
                minnow,
                pip=["--no-index", url],
                env_vars={"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
                config={"setup_timeout_seconds": 1},
            )
