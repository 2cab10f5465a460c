"""`pip` and `uv` environments, from wheels that are made here. No registry is asked."""

import importlib.metadata
import importlib.util
import socket
import sys
import zipfile

import numpy as np
import pytest
from support import PATIENCE_S

import shoal as ray
from shoal.api.packaging import read_requirements
from shoal.cluster_utils import Cluster
from shoal.exceptions import RuntimeEnvSetupError

pytest.importorskip("uv")


def make_wheel(folder, name, version, *needs):
    info = f"{name}-{version}.dist-info"
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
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
    make_wheel(folder, "pathspec", "999.0")
    return folder


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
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


def test_the_nodes_packages_count_as_installed(wheels):
    def look():
        return minnow(), __import__("numpy").__file__, bool(importlib.metadata.files("numpy")[20:])

    assert run(look, pip=local(wheels, "pike", "numpy")) == ("1.0", np.__file__, True)


def test_another_version_of_a_nodes_package_hides_it_without_harming_it(wheels):
    def version():
        return getattr(__import__("pathspec"), "VERSION", 0), importlib.metadata.version("pathspec")

    before = version()
    assert run(version, pip=local(wheels, "pathspec>=999")) == ("999.0", "999.0")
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

    assert run(parent, pip=local(wheels, "minnow")) == ["2.0", "2.0"]


def test_install_options_and_pips_variables(wheels):
    options = ["--no-index", "--find-links", str(wheels)]
    assert run(minnow, pip={"packages": ["minnow"], "pip_install_options": options}) == "2.0"
    assert run(minnow, uv={"packages": ["minnow"], "uv_pip_install_options": options}) == "2.0"
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    assert run(minnow, pip=["minnow"], env_vars=variables) == "2.0"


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_requirements_file_as_editors_save_it(tmp_path, encoding):
    text = "# Größe\r\n\r\na==1  # why\r\nb==2 \\\r\n--hash=x\r\n# odd \\\r\nc @ file:///c#egg=c"
    (tmp_path / "all.txt").write_bytes(text.encode(encoding))
    lines = [" ".join(line.split()) for line in read_requirements(str(tmp_path / "all.txt"))]
    assert lines == ["a==1", "b==2 --hash=x", "c @ file:///c#egg=c"]


def test_a_requirements_file_that_includes_itself(tmp_path):
    (tmp_path / "all.txt").write_text("-r all.txt")
    with pytest.raises(ValueError, match="includes itself"):
        read_requirements(str(tmp_path / "all.txt"))


def test_a_failed_build_gives_the_installers_words_and_is_tried_again(tmp_path):
    environment = {"pip": local(tmp_path, "minnow==6.0")}
    task = ray.remote(minnow).options(runtime_env=environment)
    actor = ray.remote(type("Actor", (), {})).options(runtime_env=environment).remote()
    for ref in *[task.remote() for _ in range(8)], actor.__ray_ready__.remote():
        with pytest.raises(RuntimeEnvSetupError, match=r"(?s)No solution found.*minnow==6\.0"):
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
                env_vars={"UV_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
                config={"setup_timeout_seconds": 1},
            )
