"""What a worker has started ends with it, after its cleaners have removed its shared memory."""

import os
import signal
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory

import pytest
from support import eventually, is_running

import shoal as ray


@ray.remote
class Parent:
    def share(self):
        self.memory = SharedMemory(create=True, size=1)
        if not (child := os.fork()):  # While it lives, the cleaner waits.
            signal.pause()
        return os.getpid(), child, f"/dev/shm/{self.memory.name}"

    def start_endless_cleaner(self):
        program = "import signal; signal.pause()  # resource_tracker import main"
        self.cleaner = subprocess.Popen([sys.executable, "-c", program])
        return self.cleaner.pid


@pytest.mark.parametrize("end", ["kill", "crash", "release", "shutdown"])
def test_a_workers_shared_memory_is_removed_however_it_ends(start, end):
    start()
    parent = Parent.remote()
    pid, child, path = ray.get(parent.share.remote())
    assert os.path.exists(path)
    if end == "kill":
        ray.kill(parent)
    elif end == "crash":
        os.kill(pid, signal.SIGKILL)
    elif end == "release":
        del parent
    else:
        ray.shutdown()
    eventually(lambda: not os.path.exists(path) and not is_running(child))


def test_a_cleaner_that_does_not_finish_is_killed(start):
    start()
    parent = Parent.remote()
    cleaner = ray.get(parent.start_endless_cleaner.remote())
    ray.kill(parent)
    eventually(lambda: not is_running(cleaner), 30)
