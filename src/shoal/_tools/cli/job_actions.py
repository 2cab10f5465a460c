"""What the subcommands of `shoal job` do. A job's output goes to stdout, and Shoal's to stderr."""

import contextlib
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from shoal._core.scheduling.phrases import counted
from shoal._state.submission_logs import describe_lost_end
from shoal._tools.cli import job_text
from shoal._tools.cli.parsing import (
    parse_entrypoint_resources,
    parse_json,
    parse_quota,
    parse_time,
)
from shoal._tools.cli.state_folders import folder_to_read
from shoal.job_submission import JobDetails, JobErrorType, JobStatus, JobSubmissionClient
from shoal.job_submission._details import details_of
from shoal.job_submission._head import JobError
from shoal.job_submission._stored import StoredJobClient

_TIMED_OUT = 124  # Like the `timeout` command.
_INTERRUPTED = 130
_STILL_GOING = 254  # Next to the status for a lost cluster: the job's end is not known.


def submit(no_wait: bool, as_json: bool, **flags: Any) -> None:
    client, job_id = queue(**flags)
    if no_wait:
        click.echo(job_text.as_json(client.get_job_info(job_id)) if as_json else job_id)
        return
    click.echo(f"Submitted job {job_id}.", err=True)
    with leaving_it_running(client, job_id):
        job = client.wait_job(job_id) if as_json else follow(client, job_id)
    click.echo(job_text.as_json(job) if as_json else job_text.headline(job), err=not as_json)
    sys.exit(exit_status(job))


def queue(
    address: str | None,
    command: tuple[str, ...],
    working_dir: str | None,
    runtime_env: str | None,
    runtime_env_json: str | None,
    metadata_json: str | None,
    entrypoint_resources: str | None,
    entrypoint_label_selector: str | None,
    quota: str | None,
    time_limit: str | None,
    connect: Callable[[str | None], JobSubmissionClient] = JobSubmissionClient,
    **settings: Any,
) -> tuple[JobSubmissionClient, str]:
    """Submits the job that the flags describe. Returns the client, and the job's id."""
    if runtime_env is not None and runtime_env_json is not None:
        raise click.UsageError("Give --runtime-env or --runtime-env-json, not both.")
    resources = None
    if entrypoint_resources is not None:
        resources = parse_entrypoint_resources(entrypoint_resources)
    environment = parse_json("--runtime-env-json", runtime_env_json) or {}
    if runtime_env is not None:
        from shoal._api.options.runtime_env_file import read_runtime_env  # YAML is slow to import.

        environment = read_runtime_env(runtime_env)
    if working_dir is not None:
        environment["working_dir"] = working_dir
    settings.update(
        metadata=parse_json("--metadata-json", metadata_json),
        entrypoint_resources=resources,
        entrypoint_label_selector=parse_json(
            "--entrypoint-label-selector", entrypoint_label_selector
        ),
        quota=None if quota is None else parse_quota(quota),
        time_limit_s=None if time_limit is None else parse_time("--time-limit", time_limit),
    )
    client = connect(address)
    return client, client.submit_job(
        entrypoint=command, runtime_env=environment or None, **settings
    )


@contextlib.contextmanager
def leaving_it_running(client: JobSubmissionClient, job_id: str) -> Iterator[None]:
    """If the wait for a job is cut short, this says that the job may go on."""
    try:
        yield
    except KeyboardInterrupt:
        stopping = shlex.join(["shoal", "job", "stop", f"--address={client.get_address()}", job_id])
        click.echo(f"\nThe job goes on. To end it: {stopping}", err=True)
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        raise
    except ConnectionError as error:
        unknown = f"It is not known what became of the job {job_id}. It may still be running."
        raise ConnectionError(f"{error}\n{unknown}") from None


def list_jobs(
    address: str | None, as_json: bool, state_dir: str | None = None, **wanted: Any
) -> None:
    jobs = _reader(address, state_dir).list_jobs(**wanted)
    click.echo(job_text.as_json(jobs) if as_json else job_text.table(jobs))


def show_status(
    address: str | None, job_id: str, as_json: bool, state_dir: str | None = None
) -> None:
    job = _reader(address, state_dir).get_job_info(job_id)
    click.echo(job_text.as_json(job) if as_json else job_text.full_status(job))


def show_log(
    address: str | None,
    job_id: str,
    follows: bool,
    rank: int | None = None,
    as_json: bool = False,
    state_dir: str | None = None,
) -> None:
    client = _reader(address, state_dir, follows)
    if as_json:
        pieces = client._read_log(job_id, follows, rank)
        log = b"".join(piece.data for piece in pieces).decode(errors="replace")
        click.echo(json.dumps({"submission_id": job_id, "logs": log}))
    elif follows:
        click.echo(job_text.headline(follow(client, job_id, rank)), err=True)
    else:
        for piece in client._read_log(job_id, follows, rank):
            click.echo(piece.data, nl=False)
        if lost_end := describe_lost_end(piece.report):
            click.echo(f"[{lost_end}]", err=True)


def wait(
    address: str | None, job_ids: Sequence[str], timeout_s: float | None, as_json: bool
) -> None:
    client = JobSubmissionClient(address)
    jobs = [client.get_job_info(job_id) for job_id in job_ids]  # A mistyped id is named at once.
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    for position, job_id in enumerate(job_ids):
        left_s = None if deadline is None else max(0.0, deadline - time.monotonic())
        try:
            with leaving_it_running(client, job_id):
                jobs[position] = client.wait_job(job_id, left_s)
        except TimeoutError:
            jobs[position] = client.get_job_info(job_id)
        if not as_json:
            click.echo(job_text.headline(jobs[position]))
    if as_json:
        click.echo(job_text.as_json(jobs))
    if not all(job.status.is_terminal() for job in jobs):
        sys.exit(_STILL_GOING)
    sys.exit(next(filter(None, map(exit_status, jobs)), 0))


def stop(
    address: str | None, job_ids: Sequence[str], waits: bool, force: bool, as_json: bool
) -> None:
    client = JobSubmissionClient(address)
    # The last first, or it might begin in the room that the first has left.
    stopped = _for_each(job_ids[::-1], lambda job_id: client.stop_job(job_id, force=force))
    look = client.wait_job if waits else client.get_job_info
    jobs = [look(job_id) for job_id in job_ids if job_id in stopped]
    _report(job_text.as_json(jobs) if as_json else "\n".join(map(job_text.headline, jobs)))
    sys.exit(0 if stopped.keys() == set(job_ids) else 1)


def stop_matching(
    address: str | None, waits: bool, force: bool, as_json: bool, **wanted: Any
) -> None:
    client = JobSubmissionClient(address)
    stopped = set(client.stop_jobs(**wanted, force=force))
    if waits and stopped:
        for job in client.list_jobs(**wanted | {"status": JobStatus.RUNNING}):
            if job.submission_id in stopped:
                client.wait_job(job.submission_id)
    count = counted(len(stopped), "run" if wanted["array"] else "job")
    verb = "Stopped" if waits else "Stopping"
    click.echo(json.dumps(sorted(stopped)) if as_json else f"{verb} {count}.")


def rerun(address: str | None, job_ids: Sequence[str], force: bool, as_json: bool) -> None:
    client = JobSubmissionClient(address)
    counts = _for_each(job_ids, lambda job_id: client.rerun_job(job_id, force=force))
    lines = [
        f"Queued {counted(count, 'run')} of job {name} again." for name, count in counts.items()
    ]
    _report(json.dumps(counts) if as_json else "\n".join(lines))
    sys.exit(0 if counts.keys() == set(job_ids) else 1)


def delete(address: str | None, job_ids: Sequence[str], force: bool, as_json: bool) -> None:
    client = JobSubmissionClient(address)
    deleted = _for_each(job_ids, lambda job_id: client.delete_job(job_id, force=force))
    lines = [f"Deleted job {job_id}." for job_id in deleted]
    _report(json.dumps(list(deleted)) if as_json else "\n".join(lines))
    sys.exit(0 if deleted.keys() == set(job_ids) else 1)


def fetch(address: str | None, job_id: str, folder: str, overwrite: bool, as_json: bool) -> None:
    names = JobSubmissionClient(address).fetch_job_files(job_id, folder, overwrite=overwrite)
    if as_json:
        click.echo(json.dumps(names))
    elif names:
        click.echo(f"Fetched {counted(len(names), 'file')} into {click.format_filename(folder)}.")
    else:
        click.echo(f"No files are kept for job {job_id}.")


def follow(client: JobSubmissionClient, job_id: str, rank: int | None = None) -> JobDetails:
    """Prints the job's output until it ends. A lasting problem is reported once for each status."""
    told: set[JobStatus] = set()
    earlier = None  # The status in the last report, if that had a notice.
    for data, report in client._read_log(job_id, follows=True, rank=rank):
        job = details_of(report)
        click.echo(data, nl=False)
        is_lasting = not data and job.status is earlier and not job.status.is_terminal()
        if is_lasting and report.notice and job.status not in told:
            click.echo(f"Job {job_id}: {job.status}. {report.notice}", err=True)
            told.add(job.status)
        earlier = job.status if report.notice else None
    return job


def exit_status(job: JobDetails) -> int:
    if job.status is JobStatus.SUCCEEDED:
        return 0
    if job.error_type is JobErrorType.JOB_TIME_LIMIT_EXCEEDED:
        return _TIMED_OUT
    code = job.driver_exit_code or 1
    return code if code > 0 else 128 - code


def _reader(
    address: str | None, state_dir: str | None, follows: bool = False
) -> JobSubmissionClient:
    folder = folder_to_read(address, state_dir, follows)
    return JobSubmissionClient(address) if folder is None else StoredJobClient(folder.ask)


def _for_each(job_ids: Sequence[str], act: Callable[[str], int]) -> dict[str, int]:
    """The results by id. A refusal is printed, and does not keep the other jobs from their turn."""
    results = {}
    for job_id in dict.fromkeys(job_ids):
        try:
            results[job_id] = act(job_id)
        except JobError as error:
            click.ClickException(str(error)).show()
    return results


def _report(text: str) -> None:
    if text:
        click.echo(text)
