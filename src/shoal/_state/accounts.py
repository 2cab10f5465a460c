"""Accounts as rows."""

from shoal._core.protocol.messages import AccountRecord
from shoal._core.scheduling.resources import UNIT, to_floats
from shoal._state.reader import Row

_HOUR_S = 3600


def account_row(record: AccountRecord) -> Row:
    account = record.account
    return {
        "name": record.name,
        "is_set": record.is_set,
        "weight": account.weight,
        "effective_weight": account.effective_weight,
        "quota": {name: amount / UNIT for name, amount in account.quota},
        "held": to_floats(record.held),
        "past_cpu_hours": record.past_cpu_s / _HOUR_S,
        "past_gpu_hours": record.past_gpu_s / _HOUR_S,
    }
