"""Counts by function, class and call site, in the shape that Ray gives them."""

from collections import Counter, defaultdict

from shoal._core.protocol.messages import OTHER_NAMES, TaskCounts, TaskOutcome
from shoal._state.attempts import FAILED, Attempt, state_after
from shoal._state.reader import Row
from shoal._state.tasks import type_of

_MIB = 2**20

_Counts = Counter[tuple[str, str, str, TaskOutcome | None]]  # By name, type, state and outcome.


def of_tasks(attempts: list[Attempt], ended: TaskCounts) -> Row:
    """Counts the listed attempts, and those of `ended` that the history has dropped.

    As in Ray, the state FAILED counts every attempt that did not finish. "failed_outcomes" says
    how many of those were retried, cancelled and so on.
    """
    summary: dict[str, Row] = {}
    failed_outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    totals: Counter[str] = Counter()
    counts = Counter((each.kind.name, type_of(each), each.state, each.outcome) for each in attempts)
    for (name, kind, state, outcome), count in (counts + _dropped(counts, ended)).items():
        entry = summary.setdefault(
            name, {"func_or_class_name": name, "type": kind, "state_counts": {}}
        )
        entry["state_counts"][state] = entry["state_counts"].get(state, 0) + count
        totals[kind] += count
        if outcome is not None and state == FAILED:
            failed_outcomes[name][outcome.value] += count
    return {
        "summary": summary,
        "total_tasks": totals["NORMAL_TASK"],
        "total_actor_tasks": totals["ACTOR_TASK"],
        "total_actor_scheduled": totals["ACTOR_CREATION_TASK"],
        "summary_by": "func_name",
        "failed_outcomes": {name: dict(each) for name, each in failed_outcomes.items()},
    }


def _dropped(listed: _Counts, ended: TaskCounts) -> _Counts:
    counts: _Counts = Counter()
    for key, count in ended:
        if key.outcome is not TaskOutcome.PREEMPTED:
            kind = "ACTOR_TASK" if key.is_actor_call else "NORMAL_TASK"
            counts[key.name, kind, state_after(key.outcome), key.outcome] += count
    names = {key.name for key, _ in ended}
    for (name, kind, state, outcome), count in listed.items():
        counts[name if name in names else OTHER_NAMES, kind, state, outcome] -= count
    return +counts


def of_actors(rows: list[Row]) -> Row:
    summary: dict[str, Row] = {}
    for (name, state), count in Counter((row["class_name"], row["state"]) for row in rows).items():
        summary.setdefault(name, {"class_name": name, "state_counts": {}})
        summary[name]["state_counts"][state] = count
    return {"summary": summary, "total_actors": len(rows), "summary_by": "class"}


def of_objects(rows: list[Row]) -> Row:
    """Call sites are not recorded, so all objects are in one entry. Each size is counted once."""
    sizes = {row["object_id"]: max(0, row["object_size"]) for row in rows}
    totals = {"total_objects": len(rows), "total_size_mb": sum(sizes.values()) / _MIB}
    entry = {
        **totals,
        "total_num_workers": len({(row["ip"], row["pid"]) for row in rows}),
        "total_num_nodes": len({row["ip"] for row in rows}),
        "task_state_counts": dict(Counter(row["task_status"] for row in rows)),
        "task_attempt_number_counts": dict(Counter(str(row["attempt_number"]) for row in rows)),
        "ref_type_counts": dict(Counter(row["reference_type"] for row in rows)),
    }
    summary = {"disabled": entry} if rows else {}
    return {"summary": summary, **totals, "callsite_enabled": False, "summary_by": "callsite"}
