"""`shoal dashboard`."""

import contextlib

import click

from shoal._tools.cli.flags import address_option


@click.command("dashboard")
@address_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), help="Default: 8265, or the next free one.")
@click.option(
    "--allow-host", "names", multiple=True, help="Another host name that browsers may use."
)
def dashboard_command(address: str | None, host: str, port: int | None, names: list[str]) -> None:
    """Serve a cluster's dashboard, until Ctrl-C or the cluster's end.

    If the head has a state folder, it waits for that to be started again, as the nodes do.
    """
    from shoal._api.lifecycle import existing_client, init
    from shoal._runtime import sidecar
    from shoal._tools.dashboard.serving import serve_through_restarts

    sidecar.require_dashboard()
    with sidecar.listen(host, port, "the dashboard") as listener:
        with init(address or "auto", _is_listed=False), contextlib.suppress(KeyboardInterrupt):
            site = existing_client().site
            click.echo(f"Dashboard: {sidecar.link_to(sidecar.host_port_of(listener), site)}")
            serve_through_restarts(listener, [host, *names])
            click.echo("The cluster has ended.")
