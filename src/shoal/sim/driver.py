"""A simulated driver: a random program that knows what every answer must be."""

from typing import NamedTuple

from shoal.exceptions import RayError
from shoal.owner.actors import Draft, Link
from shoal.owner.records import Farewell, Record
from shoal.owner.tasks import Task
from shoal.scheduling.request import Entitlement, Membership, Request
from shoal.scheduling.resources import CPU, GPU, UNIT, Shape
from shoal.sim.cluster import Cluster
from shoal.sim.nodes import Node
from shoal.sim.programs import Code, Program
from shoal.sim.work import Chore, answer_of, open_box, submit
from shoal.wire.addresses import CONTROL
from shoal.wire.messages import (
    ActorCard,
    AwaitGroup,
    Blueprint,
    CreateGroup,
    GroupSpec,
    Job,
    KillActor,
    Layout,
    RegisterActor,
    RemoveGroup,
)

_ONE_CPU: Shape = ((CPU, UNIT),)
_HALF_A_SEAT: Shape = (("seat", UNIT // 2),)
_SHAPES: tuple[Shape, ...] = (
    *(_ONE_CPU, _ONE_CPU, _ONE_CPU, ((CPU, UNIT // 2),), ((CPU, 2 * UNIT),), ()),
    *(((CPU, UNIT), ("slot", UNIT)), ((GPU, UNIT),), ((GPU, 6 * UNIT // 10),)),
)


class Expected(NamedTuple):
    record: Record
    answer: int
    survives: bool  # Whether it must come out right even if processes and nodes die.
    is_doomed: bool = False  # Whether this program itself may have made it fail.


class Actor(NamedTuple):
    link: Link
    life: Record
    restarts: bool


def make_job(node: Node, weight: float = 1.0, quota: Shape = ()) -> tuple[str, Job]:
    job_id = node.world.name(4)
    name = node.world.name(12) + job_id
    entitlement = Entitlement(job_id, weight, quota)
    address = node.address_for(name)
    return name, Job(job_id, address, job_id, (), "/", False, False, entitlement=entitlement)


def _holds_only_cpu(chore: Chore | None) -> bool:
    return chore is None or (all(n == CPU for n, _ in chore.shape) and _holds_only_cpu(chore.child))


class Driver(Program):
    def __init__(
        self, cluster: Cluster, node: Node, weight: float = 1.0, quota: Shape = ()
    ) -> None:
        self._cluster = cluster
        name, job = make_job(node, weight, quota)
        super().__init__(node, name, job)
        node.tenants[name] = self
        self.expected: list[Expected] = []
        self.actors: list[Actor] = []
        self.groups: list[str] = []
        self.shapes = _SHAPES
        self.priorities: tuple[int, ...] = (0,)
        self.graces_s: tuple[float | None, ...] = (None,)
        self.is_done = False
        self.errors_are_excused = False  # Set once anything has been killed or written off.
        self._random = node.world.random
        self._may_have_killed = False  # A worker, by a forced cancel or with its group.
        self._streams: list[tuple[Task, Expected]] = []

    @property
    def in_hand(self) -> list[Record]:
        return [expected.record for expected in self.expected]

    def create_actor(self, shape: Shape, max_restarts: int, name: str = "") -> Actor:
        actor_id = self._random.randbytes(16)
        card = ActorCard(actor_id, "Actor", name, self.job.namespace, False, max_restarts, b"")
        blueprint = Blueprint(b"", b"", None, b"", False, {"": 1})
        priority = self._random.choice(self.priorities)
        request = Request(shape, for_actor=True, priority=priority)
        life = Record(self.references.origin, self.references.next_number(), 0, b"")
        life.farewell = Farewell(
            self.owner.farewells, CONTROL, KillActor(0, actor_id, "dropped", gracefully=True)
        )
        self.outbox[CONTROL].append(RegisterActor(0, card))
        draft = Draft(request, blueprint, b".", b".", None, max_restarts != 0)
        self.owner.links.create(actor_id, draft, True, False)
        return Actor(self.owner.links.by_actor[actor_id], life, max_restarts < 0)

    def create_group(self, shapes: list[Shape], strategy: str) -> Code:
        name, layouts = self.world.name(8), [Layout(shapes, [()] * len(shapes))]
        spec = GroupSpec(name, "", "", False, strategy, "", layouts, self.address)
        spec.priority, spec.entitlement = self._random.choice(self.priorities), self.job.entitlement
        yield from self.ask(CONTROL, CreateGroup(0, spec))
        return name

    def run(self, length: int) -> Code:
        yield lambda: self.owner.members.nodes
        deeds = (
            *[self._task] * 8,
            *[self._call] * 4,
            *(self._burst, self._put, self._drop, self._drop, self._verify_one, self._cancel),
            *(self._hand_on, self._feed_back, self._overrun),
            *(self._new_actor, self._end_actor, self._new_group, self._remove_group),
        )
        for _ in range(length):
            yield from self._random.choice(deeds)()
            yield self._random.choice((0.0, 0.0, 0.001, 0.03, 0.3))
        yield from self._read_streams()
        for group in self.groups:
            is_placed = yield from self.ask(CONTROL, AwaitGroup(0, group))
            assert is_placed or not self._is_member(), "a group has vanished"
        while self.expected:
            yield from self._verify(self.expected[-1])
            self.expected.pop()
        while self.groups:
            yield from self._remove_group()
        self.actors.clear()
        self.is_done = True

    def _is_member(self) -> bool:
        """A program on a node that has been declared dead can expect nothing but errors."""
        return self._cluster.control.control.nodes.is_alive(self.address)

    def _chore(self, depth: int = 0, is_call: bool = False) -> Chore:
        choice, chance = self._random.choice, self._random.random
        child = self._chore(depth + 1) if depth < 2 and chance() < 0.2 else None
        boxes = chance() < 0.15
        return Chore(
            self._random.getrandbits(48),
            _ONE_CPU if child else choice(self.shapes),  # A parent keeps all but its CPU.
            choice((0.0, 0.0, 0.001, 0.02, 0.4)),
            choice((0, 0, 200_000, 600_000)),
            -1 if depth else choice((-1, -1, -1, 1, 0)),
            choice((0, 0, 0, 0, 0, 0, 4)) * (not boxes and not depth and not is_call),
            boxes and not depth,
            chance() < 0.2,
            choice((0, 0, 0, 0, 1, 2)),
            child,
            choice(self.priorities),
            None if is_call else choice(self.graces_s),
        )

    def _some(self) -> list[Expected]:
        count = min(len(self.expected), self._random.choice((0, 0, 1, 1, 2)))
        return self._random.sample(self.expected, count)

    def _submit(self, chore: Chore, actor: Actor | None, group: str | None) -> Code:
        # What waits on a reference inside it must not hold what making that object takes.
        holds_only_cpu = actor is not None or all(name == CPU for name, _ in chore.shape)
        inputs = [item for item in self._some() if holds_only_cpu or item.survives]
        may_wait = _holds_only_cpu(chore) and group is None and actor is None
        mentioned = self._some() if may_wait else []
        if actor is not None:
            mentioned = [item for item in self._some() if item.survives and item.record.value]
        membership = Membership(group, -1, False) if group else None
        given, named = ([item.record for item in items] for items in (inputs, mentioned))
        task = yield from submit(self, chore, given, named, actor and actor.link, membership)
        task.keeps = actor and actor.life
        answer = answer_of(
            chore, *([item.answer for item in items] for items in (inputs, mentioned))
        )
        sources = (*inputs, *mentioned)
        survives = chore.retries < 0 and not chore.boxes and actor is None and not group
        survives = survives and all(item.survives for item in sources)
        is_doomed = bool(actor or group) or any(item.is_doomed for item in sources)
        expected = Expected(task.returns[0], answer, survives, is_doomed)
        if task.stream is None:
            self.expected.append(expected)
        else:
            self._streams.append((task, expected))

    def _task(self) -> Code:
        chore = self._chore()
        if self.groups and self._random.random() < 0.4:
            chore = chore._replace(shape=_HALF_A_SEAT, items=0, child=None)
            yield from self._submit(chore, None, self._random.choice(self.groups))
        else:
            chore = chore._replace(shape=_ONE_CPU) if chore.items else chore
            yield from self._submit(chore, None, None)

    def _burst(self) -> Code:
        retries = self._random.choice((-1, 0))
        for seconds in self._random.choices((0.0, 0.05), (8, 1), k=12):
            chore = Chore(self._random.getrandbits(48), _ONE_CPU, seconds, retries=retries)
            task = yield from submit(self, chore, [], [])
            self.expected.append(Expected(task.returns[0], answer_of(chore, [], []), retries < 0))

    def _hand_on(self) -> Code:
        """A reference that goes through one worker to another, while its owner lets go."""
        names = [self._random.getrandbits(48) for _ in range(2)]
        chore = Chore(names[0], _ONE_CPU, child=Chore(names[1], _ONE_CPU, keeps=True))
        task = yield from submit(self, chore, [], [(yield from self.put(0, 0))])
        self.expected.append(Expected(task.returns[0], answer_of(chore, [], [0]), False))

    def _call(self) -> Code:
        if self.actors:
            actor = self._random.choice(self.actors)
            link = self.owner.links.link_to(actor.link.actor_id, self.address, True)
            yield from self._submit(self._chore(is_call=True), actor._replace(link=link), None)
        else:
            yield from self._new_actor()

    def _feed_back(self) -> Code:
        """An actor is given its own large result, which only it could make again."""
        if self.actors:
            link = self.owner.links.link_to(self.actors[0].link.actor_id, self.address, True)
            inputs: list[Expected] = []
            for pause_s in 0.3, 0.0:
                chore = Chore(self._random.getrandbits(48), size=200_000)
                task = yield from submit(self, chore, [i.record for i in inputs], [], link)
                task.keeps = self.actors[0].life
                answer = answer_of(chore, [item.answer for item in inputs], [])
                inputs = [Expected(task.returns[0], answer, False, True)]
                yield pause_s
            self.expected += inputs

    def _put(self) -> Code:
        answer = self._random.getrandbits(32)
        record = yield from self.put(answer, self._random.choice((0, 300_000)))
        self.expected.append(Expected(record, answer, False))

    def _drop(self) -> Code:
        for item in self._some():
            self.expected.remove(item)
        yield 0.0

    def _verify_one(self) -> Code:
        yield from self._read_streams()
        for item in self._some():
            yield from self._verify(item)

    def _cancel(self) -> Code:
        chore = self._chore()._replace(items=0, boxes=False, shape=_ONE_CPU)
        task = yield from submit(self, chore, [], [])
        self.expected.append(Expected(task.returns[0], answer_of(chore, [], []), False, True))
        yield self._random.choice((0.0, 0.002, 0.02))
        force = self._random.random() < 0.3
        self._may_have_killed |= force
        self.owner.tasks.cancel(task.returns[0], force, True)

    def _overrun(self) -> Code:
        """The answer that is expected is one that the task cannot give."""
        chore = Chore(self._random.getrandbits(48), _ONE_CPU, 1000.0, timeout_s=0.05)
        task = yield from submit(self, chore, [], [])
        self._may_have_killed = True
        self.expected.append(Expected(task.returns[0], -1, False, True))

    def _new_actor(self) -> Code:
        if len(self.actors) < 3:
            name = self.world.name(2) * self._random.randrange(2)
            shape = self._random.choice(((), (("desk", UNIT),)))
            self.actors.append(self.create_actor(shape, self._random.choice((0, 1, -1, -1)), name))
        yield 0.0

    def _end_actor(self) -> Code:
        if self.actors:
            actor = self.actors.pop(self._random.randrange(len(self.actors)))
            if self._random.random() < 0.5:
                yield from self.ask(CONTROL, KillActor(0, actor.link.actor_id, "killed"))

    def _new_group(self) -> Code:
        if not self.groups:
            strategy = self._random.choice(("PACK", "SPREAD", "STRICT_SPREAD"))
            self.groups.append((yield from self.create_group([(("seat", UNIT),)] * 2, strategy)))

    def _remove_group(self) -> Code:
        if self.groups:
            pending = self.owner.tasks.pending.values()
            self._may_have_killed |= any(task.plan.request.membership for task in pending)
            yield from self.ask(CONTROL, RemoveGroup(0, self.groups.pop()))

    def _read_streams(self) -> Code:
        while self._streams:
            task, whole = self._streams.pop()
            stream = task.stream
            assert stream is not None
            while stream.items or not stream.ended:
                yield stream.has_news
                while stream.items:
                    stream.taken += 1
                    answer = whole.answer + stream.taken - 1
                    self.expected.append(
                        whole._replace(record=stream.items.popleft(), answer=answer)
                    )
                    self.owner.tasks.report_taken(task.number)
            self.expected.append(whole)

    def _verify(self, expected: Expected) -> Code:
        name = f"object {expected.record.number}.{expected.record.index}"
        try:
            answer = yield from open_box(self, expected.record)
        except RayError as error:
            has_deaths = self.errors_are_excused or self._may_have_killed
            is_excused = expected.is_doomed or (has_deaths and not expected.survives)
            is_excused = is_excused or not self._is_member()
            assert is_excused, f"{name} should have survived, but: {error!r}"
            error.__traceback__ = None
        else:
            assert answer == expected.answer, f"{name} has a wrong value"
