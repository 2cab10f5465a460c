"""A cluster and commands for the tests of stacks and breakpoints."""

import time

import pytest
from click.testing import CliRunner

import shoal
from shoal._tools.cli.commands import shoal as shoal_command
from shoal.cluster_utils import Cluster


@pytest.fixture(scope="module")
def live_cluster(_own_world):
    """The work runs on another node than its driver, which is not sent what workers print."""
    cluster = Cluster()
    cluster.add_node(num_cpus=0)
    cluster.add_node(num_cpus=4)
    shoal.init(cluster.address, log_to_driver=False)
    yield cluster
    shoal.shutdown()
    cluster.shutdown()


def command(*arguments, typed=None, status=0):
    """Runs `shoal ARGUMENTS` in this process. With `status=None` it may fail."""
    result = CliRunner().invoke(shoal_command, arguments, typed, catch_exceptions=False)
    assert status in (None, result.exit_code), result.output
    return result


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.01)
