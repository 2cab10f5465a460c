"""`ray get-auth-token`, which launch scripts run before `ray start`."""

import os

import click

from shoal._runtime.net import discovery, tokens


@click.command("get-auth-token")
@click.option("--generate", is_flag=True, help="If there is none, make one in ~/.ray/auth_token.")
def get_auth_token_command(generate: bool) -> None:
    """Print the token: that of the environment, of this machine's cluster, or in Ray's file."""
    path = tokens.given_token_file()
    if not path and (cluster := discovery.newest_cluster(only_started=True)):
        path, _ = discovery.credentials_for(cluster)
    path = path or os.path.expanduser(tokens.RAY_TOKEN_FILE)
    if not tokens.token_exists(path):
        if not generate:
            raise click.ClickException("There is no token. With --generate, this makes one.")
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        tokens.write_token(path)
    click.echo(tokens.read_token(path), nl=False)
    click.echo(err=True)
