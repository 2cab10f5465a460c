"""How fast the job queue moves, beside `xargs` and Slurm: `python benchmarks/jobs.py [--slurm]`.

`--slurm` starts the Slurm of the tests in network namespaces, which needs root. It starts only a
few runs a second, so give it fewer `--runs`.
"""

import argparse
import contextlib
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shoal.cluster_utils import Cluster
from shoal.job_submission import JobStatus, JobSubmissionClient

TESTS = Path(__file__).parent.parent / "tests"
ONE_TASK = "python -c 'import ray; ray.get(ray.remote(lambda: 1).remote())'"
AT_ONCE = 2
REPEATS = 15


def seconds_for(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


def report_median(name, action):
    median = statistics.median(seconds_for(action) for _ in range(REPEATS))
    print(f"{name}: {median * 1000:.1f} ms", flush=True)


def report_rate(name, runs, action):
    seconds = seconds_for(action)
    print(f"{name}, {runs:,} runs: {seconds:.2f} s, {runs / seconds:,.1f} a second", flush=True)
    return seconds


def run(*command, **options):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)


def measure_shoal(client, runs, queued):
    def complete(count=1, **job):
        for job_id in [client.submit_job(**job) for _ in range(count)]:
            details = client.wait_job(job_id)
            assert details.status is JobStatus.SUCCEEDED, details.message

    report_median("One job, `true`", lambda: complete(entrypoint="true"))
    report_median("One job, Python that runs one task", lambda: complete(entrypoint=ONE_TASK))
    report_rate("Separate jobs", 500, lambda: complete(500, entrypoint="true"))

    xargs = ("xargs", f"-P{AT_ONCE}", "-n1", "/bin/true")
    least_s = report_rate("xargs", runs, lambda: run(*xargs, input=b"x\n" * runs))
    job = {"entrypoint": "/bin/true", "entrypoint_num_cpus": 1}
    array_s = report_rate("An array", runs, lambda: complete(**job, array=f"1-{runs}"))
    print(f"The array took {array_s / least_s:.1f} times as long as xargs.")

    client.submit_job(entrypoint="sleep 600", entrypoint_num_cpus=AT_ONCE)
    began = time.monotonic()
    array = client.submit_job(**job, array=f"1-{queued}")
    print(f"Submitting an array of {queued:,}: {(time.monotonic() - began) * 1000:.1f} ms")
    shoal_job = (sys.executable, "-m", "shoal", "job")
    address = f"--address={client.get_address()}"
    submit = (*shoal_job, "submit", address, "--no-wait", "--entrypoint-num-cpus=1", "true")
    for name, action in {
        "submit_job": lambda: client.submit_job(**job),
        "get_job_info": lambda: client.get_job_info(array),
        "list_jobs": lambda: client.list_jobs(status="PENDING"),
        "shoal job submit": lambda: run(*submit),
        "shoal job status": lambda: run(*shoal_job, "status", address, array),
    }.items():
        report_median(f"With those queued, {name}", action)


def measure_slurm(login, runs, queued):
    """The partition has six CPUs, so runs that ask for three go two at a time."""
    sbatch = ("sbatch", "--parsable", "--partition=spare", "--output=/dev/null")
    job = (*sbatch, "--cpus-per-task=3", "--wrap=/bin/true")

    def milliseconds(*command):
        """Timed on the login node, since entering its namespaces takes time too."""
        line = f"TIMEFORMAT=%R; time {shlex.join(command)} >/dev/null"
        lines = login.run("bash", "-c", f"for _ in $(seq {REPEATS}); do {line}; done 2>&1")
        return statistics.median(map(float, lines.split())) * 1000

    def complete():
        login.run(*job, f"--array=1-{runs}")
        while login.run("squeue", "--noheader"):  # `sbatch --wait` polls too seldom.
            time.sleep(0.25)

    report_rate("Slurm, an array", runs, complete)
    login.run(*sbatch, "--cpus-per-task=6", "--wrap=sleep 600")
    array = login.run(*job, f"--array=1-{queued}").strip()
    for command in job, ("squeue", f"--jobs={array}"):
        print(f"Slurm, with {queued:,} queued, {command[0]}: {milliseconds(*command):.1f} ms")


@contextlib.contextmanager
def slurm_of_the_tests():
    sys.path += [str(TESTS / "helpers"), str(TESTS / "runtime" / "providers")]
    from namespaces import Network
    from real_slurm import start_slurm

    with (
        tempfile.TemporaryDirectory() as folder,
        Network(Path(folder)) as network,
        contextlib.ExitStack() as cleanup,
    ):
        yield start_slurm(network, cleanup)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slurm", action="store_true", help="Measure Slurm instead of Shoal.")
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--queued", type=int, default=100_000)
    flags = parser.parse_args()
    if flags.slurm:
        with slurm_of_the_tests() as login:
            measure_slurm(login, flags.runs, flags.queued)
        return
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": AT_ONCE})
    try:
        measure_shoal(JobSubmissionClient(cluster.address), flags.runs, flags.queued)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
