"""The flags of `shoal job`. What its subcommands do is in `job_actions`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from shoal._tools.cli.flags import MEMORY, Size, state_dir_option

address_option = click.option(
    "--address",
    help="The head's host:port, or its dashboard's URL. By default, the cluster on this machine.",
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
force_option = click.option("--force", is_flag=True, help="Even if it is another user's.")
_id_argument = click.argument("job_id")
_ids_argument = click.argument("job_ids", nargs=-1, required=True)

_Function = TypeVar("_Function", bound=Callable[..., None])


def _filter_options(command: _Function) -> _Function:
    """Read them with `_wanted`."""
    for option in (
        click.option("--array", metavar="ID", help="The runs of this array."),
        click.option("--account", help="The jobs of this account."),
        click.option("--me", is_flag=True, help="Your own jobs."),
        click.option("--user", help="The jobs that this user submitted."),
        click.option(
            "--status", "--state", multiple=True, help="Such as failed or pending,running."
        ),
    ):
        command = option(command)
    return command


def _wanted(status: tuple[str, ...], user: str | None, me: bool, **others: Any) -> dict[str, Any]:
    """The filter options, as the job client takes them."""
    from shoal._runtime.submitted_job import current_user

    if me and user is not None:
        raise click.UsageError("Give --me or --user, not both.")
    statuses = [name.strip() for names in status for name in names.split(",")]
    return {"status": statuses or None, "user": current_user() if me else user, **others}


class _NoCluster(click.ClickException):
    exit_code = 255  # Like `ssh`, since 1 could be a job's own exit status.


class _JobGroup(click.Group):
    """Gives a lost or unreachable cluster an exit status of its own."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except ConnectionError as error:
            raise _NoCluster(str(error)) from None


@click.group("job", cls=_JobGroup)
def job_command() -> None:
    """Run commands on a cluster, through its queue."""


@job_command.command(context_settings={"allow_interspersed_args": False})
@address_option
@click.option("--submission-id", "--job-id", help="The job's id. Default: a random one.")
@click.option("--working-dir", help="A folder or .zip to upload, and run in.")
@click.option("--runtime-env", help="A YAML file that describes a runtime environment.")
@click.option("--runtime-env-json", help="A runtime environment as JSON.")
@click.option("--metadata-json", help="Strings to keep with the job, as a JSON object.")
@click.option("--entrypoint-num-cpus", type=float, help="CPUs to reserve for the command itself.")
@click.option("--entrypoint-num-gpus", type=float, help="GPUs to reserve for the command itself.")
@click.option("--entrypoint-gpu-memory", type=MEMORY, help="Or so much of one GPU: 20G.")
@click.option("--entrypoint-memory", type=MEMORY, help="Memory to reserve and hold it to: 4G.")
@click.option("--entrypoint-resources", help="Other resources to reserve: Custom=1, or JSON.")
@click.option("--entrypoint-label-selector", help='Where it may run, as JSON: \'{"zone": "a"}\'.')
@click.option("--priority", type=int, help="Higher goes first, in the queue and for its tasks.")
@click.option("--weight", type=float, help="Its share of a busy cluster. Default: 1.")
@click.option("--quota", help="The most that the job may use at once: CPU=8,GPU=1, or JSON.")
@click.option("--time-limit", help="How long it may run: 90 (seconds), 10m, 1:30:00 or 2-00:00:00.")
@click.option(
    "--max-kept-size",
    "max_kept_bytes",
    type=Size(least_without_unit=1024),
    help="A limit on the files that are kept from its working directory. Default: 1G.",
)
@click.option("--account", help="The account that it counts against. Default: your name.")
@click.option(
    "--array", help="Run it for each index: 0-999, 1,3,5-7, 0-15:4, or 0-999%8 for 8 at a time."
)
@click.option(
    "--after", multiple=True, metavar="ID", help="Start once this job has succeeded. Repeatable."
)
@click.option(
    "--retries",
    type=click.IntRange(0),
    help="How often to requeue it if its node is lost or drained.",
)
@click.option(
    "--nodes", type=click.IntRange(1), help="Run it on so many nodes at once, or on none."
)
@click.option(
    "--output", metavar="FILE", help="A file on its node for its whole log, such as logs/%A-%a.out."
)
@click.option("--no-wait", is_flag=True, help="Print the job's id and return.")
@click.option("--json", "as_json", is_flag=True, help="Print its status as JSON, and not its log.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def submit(**flags: Any) -> None:
    """Queue a command, show its output, and exit with its status.

    Write the command after `--`. A lone argument may be a line for the shell.
    """
    from shoal._tools.cli import job_actions

    job_actions.submit(**flags)


@job_command.command("list")
@address_option
@state_dir_option
@_filter_options
@_json_option
def list_jobs(address: str | None, state_dir: str | None, as_json: bool, **filters: Any) -> None:
    """List the submitted jobs, oldest first. An array takes one line."""
    from shoal._tools.cli import job_actions

    job_actions.list_jobs(address, as_json, state_dir, **_wanted(**filters))


@job_command.command()
@address_option
@state_dir_option
@_json_option
@_id_argument
def status(address: str | None, state_dir: str | None, as_json: bool, job_id: str) -> None:
    """Show a job's state and, if it waits, why.

    Here and in the other commands, ID_7 means the run of the array ID that has the index 7.
    """
    from shoal._tools.cli import job_actions

    job_actions.show_status(address, job_id, as_json, state_dir)


@job_command.command()
@address_option
@state_dir_option
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job has ended.")
@click.option("--rank", type=click.IntRange(0), help="Only what this rank of a gang has printed.")
@_json_option
@_id_argument
def logs(
    address: str | None,
    state_dir: str | None,
    follow: bool,
    rank: int | None,
    as_json: bool,
    job_id: str,
) -> None:
    """Print what a job has printed."""
    from shoal._tools.cli import job_actions

    job_actions.show_log(address, job_id, follow, rank, as_json, state_dir)


@job_command.command()
@address_option
@click.option("--timeout", help="Give up after this long, such as 90 or 2h, and exit with 254.")
@_json_option
@_ids_argument
def wait(address: str | None, timeout: str | None, as_json: bool, job_ids: tuple[str, ...]) -> None:
    """Wait until jobs have ended, and exit with the status of the first that did not succeed."""
    from shoal._tools.cli import job_actions, parsing

    timeout_s = None if timeout is None else parsing.parse_time("--timeout", timeout)
    job_actions.wait(address, job_ids, timeout_s, as_json)


@job_command.command()
@address_option
@_filter_options
@force_option
@click.option("--no-wait", is_flag=True, help="Return at once, not when they have ended.")
@_json_option
@click.argument("job_ids", nargs=-1)
def stop(
    address: str | None,
    force: bool,
    no_wait: bool,
    as_json: bool,
    job_ids: tuple[str, ...],
    **filters: Any,
) -> None:
    """Take jobs out of the queue, or end all their processes.

    Give their ids, or a filter. --status alone means only your own jobs.
    """
    from shoal._tools.cli import job_actions

    wanted = _wanted(**filters)
    if bool(job_ids) == any(each is not None for each in wanted.values()):
        raise click.UsageError("Give either the jobs' ids or a filter, such as --me or --status.")
    if job_ids:
        job_actions.stop(address, job_ids, not no_wait, force, as_json)
    else:
        job_actions.stop_matching(address, not no_wait, force, as_json, **wanted)


@job_command.command()
@address_option
@force_option
@_json_option
@_ids_argument
def rerun(address: str | None, force: bool, as_json: bool, job_ids: tuple[str, ...]) -> None:
    """Queue again a failed or stopped job or run, or each such run of an array."""
    from shoal._tools.cli import job_actions

    job_actions.rerun(address, job_ids, force, as_json)


@job_command.command()
@address_option
@click.option("--overwrite", is_flag=True, help="Replace files that differ from the job's.")
@_json_option
@_id_argument
@click.argument("folder")
def fetch(address: str | None, overwrite: bool, as_json: bool, job_id: str, folder: str) -> None:
    """Put the files that a job wrote into a folder."""
    from shoal._tools.cli import job_actions

    job_actions.fetch(address, job_id, folder, overwrite, as_json)


@job_command.command()
@address_option
@force_option
@_json_option
@_ids_argument
def delete(address: str | None, force: bool, as_json: bool, job_ids: tuple[str, ...]) -> None:
    """Forget jobs that have ended, with their logs and their files."""
    from shoal._tools.cli import job_actions

    job_actions.delete(address, job_ids, force, as_json)
