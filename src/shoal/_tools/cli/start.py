"""What `shoal start` does. Its flags are in `cluster`."""

import contextlib
import os
import signal
import sys
import threading
from typing import Any

import click

from shoal._core.autoscaler.instances import POD_NAME_VARIABLE
from shoal._core.ids import short_id
from shoal._core.protocol.addresses import split_host_port
from shoal._runtime.net import discovery
from shoal._runtime.net.node_folder import DASHBOARD_LINK_FILE, NodeFile, add_alias_ports
from shoal._runtime.net.tokens import TOKEN_FILE_VARIABLE, token_file_for_head, write_token
from shoal._runtime.node.launch import NodeProcess
from shoal._runtime.node.options import node_config
from shoal._runtime.providers.kuberay.pod import is_kuberay_pod, wait_for_deletion
from shoal._runtime.sidecar import Sidecar, host_port_of, link_to, listen
from shoal._tools.cli.parsing import parse_labels, parse_resources, read_labels_file
from shoal._tools.cli.port_flags import port_ranges

_DEFAULT_PORT = 6379


def start_node(
    head: bool,
    address: str | None,
    port: int | None,
    ray_client_server_port: int | None,
    min_worker_port: int | None,
    max_worker_port: int | None,
    worker_port_list: str | None,
    node_manager_port: int | None,
    resources: str | None,
    labels: str | None,
    labels_file: str | None,
    block: bool,
    state_dir: str | None,
    autoscaling_config: str | None,
    include_dashboard: bool | None,
    dashboard_host: str | None,
    dashboard_port: int | None,
    metrics_export_port: int | None,
    alias_port: int | None = None,
    keeps_log: bool = False,
    probe_port: int | None = None,
    waits_for_deletion: bool = False,
    worker_metrics_port: int | None = None,
    **settings: Any,
) -> None:
    """`alias_port` is where a script that was written for Ray expects the head to take jobs.

    `probe_port`, `waits_for_deletion` and `worker_metrics_port` are for a pod of KubeRay.
    """
    if head == (address is not None):
        raise click.UsageError("Give either --head, or --address=HOST:PORT to join a cluster.")
    if port is not None and not head:
        raise click.UsageError("--port is only for --head. To join a cluster, put it in --address.")
    if not head and (state_dir or settings["node_timeout_s"] is not None):
        raise click.UsageError("--state-dir and --node-timeout are only for --head.")
    if not head and ray_client_server_port is not None:
        raise click.UsageError("--ray-client-server-port is only for --head.")
    if address is not None and discovery.is_client_address(address):
        raise click.UsageError("A ray:// address is for drivers. Give the head's own HOST:PORT.")
    if not head and autoscaling_config:
        raise click.UsageError("--autoscaling-config is only for --head.")
    if head and settings["drain_deadline_s"] is not None:
        raise click.UsageError("--drain-deadline is not for a head, which SIGTERM stops at once.")
    if include_dashboard is None and head:
        include_dashboard = dashboard_host is not None or dashboard_port is not None
    if not head and (include_dashboard or metrics_export_port is not None):
        click.echo("Only the head serves the dashboard and the metrics of all nodes.", err=True)
    from_file = read_labels_file(labels_file) if labels_file else {}
    config = node_config(
        "start",
        resources=parse_resources("--resources", resources) if resources is not None else None,
        labels=from_file | parse_labels(labels or ""),
        **settings,
    )
    config.outlives_launcher = not block
    config.keeps_log = keeps_log
    config.ports = port_ranges(min_worker_port, max_worker_port, worker_port_list)
    config.agent_port = node_manager_port or None
    config.client_port = ray_client_server_port or None
    config.tries_client_port = alias_port is not None and ray_client_server_port is None
    config.state_dir = os.path.abspath(state_dir) if state_dir else ""
    if autoscaling_config:
        from shoal._runtime.providers.deployments import read_deployment

        for warning in read_deployment(autoscaling_config).warnings:
            click.echo(f"Warning: {warning}", err=True)
        config.cluster_file = os.path.abspath(autoscaling_config)
    if address is None:
        config.port = _DEFAULT_PORT if port is None else port
        config.any_port_will_do = port is None and not state_dir  # Its nodes wait at that port.
        config.token_file = token_file_for_head(is_ray_command=alias_port is not None)
        config.tls = discovery.tls_from_environment()
    else:
        config.head = discovery.explicit_address(address)
        if config.head.startswith("/"):
            raise ValueError("That runtime is private to one program. Use `shoal start --head`.")
        config.token_file, config.tls = discovery.credentials_for(config.head)
    if config.name and config.name == os.environ.get(POD_NAME_VARIABLE):
        from shoal._runtime.providers.kubernetes.startup_labels import labels_of_pod

        config.labels |= labels_of_pod(config)
    sidecar = Sidecar()
    if head and include_dashboard:
        sidecar.open_dashboard(dashboard_host, dashboard_port)
    if head and metrics_export_port is not None:
        sidecar.open_metrics(config.ip or "127.0.0.1", metrics_export_port)
    probes = None if probe_port is None else listen("0.0.0.0", probe_port, "the probes")
    scrapes = listen("0.0.0.0", worker_metrics_port, "the metrics") if worker_metrics_port else None
    listeners = sidecar.hand_to(config)
    node = NodeProcess(config, listeners=listeners)
    if probes is not None:
        from shoal._runtime.providers.kuberay.probes import serve_probes

        serve_probes(probes, node.pid)
    if scrapes is not None:
        from shoal._runtime.providers.kuberay.probes import serve_worker_metrics

        serve_worker_metrics(scrapes, node.pid)
    node_file = node.wait_until_started()
    if alias_port is not None:
        own_port = split_host_port(node_file.site.control)[1]
        add_alias_ports(node_file.site, [own_port, alias_port])
    _print_started(node_file, sidecar, is_kuberay_pod() or (block and not sys.stdout.isatty()))
    for listener in listeners:  # So that they end with the node.
        listener.close()
    if not block:
        node.detach()
        return
    is_terminated = threading.Event()

    def pass_on(number: int, _: object) -> None:
        is_terminated.set()
        with contextlib.suppress(ProcessLookupError):
            os.kill(node.pid, number)

    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, pass_on)
    status = node.wait()
    if waits_for_deletion and status == 0 and not is_terminated.is_set():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        wait_for_deletion(node_file.site)
    sys.exit(status if status >= 0 else 128 - status)


def _print_started(node_file: NodeFile, sidecar: Sidecar, is_logged: bool) -> None:
    """`is_logged` says that this goes to the log of a pod or a service, which others may read."""
    site = node_file.site
    if not node_file.is_head:
        click.echo(f"Node {short_id(site.node_id)} has joined the cluster at {site.control}.")
        return
    click.echo(
        f"Started a cluster at {site.control}\n\n"
        f"  Add a node:  shoal start --address={site.control}\n"
        f"  Connect:     shoal.init(address={site.control!r})\n"
        f"  Stop:        shoal stop --address={site.control}\n"
        f"  Token file:  {site.token_file}\n"
    )
    if sidecar.dashboard_url and is_logged:
        path = os.path.join(site.folder, DASHBOARD_LINK_FILE)
        write_token(path, link_to(sidecar.dashboard_url, site).encode())
        click.echo(f"Dashboard: http://{sidecar.dashboard_url} (the link to open is in {path})")
    elif sidecar.dashboard_url:
        click.echo(f"Dashboard: {link_to(sidecar.dashboard_url, site)}")
    if sidecar.metrics:
        click.echo(f"Metrics: http://{host_port_of(sidecar.metrics)}/metrics")
    if site.ip.startswith("127."):
        click.echo("It listens on loopback. For other machines to join, give --node-ip-address.")
    else:
        click.echo(f"On other machines, set {TOKEN_FILE_VARIABLE} to a copy of the token file.")
