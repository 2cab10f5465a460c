"""Logs on a real cluster whose head is killed and restarted, and whose other node then leaves."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from cluster_tools import SMALL, Machine
from faulting import control_service
from support import eventually, is_running

import shoal
from shoal._tools.cli.commands import shoal as command_line
from shoal.util import state


@shoal.remote(num_cpus=0, resources={"far": 1}, max_restarts=1, max_task_retries=-1)
class Talker:
    def __init__(self):
        print("awake")

    def say(self, text):
        print(text)

    def say_on_cue(self, folder):
        """For while the head is down."""
        eventually((folder / "cue").exists)
        for number in range(3):
            print(f"unheard {number}")
        (folder / "said").touch()

    def __ray_shutdown__(self):
        print("last words")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_follower_misses_nothing_and_a_node_that_leaves_has_no_gap(tmp_path):
    followed = tmp_path / "followed"

    def lines():
        return [line.partition(") ")[2] for line in followed.read_text().splitlines()]

    with Machine(Path(os.environ["SHOAL_TMPDIR"])) as machine, followed.open("w") as output:
        address = machine.start_head(f"--state-dir={tmp_path / 'state'}")
        (head,) = machine.pids()
        machine.join(address, "--resources=far=1")
        (far,) = set(machine.pids()) - {head}
        with shoal.init(address, namespace="logs"):
            talker = Talker.options(name="talker", lifetime="detached").remote()
            shoal.get(talker.say.remote("hello"))
            command = [sys.executable, "-m", "shoal", "logs", "talker", "-f", "--address", address]
            follower = subprocess.Popen(command, stdout=output, env=machine.environment)
        try:
            eventually(lambda: lines() == ["awake", "hello"])
            with shoal.init(address, namespace="logs"):
                talker = shoal.get_actor("talker")
                shoal.kill(talker, no_restart=False)
                eventually(lambda: len(lines()) == 3)
                shoal.get(talker.say.remote("again"))
                call = talker.say_on_cue.remote(tmp_path)
                eventually(lambda: state.get_task(call).state == "RUNNING")
            control = control_service(head)
            os.kill(head, signal.SIGKILL)
            eventually(lambda: not is_running(control.pid))
            (tmp_path / "cue").touch()
            eventually((tmp_path / "said").exists)
            port = address.rpartition(":")[2]
            machine.shoal(
                "start", "--head", f"--port={port}", f"--state-dir={tmp_path / 'state'}", *SMALL
            )
            said = ["awake", "hello", "awake", "again", "unheard 0", "unheard 1", "unheard 2"]
            eventually(lambda: lines() == said)
            os.kill(far, signal.SIGINT)
            eventually(lambda: not is_running(far))
            eventually(lambda: lines() == [*said, "last words"])
        finally:
            follower.kill()
            follower.wait()
        # A gap would be a warning, and so an error.
        text = "".join(state.get_log(address, actor_id="talker"))
        assert text.splitlines() == [*said, "last words"]
    printed = machine.shoal("logs", "talker", "--tail=2", f"--state-dir={tmp_path / 'state'}")
    assert re.fullmatch(r"\(Talker pid=\d+\) unheard 2\n\(Talker pid=\d+\) last words\n", printed)


def test_the_state_folder_of_the_first_release_says_that_it_kept_none():
    folder = Path(__file__).parents[1] / "formats" / "state-format-1"
    result = CliRunner().invoke(command_line, ["logs", f"--state-dir={folder}"])
    assert result.exit_code == 0 and "Nothing has been printed" not in result.stderr
    assert "ran an older release, which did not keep its logs" in result.stderr
