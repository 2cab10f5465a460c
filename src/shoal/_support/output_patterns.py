"""How the runs of a job are told apart in its output: in names of files, and on lines of a log.

A file's name has placeholders, as in Slurm: logs/%A-%a.out.
"""

import re
from collections.abc import Mapping

PLACEHOLDERS = {
    "A": "the job's id",
    "a": "the index in its array",
    "n": "the rank in its gang",
    "j": "all three, as in ID_7.0",
    "N": "the node's host name",
    "u": "the user",
}

_PLACEHOLDER = re.compile(r"%(\d{0,2})(.?)", re.DOTALL)


def placeholders_in(pattern: str) -> set[str]:
    """The letters that follow a percent sign. One that means nothing raises `ValueError`."""
    letters = set()
    for found in _PLACEHOLDER.finditer(pattern):
        if found[2] in PLACEHOLDERS:
            letters.add(found[2])
        elif found[0] != "%%":
            known = ", ".join(f"%{letter} ({meaning})" for letter, meaning in PLACEHOLDERS.items())
            raise ValueError(
                f"{found[0]!r} in {pattern!r} means nothing. There are {known}, "
                "and %% for a percent sign."
            )
    return letters


def values_for_run(
    job_id: str, user: str, index: int | None, rank: int | None
) -> dict[str, str | int]:
    """What the placeholders stand for, apart from the host name."""
    run_id = job_id if index is None else f"{job_id}_{index}"
    whole_id = run_id if rank is None else f"{run_id}.{rank}"
    values = {"A": job_id, "a": index, "n": rank, "j": whole_id, "u": user}
    return {letter: value for letter, value in values.items() if value is not None}


def expand(pattern: str, values: Mapping[str, str | int]) -> str:
    """Fills in the placeholders that have values. A width, as in %4a, pads a number with zeros."""

    def fill(found: re.Match[str]) -> str:
        width, letter = found.groups()
        if letter == "%":
            return "%"
        value = values.get(letter)
        if value is None:
            return found[0]
        if isinstance(value, int):
            return str(value).zfill(int(width or 0))
        # An id is part of one name, and never leads to another folder.
        return value.replace("/", "_") if value.strip(".") else "_" * len(value)

    return _PLACEHOLDER.sub(fill, pattern)


def rank_label(rank: int) -> bytes:
    """What each line that a rank prints begins with, in its gang's log."""
    return f"[rank {rank}] ".encode()
