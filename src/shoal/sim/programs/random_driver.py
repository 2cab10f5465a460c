"""A random program: tasks, actors, groups and puts, in an order that the seed chooses."""

import random
from collections.abc import Callable
from functools import partial

from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import AwaitGroup
from shoal._core.scheduling.request import Membership
from shoal._core.scheduling.resources import CPU, GPU, GPU_MEMORY, UNIT, Shape, make_shape
from shoal.sim.cluster import Cluster
from shoal.sim.faults import Faults
from shoal.sim.processes.node import Node
from shoal.sim.processes.owner import UserCode
from shoal.sim.processes.submission import submit
from shoal.sim.programs import features, library_features
from shoal.sim.programs.driver import Actor, Driver, ExpectedResult
from shoal.sim.programs.streams import StreamReader
from shoal.sim.resources import ACTOR_SLOT, GROUP_SLOT, HALF_A_GROUP_SLOT, ONE_CPU, TASK_SLOT
from shoal.sim.task_script import ZONES, TaskScript, answer_of

# In the lists of choices in this module, an item is repeated to make it more likely.
_SHAPES: tuple[Shape, ...] = (
    ONE_CPU,
    ONE_CPU,
    ONE_CPU,
    ((CPU, UNIT // 2),),
    ((CPU, 2 * UNIT),),
    (),
    ((CPU, UNIT), (TASK_SLOT, UNIT)),
    ((GPU, UNIT),),
    ((GPU, 6 * UNIT // 10),),
)
_SHAPES_IN_BYTES = (*_SHAPES[:-1], make_shape({GPU_MEMORY: 14 * 2**30 * UNIT}))
_ANY_ZONE = ""
_ZONE_CHOICES = [*ZONES, "!a", "nowhere,b"] + [_ANY_ZONE] * 12
_AMPLE_TIMEOUT_S = 60.0


def _holds_only_cpu(script: TaskScript | None) -> bool:
    """Whether a task and its descendants ask for nothing but CPUs, which they lend as they wait."""
    if script is None:
        return True
    return all(name == CPU for name, _ in script.shape) and _holds_only_cpu(script.child)


class RandomDriver(Driver):
    """Takes random actions, then checks every result that it still holds, and cleans up."""

    def __init__(
        self, cluster: Cluster, node: Node, weight: float, quota: Shape, faults: Faults
    ) -> None:
        super().__init__(cluster, node, weight, quota)
        self.shapes = random.Random(self.address).choice((_SHAPES, _SHAPES_IN_BYTES))
        self.priorities: tuple[int, ...] = (0,)
        self.graces_s: tuple[float | None, ...] = (None,)
        self.leaves_actors = False  # Whether its detached actors are to outlive it.
        self.leaves_group = False  # Whether its group is detached, and is to outlive it.
        self.uses_library_features = False
        self._faults = faults
        # A stream of its own, since how often it is drawn from depends on the state machines.
        self._gil_random = random.Random(self.address)
        self._groups: list[str] = []
        self._streams: list[StreamReader] = []

    def run(self, length: int) -> UserCode:
        yield lambda: self.owner.members.nodes
        weights: dict[Callable[[], UserCode], int] = {
            self._task: 9,
            self._call: 5,
            self._burst: 1,
            self._put: 1,
            self._overfill_store: 1,
            self._drop: 2,
            self._verify_one: 1,
            self._cancel: 1,
            self._pass_ref_through_workers: 1,
            self._pass_actor_its_own_result: 1,
            self._new_actor: 1,
            self._end_actor: 1,
            self._new_group: 2,
            self._remove_group: 1,
            self._exercise_feature: 5,
        }
        if self.uses_library_features:
            weights |= {partial(each, self, self._faults): 4 for each in library_features.ALL}
        actions = [action for action, weight in weights.items() for _ in range(weight)]
        for _ in range(length):
            yield from self.random.choice(actions)()
            yield from self._maybe_hold_gil()
            yield self.random.choice((0.0, 0.0, 0.001, 0.03, 0.3))
        yield from self._read_streams()
        for group in self._groups:
            is_placed = yield from self.ask(CONTROL, AwaitGroup(group))
            assert is_placed or not self.is_member, "a group has vanished"
        while self.expected:
            yield from self.verify(self.expected[-1])
            self.expected.pop()
        while self._groups and not self.leaves_group:
            yield from self._remove_group()
        while self.actors:
            yield from self._drop_actor(self.actors.pop())
        self.is_done = True

    def _maybe_hold_gil(self) -> UserCode:
        """Sometimes freezes for so long that the agent starts the deposited tasks by itself."""
        has_deposits = any(task.deposit for task in self.owner.tasks.pending.values())
        if has_deposits and self._gil_random.random() < 0.06:
            duration_s = self._gil_random.uniform(0.25, 1.0)
            self.is_frozen = True
            self.world.after(duration_s, self.thaw)
            yield duration_s

    def _random_script(self, depth: int = 0, is_call: bool = False) -> TaskScript:
        choice, chance = self.random.choice, self.random.random
        child = self._random_script(depth + 1) if depth < 2 and chance() < 0.2 else None
        returns_ref = not depth and chance() < 0.15
        is_generator = not (returns_ref or depth or is_call) and chance() < 0.15
        # Work that waits would keep any resource but CPUs, and could block what it waits for.
        shape = ONE_CPU if child or is_generator else choice(self.shapes)
        # A group may have reserved all of its resource in the zone.
        may_choose_zone = not is_call and GROUP_SLOT not in dict(shape)
        may_have_timeout = not (is_call or is_generator)
        return TaskScript(
            self.random.getrandbits(48),
            shape=shape,
            seconds=choice((0.0, 0.0, 0.001, 0.02, 0.4)),
            size=choice((0, 0, 200_000, 600_000)),
            retries=-1 if depth else choice((-1, -1, -1, 2, 1, 0)),
            items=4 if is_generator else 0,
            returns_ref=returns_ref,
            retains_refs=chance() < 0.2,
            max_calls=choice((0, 0, 0, 0, 1, 2)),
            child=child,
            priority=choice(self.priorities),
            grace_s=None if is_call else choice(self.graces_s),
            timeout_s=_AMPLE_TIMEOUT_S if may_have_timeout and chance() < 0.1 else 0.0,
            zone=choice(_ZONE_CHOICES) if may_choose_zone else "",
            crashes=choice((1, 1, 2)) if chance() < 0.08 else 0,
            raises=choice((1, 1, 2)) if chance() < 0.08 else 0,
            retries_errors=chance() < 0.6,
        )

    def _sample_results(self) -> list[ExpectedResult]:
        count = min(len(self.expected), self.random.choice((0, 0, 1, 1, 2)))
        return self.random.sample(self.expected, count)

    def _submit(
        self, script: TaskScript, actor: Actor | None = None, group: str | None = None
    ) -> UserCode:
        # A task that waits for an object must not hold what reconstructing that object needs.
        holds_only_cpu = actor is not None or all(name == CPU for name, _ in script.shape)
        inputs = [
            item for item in self._sample_results() if holds_only_cpu or item.is_self_contained
        ]
        nested = []
        if actor is not None:
            sample = self._sample_results()
            nested = [item for item in sample if item.is_self_contained and item.record.value]
        elif group is None and _holds_only_cpu(script):
            nested = self._sample_results()
        task = yield from submit(
            self,
            script,
            inputs=[item.record for item in inputs],
            nested_refs=[item.record for item in nested],
            route=self.connection_to(actor) if actor else None,
            membership=Membership(group, -1, captures_children=False) if group else None,
        )
        task.keeps_alive = actor.handle if actor else None
        answer = answer_of(
            script, [item.answer for item in inputs], [item.answer for item in nested]
        )
        is_self_contained = (
            not script.returns_ref
            and actor is None
            and group is None
            and all(item.is_self_contained for item in inputs + nested)
        )
        expected = ExpectedResult(task.returns[0], answer, is_self_contained, task.stream)
        if task.stream is None:
            self.expected.append(expected)
        else:
            self._streams.append(StreamReader(self, expected))

    def _task(self) -> UserCode:
        script = self._random_script()
        if self._groups and self.random.random() < 0.4:
            script = script._replace(shape=HALF_A_GROUP_SLOT, items=0, child=None, zone="")
            yield from self._submit(script, group=self.random.choice(self._groups))
        else:
            yield from self._submit(script)

    def _burst(self) -> UserCode:
        retries = self.random.choice((-1, 0))
        for seconds in self.random.choices((0.0, 0.05), (8, 1), k=12):
            script = self.new_script(ONE_CPU)._replace(seconds=seconds, retries=retries)
            script = script._replace(crashes=int(self.random.random() < 0.03))
            expected = yield from self.start(script)
            self.expected.append(expected._replace(is_self_contained=True))

    def _pass_ref_through_workers(self) -> UserCode:
        """A reference that goes through one worker to another, while its owner lets go."""
        child = self.new_script(ONE_CPU)._replace(retains_refs=True)
        script = self.new_script(ONE_CPU)._replace(child=child)
        # No variable holds the reference, so that the owner drops it as soon as it is submitted.
        task = yield from submit(self, script, [], [(yield from self.put(0, size=0))])
        self.expected.append(ExpectedResult(task.returns[0], answer_of(script, [], [0])))

    def _call(self) -> UserCode:
        if not self.actors:
            yield from self._new_actor()
        yield from self._submit(
            self._random_script(is_call=True), actor=self.random.choice(self.actors)
        )

    def _pass_actor_its_own_result(self) -> UserCode:
        """An actor is given its own large result, which only it could make again."""
        if self.actors:
            inputs: list[ExpectedResult] = []
            for pause_s in 0.3, 0.0:
                script = self.new_script()._replace(size=200_000)
                inputs = [(yield from self.start(script, self.actors[0], inputs=inputs))]
                yield pause_s
            self.expected += inputs

    def _put(self) -> UserCode:
        answer = self.random.getrandbits(32)
        record = yield from self.put(answer, self.random.choice((0, 300_000)))
        self.expected.append(ExpectedResult(record, answer, is_self_contained=True))

    def _overfill_store(self) -> UserCode:
        """Tasks read the oldest objects while those are being moved to disk to make room."""
        stored: list[ExpectedResult] = []
        for size in self.random.choices((150_000, 300_000, 450_000), k=5):
            answer = self.random.getrandbits(32)
            stored.append(ExpectedResult((yield from self.put(answer, size)), answer, True))
            script = self.new_script(ONE_CPU)._replace(seconds=0.02)
            task = yield from self.start(script, inputs=[self.random.choice(stored)])
            self.expected.append(task._replace(is_self_contained=True))
        self.expected += stored

    def _drop(self) -> UserCode:
        for item in self._sample_results():
            self.expected.remove(item)
        yield 0.0

    def _verify_one(self) -> UserCode:
        yield from self._read_streams()
        for item in self._sample_results():
            yield from self.verify(item)

    def _cancel(self) -> UserCode:
        """Cancels a task or call at any stage, so it may still give its answer."""
        yield from self.random.choice((self._task, self._task, self._call))()
        yield self.random.choice((0.0, 0.002, 0.02))
        for item in self.expected[-1:]:
            self.cancel(item, force=self.work_of(item).actor is None and self.random.random() < 0.3)

    def _exercise_feature(self) -> UserCode:
        choices: list[Callable[[Driver], UserCode]] = list(features.ALWAYS_POSSIBLE)
        if self._faults.may_kill:
            choices += [partial(features.lose_result, faults=self._faults)] * 2
        if self._faults.may_kill and self._groups:
            choices += [
                partial(features.lose_group_node, name=self._groups[0], faults=self._faults)
            ] * 2
        if self._groups:
            choices += [partial(features.remove_busy_group, groups=self._groups)] * 2
        yield from self.random.choice(choices)(self)

    def _new_actor(self) -> UserCode:
        choice, chance = self.random.choice, self.random.random
        if len(self.actors) < 3:
            is_detached = chance() < 0.3
            group = choice(self._groups) if self._groups and not is_detached else ""
            shapes: list[Shape] = [(), ((ACTOR_SLOT, UNIT),)]
            shape = HALF_A_GROUP_SLOT if group else choice(shapes)
            actor = self.create_actor(
                shape,
                choice((0, 1, 2, -1, -1)),
                name=self.world.random_hex(6) if is_detached or chance() < 0.3 else "",
                is_detached=is_detached,
                priority=choice(self.priorities),
                zone="" if shape else choice((*ZONES, "")),
                group=group,
            )
            self.actors.append(actor)
        yield 0.0

    def _end_actor(self) -> UserCode:
        if not self.actors:
            return
        actor = self.random.choice(self.actors)
        chance = self.random.random()
        if chance < 0.3:
            yield from self.kill(actor, may_restart=True)
            return
        self.actors.remove(actor)
        if chance < 0.6 or actor.handle is None:
            yield from self.kill(actor)

    def _drop_actor(self, actor: Actor) -> UserCode:
        if actor.handle is None and not self.leaves_actors:
            yield from self.kill(actor)

    def _new_group(self) -> UserCode:
        if not self._groups:
            strategy = self.random.choice(("PACK", "SPREAD", "STRICT_SPREAD"))
            zones = self.random.choice(((), (), ("a", "")))
            shapes: list[Shape] = [((GROUP_SLOT, UNIT),)] * 2
            group = yield from self.create_group(
                shapes,
                strategy,
                priority=self.random.choice(self.priorities),
                zones=zones,
                is_detached=self.leaves_group,
            )
            self._groups.append(group)

    def _remove_group(self) -> UserCode:
        if self._groups:
            yield from self.remove_group(self._groups.pop())

    def _read_streams(self) -> UserCode:
        while self._streams:
            items = yield from self._streams.pop().read_all()
            self.expected += items
