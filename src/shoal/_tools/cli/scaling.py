"""`shoal up`, `shoal down`, `shoal slurm` and `shoal health`."""

import sys

import click

_file_argument = click.argument("path", default="cluster.yaml", metavar="[CLUSTER.YAML]")
# Ray's commands ask for confirmation, so scripts pass this. Shoal's ask nothing.
_yes_option = click.option("--yes", "-y", is_flag=True, hidden=True, expose_value=False)


@click.command("up")
@_file_argument
@_yes_option
@click.option("--dry-run", is_flag=True, help="Only print what would be created.")
@click.option(
    "--replace-head", is_flag=True, help="On Kubernetes, restart a head whose pod has changed."
)
def up_command(path: str, dry_run: bool, replace_head: bool) -> None:
    """Start an autoscaling cluster, or change the settings of a running one."""
    from shoal._runtime.providers.deployments import read_deployment

    deployment = read_deployment(path)
    if replace_head and not deployment.can_replace_head:
        raise click.UsageError("--replace-head is for Kubernetes. Here, run `shoal down` first.")
    deployment.may_replace_head = replace_head
    try:
        report = deployment.describe() if dry_run else deployment.up()
    finally:
        for warning in deployment.warnings:
            click.echo(f"Warning: {warning}", err=True)
    click.echo(report)


@click.command("down")
@_file_argument
@_yes_option
@click.option(
    "--delete-state", is_flag=True, help="Also delete the head's jobs, history and detached actors."
)
def down_command(path: str, delete_state: bool) -> None:
    """End a cluster that `shoal up` started, with all its nodes."""
    from shoal._runtime.providers.deployments import take_down

    click.echo(take_down(path, delete_state))


@click.command("slurm", context_settings={"allow_interspersed_args": False})
@click.option("--node-ip-address", help="Where the head listens. Default: this host's address.")
@click.option("--join", hidden=True)
@click.option("--mebibytes", type=int, default=0, hidden=True)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[--] COMMAND...")
def slurm_command(
    node_ip_address: str | None, join: str | None, mebibytes: int, command: tuple[str, ...]
) -> None:
    """Run a command on a cluster that spans the current Slurm allocation."""
    from shoal._runtime.providers.slurm import allocation

    if not command and not join:
        raise click.UsageError("Give a command, as in: shoal slurm python train.py")
    if join:  # This is one of the nodes that the command has started with srun.
        sys.exit(allocation.serve(join, mebibytes))
    sys.exit(allocation.run(command, node_ip_address))


@click.command("health")
def health_command() -> None:
    """Succeed if a node on this machine has joined its cluster, and answers."""
    from shoal._runtime.net.client import ping_agent
    from shoal._runtime.net.discovery import local_nodes

    notes = local_nodes()
    if not notes:
        raise click.ClickException("No node is running on this machine.")
    for node_file in notes:
        ping_agent(node_file)
