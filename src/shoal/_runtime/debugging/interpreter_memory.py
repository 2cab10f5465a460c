"""Reads where the threads of another CPython process are, from its memory.

The process is not stopped, signalled or written to, so this cannot harm it. But it may change its
frames meanwhile, so a stack counts only if it is the same before and after its names were read.
The structures are the interpreter's private ones: each minor version needs a row in `_LAYOUTS`.
"""

import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from shoal._runtime.debugging.frames import Place, program_positions
from shoal._runtime.debugging.landmarks import Landmarks
from shoal._runtime.linux.address_space import open_memory
from shoal._runtime.linux.processes import thread_ids

_MOST_THREADS = 1000
_MOST_FRAMES = 200
_MOST_BYTES = 1 << 22  # Of a name or a table of lines. A greater size was read from freed memory.
_ATTEMPTS = 10

# These offsets are the same in all versions, in bytes, on a 64-bit machine.
_OBJECT_TYPE = 8
_OBJECT_LENGTH = 16
_BYTES_DATA = 32
_STR_STATE = 32
_THREAD_NEWER = 0
_FRAME_INSTRUCTION = 56
_CODE_PATH = 112
_CODE_QUALIFIED_NAME = 128
_CODE_LINE_TABLE = 136

_FIRST_INTERNAL_OWNER = 3  # A frame with such an owner only marks a call from C.
_POINTER_TAGS = 0b111
_STR_IS_ASCII = 1 << 6
_STR_ENCODINGS = {1: "latin-1", 2: "utf-16", 4: "utf-32"}  # By the bytes of a character.


class _Layout(NamedTuple):
    """The offsets that differ. The comments have their names in CPython's headers."""

    thread_id: int  # PyThreadState.native_thread_id
    thread_frame: tuple[int, ...]  # Pointers to follow: PyThreadState(.cframe).current_frame
    frame_code: int  # _PyInterpreterFrame.f_code, later f_executable
    frame_caller: int  # _PyInterpreterFrame.previous
    frame_owner: int  # _PyInterpreterFrame.owner
    code_first_line: int  # PyCodeObject.co_firstlineno
    code_instructions: int  # PyCodeObject.co_code_adaptive
    ascii_data: int  # sizeof(PyASCIIObject)
    unicode_data: int  # sizeof(PyCompactUnicodeObject)


_LAYOUTS = {
    11: _Layout(160, (56, 8), 32, 48, 69, 72, 184, 48, 72),
    12: _Layout(144, (56, 0), 0, 8, 70, 68, 192, 40, 56),
    13: _Layout(160, (72,), 0, 8, 70, 68, 200, 40, 56),
    14: _Layout(160, (72,), 0, 8, 74, 68, 208, 40, 56),
}


class UnreadableError(Exception):
    """The memory changed while it was read, or is not laid out as expected."""


def program_threads(pid: int, landmarks: Landmarks) -> dict[str, tuple[Place, ...]]:
    """The program's frames in each thread that has any. Only the main one's name is known."""
    threads = {}
    for thread, places in read_threads(pid, landmarks).items():
        if positions := program_positions([path for path, _, _ in places]):
            name = "MainThread" if thread == pid else str(thread)
            threads[name] = tuple(places[each] for each in positions)
    return threads


def read_threads(pid: int, landmarks: Landmarks) -> dict[int, list[Place]]:
    """The frames of each thread, the outermost first, by the kernel's id, from the oldest on."""
    if landmarks.minor_version not in _LAYOUTS:
        raise UnreadableError
    with open_memory(pid) as memory:
        for _ in range(_ATTEMPTS):
            try:
                threads = _Reader(memory.fileno(), landmarks).threads(pid)
            except UnreadableError:
                continue
            if pid in threads:  # If not, this build of Python has another layout.
                return threads
    raise UnreadableError


class _RawFrame(NamedTuple):
    code: int
    instruction: int


class _Reader:
    def __init__(self, memory: int, landmarks: Landmarks) -> None:
        self._memory = memory
        self._landmarks = landmarks
        self._layout = _LAYOUTS[landmarks.minor_version]
        self._places: dict[_RawFrame, Place] = {}

    def threads(self, pid: int) -> dict[int, list[Place]]:
        states = list(self._thread_states())
        by_id = {self._int(state + self._layout.thread_id): state for state in states}
        alive = thread_ids(pid)  # After a fork, states of the parent's may remain.
        threads = {each: self._stack(state) for each, state in by_id.items() if each in alive}
        if states != list(self._thread_states()):
            raise UnreadableError
        return threads

    def _thread_states(self) -> Iterator[int]:
        state = self._landmarks.main_thread
        for _ in range(_MOST_THREADS):
            yield state
            if not (state := self._int(state + _THREAD_NEWER)):
                return

    def _stack(self, state: int) -> list[Place]:
        for _ in range(_ATTEMPTS):
            try:
                frames = list(self._frames(state))
                places = [self._place(frame) for frame in frames]
                again = list(self._frames(state))
            except UnreadableError:
                continue
            # The innermost function may have gone on to another line.
            is_same_function = [f.code for f in frames[:1]] == [f.code for f in again[:1]]
            if is_same_function and frames[1:] == again[1:]:
                return places[::-1]
        raise UnreadableError

    def _frames(self, state: int) -> Iterator[_RawFrame]:
        """The innermost first."""
        layout, frame = self._layout, state
        for offset in layout.thread_frame:
            frame = self._int(frame + offset)
        for _ in range(_MOST_FRAMES):
            if not frame:
                return
            if self._int(frame + layout.frame_owner, 1) < _FIRST_INTERNAL_OWNER:
                code = self._int(frame + layout.frame_code) & ~_POINTER_TAGS
                if not self._is_constructor_shim(code):
                    yield _RawFrame(code, self._int(frame + _FRAME_INSTRUCTION))
            frame = self._int(frame + layout.frame_caller)

    def _is_constructor_shim(self, code: int) -> bool:
        """Since 3.13, a constructor returns through code whose file is named as it is."""
        return self._int(code + _CODE_PATH) == self._int(code + _CODE_QUALIFIED_NAME)

    def _place(self, frame: _RawFrame) -> Place:
        if frame not in self._places:
            if self._int(frame.code + _OBJECT_TYPE) != self._landmarks.code_type:
                raise UnreadableError
            path = self._str(self._int(frame.code + _CODE_PATH))
            function = self._str(self._int(frame.code + _CODE_QUALIFIED_NAME))
            self._places[frame] = path, self._line(frame), function
        return self._places[frame]

    def _line(self, frame: _RawFrame) -> int:
        """0 if the instruction belongs to no line."""
        table = self._int(frame.code + _CODE_LINE_TABLE)
        first_line = self._int(frame.code + self._layout.code_first_line, 4)
        offset = frame.instruction - frame.code - self._layout.code_instructions
        if offset < 0:  # It is about to begin.
            return first_line
        # The table has one format in all these versions, so this interpreter can decode it.
        lines = self._read(table + _BYTES_DATA, self._int(table + _OBJECT_LENGTH))
        try:
            code = _Reader._line.__code__.replace(co_linetable=lines, co_firstlineno=first_line)
        except (OverflowError, ValueError):
            raise UnreadableError from None
        for start, end, line in code.co_lines():
            if start <= offset < end:
                return line or 0
        raise UnreadableError

    def _str(self, address: int) -> str:
        state = self._int(address + _STR_STATE, 1)
        width = state >> 2 & 0b111
        start = self._layout.ascii_data if state & _STR_IS_ASCII else self._layout.unicode_data
        if width not in _STR_ENCODINGS:
            raise UnreadableError
        data = self._read(address + start, width * self._int(address + _OBJECT_LENGTH))
        return data.decode(_STR_ENCODINGS[width], errors="replace")

    def _int(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self._read(address, size), sys.byteorder)

    def _read(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self._memory, min(size, _MOST_BYTES), address)
        except (OSError, OverflowError):  # Nothing is mapped there.
            raise UnreadableError from None
        if len(data) != size:
            raise UnreadableError
        return data
