"""A cluster that the tests of jobs share."""

import pytest
from click.testing import CliRunner
from job_tools import ended

from shoal._tools.cli.commands import shoal
from shoal.cluster_utils import Cluster
from shoal.job_submission import JobSubmissionClient


@pytest.fixture(scope="module")
def _shared_cluster():
    cluster = Cluster()
    cluster.add_node(num_cpus=2)
    cluster.add_node(
        num_cpus=0, num_gpus=1, gpu_memory=80 * 2**30, resources={"desk": 1}, labels={"zone": "b"}
    )
    yield cluster
    cluster.shutdown()


@pytest.fixture
def client(_shared_cluster):
    """Of a cluster with no jobs: two CPUs on the head, and a GPU and a desk in zone b."""
    client = JobSubmissionClient(f"http://{_shared_cluster.address}")
    yield client
    for job in reversed(client.list_jobs()):
        client.stop_job(job.submission_id, force=True)
        client.delete_job(ended(client, job.submission_id).submission_id, force=True)


@pytest.fixture
def job(client):
    """Runs a subcommand of `shoal job` in this process."""

    def invoke(verb, *arguments):
        words = ["job", verb, f"--address={client.get_address()}", *map(str, arguments)]
        return CliRunner().invoke(shoal, words, catch_exceptions=False)

    return invoke
