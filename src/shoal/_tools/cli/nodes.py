"""`shoal node`: commands that change a live node."""

import time

import click

from shoal._api import cluster
from shoal._api.lifecycle import init
from shoal._core.ids import short_id
from shoal._core.protocol.messages import CordonNode, ListNodes, NodeRecord
from shoal._core.scheduling.phrases import listing
from shoal._runtime.submitted_job import current_user
from shoal._support.pairs import split_pair
from shoal._support.spelling import suggestion
from shoal._tools.cli.flags import address_option
from shoal.job_submission._head import HeadConnection, unless_refused


@click.group("node")
def node_command() -> None:
    """Change a live node. NODE is its name, or its id or the start of that."""


@node_command.command()
@address_option
@click.argument("node")
@click.argument("changes", nargs=-1, required=True, metavar="KEY=VALUE|KEY-...")
def label(address: str | None, node: str, changes: tuple[str, ...]) -> None:
    """Set labels (zone=b) or remove them (zone-)."""
    labels: dict[str, str | None] = {}
    for change in (part for argument in changes for part in argument.split(",")):
        if change.endswith("-") and "=" not in change:
            labels[change[:-1]] = None
        else:
            labels.update([split_pair(change)])
    with init(address or "auto", _is_listed=False):
        record = _find_node(node, cluster.node_records())
        cluster.update_node_labels(record.view.node_id, labels)
    click.echo(f"Relabelled node {record.title}.")


@node_command.command()
@address_option
@click.argument("node")
@click.option(
    "--deadline",
    type=float,
    default=30.0,
    show_default=True,
    help="Seconds that running work has to finish.",
)
@click.option("--no-wait", is_flag=True, help="Return at once, not when the node has left.")
def drain(address: str | None, node: str, deadline: float, no_wait: bool) -> None:
    """Let a node finish its work, move its objects away and leave."""
    with init(address or "auto", _is_listed=False) as context:
        record = _find_node(node, cluster.node_records())
        node_id = record.view.node_id
        cluster.drain_node(node_id, deadline_s=deadline)
        click.echo(f"Draining node {record.title}.")
        # A node does not leave while a program is connected to it, so ours cannot be awaited.
        if not no_wait and node_id != context["node_id"]:
            while any(each["NodeID"] == node_id and each["Alive"] for each in cluster.nodes()):
                time.sleep(0.05)
            click.echo("It has left the cluster.")


@node_command.command()
@address_option
@click.argument("node")
def cordon(address: str | None, node: str) -> None:
    """Give a node no new work. It stays, and what runs there goes on."""
    record = _set_cordon(address, node, is_cordoned=True)
    click.echo(f"Cordoned node {record.title}. What runs there goes on.")


@node_command.command()
@address_option
@click.argument("node")
def uncordon(address: str | None, node: str) -> None:
    """Let a cordoned node take work again."""
    record = _set_cordon(address, node, is_cordoned=False)
    click.echo(f"Uncordoned node {record.title}.")


def _set_cordon(address: str | None, node: str, *, is_cordoned: bool) -> NodeRecord:
    head = HeadConnection(address)
    record = _find_node(node, head.ask(ListNodes()))
    unless_refused(head.ask(CordonNode(record.view.node_id, is_cordoned, current_user())))
    return record


def _find_node(text: str, records: list[NodeRecord]) -> NodeRecord:
    """A name goes before the start of an id."""
    alive = [each for each in records if each.is_alive and not each.view.is_guest]
    found = [each for each in alive if each.info.name == text]
    found = found or [each for each in alive if text and each.view.node_id.startswith(text)]
    if len(found) > 1:
        ids = listing([short_id(each.view.node_id) for each in found])
        raise ValueError(f"{len(found)} live nodes match {text!r}. Give one of their ids: {ids}.")
    if not found:
        hint = suggestion(text, [each.info.name for each in alive]) or " See `shoal status`."
        raise ValueError(f"No live node is named {text!r}, or has an id that starts so.{hint}")
    return found[0]
