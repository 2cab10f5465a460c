"""How fast the job queue moves: `python benchmarks/jobs.py [COUNT]`."""

import statistics
import sys
import time

from shoal.cluster_utils import Cluster
from shoal.job_submission import JobStatus, JobSubmissionClient

ONE_TASK = "python -c 'import ray; ray.get(ray.remote(lambda: 1).remote())'"


def wait_for(client, job):
    while not (status := client.get_job_status(job)).is_terminal():
        time.sleep(0.005)
    assert status is JobStatus.SUCCEEDED, client.get_job_info(job).message


def seconds_for(client, entrypoint, count):
    began = time.monotonic()
    for job in [client.submit_job(entrypoint=entrypoint) for _ in range(count)]:
        wait_for(client, job)
    return time.monotonic() - began


def main(count):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2})
    client = JobSubmissionClient(cluster.address)
    for name, entrypoint in ("`true`", "true"), ("Python that runs one task", ONE_TASK):
        median = statistics.median(seconds_for(client, entrypoint, 1) for _ in range(15))
        print(f"One job, {name}: {median * 1000:.0f} ms")
    print(f"{count} jobs, `true`: {seconds_for(client, 'true', count):.1f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
