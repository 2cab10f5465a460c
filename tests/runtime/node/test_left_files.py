"""What stays of a stopped node's folder, and for how long."""

import os
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support import eventually, run_python

from shoal._runtime.linux.files import is_on_local_file_system
from shoal._runtime.net import folder_claims
from shoal._runtime.net.node_folder import PREFIX
from shoal._runtime.node.left_files import (
    clear_abandoned_folders,
    clear_node_folder,
    delete_old_files,
)
from shoal.cluster_utils import Cluster

on_a_local_disk = pytest.mark.skipif(
    not is_on_local_file_system(tempfile.gettempdir()), reason="the temporary folder is not local"
)

TRIAL = "artifacts/today/run/working_dirs/trial/model"
STAGED = "artifacts/today/run/driver_artifacts/trial/result.json"
LOG = "logs/serve/replica.log"


def _node(root, *files, size=1, days_old=0):
    folder = Path(root, PREFIX + os.urandom(6).hex())
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("w") as file:
            file.truncate(size)
    _age(folder, days_old)
    return folder


def _age(path, days):
    os.utime(path, (time.time() - days * 24 * 3600,) * 2)


@pytest.mark.parametrize("name", [TRIAL, "files/copy/out"])
def test_only_what_programs_wrote_stays_with_the_libraries_logs(tmp_path, name):
    folder = _node(tmp_path, name, LOG, "token", "node.json", "work/copy/input")
    clear_node_folder(str(folder))
    assert {path for path in folder.rglob("*") if path.is_file()} == {folder / name, folder / LOG}


def test_nothing_stays_if_no_program_wrote_a_file(tmp_path):
    folder = _node(tmp_path, LOG, STAGED, "token")
    (folder / TRIAL).parent.mkdir(parents=True)
    clear_node_folder(str(folder))
    assert not os.listdir(tmp_path)


def test_files_go_by_age_and_size_but_never_on_their_first_day(tmp_path):
    huge, large = 20 * 2**30, 6 * 2**30
    ages_and_sizes = {0.9: huge, 2: large, 3: large, 29: 1, 31: 1}
    folders = {
        days: _node(tmp_path, TRIAL, size=size, days_old=days)
        for days, size in ages_and_sizes.items()
    }
    delete_old_files(str(tmp_path))
    assert [days for days, folder in folders.items() if folder.exists()] == [0.9, 2, 29]


def test_a_running_node_loses_only_old_programs_files_and_a_users_folder_nothing(tmp_path):
    running = _node(tmp_path, "node.json", TRIAL, "files/old/a", "files/new/a", days_old=40)
    _age(running / "files/old", 40)
    users = _node(tmp_path, "files/a", days_old=40).rename(tmp_path / "shoal-results")
    delete_old_files(str(tmp_path))
    assert os.listdir(running / "files") == ["new"] and (running / TRIAL).exists()
    assert (users / "files/a").exists()


@on_a_local_disk
def test_only_folders_whose_node_has_certainly_ended_are_cleared(tmp_path, monkeypatch):
    def claimed(*files):
        folder = _node(tmp_path, "token", *files)
        os.close(folder_claims.claim_folder(str(folder)))
        return folder

    ended, written, unclaimed = claimed(), claimed(TRIAL), _node(tmp_path, "token")
    with monkeypatch.context() as over_nfs:
        over_nfs.setattr(folder_claims, "is_on_local_file_system", lambda _: False)
        elsewhere = claimed()
        assert clear_abandoned_folders(str(tmp_path)) == [] and ended.exists()
    running = _node(tmp_path, "token")
    fd = folder_claims.claim_folder(str(running))
    assert clear_abandoned_folders(str(tmp_path)) == [str(written)]
    os.close(fd)
    assert set(tmp_path.iterdir()) == {written, elsewhere, unclaimed, running}
    assert {path.parent for path in tmp_path.glob("*/token")} == {elsewhere, unclaimed, running}


@on_a_local_disk
def test_a_node_clears_the_folders_of_one_that_was_killed_with_all_its_processes(tmp_path):
    roots = {"temp_dir": str(tmp_path / "temp"), "object_spilling_directory": str(tmp_path / "to")}
    cluster = Cluster()
    try:
        cluster.add_node()
        agent = psutil.Process(cluster.add_node(**roots).pid)
        left = set(tmp_path.glob("*/shoal-*"))
        cluster.add_node(**roots)
        assert len(left) == 2 and all(folder.exists() for folder in left)
        for process in [*agent.children(recursive=True), agent]:
            process.suspend()
        for process in [*agent.children(recursive=True), agent]:
            process.kill()
        eventually(lambda: agent.status() == psutil.STATUS_ZOMBIE and agent.num_threads() == 1)
        cluster.add_node(**roots)
        assert not any(folder.exists() for folder in left)
    finally:
        cluster.shutdown()


def test_a_driver_imports_nothing_slow_for_the_claims():
    program = """
        import sys
        before = set(sys.modules)
        import shoal._runtime.net.folder_claims
        print({"ctypes", "pathlib"} & (sys.modules.keys() - before))
    """
    assert run_python(program).stdout == "set()\n"
