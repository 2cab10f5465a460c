"""SHOAL_ENGINE=ray. Most of these run against a mock, since the tests do not install Ray."""

import importlib.util
import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import run_python

import shoal

ROOT = Path(__file__).parents[2]

MOCK = {
    "__init__": """
        from ray import actor, exceptions, remote_function, util
        def init(address=None, **options): return options
        def remote(*targets, **options): return options
        def method(**options): return options
        def get(refs): ...
        class ObjectRef: ...
    """,
    "actor": """
        class ActorClass:
            def options(self, **options): return options
        class ActorMethod:
            def options(self, **options): return options
    """,
    "remote_function": """
        class RemoteFunction:
            def options(self, **options): return options
    """,
    "exceptions": "class RayError(Exception): ...\nclass RayTaskError(RayError): ...",
    "util/__init__": """
        from ray.util.placement_group import placement_group
        def list_named_actors(): ...
    """,
    "util/placement_group": "def placement_group(bundles, **options): return options",
    "util/queue": "class Queue: ...",
    "_private/__init__": "",
    "_private/worker": "WORKER_MODE = 1\nclass global_worker: mode = WORKER_MODE",
}


@pytest.fixture
def on_mock(tmp_path):
    for name, source in MOCK.items():
        path = tmp_path / "ray" / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))
    return {**os.environ, "PYTHONPATH": str(tmp_path), "SHOAL_ENGINE": "ray"}


def shoal_command(*arguments, env):
    command = [sys.executable, "-m", "shoal", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


def test_the_names_are_rays_own_objects(on_mock):
    program = """
        import sys, shoal
        from shoal.exceptions import RayTaskError, WorkerCrashedError
        from shoal.util.placement_group import placement_group
        from shoal.util.queue import Queue
        import ray

        for name in "init", "remote", "get", "ObjectRef", "actor":
            assert getattr(shoal, name) is getattr(ray, name)
        assert shoal.util.placement_group is placement_group is ray.util.placement_group
        assert shoal.util.list_named_actors is ray.util.list_named_actors
        assert RayTaskError is ray.exceptions.RayTaskError and Queue is ray.util.queue.Queue
        print(shoal.ENGINE, "shoal._api" in sys.modules)
    """
    assert run_python(program, env=on_mock).stdout == "ray False\n"


def test_what_only_shoal_has_is_named(on_mock):
    calls = {
        "shoal.init(weight=2)": "'weight' of init()",
        "shoal.init(quota={})": "'quota' of init()",
        "shoal.remote(priority=0)": "'priority' of remote()",
        "shoal.method(timeout_s=1)": "'timeout_s' of method()",
        "shoal.remote_function.RemoteFunction().options(preemptible=True)": "'preemptible'",
        "shoal.actor.ActorClass().options(schedule_timeout_s=1)": "'schedule_timeout_s'",
        "shoal.actor.ActorMethod().options(timeout_s=1)": "'timeout_s'",
        "shoal.util.placement_group([], fallback_strategy=[])": "'fallback_strategy'",
        "shoal.remote(gpu_memory=2**30)": "'gpu_memory' of remote()",
        "shoal.util.placement_group([{'gpu_memory': 2**30}])": "'gpu_memory' in a bundle",
        "shoal.drain_node('id')": "drain_node()",
        "shoal.update_node_labels('id', {})": "update_node_labels()",
    }
    program = f"""
        import shoal
        assert shoal.remote(priority=None, fallback_strategy=[]) == dict(fallback_strategy=[])
        assert shoal.remote(priority=None)(print) == dict()
        for call in {list(calls)}:
            try:
                print(eval(call))
            except (ValueError, NotImplementedError) as error:
                print(error)
    """
    lines = run_python(program, env=on_mock).stdout.splitlines()
    for line, named in zip(lines, calls.values(), strict=True):
        assert line.startswith("Only Shoal has") and named in line and "SHOAL_ENGINE" in line


def test_shoal_is_sent_to_a_cluster_but_not_to_a_new_runtime(on_mock):
    program = """
        import shoal
        own = {"py_modules": ["mine"], "env_vars": {"A": "1"}}
        sent = shoal.init("auto", runtime_env=own)["runtime_env"]
        assert sent == {**own, "py_modules": ["mine", *shoal.__path__]}
        print(own["py_modules"], shoal.init("local"), shoal.init(num_cpus=1))
    """
    assert run_python(program, env=on_mock).stdout == "['mine'] {} {'num_cpus': 1}\n"


@pytest.mark.parametrize(("variable", "engine"), [("", "ray"), ("shoal", "shoal")])
def test_a_worker_of_ray_needs_no_variable(on_mock, variable, engine):
    program = "import ray._private.worker, shoal; print(shoal.ENGINE)"
    assert run_python(program, env={**on_mock, "SHOAL_ENGINE": variable}).stdout == f"{engine}\n"


@pytest.mark.parametrize("under_shoal_run", [False, True])
def test_import_ray_gives_ray(on_mock, under_shoal_run):
    if under_shoal_run:
        site = Path(shoal.__file__).parent / "compat" / "site"
        on_mock["PYTHONPATH"] = f"{site}:{on_mock['PYTHONPATH']}"
    program = "import ray, shoal; shoal.compat.install(); print(ray.get.__module__)"
    assert run_python(program, env=on_mock).stdout == "ray\n"
    assert shoal_command("run", "-c", program, env=on_mock).stdout == "ray\n"


def test_commands_for_shoals_own_runtime_refuse(on_mock):
    done = shoal_command("status", env=on_mock)
    assert done.returncode == 1 and "SHOAL_ENGINE=ray is set" in done.stderr


@pytest.mark.parametrize(
    ("engine", "message"), [("rey", "Did you mean 'ray'?"), ("ray", "Run: pip install ray")]
)
def test_an_engine_that_is_not_there(engine, message):
    program = "import sys; sys.modules['ray'] = None; import shoal; shoal.init()"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env={**os.environ, "SHOAL_ENGINE": engine},
        capture_output=True,
        text=True,
    )
    assert message in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("package", "advice"), [("ray", "pip install"), ("shoal", "import ray.")])
def test_a_library_that_is_not_there_says_how_to_get_it(package, advice):
    forms = ["import {}.{}", "from {} import {}", "from {}.{}.inner import x", "{}.{}"]
    parts = ["data", "train", "serve", "rllib"]
    statements = [form.format(package, part) for form in forms for part in parts]
    program = f"""
        import shoal.compat; shoal.compat.install()
        import ray
        for statement in {statements}:
            try:
                exec(statement)
            except (ImportError, AttributeError) as error:
                print({advice!r} in str(error))
    """
    assert run_python(program).stdout.split() == ["True"] * len(statements)


ON_A_RAY_CLUSTER = """
    import inspect, os, shoal
    from shoal.compat import on_ray
    import ray._common.ray_option_utils as theirs

    del os.environ["SHOAL_ENGINE"]  # As on a cluster that somebody else has started.
    cluster = shoal.cluster_utils.Cluster()
    cluster.add_node(num_cpus=1, include_dashboard=False)
    shoal.init(cluster.address)

    def report():
        import shoal
        return shoal.ENGINE, "py_modules_files" in shoal.__file__, shoal.get(shoal.put(1))

    with shoal.util.Executor() as executor:
        print(executor.submit(report).result(), executor.submit(int, "x").exception().args[0][:7])
    print(*sorted(theirs.valid_options), *on_ray.WORK_OPTIONS)
    print(*inspect.signature(shoal.init).parameters, *on_ray.INIT_OPTIONS)
    print(*inspect.signature(shoal.util.placement_group).parameters, *on_ray.GROUP_OPTIONS)
"""


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_on_a_real_ray_cluster():
    from shoal._api.options.checks import ACTOR, TASK

    fence = str(ROOT / "benchmarks" / "isolated")
    if subprocess.run([fence, "true"], capture_output=True).returncode:
        pytest.skip("Ray calls outside addresses, and namespaces to fence it in are not allowed")
    command = [fence, "timeout", "100", sys.executable, "-c", textwrap.dedent(ON_A_RAY_CLUSTER)]
    environment = {**os.environ, "SHOAL_ENGINE": "ray"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    result, *known = done.stdout.splitlines()[-4:]
    assert result == "('ray', True, 1) invalid"
    # Each of Shoal's options is Ray's too, or has a guard.
    ours = [
        {*TASK.checks, *ACTOR.checks},
        {*inspect.signature(shoal.init).parameters} - {"others"},
        {*inspect.signature(shoal.util.placement_group).parameters},
    ]
    for names, line in zip(ours, known, strict=True):
        assert {name for name in names if name[0] != "_"} - {"object_spilling_directory"} <= {
            *line.split()
        }
