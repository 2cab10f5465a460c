"""Workers that are forked with their packages imported behave as if they had imported them."""

import importlib
import os
import signal
import sys
import textwrap

import psutil
import pytest
from support import eventually, is_running, run_python

import shoal as ray
from shoal._runtime.node.options import node_config

PREAMBLE = "import os\nIMPORTED_BY = os.getpid()\n"
ONLY_IN_A_SERVER = "if 'SHOAL_WORKER' not in os.environ: "
UNSAFE = {
    "has_thread": "import threading, time\n"
    "threading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
    "has_file": "file = open(os.devnull)",
    "has_child": "import subprocess\nchild = subprocess.Popen(['sleep', '99'])",
    "reads_gpus": "os.environ.get('CUDA_VISIBLE_DEVICES')",
    "crashes": ONLY_IN_A_SERVER + "os.kill(os.getpid(), 9)",
    "raises": ONLY_IN_A_SERVER + "raise SystemExit",
    "seeds_python": "import random\nrandom.seed(0)",
    "seeds_numpy": "import numpy\nnumpy.random.seed(0)",
    "uses_mine": "try: import mine\nexcept Exception: pass",
}
PACKAGES = {
    **UNSAFE,
    "hangs": "import time\nopen(os.environ['BEGUN'], 'w').write(str(IMPORTED_BY))\ntime.sleep(99)",
    "helper": "",
    "other": "",
    "draws": """
        from numpy.random import RandomState, SeedSequence, default_rng
        unseeded, old, sequence = default_rng(), RandomState(), SeedSequence()
        seeded = default_rng(0x8C3C010CB4754C905776BDAC5EE7501)
        """,
    "heavy": """
        import atexit, contextvars, logging, random, sys, warnings, helper
        warnings.filterwarnings("ignore", "harmless")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
        MODE = os.environ.get("MODE")
        THREADS = os.environ["OMP_NUM_THREADS"]
        unseeded, seeded = random.Random(), random.Random(1)
        log = logging.getLogger("heavy")
        log.addHandler(logging.StreamHandler())
        variable = contextvars.ContextVar("variable")
        variable.set("set by the import")
        goodbyes = []
        atexit.register(lambda: [open(path, "w").close() for path in goodbyes])
        print("heavy is being imported")
        """,
}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A folder of installed packages, which the setting names."""
    folder = tmp_path / "lib" / "python3" / "site-packages"
    folder.mkdir(parents=True)
    for name, source in PACKAGES.items():
        (folder / f"{name}.py").write_text(PREAMBLE + textwrap.dedent(source))
    (tmp_path / "mine.py").write_text(PREAMBLE)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SHOAL_PRELOAD", ",".join(set(PACKAGES) - {"helper"}))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return folder


def is_warm(module):
    return module.IMPORTED_BY != os.getpid()


is_warm.__qualname__ = "<locals>"  # So that it travels by value, without this module.


def alone(function, *args, **options):
    """Runs the function in a new worker."""
    return ray.get(ray.remote(max_calls=1, **options)(function).remote(*args), timeout=30)


def import_heavy():
    def facts():
        import heavy

        return is_warm(heavy), heavy.MODE, heavy.THREADS

    return facts


def test_a_warm_worker_looks_as_if_it_had_done_the_import(installed, start, tmp_path, capfd):
    start(num_gpus=2)

    @ray.remote(num_gpus=1)
    class User:
        def use(self, goodbye):
            origin = importlib.util.find_spec("heavy").origin
            was_visible = "heavy" in sys.modules or "helper" in sys.modules
            import heavy

            assert origin.endswith("heavy.py") and not was_visible
            helper = sys.modules["helper"]
            assert is_warm(heavy) and helper is heavy.helper
            assert importlib.reload(heavy.helper) is heavy.helper
            assert type(heavy.__spec__.loader).__name__ == "SourceFileLoader"
            assert heavy.variable.get() == "set by the import"
            heavy.log.warning("logged")
            heavy.goodbyes.append(goodbye)
            return heavy.unseeded.random(), heavy.seeded.random(), os.getenv("CUDA_VISIBLE_DEVICES")

    users = [User.remote(), User.remote()]
    first, second = ray.get([user.use.remote(tmp_path / str(n)) for n, user in enumerate(users)])
    assert first[0] != second[0] and first[1] == second[1] and {first[2], second[2]} == {"0", "1"}
    ray.shutdown()
    assert (tmp_path / "0").exists() and (tmp_path / "1").exists()
    lines = [line for line in "".join(capfd.readouterr()).splitlines() if "User pid=" in line]
    assert sum("logged" in line for line in lines) == 2
    assert sum("heavy is being imported" in line for line in lines) == 2


def test_numpys_generators_that_a_package_made_without_a_seed_are_each_workers_own(
    installed, start
):
    def draw():
        import draws

        generators = draws.unseeded, draws.old, *draws.unseeded.spawn(1)
        own = [*(each.random() for each in generators), draws.sequence.entropy]
        return is_warm(draws), draws.seeded.random(), own

    start()
    first, second = alone(draw), alone(draw)
    assert first[0] and first[:2] == second[:2] and len({*first[2], *second[2]}) == 8


def test_an_import_sees_the_variables_and_threads_of_its_worker(installed, start):
    start()
    facts = import_heavy()
    assert alone(facts) == (True, None, "1")
    assert alone(facts, runtime_env={"env_vars": {"MODE": "fast"}}) == (True, "fast", "1")
    assert alone(facts, num_cpus=2) == (True, None, "2")
    assert alone(facts, runtime_env={"env_vars": {"SHOAL_PRELOAD": "0"}}) == (False, None, "1")
    hook = {"worker_process_setup_hook": lambda: os.environ.update(MODE="hooked")}
    assert alone(facts, runtime_env=hook) == (False, "hooked", "1")


def test_code_that_sets_a_variable_before_its_import_starts_cold(installed, start, tmp_path):
    (tmp_path / "sets_it.py").write_text(
        "import os\ndef run():\n    os.environ['HEAVY_MODE'] = 'x'\n"
        "    import heavy\n    return heavy.IMPORTED_BY == os.getpid()\n"
    )
    start(num_cpus=1)

    def set_and_import(name):
        os.environ[name] = "late"
        import heavy

        return heavy.MODE

    def leave_heavy_hidden():
        import other

        return is_warm(other)

    assert alone(import_heavy())[0] and ray.get(ray.remote(leave_heavy_hidden).remote())
    assert ray.get(ray.remote(set_and_import).remote("MODE")) == "late"
    run = importlib.import_module("sets_it").run
    assert alone(run) and alone(run)


def test_code_that_installs_an_import_hook_before_its_import_starts_cold(installed, start):
    start(num_cpus=1)

    def hook_and_import():
        sys.meta_path.append(sys.meta_path[-1])
        import heavy

        return is_warm(heavy)

    assert alone(import_heavy())[0]
    assert not ray.get(ray.remote(hook_and_import).remote())


def test_a_packages_warning_filters_are_added_when_the_worker_imports_it(installed, start):
    start()

    def warn():
        import warnings

        before = list(warnings.filters)
        warnings.simplefilter("error")
        import heavy

        warnings.warn("harmless", stacklevel=1)
        return is_warm(heavy), [entry[0] for entry in warnings.filters if entry not in before]

    assert alone(warn) == (True, ["ignore", "error"])


def test_a_package_that_is_unsafe_to_fork_is_imported_by_each_worker(installed, start):
    start()
    assert alone(import_heavy())[0]
    for name in UNSAFE:
        namespace = {"is_warm": is_warm}
        exec(f"def check():\n    import {name}\n    return is_warm({name})", namespace)
        assert not alone(namespace["check"]), name
    assert alone(import_heavy())[0]


def test_an_import_that_cannot_be_foreseen_is_learned(installed, start):
    start()

    def check():
        return is_warm(importlib.import_module("heavy"))

    assert [alone(check), alone(check)] == [False, True]


def test_threads_that_import_at_once_get_the_same_preloaded_modules(installed, start):
    start()

    def import_in_threads():
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(8) as pool:
            modules = list(pool.map(importlib.import_module, ["heavy", "helper"] * 4))
        import heavy

        return set(modules) == {heavy, heavy.helper} and all(map(is_warm, modules))

    assert all(alone(import_in_threads) for _ in range(5))


def test_what_the_driver_imports_is_preloaded_before_any_work(installed, start, tmp_path):
    notes = tmp_path / "importers"
    (installed / "other.py").write_text(f"open({str(notes)!r}, 'a').write('x')")
    start()
    importlib.import_module("other")
    del sys.modules["other"]
    eventually(lambda: notes.read_text() == "xx")


def test_a_users_module_may_shadow_a_package(installed, start, tmp_path):
    (tmp_path / "late").mkdir()
    (tmp_path / "late" / "heavy.py").write_text(PREAMBLE)
    (tmp_path / "gymnasium.py").write_text(PREAMBLE)
    start()

    def shadow_from_the_start():
        import gymnasium

        return is_warm(gymnasium)

    def shadow_later(folder):
        sys.path.insert(0, folder)
        import heavy

        return heavy.__file__

    assert not alone(shadow_from_the_start)
    assert alone(shadow_later, str(tmp_path / "late")) == str(tmp_path / "late" / "heavy.py")


def test_a_package_that_is_replaced_on_disk_is_imported_anew(installed, start):
    start()
    assert alone(import_heavy()) == (True, None, "1")
    (installed / "heavy.py").write_text(PREAMBLE + "MODE = THREADS = 'new'")
    assert alone(import_heavy()) == (True, "new", "new")


def test_servers_are_replaced_when_killed_and_end_with_their_job(installed, cluster, boot):
    boot({"num_cpus": 2})

    def server():
        import heavy

        return heavy.IMPORTED_BY

    def add_a_package():
        import other

        return other.IMPORTED_BY

    first = alone(server)
    os.kill(first, signal.SIGKILL)
    eventually(lambda: alone(server) != first)
    second = eventually(lambda: is_running(pid := alone(server)) and pid)
    third = alone(add_a_package)
    eventually(lambda: not is_running(second))
    assert alone(server) == second and is_running(third)
    ray.shutdown()
    eventually(lambda: not is_running(third))


@pytest.mark.parametrize("node_stays", [False, True])
def test_neither_an_empty_task_nor_the_exit_waits_for_an_import(
    installed, start, boot, tmp_path, monkeypatch, node_stays
):
    begun = tmp_path / "begun"
    monkeypatch.setenv("BEGUN", str(begun))
    boot({"num_cpus": 2}) if node_stays else start()

    @ray.remote
    def stuck():
        import hangs  # noqa: F401

    ref = stuck.options(num_cpus=0.5).remote()
    server = int(eventually(lambda: begun.exists() and begun.read_text()))
    assert alone(lambda: 1) == 1 and not ray.wait([ref], timeout=0)[0]
    assert "shoal" in " ".join(psutil.Process(server).cmdline())
    ray.shutdown()
    eventually(lambda: not is_running(server))


def test_an_empty_task_does_not_wait_behind_a_heavy_one_of_its_own_queue(installed, start):
    (installed / "other.py").write_text(
        PREAMBLE + ONLY_IN_A_SERVER + "__import__('time').sleep(99)"
    )
    start()

    @ray.remote
    def heavy():
        import other  # noqa: F401

    heavy.remote()
    assert ray.get(ray.remote(lambda: 1).remote(), timeout=30) == 1


def test_a_setting_that_makes_no_sense_is_refused(start, monkeypatch):
    monkeypatch.setenv("SHOAL_PRELOAD", "torch;numpy")
    with pytest.raises(ValueError, match="SHOAL_PRELOAD must be 0, or names of modules"):
        start()
    with pytest.raises(ValueError, match="SHOAL_PRELOAD must be 0, or names of modules"):
        ray.remote(runtime_env={"env_vars": {"SHOAL_PRELOAD": "torch;numpy"}})(lambda: 1)
    with pytest.raises(ValueError, match="SHOAL_PRELOAD must be 0, or names of modules"):
        node_config(started_by="start")


def test_sympys_dummy_symbols_differ_between_workers(start, monkeypatch):
    def make():
        import sympy

        return sympy.Dummy("x").dummy_index

    if importlib.util.find_spec("sympy") is None:
        pytest.skip("needs sympy")
    monkeypatch.setenv("SHOAL_PRELOAD", "sympy")
    start()
    assert alone(make) != alone(make)


def test_torch_numpy_and_arrow_have_their_own_random_state_and_follow_num_cpus(monkeypatch):
    for name in "torch", "pyarrow", "threadpoolctl":
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    run_python(
        """
        import os, random, shoal as ray
        ray.init("local", num_cpus=2)

        def draw():
            is_warm = "libtorch" in open("/proc/self/maps").read()
            import numpy.random, torch
            return is_warm, random.random(), numpy.random.rand(), torch.rand(1).item()

        first, second = ray.get([ray.remote(max_calls=1)(draw).remote() for _ in range(2)])
        assert first[0] and second[0] and len({*first[1:], *second[1:]}) == 6

        @ray.remote
        def threads():
            import pyarrow, threadpoolctl, torch
            torch.ones(300, 300) @ torch.ones(300, 300)
            pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
            return os.getpid(), {torch.get_num_threads(), pyarrow.cpu_count(), *pools}

        most = min(2, len(os.sched_getaffinity(0)))
        used = []
        while len(used) < 3 or len(set(used[-3:])) > 1:  # Until one worker has had 1, 2 and 1.
            cpus = (1, most)[len(used) % 2]
            pid, counts = ray.get(threads.options(num_cpus=cpus).remote())
            assert counts == {cpus}, (cpus, counts)
            used.append(pid)
        """
    )
