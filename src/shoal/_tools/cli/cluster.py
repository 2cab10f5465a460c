"""The flags of `shoal start`, `stop` and `status`."""

from typing import Any

import click

from shoal._tools.cli.flags import MEMORY, Sizes, address_option


@click.command("start")
@click.option("--head", is_flag=True, help="Start a new cluster.")
@click.option("--address", help="Join the cluster whose head is at this host:port.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="The head's port, or 0 for any. Default: 6379, or any if that is taken.",
)
@click.option(
    "--ray-client-server-port",
    type=click.IntRange(0, 65535),
    help="A second port of the head, for drivers.",
)
@click.option(
    "--min-worker-port",
    type=click.IntRange(0, 65535),
    help="The lowest port that the node's processes may listen on. Default: any.",
)
@click.option("--max-worker-port", type=click.IntRange(0, 65535), help="The highest such port.")
@click.option("--worker-port-list", help="Those ports as a list, such as 20000,20005-20010.")
@click.option(
    "--node-manager-port",
    type=click.IntRange(0, 65535),
    help="The port of the node's agent. Default: one of the workers' ports.",
)
@click.option("--node-ip-address", help="The address to listen on. A head's default: 127.0.0.1.")
@click.option("--node-name", help="A name to show for this node.")
@click.option(
    "--num-cpus", type=float, help="CPUs to offer. Default: all that this process may use."
)
@click.option("--num-gpus", type=int, help="GPUs to offer. Default: all that are found.")
@click.option(
    "--gpu-memory",
    type=Sizes(),
    help="The size of each GPU, such as 80G or 24G,80G. Default: what NVML reports.",
)
@click.option("--memory", type=MEMORY, help="Memory for tasks and actors, such as 16G.")
@click.option(
    "--object-store-memory",
    type=MEMORY,
    help="The object store's size, such as 4G. Default: 30% of memory.",
)
@click.option("--resources", help="Custom resources: Custom=6, or JSON: '{\"Custom\": 6}'.")
@click.option("--labels", help="The node's labels, such as zone=a,market-type=spot.")
@click.option("--labels-file", help="A YAML file of labels. --labels overrides it.")
@click.option("--temp-dir", help="Where the node's private folder goes.")
@click.option("--object-spilling-directory", help="Where objects go when the store is full.")
@click.option(
    "--block", is_flag=True, help="Stay in the foreground; the node ends with this command."
)
@click.option(
    "--autoscaling-config", help="A cluster.yaml with the nodes that the head may launch."
)
@click.option("--state-dir", help="Where a head keeps its state, so that it can be started again.")
@click.option(
    "--node-timeout",
    "node_timeout_s",
    type=float,
    help="Seconds after which a silent node is declared dead. Default: 10.",
)
@click.option(
    "--drain-deadline",
    "drain_deadline_s",
    type=float,
    help="Seconds that running work has to finish after SIGTERM. Default: 30.",
)
@click.option(
    "--memory-threshold",
    type=float,
    help="Kill workers when this share of memory is in use. Default: 0.95.",
)
@click.option(
    "--include-dashboard",
    type=bool,
    is_flag=False,
    flag_value=True,
    help="Have the head serve the dashboard.",
)
@click.option("--dashboard-host", help="Where the dashboard listens. Default: 127.0.0.1.")
@click.option(
    "--dashboard-port",
    type=click.IntRange(0, 65535),
    help="The dashboard's port. Default: 8265, or the next free one.",
)
@click.option(
    "--metrics-export-port",
    type=click.IntRange(0, 65535),
    help="Serve the cluster's metrics to Prometheus at this port.",
)
@click.option("--disable-usage-stats", is_flag=True, hidden=True, expose_value=False)
def start_command(**flags: Any) -> None:
    """Start a node: the head of a new cluster, or a member of one."""
    from shoal._tools.cli.start import start_node

    start_node(**flags)


@click.command("stop")
@address_option
@click.option("--force", "-f", is_flag=True, help="Kill the nodes instead of asking them to stop.")
def stop_command(address: str | None, force: bool) -> None:
    """Stop this machine's nodes of one cluster. Stopping the head ends the cluster."""
    from shoal._tools.cli.stop import stop_nodes

    stop_nodes(address, force)


@click.command("status")
@address_option
@click.option("--verbose", "-v", is_flag=True, help="List all processes, not just the busiest.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with all processes.")
def status_command(address: str | None, verbose: bool, as_json: bool) -> None:
    """Show a cluster's nodes, what is reserved on them, and what is really used."""
    from shoal._tools.cli.status import show_status

    show_status(address, verbose, as_json)
