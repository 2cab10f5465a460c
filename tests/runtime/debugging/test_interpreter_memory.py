"""Stacks that are read from a process's memory are those that the process itself sees."""

import contextlib
import json
import subprocess
import sys

import pytest

from shoal._runtime.debugging.interpreter_memory import UnreadableError, read_threads
from shoal._runtime.debugging.landmarks import Landmarks

PRELUDE = """
import ctypes, json, sys, threading, types

def announce(*more):
    state = ctypes.pythonapi.PyThreadState_Get
    state.restype = ctypes.c_void_p
    print(json.dumps([[sys.version_info.minor, state(), id(types.CodeType)], *more]), flush=True)
"""

STANDS_STILL = """
def own_places():
    frame, places = sys._getframe(1), []
    while frame:
        places.insert(0, [frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname])
        frame = frame.f_back
    return places

def 計算(is_last):
    if is_last:
        announce(own_places()); ctypes.PyDLL(None).pause()
    yield

class Größe:
    def __init__(self, is_last):
        list(𠮷(is_last))

def 𠮷(is_last):
    yield from 計算(
        is_last
    )

def main():
    for turn in range(5000):  # Until the interpreter has specialized the calls.
        Größe(turn == 4999)

main()
"""

KEEPS_MOVING = """
def descend(depth):
    if depth:
        return descend(depth - 1)
    return sum(range(20_000))

def work():
    while True:
        for depth in range(30):
            descend(depth)
        threading.Thread(target=descend, args=(20,)).start()

for _ in range(3):
    threading.Thread(target=work).start()
announce()
work()
"""

STARTING = ["Thread._bootstrap", "Thread._bootstrap_inner", "Thread.run"]


@contextlib.contextmanager
def running(source):
    with subprocess.Popen(
        [sys.executable, "-c", PRELUDE + source], stdout=subprocess.PIPE
    ) as child:
        try:
            landmarks, *more = json.loads(child.stdout.readline())
            yield child.pid, Landmarks(*landmarks), *more
        finally:
            child.kill()


def test_names_and_lines_are_read_through_generators_and_constructors():
    with running(STANDS_STILL) as (pid, landmarks, expected):
        places = read_threads(pid, landmarks)[pid][: len(expected)]
        assert places == [tuple(place) for place in expected]
        for wrong in {"minor_version": 99}, {"main_thread": 8}, {"code_type": 1}:
            with pytest.raises(UnreadableError):
                read_threads(pid, landmarks._replace(**wrong))


def test_a_process_that_keeps_running_yields_no_impossible_stack():
    with running(KEEPS_MOVING) as (pid, landmarks):
        recursing = []
        while len(recursing) < 100:
            with contextlib.suppress(UnreadableError):
                for places in read_threads(pid, landmarks).values():
                    names = [name for _, _, name in places]
                    if "descend" in names:
                        recursing.append(names)
    for names in recursing:
        callers = names[: names.index("descend")]
        assert callers in (["<module>", "work"], [*STARTING, "work"], STARTING)
        assert set(names[len(callers) :]) == {"descend"}
