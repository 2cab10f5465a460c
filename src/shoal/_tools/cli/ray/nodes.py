"""`ray start` and `ray stop`."""

import contextlib
import copy
import os
import signal
import sys
from typing import Any

import click

from shoal._runtime.linux.routes import own_main_address
from shoal._runtime.providers.kuberay import pod
from shoal._runtime.sidecar import require_dashboard
from shoal._tools.cli import cluster
from shoal._tools.cli.port_flags import RAY_FIRST_PORT
from shoal._tools.cli.ray.addresses import DASHBOARD_PORT, HEAD_PORT, wait_for_head
from shoal._tools.cli.ray.flags import logging_options, note_no_effect, refused, without_effect
from shoal._tools.cli.start import start_node
from shoal._tools.cli.stop import stop_every_cluster

_ANY_ADDRESS = (None, "", "0.0.0.0", "::")
_NO_ISOLATION = "It does not put its processes in cgroups."
_OWN_HELP = {"node_ip_address": "The address to listen on. Default: this machine's main one."}


def _flags_of_shoal_start() -> list[click.Parameter]:
    """They are Ray's, and a few more."""
    flags = [copy.copy(flag) for flag in cluster.start_command.params]
    for flag in flags:
        if isinstance(flag, click.Option) and flag.name in _OWN_HELP:
            flag.help = _OWN_HELP[flag.name]
    return flags


@click.command("start", params=_flags_of_shoal_start())
@click.option("--no-monitor", is_flag=True, help="Start no autoscaler.")
@click.option(
    "--dashboard-agent-listen-port",
    "probe_port",
    type=click.IntRange(0, 65535),
    help="In a pod of KubeRay, the port that answers its probes.",
)
@without_effect(
    "Its agent does that work, at --node-manager-port or one of the workers' ports.",
    "--object-manager-port",
    "--dashboard-agent-grpc-port",
    "--runtime-env-agent-port",
)
@without_effect(
    "There is no Redis. The cluster's token is what admits nodes and programs.",
    "--redis-username",
    "--redis-password",
    "--redis-shard-ports",
)
@without_effect("The object store is in memory, and in no folder.", "--plasma-directory")
@without_effect("It holds settings of Ray's own processes.", "--system-config")
@without_effect("For a trace of tasks, use `ray timeline`.", "--tracing-startup-hook")
@without_effect("The dashboard does not go through a proxy.", "--proxy-server-url")
@without_effect("Workers send their output to the driver themselves.", "--include-log-monitor")
@without_effect("A node logs to node.log in its folder.", "--no-redirect-output", is_flag=True)
@without_effect("Lost objects are always rebuilt.", "--enable-object-reconstruction", is_flag=True)
@without_effect("`ray debug` works from any machine.", "--ray-debugger-external", is_flag=True)
@refused(_NO_ISOLATION, "--enable-resource-isolation", is_flag=True)
@refused(_NO_ISOLATION, "--system-reserved-cpu", "--system-reserved-memory", "--cgroup-path")
@refused("Nor does Ray any longer. Write --port.", "--redis-port", "--gcs-server-port")
@refused("Nor does Ray any longer. Write --address.", "--redis-address")
@refused("Nor does Ray any longer. Write --include-dashboard.", "--include-webui")
@refused("Nor does Ray any longer. Write --dashboard-host.", "--webui-host")
@refused("Nor does Ray any longer. Remove it.", "--redis-max-memory", "--num-redis-shards")
@logging_options
def start_command(no_monitor: bool, **flags: Any) -> None:
    """Start a node: the head of a new cluster, or a member of one.

    As on Ray, other machines can reach a head. They need its token to join.
    """
    if pod.is_kuberay_pod() and flags["block"]:
        _adapt_to_kuberay(flags)
    elif flags.pop("probe_port") is not None:
        note_no_effect("--dashboard-agent-listen-port", "Only KubeRay's pods answer probes there.")
    if no_monitor:
        flags["autoscaling_config"] = None
    if flags["node_ip_address"] in _ANY_ADDRESS:
        flags["node_ip_address"] = own_main_address() if flags["head"] else None
    if flags["min_worker_port"] is None and flags["max_worker_port"] is None:
        flags["min_worker_port"] = RAY_FIRST_PORT  # Firewalls are set up for Ray's usual range.
    if flags["head"]:
        if flags["port"] is None:
            flags["port"] = HEAD_PORT  # Never another, since the script names this one elsewhere.
        if flags["include_dashboard"] is None:
            with contextlib.suppress(ModuleNotFoundError):
                require_dashboard()
                flags["include_dashboard"] = True  # Ray's job clients count on it.
        start_node(**flags, alias_port=flags["dashboard_port"] or DASHBOARD_PORT)
        return
    if flags["ray_client_server_port"] is not None:
        flags["ray_client_server_port"] = None
        note_no_effect("--ray-client-server-port", "Only a head has that port.")
    for name in "dashboard_host", "dashboard_port":
        if flags[name] is not None:
            note_no_effect(f"--{name.replace('_', '-')}", "Only a head serves the dashboard.")
    if flags["address"] not in (None, "auto"):
        wait_for_head(flags["address"])
    start_node(**flags)


def _adapt_to_kuberay(flags: dict[str, Any]) -> None:
    pod.shared_token_file()
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if flags["node_name"] not in (None, pod.pod_name()):
        note_no_effect("--node-name", "The autoscaler knows a node by the name of its pod.")
    flags["node_name"] = pod.pod_name()
    if flags["head"]:
        flags["state_dir"] = flags["state_dir"] or pod.state_folder()
    else:
        flags["waits_for_deletion"] = True
        flags["worker_metrics_port"] = flags["metrics_export_port"]
        flags["metrics_export_port"] = None
        if flags["drain_deadline_s"] is None and "SHOAL_DRAIN_DEADLINE_S" not in os.environ:
            flags["drain_deadline_s"] = pod.DRAIN_DEADLINE_S


@click.command("stop")
@click.option("--force", "-f", is_flag=True, help="Kill the nodes instead of asking them to stop.")
@click.option(
    "--grace-period",
    "-g",
    "grace_s",
    type=click.FloatRange(0),
    help="Seconds after which a node that has not stopped is killed.",
)
@logging_options
def stop_command(force: bool, grace_s: float | None) -> None:
    """Stop the nodes that you started on this machine with `ray start` or `shoal start`.

    No other process is touched, and so none of Ray's own.
    """
    stop_every_cluster(force, grace_s)
