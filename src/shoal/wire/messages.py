"""Everything that one process says to another.

A message travels as a msgpack array whose first element is its position in this file, so any
change here needs a new PROTOCOL_VERSION.
"""

import enum
import itertools
from typing import Any

from msgspec import Struct

from shoal.scheduling.labels import Selector
from shoal.scheduling.request import NodeView, Request
from shoal.scheduling.resources import Devices, Shape

PROTOCOL_VERSION = 1

_tags = itertools.count()


class Part(Struct, array_like=True, gc=False):
    """A piece of a message."""


class Message(Struct, array_like=True, gc=False, tag=lambda _: next(_tags)):
    pass


class Question(Message):
    """A message that gets one `Answer`. The asker fills in the number."""

    number: int


class Answer(Message):
    number: int
    body: Any = None


class Hello(Message):
    """The first message on a connection. If its messages are numbered, it is answered in kind."""

    sender: str
    receiver: str
    incarnation: int = 0  # The sender's, or 0 if it does not number its messages.
    expects: int = 0  # The receiver's, if the sender has heard it before.


class Rejected(Message):
    """In place of a `Hello`: the wanted process is not here, or holds the caller to be dead."""


class Numbered(Message):
    """Gives the number of the next message, and how many the sender has received."""

    first: int
    acknowledged: int
    wants_acknowledgement: bool


class Ping(Question):
    """Answered after all that the receiver had already sent to the asker."""


# Values


class Stored(Part):
    """Where a large value lies."""

    key: bytes
    size: int
    agent: str
    owner: str


class Failure(enum.IntEnum):
    NONE = 0
    USER = 1  # A pickled RayTaskError.
    SYSTEM = 2  # Any other pickled RayError.


class Parcel(Part):
    """A value that is more than a plain pickle. The sender lends the references within."""

    data: bytes | Stored
    references: list[tuple[bytes, str]] = []  # Object id and owner.
    failure: Failure = Failure.NONE
    source: tuple[bytes, str] | None = None  # For a stored argument: the object, and its owner.


WireValue = bytes | Parcel
WireInputs = list[tuple[int | str, WireValue]]
"""The values of the references among a call's arguments, by position or keyword."""


# Between the processes that hold references


class Borrow(Message):
    object_id: bytes


class Borrowed(Message):
    object_id: bytes


class Release(Message):
    object_id: bytes


class Fetch(Message):
    object_id: bytes
    lost: Stored | None = None  # Where the sender has looked for it in vain.


class Fetched(Message):
    object_id: bytes
    value: WireValue


class CancelMaker(Message):
    """Asks an owner to cancel the task that makes an object."""

    object_id: bytes
    force: bool
    recursive: bool


# From an owner to itself, when something is garbage


class StreamDropped(Message):
    task: int


class FunctionDropped(Message):
    function: int


class ErrorIgnored(Message):
    data: bytes


# Between a caller and a worker

STREAMING = -1
DYNAMIC = -2


class Terms(Struct, array_like=True, frozen=True):
    """How one call differs from a plain one."""

    num_returns: int = 1  # A count, STREAMING or DYNAMIC.
    name: str = ""
    retry_on: bytes | bool = False  # Every exception, none, or a pickled tuple of classes.
    backpressure: int = 0
    lane: str = ""


class Assignment(Part):
    """What a lease gives to the work that runs under it."""

    request: Request
    devices: Devices


class Begin(Message):
    assignment: Assignment


class Define(Message):
    function: int
    name: str
    code: WireValue
    max_calls: int


class Forget(Message):
    functions: list[int]


class Run(Message):
    ticket: int
    task: int
    function: int
    arguments: WireValue
    inputs: WireInputs | None = None
    terms: Terms | None = None


class Call(Message):
    task: int
    method: str
    arguments: WireValue
    inputs: WireInputs | None = None
    terms: Terms | None = None


class Done(Message):
    task: int
    values: list[WireValue]
    began: float
    took_s: float
    retriable: bool = False


class Stranded(Message):
    """In place of `Done`: the task did not run, because an argument is not where it was."""

    task: int
    lost: Stored
    drops_later: bool = False  # To keep their order, until the caller says `Proceed`.


class Proceed(Message):
    pass


class Yielded(Message):
    task: int
    index: int
    value: WireValue


class Consumed(Message):
    task: int
    count: int


class Cancel(Message):
    task: int
    recursive: bool


class Output(Message):
    """Whole lines that a worker printed, for its job's driver."""

    text: str
    is_stderr: bool
    label: str


# Between a lease holder and an agent


class Job(Struct, array_like=True, frozen=True, cache_hash=True):
    """What a worker needs to know of the program that it serves."""

    job_id: str
    driver: str
    namespace: str
    sys_path: tuple[str, ...]
    cwd: str
    log_to_driver: bool
    as_ray: bool  # Whether `import ray` means Shoal.
    detach_actors: bool = False
    log_format: tuple[str, str, tuple[str, ...]] | None = None  # Encoding, level, attributes.


class Want(Message):
    """Asks for leases. Agents split these and pass them on; the grants go to the holder."""

    holder: str
    queue: int
    job: Job
    request: Request
    count: int
    anchored: bool
    is_retriable: bool = False
    round: int = 0  # Counts withdrawals: one may travel a longer way than the next `Want`.


class Withdraw(Message):
    holder: str
    queue: int
    round: int = 0


class Granted(Message):
    queue: int
    lease: int
    worker: str
    ticket: int
    assignment: Assignment
    second_choice: bool


class Refused(Message):
    """Without an error, the holder should simply ask again."""

    queue: int
    error: bytes


class Park(Message):
    """Every task up to the ticket has finished, and the holder has no more for now."""

    lease: int
    ticket: int
    for_good: bool


class Resume(Message):
    lease: int


class Recall(Message):
    """Asks for the tasks that have not begun. If `kill_ticket` has, its worker is killed."""

    lease: int
    kill_ticket: int = 0


class Recalled(Message):
    """No task after `begun` will run. The lease goes on from `next_ticket`, or is over if 0."""

    lease: int
    begun: int
    next_ticket: int
    error: bytes = b""  # Set when the running task was ended for good.


class AskFate(Message):
    worker: str


class Fate(Message):
    worker: str
    reason: str
    intended: bool = False
    error: bytes = b""


# Between a process and the agent of its node


class Member(Part):
    """What changes seldom about a node."""

    node_id: str
    address: str
    labels: dict[str, str]
    resources: dict[str, int]
    takes_work: bool


class Attach(Message):
    """Asks to be told of the cluster's nodes."""

    wants_all: bool = False


class Members(Message):
    joined: list[Member]
    left: list[str]  # Addresses.
    is_partial: bool = False  # Other nodes' joining is left out until it is asked for.


class WorkerReady(Message):
    pass


class WorkerExiting(Message):
    reason: str
    error: bytes = b""


class Exhausted(Message):
    """The worker has reached `max_calls`. If it lingers for its objects, it holds nothing."""

    lingers: bool


class Blocked(Message):
    ticket: int


class Unblocked(Message):
    pass


class Watch(Message):
    """Asks for `Idle` once the worker has finished this ticket and has nothing to do."""

    ticket: int


class Idle(Message):
    ticket: int


class Retire(Message):
    pass


# The object store


class Create(Question):
    """Answered with a `Block`. The writer holds a pin, under the blob's key, until it seals."""

    key: bytes
    size: int
    owner: str


class Block(Part):
    offset: int  # In the arena, unless there is a path.
    path: str = ""
    fresh: bool = False  # Its pages have not been touched yet.


class Seal(Message):
    key: bytes


class Pin(Question):
    """Answered, once all are on this node, with a `Block` or a reason of loss for each."""

    pins: list[tuple[bytes, Stored]]


class Unpin(Message):
    pin: bytes


class Free(Message):
    key: bytes


class Shelter(Message):
    """A node that is leaving asks another to take a blob over."""

    stored: Stored


class Orphaned(Message):
    """Tells an owner of blobs that a worker wrote for it, and may have died without delivering."""

    worker: str
    keys: list[bytes]


class Relocated(Message):
    """Tells an owner that the sender has taken its blob over."""

    stored: Stored


# Actors


class ActorCard(Part):
    """What the control service knows of an actor from the moment that it is asked for."""

    actor_id: bytes
    class_name: str
    name: str
    namespace: str
    detached: bool
    max_restarts: int
    interface: bytes  # Only for a named actor: what `get_actor` needs.


class Blueprint(Part):
    """How to build an actor. Its creator, not its sender, keeps the references within alive."""

    code: WireValue
    arguments: WireValue
    inputs: WireInputs | None
    interface: bytes
    is_async: bool
    lanes: dict[str, int]  # Calls at a time, by concurrency group; "" is the default one.


class RegisterActor(Question):
    """Answered, if the number is not 0, with None or what makes a handle to the name's holder."""

    card: ActorCard


class PlaceActor(Message):
    actor_id: bytes
    job: Job
    request: Request
    blueprint: Blueprint
    agent: str
    anchored: bool


class Construct(Message):
    """From the control service, through the agent, to the worker."""

    lease: int
    card: ActorCard
    creator: str
    blueprint: Blueprint
    restarts: int
    assignment: Assignment | None = None  # The agent adds it.


class Constructed(Message):
    lease: int


class EndLease(Message):
    lease: int
    gracefully: bool


class FollowActor(Message):
    actor_id: bytes
    creator: str


class ActorState(enum.IntEnum):
    PENDING = 0
    ALIVE = 1
    RESTARTING = 2
    DEAD = 3


class ActorNews(Message):
    actor_id: bytes
    state: ActorState
    restarts: int
    worker: str = ""
    agent: str = ""
    error: bytes = b""


class KillActor(Question):
    actor_id: bytes
    reason: str
    may_restart: bool = False
    gracefully: bool = False
    error: bytes = b""
    creator: str = ""  # Given by others, whose message may outrun the registration.


class FindActor(Question):
    name: str
    namespace: str


class ListActors(Question):
    pass


# The cluster


class NodeCard(Part):
    ip: str
    hostname: str
    name: str
    is_head: bool


class RegisterNode(Message):
    """Sent on joining, and to a restarted control service with all that the node holds for it."""

    view: NodeView
    card: NodeCard
    is_returning: bool = False
    actor_leases: list[int] = []
    bundles: dict[str, list[int]] = {}  # Prepared or committed, by group.


class Welcome(Message):
    views: list[NodeView]  # Of every other live node.
    node_timeout_s: float
    is_durable: bool  # Whether the head can come back after it has ended.


BEATS_PER_TIMEOUT = 10

SMALL_CLUSTER = 64
"""Up to this size everyone is told everything. Beyond it, only those who need to know."""


class Heartbeat(Message):
    follows_load: bool = False  # Whether the agent has lately had to choose among nodes.


class Suspect(Message):
    """A process tells its agent, or an agent the control service, that it cannot reach a node."""

    site: str
    is_confirmed: bool = False  # Its agent does not answer either.


class Drain(Question):
    """Answered with None, or with why the node cannot be drained."""

    node_id: str
    deadline_s: float


class Leaving(Message):
    reason: str


class JobRecord(Part):
    job_id: str
    driver: str
    namespace: str
    is_running: bool = True


class RegisterJob(Message):
    job: JobRecord


class ListJobs(Question):
    pass


class Report(Message):
    """A node's fresh state: for the control service, or for a node that spilled to it."""

    view: NodeView


class Views(Message):
    changed: list[NodeView]
    dead: list[str]  # Node ids, or just their sites.


class NodeRecord(Part):
    view: NodeView
    card: NodeCard
    death: str = ""  # Why, if it is dead.


class Identify(Question):
    """Answered with the cluster's id."""


class ListNodes(Question):
    pass


class Relabel(Question):
    """Answered with None, or with what is wrong. A value of None removes the label."""

    node_id: str
    labels: dict[str, str | None]


class History(Message):
    """Finished tasks, encoded by their owner, and how many it had to leave out."""

    entries: bytes
    count: int
    dropped: int


class ListHistory(Question):
    pass


class PutPackage(Question):
    """Without data, only asks whether the package is there and keeps it for the asker."""

    digest: str
    data: bytes | None


class GetPackage(Question):
    digest: str


# Placement groups


class Layout(Part):
    """One way to place a group."""

    shapes: list[Shape]
    selectors: list[Selector]


class GroupSpec(Part):
    group: str
    name: str
    namespace: str
    detached: bool
    strategy: str
    domain_label: str  # If set, all bundles go to nodes that agree on this label.
    layouts: list[Layout]  # The first choice, then the fallbacks.
    creator: str  # Unless it is detached, the group ends with this process.


class GroupRecord(Part):
    spec: GroupSpec
    state: str
    layout: int
    homes: list[str]  # A node id, or nothing, for each bundle.


class CreateGroup(Question):
    """Answered with whether the name was free."""

    spec: GroupSpec


class AwaitGroup(Question):
    """Answered with True once the group is placed, or False once it is removed."""

    group: str


class RemoveGroup(Question):
    group: str


class ListGroups(Question):
    group: str = ""
    name: tuple[str, str] | None = None  # Namespace and name.


class FollowGroup(Message):
    """An agent has work for a group, and asks to be told if the group is removed."""

    group: str


class GroupRemoved(Message):
    group: str


class Prepare(Message):
    group: str
    attempt: int
    bundles: list[tuple[int, Shape, Devices, Selector]]


class Prepared(Message):
    group: str
    attempt: int
    succeeded: bool
    view: NodeView


class Commit(Message):
    group: str


class Abort(Message):
    group: str


class Evict(Message):
    """Frees a group's bundles although the group lives on. Its work there is killed."""

    group: str


MESSAGE_TYPES: tuple[type[Message], ...] = tuple(
    kind for kind in (*Message.__subclasses__(), *Question.__subclasses__()) if kind is not Question
)
