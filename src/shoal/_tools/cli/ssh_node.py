"""`shoal ssh-node`: what `shoal up` and the head's autoscaler run on the user's own machines.

FOLDER is the machine's folder of the cluster. See `_runtime/providers/ssh`.
"""

import json
import os

import click
import msgspec

from shoal._runtime.net.tokens import read_token
from shoal._runtime.node.config import CLUSTER_FILE
from shoal._runtime.providers.ssh.records import DESCRIPTION_FILE, ROOTS_FILE, Description


@click.group("ssh-node", hidden=True)
def ssh_node_command() -> None:
    """Used by `shoal up` on the machines of a cluster."""


@ssh_node_command.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@click.argument("folder")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def ray(folder: str, arguments: tuple[str, ...]) -> None:
    """Stand in for `ray` in the start commands of a cluster.yaml."""
    from shoal._tools.cli.ray.commands import ray as ray_command
    from shoal._tools.cli.ssh_node_start import start_as_ordered

    if arguments[:1] == ("start",):
        start_as_ordered(folder, list(arguments[1:]))
    elif arguments[:1] != ("stop",):  # This cluster has no node here now, and others' must stay.
        ray_command.main(arguments, "ray")


@ssh_node_command.command("await-workers")
@click.argument("folder")
@click.argument("up_id")
def await_workers_command(folder: str, up_id: str) -> None:
    """On the head: report the token, and the workers once each has been tried."""
    from shoal._runtime.providers.ssh.awaiting import await_workers
    from shoal._runtime.providers.ssh.machines_file import read_machines
    from shoal._support.yamlfiles import read_yaml

    with open(os.path.join(folder, DESCRIPTION_FILE), "rb") as description:
        site = msgspec.json.decode(description.read(), type=Description).site
    assert site is not None
    click.echo("shoal-step waiting for the workers")
    file = read_machines(read_yaml(os.path.join(folder, CLUSTER_FILE)))
    _send_result("workers", msgspec.json.encode(await_workers(file, site, folder, up_id)))
    _send_result("token", read_token(site.token_file))


@ssh_node_command.command("stop-workers")
@click.argument("folder")
def stop_workers_command(folder: str) -> None:
    """On the head: stop the nodes of all machines that are, or were, in its cluster.yaml."""
    from shoal._runtime.providers.ssh.deployment import SshDeployment
    from shoal._runtime.providers.ssh.machines_file import read_machines
    from shoal._runtime.providers.ssh.provider import read_instances
    from shoal._support.yamlfiles import read_yaml

    file = read_machines(read_yaml(os.path.join(folder, CLUSTER_FILE)))
    hosts = [*(machine.host for machine in file.workers), *read_instances(folder)]
    _send_result("workers", msgspec.json.encode(SshDeployment(file, "").stop_workers(hosts)))


@ssh_node_command.command("clear")
@click.argument("folder")
def clear_command(folder: str) -> None:
    """Clear the folders of a node that was killed, or whose machine went down."""
    from shoal._runtime.node.left_files import clear_abandoned_folders

    with open(os.path.join(folder, ROOTS_FILE), "rb") as roots:
        clear_abandoned_folders(*json.load(roots))


def _send_result(key: str, value: bytes) -> None:
    click.echo(f"shoal-result {key} {value.decode()}")
