from pathlib import Path

import pytest
from advising import shoal

from shoal.advice.source.lint import lint

PATTERNS = Path(__file__).parents[2] / "examples" / "patterns"
PRINTS = {
    "async_actor": "visited 10 pages that were added while it ran",
    "back_pressure": "total 780, with at most 4 tasks pending",
    "generators": "read 20 MiB, one MiB at a time",
    "nested_tasks": "sorted 80000 numbers, correctly: True",
    "pipelining": "total 190",
    "resource_limit": "ran 8 queries, never more than 2 at once: True",
    "signal_actor": "0 finished before the signal, 4 after it",
    "supervisor_tree": "sums of squares [1, 5], although a worker died",
}


@pytest.mark.parametrize("path", sorted(PATTERNS.glob("*.py")), ids=lambda path: path.stem)
def test_a_good_pattern_works_and_gets_no_advice(path):
    done = shoal("run", "--advise", path)
    assert (done.returncode, done.stdout) == (0, PRINTS[path.stem] + "\n"), done.stderr
    assert "advice" not in done.stderr
    assert list(lint([str(path)])) == []
