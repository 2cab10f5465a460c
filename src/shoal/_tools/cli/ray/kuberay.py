"""`ray kuberay-autoscaler`."""

import os
import signal

import click

from shoal._tools.cli.port_flags import RAY_FIRST_PORT, RAY_LAST_PORT


@click.command("kuberay-autoscaler")
@click.option("--cluster-name", required=True, help="The name of the RayCluster.")
@click.option("--cluster-namespace", required=True, help="Its namespace.")
def kuberay_autoscaler_command(cluster_name: str, cluster_namespace: str) -> None:
    """Scale a RayCluster. KubeRay's operator runs this beside the head."""
    from shoal._runtime.providers.kuberay.sidecar import run_sidecar

    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    run_sidecar(cluster_namespace, cluster_name, ((RAY_FIRST_PORT, RAY_LAST_PORT),))
