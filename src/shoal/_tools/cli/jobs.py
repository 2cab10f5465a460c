"""The flags of `shoal job`. What its subcommands do is in `job_actions`."""

from typing import Any

import click

from shoal._tools.cli.flags import MEMORY, Size, address_option

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_id_argument = click.argument("job_id")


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
@click.option("--entrypoint-memory", type=MEMORY, help="Memory to reserve for it, such as 4G.")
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
@click.option("--no-wait", is_flag=True, help="Print the job's id and return.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def submit(**flags: Any) -> None:
    """Queue a command, show its output, and exit with its status.

    Write the command after `--`. A lone argument may be a line for the shell.
    """
    from shoal._tools.cli import job_actions

    job_actions.submit(**flags)


@job_command.command("list")
@address_option
@_json_option
def list_jobs(address: str | None, as_json: bool) -> None:
    """List the submitted jobs, oldest first."""
    from shoal._tools.cli import job_actions

    job_actions.list_jobs(address, as_json)


@job_command.command()
@address_option
@_json_option
@_id_argument
def status(address: str | None, as_json: bool, job_id: str) -> None:
    """Show a job's state and, if it waits, why."""
    from shoal._tools.cli import job_actions

    job_actions.show_status(address, job_id, as_json)


@job_command.command()
@address_option
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job has ended.")
@_id_argument
def logs(address: str | None, follow: bool, job_id: str) -> None:
    """Print what a job has printed."""
    from shoal._tools.cli import job_actions

    job_actions.show_log(address, job_id, follow)


@job_command.command()
@address_option
@click.option("--no-wait", is_flag=True, help="Return at once, not when it has ended.")
@_id_argument
def stop(address: str | None, no_wait: bool, job_id: str) -> None:
    """Take a job out of the queue, or end all its processes."""
    from shoal._tools.cli import job_actions

    job_actions.stop(address, job_id, waits=not no_wait)


@job_command.command()
@address_option
@click.option("--overwrite", is_flag=True, help="Replace files that differ from the job's.")
@_id_argument
@click.argument("folder")
def fetch(address: str | None, overwrite: bool, job_id: str, folder: str) -> None:
    """Put the files that a job wrote into a folder."""
    from shoal._tools.cli import job_actions

    job_actions.fetch(address, job_id, folder, overwrite)


@job_command.command()
@address_option
@_id_argument
def delete(address: str | None, job_id: str) -> None:
    """Forget a job that has ended, with its log and its files."""
    from shoal.job_submission import JobSubmissionClient

    JobSubmissionClient(address).delete_job(job_id)
    click.echo(f"Deleted job {job_id}.")
