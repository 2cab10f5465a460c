"""Carries a folder between processes that may share no file system."""

import os
import stat
from typing import Any

import shoal

# For each entry: its relative path, its mode, and its content as bytes or references to them.
Parcel = list[tuple[str, int, list[Any]]]

_CHUNK = 16 * 2**20
_LARGEST_INLINE = 32 * 2**10


def pack(folder: str, follow_links: bool = True) -> Parcel:
    parcel: Parcel = []
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=follow_links):
        for name in (*folders, *files):
            path = os.path.join(parent, name)
            mode = os.stat(path, follow_symlinks=follow_links).st_mode
            if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
                chunks = _chunks(path) if stat.S_ISREG(mode) else []
                parcel.append((os.path.relpath(path, folder), mode, chunks))
    return parcel


def unpack(parcel: Parcel, folder: str, appending: tuple[str, ...] = ()) -> None:
    os.makedirs(folder, exist_ok=True)
    for name, mode, chunks in parcel:
        path = os.path.join(folder, name)
        if stat.S_ISDIR(mode):
            os.makedirs(path, exist_ok=True)
            continue
        with open(path, "ab" if name in appending else "wb") as file:
            for chunk in chunks:
                file.write(chunk if isinstance(chunk, bytes) else shoal.get(chunk))
        os.chmod(path, stat.S_IMODE(mode) | stat.S_IWUSR)


def _chunks(path: str) -> list[Any]:
    chunks: list[Any] = []
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            chunks.append(chunk if len(chunk) <= _LARGEST_INLINE else shoal.put(chunk))
    return chunks


def _raise(error: OSError) -> None:
    raise error
