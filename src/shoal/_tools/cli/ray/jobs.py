"""`ray job`. It words a job's status as scripts expect to find it."""

import pprint
import secrets
import subprocess
import sys
from typing import Any

import click

from shoal._tools.cli import job_actions, jobs
from shoal._tools.cli.parsing import parse_json
from shoal._tools.cli.ray.flags import F, address_option, logging_options
from shoal.job_submission import JobDetails, JobStatus, JobSubmissionClient

_OWN_FLAGS = ("address", "as_json")  # Those of `shoal job submit` that are not taken over.
_HTTP_FLAGS = {
    "--headers": "A JSON object of headers to send to the dashboard.",
    "--verify": "For https://: true, false, or the path of the authorities' certificates.",
}
_ENDINGS = {
    JobStatus.SUCCEEDED: "succeeded",
    JobStatus.FAILED: "failed",
    JobStatus.STOPPED: "was stopped",
}


def _common_options(command: F) -> F:
    for flag, text in _HTTP_FLAGS.items():
        command = click.option(flag, help=text, expose_value=False, callback=_keep)(command)
    return address_option(logging_options(command))


def _keep(context: click.Context, flag: click.Parameter, value: str | None) -> None:
    context.meta[flag.opts[0]] = value


def _connect(address: str | None) -> JobSubmissionClient:
    """A client that follows the command's `_HTTP_FLAGS`."""
    flags = click.get_current_context().meta
    verify = flags["--verify"] or "true"
    return JobSubmissionClient(
        address,
        headers=parse_json("--headers", flags["--headers"]),
        verify={"true": True, "1": True, "false": False, "0": False}.get(verify.lower(), verify),
    )


@click.group("job")
def job_command() -> None:
    """Run commands on a cluster, through its queue."""


@job_command.command(params=[flag for flag in jobs.submit.params if flag.name not in _OWN_FLAGS])
@_common_options
def submit(
    address: str, command: tuple[str, ...], submission_id: str | None, no_wait: bool, **flags: Any
) -> None:
    """Queue a command, show its output, and exit with 1 if it fails.

    Write the command after `--`. As on Ray, its words are joined into a line for the shell.
    """
    line = command[0] if len(command) == 1 else subprocess.list2cmdline(command)
    if submission_id is None:
        submission_id = f"raysubmit_{secrets.token_hex(8)}"
    client, job_id = job_actions.queue(
        address, (line,), connect=_connect, submission_id=submission_id, **flags
    )
    click.echo(f"Job '{job_id}' submitted successfully")
    if no_wait:
        for verb in "logs", "status", "stop":
            click.echo(f"  ray job {verb} {job_id}")
        return
    with job_actions.leaving_it_running(client, job_id):
        job = job_actions.follow(client, job_id)
    _print_status(job)
    if job.status is JobStatus.FAILED:
        sys.exit(1)


@job_command.command()
@_common_options
@click.argument("job_id")
def status(address: str, job_id: str) -> None:
    """Show a job's state and, if it waits, why."""
    _print_status(_connect(address).get_job_info(job_id))


@job_command.command()
@_common_options
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job has ended.")
@click.argument("job_id")
def logs(address: str, follow: bool, job_id: str) -> None:
    """Print what a job has printed."""
    if follow:
        _print_status(job_actions.follow(_connect(address), job_id))
    else:
        for piece in _connect(address)._read_log(job_id, follows=False):
            click.echo(piece.data, nl=False)


@job_command.command()
@_common_options
@click.option("--no-wait", is_flag=True, help="Return at once, not when it has ended.")
@jobs.force_option
@click.argument("job_id")
def stop(address: str, no_wait: bool, force: bool, job_id: str) -> None:
    """Take a job out of the queue, or end all its processes."""
    client = _connect(address)
    client.stop_job(job_id, force=force)
    _print_status(client.get_job_info(job_id) if no_wait else client.wait_job(job_id))


@job_command.command("list")
@_common_options
def list_jobs(address: str) -> None:
    """List the submitted jobs, oldest first."""
    click.echo(pprint.pformat(_connect(address).list_jobs()))


@job_command.command()
@_common_options
@jobs.force_option
@click.argument("job_id")
def delete(address: str, force: bool, job_id: str) -> None:
    """Forget a job that has ended, with its log and its files."""
    _connect(address).delete_job(job_id, force=force)
    click.echo(f"Job '{job_id}' deleted successfully")


def _print_status(job: JobDetails) -> None:
    if job.status in _ENDINGS:
        click.echo(f"Job '{job.submission_id}' {_ENDINGS[job.status]}")
    else:
        click.echo(f"Status for job '{job.submission_id}': {job.status}")
    if job.message and job.status is not JobStatus.SUCCEEDED:
        click.echo(f"Status message: {job.message}")
