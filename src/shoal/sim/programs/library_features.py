"""Parts of a random program that use the core as Ray Data does.

They take references to a generator's items before those are made, hold all the generators of an
actor to one limit, and free objects to which references remain.
"""

from shoal._core.owner.records import data_of
from shoal._core.protocol.messages import BlobLocation
from shoal.exceptions import RayError
from shoal.sim.faults import Faults
from shoal.sim.processes.node import Node
from shoal.sim.processes.owner import UserCode
from shoal.sim.programs.driver import Actor, Driver, ExpectedResult
from shoal.sim.programs.streams import StreamReader
from shoal.sim.resources import ONE_CPU

_ITEMS = 4
_SIZES = (0, 200_000)


def peek_at_items(driver: Driver, faults: Faults) -> UserCode:
    """Passes on items that are still to be made. One more is asked for than will ever be."""
    choice = driver.random.choice
    actor = _new_actor(driver) if driver.random.random() < 0.3 else None
    reader = yield from _start_generator(driver, actor)
    yield choice((0.0, 0.0, 0.01, 0.1))
    *items, past_end = reader.peek(_ITEMS + 1)
    users = []
    for item in driver.random.sample(items, 2):
        users.append((yield from driver.start(driver.new_script(ONE_CPU), inputs=[item])))
    if driver.random.random() < 0.2:
        driver.free(choice(items))
    yield from _maybe_lose_node(driver, reader.whole, faults)
    yield from _read_drop_or_cancel(driver, reader)
    for result in *items, *users:
        yield from driver.verify(result)
    try:
        yield from driver.get(past_end.record)
    except RayError as error:
        error.__traceback__ = None
    else:
        raise AssertionError("an item that was never made has a value")


def share_actors_limit(driver: Driver, faults: Faults) -> UserCode:
    """Several generators of one actor. The worker checks that they stay within its limit."""
    actor = _new_actor(driver)
    limit = driver.random.choice((1, 2, 5))
    readers = []
    for _ in range(3):
        readers.append((yield from _start_generator(driver, actor, limit)))
    for reader in readers:
        yield driver.random.choice((0.0, 0.05, 0.3))
        items = yield from _read_drop_or_cancel(driver, reader)
        yield from _maybe_lose_node(driver, reader.whole, faults)
        for item in items:
            yield from driver.verify(item)


def free_result(driver: Driver, faults: Faults) -> UserCode:
    """Frees a result at any stage, also while it is in use or is being made again."""
    choice = driver.random.choice
    script = driver.new_script(ONE_CPU)._replace(size=choice(_SIZES), seconds=choice((0.0, 0.05)))
    result = yield from driver.start(script._replace(zone="b"))
    user = yield from driver.start(
        driver.new_script(ONE_CPU)._replace(size=choice(_SIZES)), inputs=[result]
    )
    if driver.random.random() < 0.6:
        yield lambda: result.record.value is not None
        yield from _maybe_lose_node(driver, result, faults)
        driver.expected.append((yield from driver.start(driver.new_script(), inputs=[result])))
    yield choice((0.0, 0.002, 0.02, 0.1))
    stored = data_of(result.record.value)
    driver.free(result)
    for each in user, result:
        yield from driver.verify(each)
    if isinstance(stored, BlobLocation):
        yield from driver.wait_for(lambda: not _is_in_store(driver, stored), "a freed blob stays")
    driver.expected.append(result)  # It must never get a value again.


ALL = (peek_at_items, share_actors_limit, free_result)


def _new_actor(driver: Driver) -> Actor:
    return driver.create_actor((), max_restarts=driver.random.choice((1, -1, -1)), zone="b")


def _start_generator(driver: Driver, actor: Actor | None, actor_limit: int = 0) -> UserCode:
    """Returns its `StreamReader`."""
    choice, chance = driver.random.choice, driver.random.random
    script = driver.new_script(() if actor else ONE_CPU)._replace(
        items=_ITEMS,
        item_seconds=choice((0.0, 0.02)),
        actor_limit=actor_limit,
        size=choice(_SIZES),
        retries=choice((-1, -1, 1, 0)),
        crashes=int(chance() < 0.2),
        raises=int(chance() < 0.2),
        fails_after_items=driver.random.randint(0, _ITEMS),
        retries_errors=chance() < 0.6,
    )
    return StreamReader(driver, (yield from driver.start(script, actor)))


def _read_drop_or_cancel(driver: Driver, reader: StreamReader) -> UserCode:
    """Returns the items that it has read."""
    chance = driver.random.random()
    if chance < 0.2:
        reader.drop()
        return []
    if chance < 0.35:
        driver.cancel(reader.whole, force=False)
    return (yield from reader.read_all())


def _maybe_lose_node(driver: Driver, result: ExpectedResult, faults: Faults) -> UserCode:
    if faults.may_kill and driver.random.random() < 0.4:
        for node in driver.cluster.nodes:
            if node.node_key in driver.work_of(result).stored_on:
                driver.world.after(0, faults.kill_node, node)
                yield driver.random.choice((0.001, 0.3))
                break


def _is_in_store(driver: Driver, stored: BlobLocation) -> bool:
    node = driver.world.processes.get(stored.agent)
    if not isinstance(node, Node) or not driver.cluster.is_member(node.node_key):
        return False
    return stored.key in node.agent.catalog._blobs
