"""What really happened in a run: what programs did, where work ran, and what faults hit.

The simulated processes write it and the checks read it. The state machines under test have no part
in it, so it stays true when they are wrong. It refers to each `ObjectRecord` weakly, since it would
otherwise keep objects alive.
"""

import weakref
from dataclasses import dataclass, field

from shoal._core.ids import ActorId
from shoal._core.owner.records import ObjectRecord
from shoal._core.protocol.messages import SubmissionOutcome
from shoal._core.scheduling.resources import Shape
from shoal.sim.task_script import TaskScript

ObjectKey = tuple[str, int]
"""An owner's address, and its number for a task or a put. A generator's items share one."""


def key_of(record: ObjectRecord) -> ObjectKey:
    return record.origin.address, record.number


@dataclass(eq=False)
class GroupHistory:
    """What a program asked of a placement group, and where its bundles have been."""

    name: str
    strategy: str
    zones: tuple[str, ...]  # By bundle.
    is_detached: bool
    is_removed: bool = False
    node_keys: set[str] = field(default_factory=set)  # That have held one of its bundles.


@dataclass(eq=False)
class ActorHistory:
    """What a program asked of an actor, and the workers that it has lived in."""

    actor_id: ActorId
    creator: str
    name: str
    max_restarts: int
    handle: weakref.ref[ObjectRecord] | None  # None for a detached actor.
    zone: str = ""
    group: GroupHistory | None = None
    is_preemptible: bool = False
    is_killed: bool = False
    restarts_ordered: int = 0  # Kills that allowed a restart.
    constructed_on: list[str] = field(default_factory=list)  # Its workers, oldest first.
    # For each caller, the index in `constructed_on` of the worker that it last sent a call to.
    newest_called: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class Attempt:
    """One time that a task or call was sent to a worker."""

    worker: str
    task: int  # A reconstruction has a number of its own.
    ticket: int
    began_at: float | None = None
    has_ended: bool = False
    is_answered: bool = False  # It gave a value or an error, and was not handed back.


@dataclass(eq=False)
class WorkHistory:
    """A task, an actor call or a put, with every attempt at it, reconstructions included."""

    owner: str
    number: int
    script: TaskScript
    result: weakref.ref[ObjectRecord]
    is_put: bool = False
    inputs: list["WorkHistory"] = field(default_factory=list)
    nested_refs: list["WorkHistory"] = field(default_factory=list)
    users: list["WorkHistory"] = field(default_factory=list)  # Work that was given its result.
    parent: "WorkHistory | None" = None
    children: list["WorkHistory"] = field(default_factory=list)
    actor: ActorHistory | None = None
    newest_called: int = 0  # The caller's entry in `actor.newest_called` at submission.
    group: GroupHistory | None = None
    attempts: list[Attempt] = field(default_factory=list)
    runs: int = 0  # How often its code has begun.
    stored_on: set[str] = field(default_factory=set)  # Nodes where it has put a result.
    is_cancelled: bool = False
    has_raised: bool = False  # Its own error, or that of something it waited for.
    freed: set[int] = field(default_factory=set)  # The indexes of results given to `free`.
    items_taken: int = 0  # By the generator's reader. One that drops it has taken all.

    def add_attempt(self, worker: str, task: int, ticket: int) -> None:
        self.attempts.append(Attempt(worker, task, ticket))
        if self.actor is not None and worker in self.actor.constructed_on:
            self.actor.newest_called[self.owner] = self.actor.constructed_on.index(worker)

    def open_attempt(self, worker: str, task: int, ticket: int) -> Attempt | None:
        """The attempt with these details that has not ended, if there is one."""
        for attempt in self.attempts:
            is_same = (attempt.worker, attempt.task, attempt.ticket) == (worker, task, ticket)
            if is_same and not attempt.has_ended:
                return attempt
        return None

    def with_descendants(self) -> list["WorkHistory"]:
        return [self, *(work for child in self.children for work in child.with_descendants())]


@dataclass
class CommandHistory:
    """One start of a submitted job's command, on one node."""

    job: str  # For a run of an array, the array's id.
    worker: str
    attempt: int
    rank: int | None
    began_at: float
    is_paused: bool = False
    outcome: SubmissionOutcome | None = None


class History:
    """The whole history of one run."""

    def __init__(self) -> None:
        self.work: dict[ObjectKey, WorkHistory] = {}
        self.by_arguments: dict[tuple[str, bytes], WorkHistory] = {}  # By owner and pickle.
        self.actors: dict[bytes, ActorHistory] = {}
        self.groups: dict[str, GroupHistory] = {}
        self.last_begun: dict[str, WorkHistory] = {}  # By worker.
        self.crashed: set[str] = set()  # Processes that a fault, or their own code, has ended.
        self.killed: set[str] = set()  # Processes that their agent has killed.
        self.faulted_nodes: set[str] = set()  # Nodes hit by a fault that a node may die of.
        self.copied_to: dict[str, set[str]] = {}  # Nodes that have pulled a blob from each node.
        self.account_quotas: dict[str, Shape] = {}  # Those that hold from now on, by account.
        self.supervisors: list[str] = []  # Every worker that was started for a job's command.
        self.commands: dict[str, list[CommandHistory]] = {}  # By the id of the job or the run.

    def has_detached_work(self) -> bool:
        actors = any(a.handle is None and not a.is_killed for a in self.actors.values())
        return actors or any(g.is_detached and not g.is_removed for g in self.groups.values())

    def add(self, work: WorkHistory) -> None:
        self.work[work.owner, work.number] = work
        for source in (*work.inputs, *work.nested_refs):
            source.users.append(work)
        if work.parent is not None:
            work.parent.children.append(work)
