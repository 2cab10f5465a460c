"""Progress bars and other redrawn lines are kept as a terminal would show them."""

import pytest

from shoal._core.agent.logs.chunker import Chunker
from shoal._core.logs.chunks import CHUNK_BYTES, Piece, pieces_of
from shoal._core.logs.screen import as_shown
from shoal._core.protocol.messages import ActorInfo, LogSource

UP = "\x1b[A"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("plain\n\nlines  \r\nand a part", "plain\n\nlines  \r\nand a part"),
        ("".join(f"\r{n}%" for n in range(101)) + "\nafter\n", "100%\nafter\n"),
        ("".join(f"{n}%\r" for n in range(101)), "100%\n"),
        ("downloading\rdone\n", "doneloading\n"),
        ("downloading\r\x1b[Kdone\n", "done\n"),
        ("downloading\x1b[2K\x1b[1Gdone\n", "done\n"),
        ("1/3" + "\b" * 3 + "3/3\n", "3/3\n"),
        ("\x1b[?25l\r\x1b[32m10 of 99\x1b[0m\r\x1b[32mall\x1b[0m\n", "\x1b[32mall\x1b[0m\n"),
        ("\r50%\r   \rmessage\n\r100%\n", "message\n100%\n"),
        (f"\router 0\n\rinner 0{UP}\n\rinner 9{UP}\router 1\n", "outer 1\ninner 9\n"),
        (f"first\n{UP * 5}\rsecond\n", "first\nsecond\n"),
    ],
)
def test_what_a_terminal_shows(written, shown):
    assert as_shown(written) == shown


class Worker:
    def __init__(self):
        self.chunks = []
        self.chunker = Chunker(LogSource("worker", "node", 1), self.chunks.append)

    def write(self, *texts, task=b"task", is_stderr=False):
        for text in texts:
            self.chunker.write(Piece(0.0, is_stderr, "", task, text))

    def kept(self):
        self.chunker.close_chunk()
        return "".join(piece.text for chunk in self.chunks for piece in pieces_of(chunk))

    def unfinished(self):
        chunk = self.chunker.unfinished()
        return "".join(piece.text for piece in pieces_of(chunk)) if chunk else ""


def test_tqdms_nested_bars_leave_one_line_however_long_they_run():
    worker = Worker()
    for epoch in range(3):
        worker.write(f"\repoch {epoch}/3", is_stderr=True)
        for step in range(5):
            worker.write("\n", f"\rstep {step}/5", UP, is_stderr=True)
            worker.chunker.settle()
            worker.chunker.settle()
        assert worker.unfinished() == f"epoch {epoch}/3\nstep 4/5\n"
        worker.write("\n", "\r" + " " * 8, UP, is_stderr=True)
        worker.write(f"loss {epoch}\n")
    worker.write("\repoch 3/3", "\n", is_stderr=True)
    worker.chunker.settle()
    worker.chunker.settle()
    assert worker.kept() == "loss 0\nloss 1\nloss 2\nepoch 3/3\n"
    assert not worker.chunker.has_unfinished_lines


def test_a_bar_ends_with_its_task_unless_an_actor_draws_it():
    worker = Worker()
    worker.write("\r1", "\r2", task=b"first")
    worker.write("\r3", task=b"second")
    worker.chunker.became_actor(ActorInfo(b"actor", "Bar", "", "", False, 0, b""))
    for number in range(10):
        worker.write(f"\rcall {number}", task=bytes([number]))
    assert (worker.kept(), worker.unfinished()) == ("2\n3\n", "call 9\n")
    assert worker.chunker.source.actor_line == 2


def test_a_line_that_is_flushed_in_parts_is_one_line_until_it_is_left_alone():
    worker = Worker()
    worker.write("a", "b", "c\nd")
    worker.chunker.settle()
    assert (worker.kept(), worker.unfinished()) == ("abc\n", "d")
    worker.chunker.settle()
    assert (worker.kept(), worker.unfinished()) == ("abc\nd", "")


def test_a_huge_print_is_cut_into_chunks_and_loses_nothing():
    worker, text = Worker(), "line\n" * CHUNK_BYTES + "x" * 3 * CHUNK_BYTES + "\n"
    worker.write(text)
    assert worker.kept() == text
    assert max(len(chunk.data) for chunk in worker.chunks) < 2.1 * CHUNK_BYTES
