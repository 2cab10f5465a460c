"""`shoal account` and `shoal usage`: who may use how much of a cluster, and who has."""

import json
import time
from datetime import datetime

import click

from shoal._core.protocol.messages import (
    AccountRecord,
    GetUsage,
    ListAccounts,
    RemoveAccount,
    SetAccount,
    SetHalfLife,
)
from shoal._core.scheduling import phrases
from shoal._core.scheduling.resources import Shape
from shoal._core.scheduling.validation import check_account, check_quota, check_weight
from shoal._runtime.submitted_job import current_user
from shoal._state.accounts import account_row
from shoal._support.durations import format_duration, parse_duration
from shoal._tools.cli.columns import columns
from shoal._tools.cli.flags import address_option
from shoal._tools.cli.parsing import parse_moment, parse_quota
from shoal.job_submission._head import HeadConnection, unless_refused

_HOUR_S = 3600
_DAY_S = 86_400
_SHORTEST_HALF_LIFE_S = 1.0
_LONGEST_HALF_LIFE_S = 3650 * _DAY_S
_NAMELESS = "(none)"  # Work that was stored before there were accounts.

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group("account")
def account_command() -> None:
    """Set the weights and quotas by which accounts share a cluster."""


@account_command.command("set")
@address_option
@click.argument("name")
@click.option("--weight", type=float, help="Its share, relative to other accounts. At first 1.")
@click.option("--quota", help="The most that it may hold, such as CPU=8,GPU=1, or none.")
def set_account(address: str | None, name: str, weight: float | None, quota: str | None) -> None:
    """Set an account's weight or quota. What is not given stays as it is."""
    question = SetAccount(check_account(name), user=current_user())
    if weight is not None:
        question.weight = check_weight(weight)
    if quota is not None:
        question.quota = () if quota.lower() == "none" else check_quota(parse_quota(quota))
    account = HeadConnection(address).ask(question)
    limits = f"a quota of {phrases.amounts(account.quota)}" if account.quota else "no quota"
    click.echo(f"Account {name} has a weight of {account.weight:g} and {limits}.")


@account_command.command()
@address_option
@click.argument("name")
def remove(address: str | None, name: str) -> None:
    """Forget an account's weight and quota. Its work goes on, and its usage is kept."""
    unless_refused(HeadConnection(address).ask(RemoveAccount(name, current_user())))
    click.echo(f"Removed account {name}. Work under that name has a weight of 1 and no quota.")


@account_command.command("list")
@address_option
@_json_option
def list_accounts(address: str | None, as_json: bool) -> None:
    """List the accounts, with what each holds now and what is left of its past use."""
    accounts = HeadConnection(address).ask(ListAccounts())
    if as_json:
        click.echo(json.dumps([account_row(record) for record in accounts.records], indent=2))
        return
    header = ["ACCOUNT", "WEIGHT", "QUOTA", "HOLDS", "PAST CPU HOURS", "PAST GPU HOURS"]
    click.echo(columns([header, *map(_as_row, accounts.records)]))
    click.echo(_half_life_text(accounts.half_life_s))


@account_command.command("half-life")
@address_option
@click.argument("duration", required=False, metavar="[TIME]")
def half_life(address: str | None, duration: str | None) -> None:
    """Show or set the time after which past use counts half, such as 12h or 7d."""
    if duration is None:
        half_life_s = HeadConnection(address).ask(ListAccounts()).half_life_s
    else:
        half_life_s = parse_duration(duration)
        if not _SHORTEST_HALF_LIFE_S <= half_life_s <= _LONGEST_HALF_LIFE_S:
            raise ValueError(f"A half-life lies between 1s and 3650d, unlike {duration}.")
        HeadConnection(address).ask(SetHalfLife(half_life_s, current_user()))
    click.echo(_half_life_text(half_life_s))


@click.command("usage")
@address_option
@click.option("--since", help="A time ago, such as 7d, or a date, such as 2026-03-01.")
@_json_option
def usage_command(address: str | None, since: str | None, as_json: bool) -> None:
    """Show the CPU and GPU hours that each account and user has held."""
    question = GetUsage(None if since is None else _parse_since(since))
    summary = HeadConnection(address).ask(question)
    if summary.silent_nodes:
        nodes = phrases.counted(summary.silent_nodes, "node")
        click.echo(f"Warning: {nodes} did not answer, so some recent use is missing.", err=True)
    if as_json:
        rows = [
            {
                "account": each.account,
                "user": each.user,
                "cpu_hours": each.cpu_s / _HOUR_S,
                "gpu_hours": each.gpu_s / _HOUR_S,
            }
            for each in summary.totals
        ]
        click.echo(json.dumps({"since": summary.since, "usage": rows}, indent=2))
        return
    table = [["ACCOUNT", "USER", "CPU HOURS", "GPU HOURS"]]
    for each in summary.totals:
        names = [each.account or _NAMELESS, each.user or _NAMELESS]
        table.append([*names, _hours(each.cpu_s), _hours(each.gpu_s)])
    click.echo(columns(table))
    if summary.since is not None:
        click.echo(f"Since {datetime.fromtimestamp(summary.since):%F %T}.")


def _parse_since(text: str) -> float:
    since = parse_moment("--since", text)
    if since > time.time():
        raise ValueError(f"--since: {text} is in the future.")
    return since


def _as_row(record: AccountRecord) -> list[str]:
    account = record.account
    weight = f"{account.weight:g}"
    if account.weight_factor < 1:
        weight += f" (now {account.effective_weight:.3g})"
    return [
        record.name or _NAMELESS,
        weight,
        _amounts(account.quota),
        _amounts(record.held),
        _hours(record.past_cpu_s),
        _hours(record.past_gpu_s),
    ]


def _amounts(shape: Shape) -> str:
    return ", ".join(phrases.amount(name, amount) for name, amount in shape) or "-"


def _hours(seconds: float) -> str:
    hours = seconds / _HOUR_S
    return f"{hours:.4f}" if 0 < hours < 1 else f"{hours:.2f}"


def _half_life_text(half_life_s: float) -> str:
    days, rest = divmod(half_life_s, _DAY_S)
    length = format_duration(half_life_s) if rest else phrases.counted(int(days), "day")
    return f"Past use fades with a half-life of {length}."
