"""Which logs the head drops when it holds too much."""

import pytest

from shoal._core.logs.budget import SMALL_LOG_BYTES, LogBudget

MIB = 2**20


def _write(budget, logs):
    """Returns the logs that had to be dropped."""
    dropped = []
    for log, job, size in logs:
        budget.resize(log, job, size)
        while victim := budget.next_to_drop():
            budget.discard(victim)
            dropped.append(victim)
    return dropped


def test_large_logs_never_push_a_small_one_out():
    noisy = [(f"noisy{n}", f"noisy{n}", 8 * MIB) for n in range(100)]
    dropped = _write(LogBudget(), [("small", "small", 100), *noisy])
    assert dropped == [f"noisy{n}" for n in range(76)]


@pytest.mark.parametrize("size", [SMALL_LOG_BYTES, 8 * MIB])
def test_a_noisy_array_loses_its_own_logs(size):
    others = [("small", "small", 100), ("large", "large", 8 * MIB)]
    dropped = _write(LogBudget(), [*others, *((f"run{n}", "array", size) for n in range(1000))])
    assert len(dropped) > 700 and dropped == [f"run{n}" for n in range(len(dropped))]


def test_among_equals_the_log_that_has_been_quiet_for_longest_goes():
    logs = [(str(n), str(n), SMALL_LOG_BYTES) for n in (*range(256), 0, 256)]
    assert _write(LogBudget(), logs) == ["1"]
