"""Works out a program's account, priority, weight and quota.

They come from the arguments of `init` and, in a submitted job, from environment variables. The
lower value wins, because the job queue would mean nothing if a program could raise its own limits.
"""

import json
import os

from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.validation import (
    check_account,
    check_priority,
    check_quota,
    check_weight,
)
from shoal._runtime.submitted_job import (
    ACCOUNT_VARIABLE,
    PRIORITY_VARIABLE,
    QUOTA_VARIABLE,
    WEIGHT_VARIABLE,
    current_user,
    default_account,
    enclosing_jobs,
)


def effective_priority(priority: object) -> int:
    given = _given(priority, PRIORITY_VARIABLE)
    return min((check_priority("priority", each) for each in given), default=0)


def effective_policy(job_id: str, account: object, weight: object, quota: object) -> JobPolicy:
    weights = [check_weight(each) for each in _given(weight, WEIGHT_VARIABLE)]
    limits: dict[str, int] = {}
    for each in _given(quota, QUOTA_VARIABLE):
        for name, amount in check_quota(each):
            limits[name] = min(amount, limits.get(name, amount))
    *parent_jobs, job = enclosing_jobs() or (job_id,)
    return JobPolicy(
        job=job,
        weight=min(weights, default=1.0),
        quota=tuple(sorted(limits.items())),
        account=_effective_account(account),
        user=current_user(),
        parent_jobs=tuple(parent_jobs),
    )


def _effective_account(argument: object) -> str:
    if argument is None:
        return default_account()
    account = check_account(argument)
    submitted_under = os.environ.get(ACCOUNT_VARIABLE) or account
    if account != submitted_under:
        raise ValueError(
            f"This program is part of a job of the account {submitted_under!r}, so it cannot use "
            f"account={account!r}. Leave that out, or submit the job with --account."
        )
    return account


def _given(argument: object, variable: str) -> list[object]:
    """The argument and the variable's value, leaving out whichever is not set."""
    values = [] if argument is None else [argument]
    if text := os.environ.get(variable):
        try:
            values.append(json.loads(text))
        except ValueError as error:
            raise ValueError(f"{variable} is not valid JSON ({error}): {text:.100}") from None
    return values
