"""The addresses from which `interpreter_memory.py` finds the frames in a process's memory.

They lie in the interpreter's own executable or library. So those of one process give those of any
other that has loaded the same file.
"""

from typing import NamedTuple

from shoal._runtime.linux.address_space import regions


class Landmarks(NamedTuple):
    """Those of one process."""

    minor_version: int
    main_thread: int  # The address of its `PyThreadState`.
    code_type: int  # The address of `types.CodeType`.


def landmarks_of(pid: int, known_pid: int, known: Landmarks) -> Landmarks | None:
    """None if the process does not run the interpreter that the known one does."""
    mappings = regions(known_pid)
    for interpreter in mappings:
        if interpreter.start <= known.code_type < interpreter.end:
            known_start = min(each.start for each in mappings if each.file == interpreter.file)
            if starts := [each.start for each in regions(pid) if each.file == interpreter.file]:
                shift = min(starts) - known_start
                return known._replace(
                    main_thread=known.main_thread + shift, code_type=known.code_type + shift
                )
    return None
