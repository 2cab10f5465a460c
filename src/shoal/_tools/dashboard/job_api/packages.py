"""Uploaded code, under the names that Ray's clients choose for it.

The cluster names a package by its content, because nodes cache it. So each name that a client has
chosen is kept in the key-value store, with the digest that it stood for last.
"""

import io
import lzma
import os
import tarfile
import zipfile
import zlib

from shoal._core.protocol.messages import GetValues, PutPackage, PutValue
from shoal._core.protocol.questions import Ask
from shoal._runtime.environments.packaging import LARGEST_PACKAGE, digest_of
from shoal._support.package_uris import UPLOAD_SCHEME
from shoal._support.sizes import format_size

_NAMESPACE = b"job-api-packages"
_ZIP_ENDINGS = (".zip", ".whl")
_TAR_ENDINGS = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_LONGEST_NAME = 255
_ENTRY_BYTES = 200  # What an entry counts for, apart from its content.


class Packages:
    """The uploads of one cluster."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def put(self, name: str, data: bytes) -> None:
        if len(name) > _LONGEST_NAME:
            raise ValueError(f"The name of a package may have {_LONGEST_NAME} characters at most.")
        if name.endswith(_TAR_ENDINGS):
            data = _tar_as_zip(name, data)
        elif not name.endswith(_ZIP_ENDINGS):
            endings = ", ".join(_ZIP_ENDINGS + _TAR_ENDINGS)
            raise ValueError(f"The name of a package ends in one of {endings}. {name!r} does not.")
        elif not zipfile.is_zipfile(io.BytesIO(data)):
            raise ValueError(f"What was sent as {name} is not a zip file.")
        digest = digest_of(data)
        self._ask(PutPackage(digest, data, is_early=True))
        self._ask(PutValue(os.urandom(16).hex(), _NAMESPACE, name.encode(), digest.encode(), True))

    def needs_upload(self, name: str) -> bool:
        """A wheel always does, since it keeps its name when it is built again."""
        return name.endswith(".whl") or self._digest_of(name, is_early=True) is None

    def cluster_uri(self, uri: str) -> str:
        """The URI by which the cluster knows an upload. Any other URI is left as it is."""
        if not uri.startswith(UPLOAD_SCHEME):
            return uri
        name = uri.removeprefix(UPLOAD_SCHEME)
        if (digest := self._digest_of(name, is_early=False)) is None:
            raise ValueError(
                f"The cluster has no package {uri}. Upload it with PUT /api/packages/gcs/{name}."
            )
        return UPLOAD_SCHEME + digest

    def _digest_of(self, name: str, is_early: bool) -> str | None:
        """The name may be a digest itself, as in the details of an earlier job."""
        (known,) = self._ask(GetValues(_NAMESPACE, [name.encode()]))
        digest = known.decode() if known else name
        return digest if self._ask(PutPackage(digest, None, is_early)) else None


def _tar_as_zip(name: str, data: bytes) -> bytes:
    """Nodes unpack only zip files. A link becomes a copy of the file that it leads to."""
    buffer = io.BytesIO()
    try:
        with tarfile.open(fileobj=io.BytesIO(data)) as tar, zipfile.ZipFile(buffer, "w") as archive:
            room = LARGEST_PACKAGE
            for member in tar:
                entry = zipfile.ZipInfo(member.name + "/" * member.isdir())
                entry.external_attr = member.mode << 16
                file = tar.extractfile(member)
                if file is None and not member.isdir():
                    raise ValueError(f"{member.name} in {name} is neither a file nor a folder.")
                content = file.read(room) if file else b""
                if (room := room - len(content) - _ENTRY_BYTES) <= 0:
                    limit = format_size(LARGEST_PACKAGE)
                    raise ValueError(f"{name} unpacks to more than the limit of {limit}.")
                archive.writestr(entry, content)
    except (tarfile.TarError, EOFError, OSError, KeyError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"Could not unpack {name}: {error}") from None
    return buffer.getvalue()
