"""Brings the `working_dir` and `py_modules` of runtime environments to this node.

Programs share an upload, since its URI names its content. What is behind a URL may change, so each
program downloads it once for itself.
"""

import hashlib
import io
import os
import shutil
import stat
import tarfile
import zipfile
from functools import partial
from pathlib import Path
from typing import IO

from shoal._core.protocol.messages import GetPackage
from shoal._runtime.node.runtime_envs.cache import FolderCache
from shoal._runtime.node.runtime_envs.environment import BuildFailed
from shoal._runtime.node.runtime_envs.program_folders import ProgramFolders, ProgramOnNode
from shoal._support.package_uris import LOCAL_SCHEME, is_upload, package_name

_SPARE_UPLOADS = 2  # How many are kept when no program needs them.
_FINDER_METADATA = "__MACOSX"  # macOS adds this folder to the zip files that it makes.


class Packages:
    """Its methods wait for the network and the disk, so they are for a program's threads."""

    def __init__(self, root: str, folders: ProgramFolders) -> None:
        self._folders = folders
        self._uploads = FolderCache(root, _SPARE_UPLOADS)
        self._downloads = FolderCache(root, spare_count=0)

    def folder_of(self, program: ProgramOnNode, uri: str, timeout_s: float) -> str:
        """The folder with the package's files."""
        if is_upload(uri):
            return self._uploads.acquire(package_name(uri), program, partial(self._extract, uri))
        if uri.startswith(LOCAL_SCHEME):
            folder = uri.removeprefix(LOCAL_SCHEME)
            if not os.path.isdir(folder):
                raise BuildFailed(f"This node has no folder {folder}, which {uri} names.")
            return folder
        return os.path.join(self._download(program, uri, timeout_s), "files")

    def digest_of(self, program: ProgramOnNode, uri: str, timeout_s: float) -> str:
        """Names the content of an upload or a download, and only the path of a local folder."""
        if is_upload(uri) or uri.startswith(LOCAL_SCHEME):
            return package_name(uri)
        return Path(self._download(program, uri, timeout_s), "digest").read_text()

    def copy(self, program: ProgramOnNode, uri: str, timeout_s: float, target: str) -> None:
        """Makes a folder with the package's files, which the caller may change."""
        if is_upload(uri):
            self._extract(uri, target)
        else:
            shutil.copytree(self.folder_of(program, uri, timeout_s), target, symlinks=True)

    def release(self, program: ProgramOnNode) -> None:
        self._uploads.release(program)
        self._downloads.release(program)

    def _extract(self, upload: str, folder: str) -> None:
        digest = package_name(upload)
        data = self._folders.ask(GetPackage(digest))
        if data is None:
            raise BuildFailed(f"The cluster no longer has the uploaded package {digest}.")
        _unzip(io.BytesIO(data), folder)

    def _download(self, program: ProgramOnNode, url: str, timeout_s: float) -> str:
        name = f"download-{os.path.basename(program.folder)}-{package_name(url)}"
        return self._downloads.acquire(name, program, partial(_download_and_unpack, url, timeout_s))


def _download_and_unpack(url: str, timeout_s: float, folder: str) -> None:
    """Fills the folder with "files", and the archive's "digest"."""
    from shoal._runtime.node.runtime_envs import download  # Slow to import.

    archive, unpacked = Path(folder, "archive"), Path(folder, "unpacked")
    download.download(url, str(archive), timeout_s)
    with archive.open("rb") as file:
        Path(folder, "digest").write_text(hashlib.file_digest(file, "sha256").hexdigest())
        file.seek(0)
        _unpack(file, download.without_secrets(url), str(unpacked))
    archive.unlink()
    # As in Ray, a single folder at the top stands for the whole. GitHub's archives have one.
    entries = [entry for entry in unpacked.iterdir() if entry.name != _FINDER_METADATA]
    has_top_folder = len(entries) == 1 and entries[0].is_dir() and not entries[0].is_symlink()
    (entries[0] if has_top_folder else unpacked).rename(Path(folder, "files"))


def _unpack(file: IO[bytes], url: str, folder: str) -> None:
    os.makedirs(folder)
    try:
        if url.endswith((".zip", ".whl")):
            _unzip(file, folder)
        else:
            with tarfile.open(fileobj=file) as archive:
                archive.extractall(folder, filter="data")  # It refuses paths outside the folder.
    except (zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
        raise BuildFailed(f"Could not unpack {url}: {error}") from None


def _unzip(file: IO[bytes], folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            path = archive.extract(member, folder)
            if (member.external_attr >> 16) & stat.S_IXUSR:  # The high bits are its mode.
                os.chmod(path, 0o755)
