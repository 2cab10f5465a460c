"""How a job's memory is measured, and what is written to a cgroup. A folder stands in for that."""

import mmap
import os
import subprocess
import time

import pytest

from shoal._core.protocol.machine import Clock
from shoal._runtime.linux.delegated_cgroups import find_delegated
from shoal._runtime.linux.process_memory import held_bytes
from shoal._runtime.store.arena import create_arena
from shoal._runtime.worker.job_memory import MemoryLimit

MIB = 2**20


@pytest.fixture
def cgroup(tmp_path):
    folder = tmp_path / "system.slice" / "shoal.service"
    folder.mkdir(parents=True)
    (folder / "cgroup.controllers").write_text("cpu memory pids\n")
    (folder / "cgroup.subtree_control").write_text("\n")
    (folder / "cgroup.procs").write_text("4321\n")
    return folder


def _find(tmp_path, path):
    (tmp_path / "membership").write_text(f"0::/system.slice/{path}\n")
    return find_delegated(str(tmp_path), str(tmp_path / "membership"))


def test_only_a_cgroup_that_was_delegated_to_this_process_is_used(tmp_path, cgroup):
    assert _find(tmp_path, "shoal.service") is None
    try:
        os.setxattr(cgroup, "user.delegate", b"1")
    except OSError:
        pytest.skip("The temporary folder takes no extended attributes.")
    assert _find(tmp_path, "shoal.service") == cgroup
    assert _find(tmp_path, "shoal.service/shoal-node") == cgroup
    assert _find(tmp_path, "shoal.service/init.scope") is None  # Its parent is another's to manage.
    (cgroup / "cgroup.controllers").write_text("cpu pids\n")
    assert _find(tmp_path, "shoal.service") is None


@pytest.mark.parametrize(
    ("events", "is_blamed"),
    [("oom 1\noom_kill 3", True), ("oom 0\noom_kill 1", False), ("oom 0\noom_kill 0", False)],
)
def test_a_command_gets_a_cgroup_of_its_own(cgroup, events, is_blamed):
    abandoned = cgroup / "shoal-job-99999999"
    abandoned.mkdir()
    clock = Clock(time.monotonic)
    limit = MemoryLimit(64 * MIB, cgroup, clock, kill=None)
    subprocess.run(["true"], preexec_fn=limit.before_exec, check=True)
    own = cgroup / f"shoal-job-{os.getpid()}"
    assert {file.name: file.read_text() for file in own.iterdir()} == {
        "memory.max": str(64 * MIB),
        "memory.swap.max": "0",
        "memory.oom.group": "1",
        "cgroup.procs": "0",
    }
    assert (cgroup / "shoal-node" / "cgroup.procs").read_text() == "4321"
    assert (cgroup / "cgroup.subtree_control").read_text() == "+memory"
    assert not abandoned.exists() and not clock.timers
    (own / "memory.events").write_text(events)
    assert ("more than the 64 MiB that it asked for" in limit.close()) == is_blamed


def test_a_cgroup_that_cannot_be_used_means_watching(tmp_path):
    clock = Clock(time.monotonic)
    limit = MemoryLimit(64 * MIB, tmp_path / "gone", clock, kill=None)
    assert limit.before_exec is None and clock.timers


@pytest.mark.parametrize(
    ("kind", "counts"), [("private", True), ("shared", True), ("file", False), ("arena", False)]
)
def test_what_counts_as_held(tmp_path, kind, counts):
    size = 32 * MIB
    if kind == "file":
        fd = os.open(tmp_path / "data", os.O_RDWR | os.O_CREAT)
        os.ftruncate(fd, size)
    else:
        fd = create_arena(size) if kind == "arena" else -1
    before = held_bytes(os.getpid())
    with mmap.mmap(fd, size, mmap.MAP_PRIVATE if kind == "private" else mmap.MAP_SHARED) as pages:
        pages[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)
        growth = held_bytes(os.getpid()) - before
    if fd >= 0:
        os.close(fd)
    assert growth == pytest.approx(size if counts else 0, abs=size / 4)
