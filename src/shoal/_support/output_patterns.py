"""Names of output files with placeholders, such as logs/%A-%a.out, as Slurm has them."""

import re
from collections.abc import Mapping

PLACEHOLDERS = {
    "A": "the job's id",
    "a": "the index in its array",
    "n": "the rank in its gang",
    "j": "the run's id, which has all three",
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
