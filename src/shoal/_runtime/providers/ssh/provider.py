"""The autoscaler's provider for the user's own machines. It runs on the head.

Each machine is a node type with one node at most, so each has its own labels, failures and pauses.
All that needs ssh happens in a thread of that machine, so a slow machine holds up no other.
"""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
from msgspec.structs import replace

from shoal._core.autoscaler.instances import Instance, Phase
from shoal._core.scheduling.node_type import NodeType, NotReady
from shoal._runtime.net.node_folder import Site
from shoal._runtime.net.tokens import read_token
from shoal._runtime.providers.base import Provider
from shoal._runtime.providers.ssh.machines_file import Machine
from shoal._runtime.providers.ssh.records import TOKEN_FILE, Description, Order, Progress
from shoal._runtime.providers.ssh.remote import RemoteMachine, Setup, write_file

INSTANCES_FILE = "instances.json"
PROGRESS_FILE = "progress.json"

_LOGGING_IN = "Current step: logging in."
_FIRST_PAUSE_S = 2.0
_LONGEST_PAUSE_S = 60.0

Connect = Callable[[str, Callable[[str], object]], RemoteMachine]
"""Takes a host, and the function to call as each step begins there."""


def read_instances(folder: str) -> dict[str, Instance]:
    """By host: the latest launch, for each machine on which a node may be running."""
    try:
        with open(os.path.join(folder, INSTANCES_FILE), "rb") as file:
            return msgspec.json.decode(file.read(), type=dict[str, Instance])
    except FileNotFoundError:
        return {}


class SshProvider(Provider):
    """A listing contacts no machine: once a node has joined, the cluster notices its death."""

    def __init__(
        self,
        machines: list[Machine],
        connect: Connect,
        setup: Callable[[], Setup],
        head: Site,
        folder: str,
        up_id: str,
    ) -> None:
        self._machines = {machine.node_type.name: machine for machine in machines}
        self._connect = connect
        self._setup = setup
        self._head = head
        self._folder = folder
        self._progress = Progress(up_id, [])
        self._lock = threading.RLock()
        self._has_changed = threading.Event()
        self._threads: dict[str, ThreadPoolExecutor] = defaultdict(partial(ThreadPoolExecutor, 1))
        self._types = {
            name: replace(machine.node_type, not_ready=NotReady(_LOGGING_IN, False))
            for name, machine in self._machines.items()
        }
        # An earlier autoscaler's launches and terminations have ended with it.
        self._instances = {
            host: each if each.phase is Phase.RUNNING else each._replace(phase=Phase.ENDED)
            for host, each in read_instances(folder).items()
        }
        for machine in machines:
            threading.Thread(target=self._set_up, args=[machine], daemon=True).start()

    def node_types(self) -> list[NodeType]:
        with self._lock:
            return list(self._types.values())

    def instances(self) -> list[Instance]:
        with self._lock:
            return list(self._instances.values())

    def launch(self, name: str, node_type: NodeType) -> None:
        machine = self._machines[node_type.name]
        with self._lock:
            self._instances[machine.host] = Instance(
                name, node_type.name, Phase.PENDING, _LOGGING_IN
            )
            self._save(INSTANCES_FILE, self._instances)
        self._threads[machine.host].submit(self._start, machine, name)

    def terminate(self, name: str) -> None:
        with self._lock:
            for host in [host for host, each in self._instances.items() if each.name == name]:
                self._change(host, name, self._instances[host].phase, Phase.ENDING)
                self._threads[host].submit(self._stop, host, name)

    def watch(self, changed: Callable[[], None]) -> None:
        while self._has_changed.wait():
            self._has_changed.clear()
            changed()

    def _set_up(self, machine: Machine) -> None:
        """Tries until the machine has been set up, and has said what its node would have."""
        name, pause_s = machine.node_type.name, _FIRST_PAUSE_S

        def on_step(step: str) -> None:
            if pause_s == _FIRST_PAUSE_S:  # Later, the last failure says more.
                self._set_type(name, not_ready=NotReady(f"Current step: {step}.", False))

        while True:
            order = Order(machine.node_type, head=self._head.control)
            try:
                remote = self._connect(machine.host, on_step)
                found = remote.describe(self._setup(), order, machine.host in self._instances)
                return self._note_description(machine, found)
            except (OSError, ValueError) as error:
                self._set_type(name, not_ready=NotReady(str(error), True))
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _start(self, machine: Machine, name: str) -> None:
        change = partial(self._change, machine.host, name, Phase.PENDING)
        if not change(Phase.PENDING, _LOGGING_IN):  # It was withdrawn while it waited its turn.
            return
        order = Order(machine.node_type, name=name, head=self._head.control)
        try:
            before = [
                "stop_node",
                write_file(TOKEN_FILE, read_token(self._head.token_file).decode()),
            ]
            remote = self._connect(
                machine.host, lambda step: change(Phase.PENDING, f"Current step: {step}.")
            )
            started, _ = remote.start(self._setup(), order, before)
            self._note_description(machine, started)
            change(Phase.RUNNING)
        except (OSError, ValueError) as error:
            change(Phase.ENDED, str(error))

    def _stop(self, host: str, name: str) -> None:
        try:
            self._connect(host, lambda step: None).stop()
        except OSError as error:  # It stays listed, so the autoscaler will ask again.
            self._change(host, name, Phase.ENDING, Phase.ENDED, str(error))
            return
        with self._lock:
            if host in self._instances and self._instances[host].name == name:
                del self._instances[host]
                self._save(INSTANCES_FILE, self._instances)
        self._has_changed.set()

    def _change(self, host: str, name: str, old: Phase, new: Phase, detail: str = "") -> bool:
        """Returns False, and does nothing, if the instance has been terminated or replaced."""
        with self._lock:
            instance = self._instances.get(host)
            if instance is None or (instance.name, instance.phase) != (name, old):
                return False
            self._instances[host] = instance._replace(phase=new, detail=detail)
            if new is not old:
                with contextlib.suppress(OSError):  # The next autoscaler would relaunch it.
                    self._save(INSTANCES_FILE, self._instances)
        self._has_changed.set()
        return True

    def _note_description(self, machine: Machine, found: Description) -> None:
        """The file comes first, because a running node may be from an earlier version of it."""
        stated = machine.node_type
        with self._lock:
            self._progress.warnings = list(dict.fromkeys(self._progress.warnings + found.warnings))
            self._set_type(
                stated.name,
                resources=found.resources | stated.resources,
                labels=found.labels | stated.labels,
                gpu_sizes=stated.gpu_sizes or found.gpu_sizes,
                not_ready=None,
            )

    def _set_type(self, name: str, **changes: object) -> None:
        with self._lock:
            self._types[name] = replace(self._types[name], **changes)
            with contextlib.suppress(OSError):  # Only `shoal up` reads it.
                self._save(PROGRESS_FILE, self._progress)
        self._has_changed.set()

    def _save(self, name: str, content: object) -> None:
        path = os.path.join(self._folder, name)
        with open(path + ".new", "wb") as file:
            file.write(msgspec.json.encode(content))
        os.replace(path + ".new", path)
