"""The file that takes a command's whole log, for a job that was submitted with `--output`."""

import os

from shoal._support.sizes import format_size


class OutputFile:
    """Counts what cannot be written, and marks the gap in the file when writing works again.

    The command is not ended for a full disk: its work may be worth more than its log.
    """

    def __init__(self, path: str, earlier_attempts: int) -> None:
        """The first attempt empties the file, and later ones add to it. May raise `OSError`."""
        self.path = path
        self._lost_bytes = 0
        self._unmarked_bytes = 0  # Lost since the last successful write.
        self._cause = ""
        if not os.path.lexists(folder := os.path.dirname(path)):
            os.makedirs(folder, exist_ok=True)
        # Without O_NONBLOCK, opening a pipe that has no reader would hang.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
        self._fd = os.open(path, flags if earlier_attempts else flags | os.O_TRUNC, 0o666)
        os.set_blocking(self._fd, True)
        if os.fstat(self._fd).st_size:
            self.write(f"\n[Attempt {earlier_attempts + 1} begins]\n".encode())

    def write(self, data: bytes) -> None:
        left = memoryview(data)
        try:
            self._mark_gap()
            while left:
                left = left[os.write(self._fd, left) :]
        except OSError as error:
            self._lost_bytes += len(left)
            self._unmarked_bytes += len(left)
            self._cause = error.strerror or str(error)

    def close(self) -> str:
        """Returns a sentence on what the file lacks, or nothing if it has the whole log."""
        self.write(b"")
        try:
            os.close(self._fd)  # NFS may report a full disk or an exceeded quota only now.
        except OSError as error:
            return f"Its output file, {self.path}, may be incomplete: {error.strerror}."
        if not self._lost_bytes:
            return ""
        lost = format_size(self._lost_bytes)
        return f"Its output file, {self.path}, lacks {lost} of its log: {self._cause}."

    def _mark_gap(self) -> None:
        if self._unmarked_bytes:
            note = f"\n[{self._unmarked_bytes:,} bytes could not be written: {self._cause}]\n"
            os.write(self._fd, note.encode())
            self._unmarked_bytes = 0
