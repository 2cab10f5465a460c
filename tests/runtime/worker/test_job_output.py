"""The file that takes a job's whole log, and its name."""

import errno
import os

import pytest

from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import SubmissionOutcome, SubmissionStatus
from shoal._runtime.worker.job_output import OutputFile, RankLabels
from shoal._support.output_patterns import expand, placeholders_in

SUCCESS = SubmissionOutcome(SubmissionStatus.SUCCEEDED, "It ended.", exit_code=0)


def _write(path, earlier_attempts, data):
    output = OutputFile(str(path), earlier_attempts)
    output.write(data)
    return output.close(SUCCESS)


def test_only_the_first_attempt_empties_the_file(tmp_path):
    path = tmp_path / "new" / "folder" / "out"
    for earlier_attempts, data in (0, b"old"), (0, b"one"), (1, b"two"):
        assert _write(path, earlier_attempts, data) == SUCCESS
    assert path.read_bytes() == b"one\n[Attempt 2 begins]\ntwo"


def test_a_disk_that_was_full_leaves_a_marked_gap(tmp_path, monkeypatch):
    def refuse(fd, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    output = OutputFile(str(tmp_path / "out"), 0)
    output.write(b"before")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", refuse)
        output.write(b"abc")
        output.write(b"de")
    output.write(b"after")
    outcome = output.close(SUCCESS)
    assert outcome.status == "FAILED" and outcome.error_type == "JOB_OUTPUT_FAILED"
    assert outcome.message.endswith("lacks 5 B of its log: No space left on device.")
    gap = "[5 bytes could not be written: No space left on device]"
    assert (tmp_path / "out").read_text() == f"before\n{gap}\nafter"


def test_a_pipe_without_a_reader_is_an_error_and_no_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="No such device"):
        OutputFile(str(tmp_path / "pipe"), 0)


def test_placeholders():
    assert placeholders_in("%%a/%A-%3a") == {"A", "a"}
    assert expand("%%a/%A-%3a-%n", {"A": "../%a", "a": 7}) == "%a/.._%a-007-%n"
    assert expand("logs/%A/out", {"A": ".."}) == "logs/__/out"
    for pattern in "50%", "%x", "%3%":
        with pytest.raises(ValueError, match="means nothing"):
            placeholders_in(pattern)


def test_a_rank_prints_whole_lines_and_a_slow_line_is_not_held_back():
    now, printed = [0.0], []
    clock = Clock(lambda: now[0])
    labels = RankLabels(1, clock, printed.append)
    for piece in b"on", b"e\n\ntwo\n10%":
        labels.write(piece)
    assert printed == [b"[rank 1] one\n[rank 1] \n[rank 1] two\n"]
    now[0] = 2.0
    clock.run_due()
    assert printed[1:] == [b"[rank 1] 10%\n"]
