"""Where a command's output goes: whole into the `--output` file, and labelled into a gang's log."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    RunAssignment,
    SubmissionError,
    SubmissionOutcome,
    SubmissionSpec,
    SubmissionStatus,
)
from shoal._support.output_patterns import expand, rank_label, values_for_run
from shoal._support.sizes import format_size

_LINE_TIMEOUT_S = 1.0
_LONGEST_LINE = 2**20


def output_path(spec: SubmissionSpec, run: RunAssignment) -> tuple[str, str]:
    """The path of a run's output file, and a remark if that is not where its user expects it."""
    values = values_for_run(spec.submission_id, spec.user, run.index, run.rank)
    name = expand(spec.output, {"n": 0, **values, "N": os.uname().nodename.partition(".")[0]})
    if os.path.isabs(name) or os.path.isdir(spec.folder):
        return os.path.join(spec.folder, name), ""
    fetch = f"`shoal job fetch {spec.submission_id}`"
    remark = f"Its node lacks {spec.folder}, so {name} is among the files of {fetch}."
    return os.path.abspath(name), remark


class OutputFile:
    """Counts what cannot be written, and marks the gap in the file when writing works again.

    The command is not ended for a full disk: its work may be worth more than its log.
    """

    def __init__(self, path: str, earlier_attempts: int, remark: str = "") -> None:
        """The first attempt empties the file, and later ones add to it. May raise `OSError`."""
        self._path = path
        self._remark = remark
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

    def close(self, outcome: SubmissionOutcome) -> SubmissionOutcome:
        """Adds to the run's outcome what the file lacks. A run with a gap has not succeeded."""
        self.write(b"")
        lost = format_size(self._lost_bytes)
        problem = f"lacks {lost} of its log: {self._cause}" if self._lost_bytes else ""
        try:
            os.close(self._fd)  # NFS may report a full disk or an exceeded quota only now.
        except OSError as error:
            problem = f"may be incomplete: {error.strerror}"
        if self._remark:
            outcome = replace(outcome, message=f"{outcome.message}\n{self._remark}")
        if not problem:
            return outcome
        if outcome.status is SubmissionStatus.SUCCEEDED:
            kind = SubmissionError.OUTPUT_FAILED
            outcome = replace(outcome, status=SubmissionStatus.FAILED, error_type=kind)
        return replace(outcome, message=f"{outcome.message}\nThe file {self._path} {problem}.")

    def _mark_gap(self) -> None:
        if self._unmarked_bytes:
            note = f"\n[{self._unmarked_bytes:,} bytes could not be written: {self._cause}]\n"
            os.write(self._fd, note.encode())
            self._unmarked_bytes = 0


class RankLabels:
    """Passes on whole lines that begin with a rank's label, since all ranks share one log."""

    def __init__(self, rank: int, clock: Clock, printed: Callable[[bytes], None]) -> None:
        self._label = rank_label(rank)
        self._clock = clock
        self._printed = printed
        self._partial = b""  # A line that has yet to end.
        self._partial_since: float | None = None

    def write(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if lines:
            self._partial_since = None
            self._printed(b"".join(self._label + line + b"\n" for line in lines))
        if len(self._partial) > _LONGEST_LINE:
            self.flush()
        elif self._partial and self._partial_since is None:  # A progress bar, say.
            self._partial_since = self._clock.now()
            self._clock.after(_LINE_TIMEOUT_S, self._flush_if_still, self._partial_since)

    def flush(self) -> None:
        if self._partial:
            self.write(b"\n")

    def _flush_if_still(self, partial_since: float) -> None:
        if self._partial_since == partial_since:
            self.flush()
