"""What a supervisor (`_core/worker/supervisor.py`) needs of a real worker's process."""

import signal
import socket
from collections.abc import Callable

from shoal._core.protocol.messages import (
    Assignment,
    RunAssignment,
    SubmissionOutcome,
    SubmissionSpec,
)
from shoal._runtime.client.shell import OwnerShell
from shoal._runtime.linux.this_process import adopt_orphans, set_title
from shoal._runtime.worker.command import Command
from shoal._runtime.worker.role import Role


class ProcessCommandHost:
    """Runs commands as children of this process. If it is killed, the fork server ends them."""

    def __init__(self, shell: OwnerShell, role: Role) -> None:
        self._shell = shell
        self._role = role
        set_title("supervisor")
        adopt_orphans()
        # The command shares this process's group, which a script may signal as a whole.
        for number in signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda *_: None)

    def assign(self, assignment: Assignment) -> None:
        self._role.assign(assignment)

    def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])

    def start(
        self,
        spec: SubmissionSpec,
        run: RunAssignment,
        printed: Callable[[bytes], None],
        ended: Callable[[SubmissionOutcome], None],
    ) -> Command:
        return Command(self._shell.loop, self._shell.site, spec, run, printed, ended)
