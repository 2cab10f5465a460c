"""Code that changes its process before an import gets what it would get with SHOAL_PRELOAD=0."""

import functools
import os
import sys
import textwrap
import types

import pytest

import shoal as ray
from shoal._runtime.serialization.harmless_code import CodeSurvey
from shoal.exceptions import ActorDiedError, RaySystemError

PACKAGES = {
    "base": "LIMIT = 1\nclass Device:\n    def count(self): return 1",
    "heavy": """
        import ctypes, logging, os, sys, warnings, base
        IMPORTED_BY = os.getpid()
        try: import optional
        except ImportError: optional = None
        try: import absent
        except ImportError: absent = None
        try: warnings.warn("old", DeprecationWarning)
        except DeprecationWarning: is_strict = True
        log = logging.getLogger("heavy")
        log.setLevel(logging.INFO)
        log.info("importing")
        print("importing")
        def cpus(): return os.cpu_count()
        SEEN = (
            os.getenv("MODE"), cpus(), base.LIMIT, hasattr(base, "float"), os.getcwd(),
            base.Device().count(), bool(ctypes.CDLL(None).getenv(b"HEAVY_MODE")),
            bool(optional), bool(absent), "is_strict" in globals(),
        )
        """,
    "optional": "",
    "parts/__init__": "",
    "parts/late": "import os\nMODE = os.getenv('MODE')",
    "patcher": "import os\ndef prepare(): os.cpu_count = lambda: 99",
    "patches_on_import": "import os\nos.environ['MODE'] = 'imported'",
}
IMPORTS = "import contextlib, io, logging, os, sys, types, warnings"

# Each changes `heavy.SEEN`.
CHANGES = {
    "variable": "os.environ['MO' + 'de'.upper()] = 'late'",
    "function": "os.cpu_count = lambda: 99",
    "mock": "from unittest import mock; mock.patch('os.cpu_count', return_value=99).start()",
    "constant": "import base; base.LIMIT = 2",
    "method": "import base; base.Device.count = lambda self: 2",
    "variable of C": "os.putenv('HEAVY_MODE', 'late')",
    "new attribute": "import base; base.float = float",
    "installed patcher": "import patcher; patcher.prepare()",
    "blocked module": "sys.modules['optional'] = None",
    "stub": "sys.modules['absent'] = types.ModuleType('absent')",
    "path": "sys.path.append(FOLDER + '/more')",
    "folder": "os.chdir(FOLDER)",
    "strict warnings": "warnings.simplefilter('error')",
}

# Each is a program that sets `result`, and that a warm worker runs as a cold one would.
HARMLESS = {
    "other variable": "os.environ['OTHER'] = 'x'; import heavy; result = heavy.SEEN",
    "other path": "sys.path.insert(0, FOLDER); import heavy; result = heavy.SEEN",
    "state of a module": """
        import mimetypes, tempfile
        mimetypes.init(), tempfile.gettempdir()
        import heavy
        result = heavy.SEEN
        """,
    "redirected output": """
        with contextlib.redirect_stdout(io.StringIO()) as output:
            import heavy
        result = output.getvalue()
        """,
    "recorded warnings": """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import heavy
        result = [str(each.message) for each in caught]
        """,
    "log handler": """
        output = io.StringIO()
        logging.basicConfig(stream=output)
        logging.getLogger("heavy").setLevel(logging.ERROR)
        import heavy
        result = output.getvalue(), heavy.log.level
        """,
    "log config": """
        import logging.config
        logging.config.dictConfig({"version": 1})
        import heavy
        result = heavy.log.disabled
        """,
}

COLD = {"runtime_env": {"env_vars": {"SHOAL_PRELOAD": "0"}}}


@pytest.fixture(autouse=True)
def define(tmp_path, monkeypatch, start):
    """Starts a runtime. define(source) gives the names in a script that has this source."""
    folder = tmp_path / "lib" / "python3" / "site-packages"
    (folder / "parts").mkdir(parents=True)
    for name, source in PACKAGES.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "absent.py").touch()
    (tmp_path / "mine").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(tmp_path / "mine")
    monkeypatch.setenv("SHOAL_PRELOAD", "heavy,parts")
    start(num_cpus=1)

    def define(source):
        namespace = {"__name__": "__main__", "FOLDER": str(tmp_path)}
        exec(f"{IMPORTS}\n{textwrap.dedent(source)}", namespace)
        return namespace

    return define


def run(function, *args, **options):
    """Runs the function, and then ends its worker."""
    return ray.get(ray.remote(max_calls=1, **options)(function).remote(*args), timeout=30)


def run_in_actor(cls, *args, **options):
    return ray.get(ray.remote(cls).options(**options).remote(*args).seen.remote(), timeout=30)


PROGRAMS = """
def plain():
    import heavy
    return heavy.SEEN

def change():
    {0}

def task():
    {0}
    import heavy
    return heavy.SEEN

def apply(function):
    function()
    import heavy
    return heavy.SEEN

class Actor:
    def __init__(self):
        {0}
    def seen(self):
        import heavy
        return heavy.SEEN

class Applier:
    def __init__(self, function):
        function()
    def seen(self):
        import heavy
        return heavy.SEEN
"""


@pytest.mark.parametrize("change", CHANGES)
def test_an_import_sees_a_change_wherever_it_is_made(define, tmp_path, change):
    names = define(PROGRAMS.format(CHANGES[change]))
    expected = run(names["task"], **COLD)
    assert expected != run(names["plain"])

    if change != "strict warnings":  # Only the worker can tell whether the import warns.
        assert run(names["task"], max_retries=0) == expected
        assert run_in_actor(names["Actor"]) == expected
    # As an argument, the change is found only when the import begins.
    assert run(names["apply"], names["change"], max_retries=1) == expected


@pytest.mark.parametrize("change", ["variable", "installed patcher"])
def test_a_users_module_may_make_the_change_and_have_no_retries(define, tmp_path, change):
    source = f"{IMPORTS}\n{CHANGES[change]}\nimport heavy\nSEEN = heavy.SEEN"
    (tmp_path / "mine" / "prepared.py").write_text(source)
    task = define("def task():\n import prepared, heavy\n return prepared.SEEN")["task"]
    assert run(task, max_retries=0) == run(task, **COLD)


def test_an_earlier_task_may_make_the_change(define):
    names = define(PROGRAMS.format(CHANGES["function"]))
    for options in COLD, {}:
        ray.get(ray.remote(names["change"]).options(**options).remote())
        assert run(names["plain"], **options)[1] == 99


@pytest.mark.parametrize("body", ["print('begun'); import heavy", "import heavy"])
def test_an_earlier_tasks_change_costs_no_retry(define, body):
    names = define(PROGRAMS.format(CHANGES["function"]))
    run(names["plain"])
    warm_up = define("def task():\n import parts\n return os.getpid()")["task"]
    change = define("def change():\n os.cpu_count = lambda: 99\n return os.getpid()")["change"]
    assert ray.get(ray.remote(warm_up).remote()) == ray.get(ray.remote(change).remote())
    task = define(f"def task(): {body}; return heavy.SEEN")["task"]
    assert run(task, max_retries=0)[1] == os.cpu_count()  # In another worker.


def test_a_submodule_sees_a_change_that_follows_the_import_of_its_package(define):
    names = define(
        """
        def change(): os.environ["MODE"] = "late"
        def task(function):
            import parts
            function()
            from parts import late
            return late.MODE
        """
    )
    assert run(names["task"], names["change"], max_retries=0) == "late"


@pytest.mark.parametrize("as_actor", [False, True])
def test_a_change_while_work_is_unpickled_costs_no_retry_or_restart(define, as_actor):
    names = define(PROGRAMS.format("pass"))

    class Argument:
        def __reduce__(self):
            return exec, ("import patches_on_import, heavy",)

    class Actor(names["Applier"]):
        def __init__(self, _):
            pass

    def task(_):
        import heavy

        return heavy.SEEN

    runner = run_in_actor if as_actor else functools.partial(run, max_retries=0)
    assert runner(Actor if as_actor else task, Argument())[0] == "imported"


def test_a_task_without_retries_runs_once_and_fails_even_if_it_catches_the_error(define, tmp_path):
    names = define(
        """
        def change():
            with open(FOLDER + "/runs", "a") as file: file.write("x")
            os.environ["MODE"] = "late"
        def task(function):
            function()
            try: import heavy
            except BaseException: return "without it"
        """
    )
    with pytest.raises(RaySystemError, match=r"variable MODE before importing heavy.*PRELOAD=0"):
        run(names["task"], names["change"], max_retries=0)
    assert (tmp_path / "runs").read_text() == "x"


def test_an_actor_that_has_begun_dies_of_a_stale_import_and_the_next_starts_cold(define):
    names = define(PROGRAMS.format(CHANGES["function"]))
    with pytest.raises(ActorDiedError, match=r"patched os\.cpu_count before importing heavy"):
        run_in_actor(names["Applier"], names["change"])
    assert run_in_actor(names["Applier"], names["change"])[1] == 99


def test_harmless_programs_stay_warm_and_give_the_same_results(define):
    apply = define(
        "def apply(function):\n result = function()\n import heavy\n"
        " return result, heavy.IMPORTED_BY != os.getpid()"
    )["apply"]
    for name, source in HARMLESS.items():
        body = textwrap.indent(textwrap.dedent(source), " ")
        program = define(f"def program():\n{body}\n return result")["program"]
        expected, _ = run(apply, program, **COLD)
        assert run(apply, program, max_retries=0) == (expected, True), name


def test_common_code_is_given_a_warm_worker(define, tmp_path):
    (tmp_path / "mine" / "model.py").write_text(
        "import logging, os, warnings\nwarnings.filterwarnings('ignore')\n"
        "log = logging.getLogger(__name__)\nimport heavy\n"
        "class Model:\n"
        "    def __init__(self): self.patch = os.environ.get('A') or os.environ['PATH']\n"
        "    def eval(self): os.environ['MASTER_PORT'] = '1'; setattr(self, 'a', 1)\n"
        "    def seen(self): self.eval(); return heavy.IMPORTED_BY != os.getpid()\n"
        "if __name__ == '__main__': os.chdir('/')"
    )
    try:
        assert run_in_actor(__import__("model").Model)
    finally:
        for name in "model", *PACKAGES:
            sys.modules.pop(name, None)


HELPERS = """
import logging, random, sys
def get_logger(name):
    logging.basicConfig(stream=sys.stdout)
    return logging.getLogger(name)
def seed(): random.seed(0)
def prepare(): seed()
"""


@pytest.mark.filterwarnings("ignore:old")
@pytest.mark.parametrize(
    ("first_lines", "is_warm"),
    [
        ("from helpers import get_logger; log = get_logger(__name__)", True),
        ("import os, sys; sys.path.append(os.path.dirname(__file__))", True),
        ("import helpers; helpers.prepare()", False),
        ("from exports import prepare; prepare()", False),
        ("import random\ndef seed(): random.seed(0)\nseed()", False),
    ],
)
def test_what_a_module_does_before_its_imports_decides_how_it_starts(
    define, tmp_path, first_lines, is_warm
):
    (tmp_path / "mine" / "helpers.py").write_text(HELPERS)
    (tmp_path / "mine" / "exports.py").write_text("from helpers import prepare")
    (tmp_path / "mine" / "work.py").write_text(
        f"{first_lines}\nimport heavy, os\ndef task(): return heavy.IMPORTED_BY != os.getpid()"
    )
    try:
        assert run(__import__("work").task) == is_warm
    finally:
        for name in "work", "helpers", "exports", *PACKAGES:
            sys.modules.pop(name, None)


def test_a_module_whose_function_the_script_may_give_to_a_library_is_read(tmp_path, monkeypatch):
    (tmp_path / "mine" / "loops.py").write_text("import base\nbase.LIMIT = 2\ndef loop(): pass")
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))

    def is_harmless():
        survey = CodeSurvey(frozenset(["heavy"]))
        survey.add_script()
        return survey.is_harmless()

    assert is_harmless()
    script.loops = types.ModuleType("loops")
    assert not is_harmless()


@pytest.mark.parametrize(("module", "is_warm"), [("ray.controllers", False), ("__main__", True)])
def test_a_librarys_actor_that_starts_cold_has_its_actors_start_cold(define, module, is_warm):
    names = define(
        """
        import shoal
        class Worker:
            def seen(self):
                import heavy
                return heavy.IMPORTED_BY != os.getpid()
        class Controller:
            def __init__(self, worker_class): self.worker = shoal.remote(worker_class).remote()
            def seen(self):
                os.chdir("/")
                import heavy
                return shoal.get(self.worker.seen.remote())
        """
    )
    names["Controller"].__module__ = module
    assert run_in_actor(names["Controller"], names["Worker"]) == is_warm
