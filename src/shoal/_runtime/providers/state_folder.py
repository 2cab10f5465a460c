"""What `shoal down` does with the folder in which a head keeps its state."""

import contextlib
import fcntl
import os
import shutil

from shoal._runtime.files.locks import FileLock, LockedError
from shoal._runtime.providers.base import ProviderError, state_is_kept


def check_unused(folder: str) -> None:
    """Raises if a head has the folder open, as one on another machine may with a shared home."""
    try:
        with contextlib.suppress(FileNotFoundError):
            FileLock(os.path.join(folder, "control.db.lock"), fcntl.flock).release()
    except LockedError as holder:
        raise ProviderError(
            f"A head that was not started from here ({holder}) is using {folder}. Run "
            "`shoal down` where `shoal up` was run, with the same SHOAL_TMPDIR."
        ) from None


def keep_or_delete(folder: str, delete: bool) -> list[str]:
    """For a head that has stopped. Returns lines for the user."""
    if not os.path.isdir(folder):
        return []
    if not delete:
        return [state_is_kept(folder)]
    shutil.rmtree(folder)
    return ["Deleted its state."]
