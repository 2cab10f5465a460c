"""Orders of events that random seeds have found, each arranged so that it happens every time."""

import pytest

from shoal._core.protocol.messages import CreateBlobs
from shoal._core.scheduling.resources import UNIT
from shoal.sim.cluster import Cluster
from shoal.sim.engine.world import World
from shoal.sim.faults import Faults
from shoal.sim.processes.submission import submit
from shoal.sim.programs.driver import Driver, ExpectedResult
from shoal.sim.resources import ONE_CPU, SCARCE
from shoal.sim.task_script import ZONE, TaskScript, answer_of

NODE = {"CPU": 2, "object_store_memory": 2**20}


@pytest.fixture
def cluster():
    cluster = Cluster(World(0), NODE, node_timeout_s=10.0, max_delay_s=0.0)
    for zone in "ab":
        cluster.add_node(NODE, {ZONE: zone})
    cluster.world.run_for(0.1)
    return cluster


def run(cluster, program, quota=()):
    """The program is a generator, given a driver on the head."""
    driver, ended = Driver(cluster, cluster.head, quota=quota), []

    def code():
        yield lambda: driver.owner.members.nodes
        yield from program(driver)
        ended.append(True)

    driver.begin(code())
    assert cluster.world.run_until(lambda: ended, 60), "it hangs"


def test_an_actor_is_placed_on_a_node_that_hears_late_of_the_services_restart(cluster):
    def program(driver):
        first = driver.create_actor((), max_restarts=0, zone="a")  # Which connects the two agents.
        yield from driver.run_and_verify(driver.new_script(), first)
        slow = cluster.nodes[1]
        slow.is_frozen = True
        cluster.control.die()
        cluster.restart_control()
        actor = driver.create_actor(ONE_CPU, max_restarts=0, zone="a")
        call = yield from driver.start(driver.new_script(), actor)
        yield 1.0
        slow.thaw()
        assert (yield from driver.verify(call))

    run(cluster, program, quota=ONE_CPU)  # So that the node cannot grant it at once.


def test_a_call_is_cancelled_after_its_actor_has_died_and_before_the_news_of_that(cluster):
    def program(driver):
        actor = driver.create_actor((), max_restarts=-1, zone="a")
        call = yield from driver.start(driver.new_script()._replace(seconds=1, crashes=1), actor)
        yield 0.5
        cluster.control.is_frozen = True
        yield 1.0
        driver.cancel(call, force=False)
        yield 1.0
        cluster.control.thaw()
        assert not (yield from driver.verify(call))
        assert (yield from driver.run_and_verify(driver.new_script(), actor))

    run(cluster, program)


def test_a_kill_that_is_sent_again_to_a_restarted_service_spends_one_restart(cluster):
    def program(driver):
        actor = driver.create_actor((), max_restarts=1)
        assert (yield from driver.run_and_verify(driver.new_script(), actor))
        cluster.control.dies_on_saving = "actor"
        cluster.world.after(0.5, cluster.restart_control)
        yield from driver.kill(actor, may_restart=True)
        assert (yield from driver.run_and_verify(driver.new_script(), actor))
        assert len(actor.history.constructed_on) == 2

    run(cluster, program)


@pytest.mark.parametrize("pause_s", [0, 5])
def test_the_retry_of_a_generator_also_replaces_the_items_that_were_lost(cluster, pause_s):
    def program(driver):
        script = TaskScript(
            1, size=200_000, retries=1, items=4, zone="a"
        )  # It is held back after two.
        task = yield from submit(driver, script, [], [])
        yield lambda: task.stream.received == 2
        cluster.world.after(0, Faults(cluster, may_kill=True).kill_node, cluster.nodes[1])
        yield pause_s
        for index in range(4):
            yield task.stream.has_news
            item = ExpectedResult(task.stream.items.popleft(), answer_of(script, [], []) + index)
            task.stream.taken += 1
            driver.owner.tasks.report_taken(task.number)
            assert (yield from driver.verify(item))
        assert driver.work_of(item).runs == 2

    run(cluster, program)


@pytest.mark.parametrize("is_taken_over", [False, True])
def test_a_deposited_tasks_worker_exits_before_its_connection_is_accepted(
    cluster, monkeypatch, is_taken_over
):
    dial = cluster.network.dial

    def dial_slowly(process, peer):
        end = dial(process, peer)
        if end is not None and end.is_local and cluster.head.address not in (process.address, peer):
            end.other._last_arrival = cluster.world.now + 3
        return end

    monkeypatch.setattr(cluster.network, "dial", dial_slowly)

    def program(driver):
        task = yield from driver.start(TaskScript(1, ONE_CPU, size=200_000, retries=0, max_calls=1))
        if is_taken_over:
            driver.is_frozen = True
            cluster.world.after(2, driver.thaw)
        yield 5.0
        assert (yield from driver.verify(task))
        assert driver.work_of(task).runs == 1

    run(cluster, program)


def test_a_drained_node_stays_until_an_owner_knows_that_its_task_never_began(cluster):
    node = cluster.nodes[1]

    def program(driver):
        script = TaskScript(1, ONE_CPU, retries=0, zone="a")
        assert (yield from driver.run_and_verify(script))
        for end in driver.ends:  # All that the node tells the driver from now on is slow.
            if end.other.process is node:
                end._last_arrival = cluster.world.now + 1
        node.step(node.drain, 5.0)
        task = yield from driver.start(script._replace(name=2))  # Under the lease that has ended.
        assert (yield from driver.verify(task))
        yield 1.0
        assert node.node_key in cluster.drained_early

    run(cluster, program)


def test_max_calls_counts_the_calls_of_callers_that_have_gone(cluster):
    def program(driver):
        for name in range(3):
            actor = driver.create_actor((), max_restarts=0)
            child = TaskScript(name, ONE_CPU, max_calls=2, zone="a")
            call = yield from driver.start(driver.new_script()._replace(child=child), actor)
            assert (yield from driver.verify(call))
            yield from driver.kill(actor)
            yield 0.5
            other = driver.new_script(ONE_CPU)._replace(
                zone="a"
            )  # It drops the function meanwhile.
            assert (yield from driver.run_and_verify(other))
            yield 0.5
        children = [work for work in driver.history.work.values() if work.parent is not None]
        first, second, third = (work.attempts[-1].worker for work in children)
        assert first == second != third

    run(cluster, program)


@pytest.mark.parametrize("is_back_first", [False, True])
def test_the_service_dies_before_it_can_say_that_an_actor_was_preempted(cluster, is_back_first):
    shape = ((SCARCE, UNIT),)
    cluster.add_node({**NODE, SCARCE: 1})

    def program(driver):
        yield 0.1
        actor = driver.create_actor(shape, max_restarts=0, grace_s=0.0)
        assert (yield from driver.run_and_verify(driver.new_script(), actor))
        call = yield from driver.start(TaskScript(1, hangs=1, retries=0), actor)
        cluster.control.dies_on_saving = "actor"
        urgent = yield from driver.start(TaskScript(2, shape, priority=9))
        yield lambda: not cluster.control.is_alive
        cluster.world.after(0.1, cluster.restart_control)
        if is_back_first:  # Before the caller hears anything.
            driver.is_frozen = True
            cluster.world.after(3, driver.thaw)
        assert (yield from driver.verify(urgent))
        assert (yield from driver.verify(call))

    run(cluster, program)


def test_a_recursive_cancel_overtakes_a_deposited_task(cluster):
    def program(driver):
        child = TaskScript(2, ONE_CPU, hangs=1)
        task = yield from driver.start(TaskScript(1, ONE_CPU, child=child))
        yield lambda: task.record.task.deposit.queue.starting
        worker = next(each for each in cluster.head.all_processes[1:] if each is not driver)
        for end in worker.ends:  # Delays what the agent sends to the worker.
            if end.other.process is cluster.head:
                end._last_arrival = cluster.world.now + 0.05
        driver.cancel(task, force=False)
        yield 0.02
        driver.is_frozen = True
        cluster.world.after(0.2, driver.thaw)
        yield 2.0
        family = driver.work_of(task).with_descendants()
        assert len(family) == 2 and not any(map(driver.is_running, family))

    run(cluster, program)


def test_a_drain_reaches_its_deadline_before_a_delivered_result_is_sealed(cluster):
    node = cluster.nodes[1]

    def create_and_then_hear_slowly(peer, message):
        node.agent.catalog.on_create_blobs(peer, message)
        for end in node.ends:
            if end.is_local:
                end._last_arrival = cluster.world.now + 0.5

    node.channels.router.handlers[CreateBlobs] = create_and_then_hear_slowly

    def program(driver):
        task = yield from driver.start(TaskScript(1, size=200_000, retries=0, zone="a"))
        yield lambda: task.record.value is not None
        node.step(node.drain, 0.0)
        yield 2.0
        assert (yield from driver.verify(task))

    run(cluster, program)


def test_work_of_lower_priority_does_not_get_in_while_a_deposit_changes_leases():
    cluster = Cluster(World(0), NODE, node_timeout_s=10.0, max_delay_s=0.0)
    cluster.world.run_for(0.1)
    both = (("CPU", 2 * UNIT),)

    def program(driver):
        first = yield from driver.start(TaskScript(1, both, seconds=0.1, priority=4))
        second = yield from driver.start(TaskScript(2, both, seconds=0.1, priority=4))
        lower = yield from driver.start(TaskScript(3, both, seconds=1.0))
        yield 0.07
        driver.is_frozen = True  # So that it hears at once of the result, the recall and the grant.
        cluster.world.after(0.13, driver.thaw)
        yield lambda: second.record.value is not None
        assert first.record.value is not None and lower.record.value is None

    run(cluster, program)


def test_no_task_is_sent_to_a_worker_that_has_reached_max_calls(cluster):
    def program(driver):
        scripts = [
            driver.new_script(ONE_CPU)._replace(seconds=1, max_calls=1, zone="a") for _ in range(4)
        ]
        calls = []
        for script in scripts:
            calls.append((yield from driver.start(script)))
        yield 0.5
        cluster.nodes[1].is_frozen = True  # So the results come before the end of their leases.
        yield 1.0
        assert [task.ticket for task in driver.owner.tasks.pending.values()] == [0, 0]
        cluster.nodes[1].thaw()
        for call in calls:
            assert (yield from driver.verify(call))

    run(cluster, program)


@pytest.mark.parametrize("to_actor", [False, True])
def test_only_the_next_calls_argument_travels_while_the_one_before_it_runs(cluster, to_actor):
    def program(driver):
        actor = driver.create_actor((), max_restarts=0, zone="a") if to_actor else None
        calls, keys = [], []
        for number in range(4):
            record = yield from driver.put(number, 200_000)
            script = TaskScript(number, () if actor else (("CPU", 2 * UNIT),), seconds=1, zone="a")
            call = yield from driver.start(script, actor, inputs=[ExpectedResult(record, number)])
            calls.append((call, record))
            keys.append(record.value.data.key)
        yield 0.5
        arrived = cluster.nodes[1].agent.catalog._blobs
        assert set(arrived) == set(keys[:2])
        yield 1.0
        assert keys[2] in arrived
        for call, _ in calls:
            assert (yield from driver.verify(call))

    run(cluster, program)
