"""Identifiers as programs see them. Inside the runtime they are plain bytes and strings.

A process id is 12 random bytes and its job's id. A task id is the submitter's counter followed
by the submitter's process id, and an object id is a task id followed by an index.
"""

import builtins
import os
from typing import ClassVar, Self


class BaseID:
    __slots__ = ("_binary",)
    _size: ClassVar[int] = 28

    def __init__(self, binary: bytes) -> None:
        if not isinstance(binary, bytes):
            raise TypeError(f"{type(self).__name__} takes bytes, not {type(binary).__name__}")
        if len(binary) != self._size:
            raise ValueError(f"{type(self).__name__} takes {self._size} bytes, not {len(binary)}")
        self._binary = binary

    @classmethod
    def size(cls) -> int:
        return cls._size

    @classmethod
    def nil(cls) -> Self:
        return cls(b"\xff" * cls._size)

    @classmethod
    def from_random(cls) -> Self:
        return cls(os.urandom(cls._size))

    @classmethod
    def from_binary(cls, binary: bytes) -> Self:
        return cls(binary)

    @classmethod
    def from_hex(cls, text: str) -> Self:
        return cls(bytes.fromhex(text))

    def binary(self) -> bytes:
        return self._binary

    def hex(self) -> str:
        return self._binary.hex()

    def is_nil(self) -> bool:
        return self._binary == b"\xff" * self._size

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._binary == self._binary

    def __hash__(self) -> int:
        return hash(self._binary)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.hex()})"

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (self._binary,)


class UniqueID(BaseID):
    __slots__ = ()


class NodeID(UniqueID):
    __slots__ = ()


class WorkerID(UniqueID):
    __slots__ = ()


class FunctionID(UniqueID):
    __slots__ = ()


class ActorClassID(UniqueID):
    __slots__ = ()


class JobID(BaseID):
    __slots__ = ()
    _size = 4

    @classmethod
    def from_int(cls, number: builtins.int) -> Self:
        return cls(number.to_bytes(4, "little"))

    def int(self) -> builtins.int:
        return int.from_bytes(self._binary, "little")


class TaskID(BaseID):
    __slots__ = ()
    _size = 24

    def job_id(self) -> JobID:
        return JobID(self._binary[-4:])


class ActorID(BaseID):
    __slots__ = ()
    _size = 16

    @property
    def job_id(self) -> JobID:
        return JobID(self._binary[-4:])


class PlacementGroupID(BaseID):
    __slots__ = ()
    _size = 18
