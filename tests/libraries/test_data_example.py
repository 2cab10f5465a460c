"""The Data example, as a whole program: its answer, and what it leaves behind."""

import contextlib
import os

import psutil
from support import eventually


def processes_with(variable, value):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(variable) == value:
                found.append(process)
    return found


def test_the_example_answers_and_leaves_nothing_behind(run_example, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("t"))
    environment = os.environ | {"SHOAL_TMPDIR": folder, "TMPDIR": folder}
    environment["RAY_DATA_PARQUET_FOOTER_NUM_ACTORS"] = "1"  # Eight are slow to start.
    done = run_example("data_scoring.py", env=environment)
    assert "456 of 4000 payments are suspect" in done.stdout
    # Shoal says this of a worker that it has had to kill.
    assert "clean-up may be incomplete" not in done.stderr and "Traceback" not in done.stderr
    eventually(lambda: not processes_with("SHOAL_TMPDIR", folder))
    assert [name for _, _, names in os.walk(folder) for name in names] == []
