import os
import shutil
import signal
import tempfile

import pytest
from xdist.scheduler import LoadFileScheduling

import shoal
from shoal.cluster_utils import Cluster

PAGES = "tools/dashboard/pages/"


class ByFileOrPages(LoadFileScheduling):
    """Gives all tests of the dashboard's pages to one process, as they share a costly cluster."""

    def _split_scope(self, nodeid):
        return PAGES if PAGES in nodeid else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return ByFileOrPages(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture(scope="session", autouse=True)
def _own_world():
    """Keeps the tests from finding, or stopping, a cluster that the developer has running."""
    folder = tempfile.mkdtemp(prefix="tests-")
    for name in ("SHOAL_ADDRESS", "RAY_ADDRESS", "CUDA_VISIBLE_DEVICES"):
        os.environ.pop(name, None)
    for name in ("SHOAL_TOKEN_FILE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_AUTH_MODE"):
        os.environ.pop(name, None)
    os.environ["SHOAL_TMPDIR"] = folder
    # A shell's background job ignores Ctrl-C, and so would the programs that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    # The fork server of a node that was killed may still be removing that node's folder.
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def runtime(_own_world):
    """One runtime for a whole file. A test must leave its CPUs free."""
    shoal.init("local", num_cpus=2, num_gpus=2, resources={"slot": 1}, object_store_memory=2**28)
    yield
    shoal.shutdown()


@pytest.fixture
def start():
    """start(**init_arguments) starts a runtime of two CPUs, which ends with the test."""
    yield lambda **arguments: shoal.init("local", **{"num_cpus": 2, "num_gpus": 0, **arguments})
    shoal.shutdown()


@pytest.fixture
def cluster():
    cluster = Cluster()
    yield cluster
    shoal.shutdown()
    cluster.shutdown()


@pytest.fixture
def boot(cluster):
    """boot(node, ...) adds the nodes to `cluster`, the first as head, connects and returns them."""

    def boot(*nodes, **init_arguments):
        started = [cluster.add_node(**node) for node in nodes]
        shoal.init(cluster.address, **init_arguments)
        return started

    return boot
