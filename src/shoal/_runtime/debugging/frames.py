"""Tells the frames of the user's program from those of the runtime beneath it."""

import re
from collections.abc import Iterator, Sequence
from types import FrameType

from shoal._support.location import PACKAGE_FOLDER

_RUNTIME = (PACKAGE_FOLDER + "_", PACKAGE_FOLDER + "compat")
_FORK_SERVER = PACKAGE_FOLDER + "_runtime/worker/fork_server.py"
_IMPORT_SYSTEM = "<frozen importlib."
# By its form, since an agent also reads the stacks of workers that have another interpreter.
_STANDARD_LIBRARY = re.compile(r"<frozen |.*/lib(64)?/python3\.\d+t?/(?!.*-packages/)")


Place = tuple[str, int, str]  # A file, a line and a function.


def is_runtime(path: str) -> bool:
    return path.startswith(_RUNTIME)


def program_positions(paths: Sequence[str]) -> list[int]:
    """Which frames of a stack to show, given the file of each from the outermost on.

    Those of the standard library are shown only where the program has called it.
    """
    positions: list[int] = []
    is_in_program = False
    for position, path in enumerate(paths):
        if path.startswith(_IMPORT_SYSTEM):
            continue
        if path == _FORK_SERVER:  # What called it is the command line of a worker.
            positions.clear()
        if not _STANDARD_LIBRARY.match(path):
            is_in_program = not is_runtime(path)
        if is_in_program:
            positions.append(position)
    return positions


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back
