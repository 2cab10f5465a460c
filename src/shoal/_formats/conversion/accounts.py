"""Accounts, their past use, and the record of usage."""

from shoal._core.control.records import SavedAccount, SavedNodeUsage, SavedPastUse, SavedUsagePeriod
from shoal._core.protocol.messages import Usage
from shoal._formats import control_2
from shoal._formats.conversion.scheduling import restore_shape


def store_account(account: SavedAccount) -> control_2.Account:
    return control_2.Account(weight=account.weight, quota=dict(account.quota))


def restore_account(stored: control_2.Account) -> SavedAccount:
    return SavedAccount(weight=stored.weight, quota=restore_shape(stored.quota))


def store_past_use(use: SavedPastUse) -> control_2.PastUse:
    return control_2.PastUse(
        faded_at=use.faded_at,
        cpu_s=use.cpu_s,
        gpu_s=use.gpu_s,
        contested_cpu_s=use.contested_cpu_s,
        contested_gpu_s=use.contested_gpu_s,
    )


def restore_past_use(stored: control_2.PastUse) -> SavedPastUse:
    return SavedPastUse(
        faded_at=stored.faded_at,
        cpu_s=stored.cpu_s,
        gpu_s=stored.gpu_s,
        contested_cpu_s=stored.contested_cpu_s,
        contested_gpu_s=stored.contested_gpu_s,
    )


def store_period(period: SavedUsagePeriod) -> control_2.UsagePeriod:
    totals = _store_totals(period.totals)
    return control_2.UsagePeriod(start=period.start, length_s=period.length_s, totals=totals)


def restore_period(stored: control_2.UsagePeriod) -> SavedUsagePeriod:
    totals = _restore_totals(stored.totals)
    return SavedUsagePeriod(start=stored.start, length_s=stored.length_s, totals=totals)


def store_node_usage(usage: SavedNodeUsage) -> control_2.NodeUsage:
    return control_2.NodeUsage(reported_at=usage.reported_at, totals=_store_totals(usage.totals))


def restore_node_usage(stored: control_2.NodeUsage) -> SavedNodeUsage:
    return SavedNodeUsage(reported_at=stored.reported_at, totals=_restore_totals(stored.totals))


def _store_totals(totals: list[Usage]) -> list[control_2.Usage]:
    return [
        control_2.Usage(account=each.account, user=each.user, cpu_s=each.cpu_s, gpu_s=each.gpu_s)
        for each in totals
    ]


def _restore_totals(stored: list[control_2.Usage]) -> list[Usage]:
    return [
        Usage(account=each.account, user=each.user, cpu_s=each.cpu_s, gpu_s=each.gpu_s)
        for each in stored
    ]
