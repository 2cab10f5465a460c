"""The lists, lookups and summaries of `util.state`."""

import asyncio
import ctypes
import json
import os
import signal
import time

import numpy as np
import pytest
from support import eventually, run_python

import shoal
from shoal._core.protocol.messages import StatePart, StateQuery
from shoal._state.reader import StateReader, connect
from shoal.util import state
from shoal.util.state.exception import RayStateApiException

pytestmark = pytest.mark.usefixtures("runtime")


def named(name, **options):
    return state.list_tasks(filters=[("name", "=", name)], detail=True, **options)


def states(name):
    return sorted(task.state for task in named(name))


def remote(function, name, **options):
    return shoal.remote(name=name, **options)(function)


def test_a_task_is_listed_as_soon_as_its_result_is_here():
    def whoami():
        context = shoal.get_runtime_context()
        return context.get_task_id(), context.get_worker_id(), context.get_node_id(), os.getpid()

    ref = remote(whoami, "identity", num_cpus=0.5, label_selector={"zone": "in(a,b)"}).remote()
    truth = shoal.get(ref)
    (task,) = named("identity")
    assert (task.task_id, task.worker_id, task["node_id"], task.get("worker_pid")) == truth
    assert (task.state, task.type, task.attempt_number) == ("FINISHED", "NORMAL_TASK", 0)
    assert task.func_or_class_name.endswith("whoami")
    assert task.job_id == shoal.get_runtime_context().get_job_id()
    assert (task.required_resources, task.label_selector) == ({"CPU": 0.5}, {"zone": "in(a,b)"})
    assert task.start_time_ms <= task.end_time_ms
    assert state.get_task(ref) == state.get_task(task.task_id) == task
    assert state.list_tasks(filters=[("name", "=", "identity")])[0].required_resources is None
    assert state.get_task("0" * 48) is None


def test_unfinished_tasks_show_what_they_wait_for(gate):
    first = remote(lambda: gate.wait(), "stages").remote()
    second = remote(lambda _: 0, "stages").remote(first)
    third = remote(lambda: 0, "stages", num_gpus=1).remote()
    expected = ["PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT", "RUNNING"]
    eventually(lambda: states("stages") == expected)
    assert named("stages")[0].start_time_ms and named("stages")[0].end_time_ms is None
    assert state.get_task(second).state == "PENDING_ARGS_AVAIL"
    shoal.cancel(third)
    gate.open()
    shoal.get(second)
    assert states("stages") == ["FAILED", "FINISHED", "FINISHED"]
    cancelled = state.get_task(third)
    assert (cancelled.error_type, cancelled.node_id) == ("TASK_CANCELLED", None)


def test_each_attempt_has_its_error_and_a_dependant_fails_without_running():
    def fail():
        raise ValueError("no such luck")

    ref = remote(fail, "unlucky", max_retries=1, retry_exceptions=True).remote()
    dependant = remote(lambda _: 0, "dependant").remote(ref)
    with pytest.raises(ValueError):
        shoal.get(dependant)
    attempts = state.get_task(ref)
    assert [each.attempt_number for each in attempts] == [1, 0]
    for task in (*attempts, state.get_task(dependant)):
        assert (task.state, task.error_type) == ("FAILED", "TASK_EXECUTION_EXCEPTION")
        assert "ValueError: no such luck" in task.error_message and "in fail" in task.error_message
    assert state.get_task(dependant).start_time_ms is None


def test_a_crash_is_an_attempt_too(tmp_path):
    def crash_once():
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)

    ref = remote(crash_once, "crashes").remote()
    shoal.get(ref)
    last, first = state.get_task(ref)
    assert (first.state, first.error_type, last.state) == ("FAILED", "WORKER_DIED", "FINISHED")
    assert first.worker_pid == int((tmp_path / "crashed").read_text())
    worker = state.get_worker(first.worker_id)
    assert (worker.is_alive, worker.exit_type) == (False, "SYSTEM_ERROR")
    assert "SIGKILL" in worker.exit_detail


def test_listing_an_error_does_not_unpickle_it(tmp_path):
    class Touchy(Exception):
        def __reduce__(self):
            return exec, (f"import os; open({str(tmp_path)!r} + f'/{{os.getpid()}}', 'w')",)

    def fail():
        raise Touchy("x" * 5000 + " the end")

    ref = remote(fail, "touchy").remote()
    shoal.wait([ref])
    message = state.get_task(ref).error_message
    assert message.endswith("the end") and len(message) < 4200
    assert not (tmp_path / str(os.getpid())).exists()
    with pytest.raises(shoal.exceptions.RayTaskError):
        shoal.get(ref)


def test_tasks_of_tasks_name_their_parent_and_unrecorded_ones_are_left_out():
    child = remote(lambda: 0, "child")
    unseen = remote(lambda: 0, "unseen", enable_task_events=False)
    parent = remote(lambda: shoal.get([child.remote(), child.remote(), unseen.remote()]), "parent")
    shoal.get(ref := parent.remote())
    assert [task.parent_task_id for task in named("child")] == [ref.task_id().hex()] * 2
    assert named("parent")[0].parent_task_id == "f" * 40 + ref.job_id().hex()
    assert not named("unseen")


def test_the_life_of_an_actor(gate):
    @shoal.remote(max_restarts=1)
    class Counter:
        def __init__(self, _=None):
            pass

        def pid(self):
            return os.getpid()

    actor = Counter.options(name="counter").remote()
    unready = Counter.remote(remote(lambda: gate.wait(), "argument").remote())
    unplaced = Counter.options(num_gpus=1).remote()
    pid = shoal.get(actor.pid.options(name="ask").remote())
    record = state.get_actor(actor._actor_id.hex())
    assert (record.state, record.name, record.class_name) == ("ALIVE", "counter", "Counter")
    assert (record.pid, record.is_detached) == (pid, False)
    assert state.get_actor(unready._actor_id).state == "DEPENDENCIES_UNREADY"
    assert state.get_actor(unplaced._actor_id).state == "PENDING_CREATION"
    tasks = state.list_tasks(filters=[("actor_id", "=", record.actor_id)])
    assert [(task.type, task.func_or_class_name, task.state) for task in tasks] == [
        ("ACTOR_TASK", "Counter.pid", "FINISHED"),
        ("ACTOR_CREATION_TASK", "Counter.__init__", "FINISHED"),
    ]
    shoal.kill(actor, no_restart=False)
    eventually(lambda: state.get_actor(record.actor_id).pid not in (0, pid))
    shoal.kill(actor)
    dead = state.get_actor(record.actor_id)
    assert (dead.state, dead.num_restarts, dead.class_name) == ("DEAD", 1, "Counter")
    assert "kill" in dead.death_cause["actor_died_error_context"]["error_message"]
    counts = state.summarize_actors()["cluster"]["summary"]["Counter"]["state_counts"]
    assert counts == {"DEAD": 1, "DEPENDENCIES_UNREADY": 1, "PENDING_CREATION": 1}
    assert dead == state.list_actors(filters=[("name", "=", "counter")], detail=True)[0]
    for unknown in "ab" * 16, "", "not hex":
        assert state.get_actor(unknown) is None


def test_a_constructor_that_raises():
    @shoal.remote
    class Broken:
        def __init__(self):
            raise KeyError("setting")

        def call(self):
            pass

    with pytest.raises(shoal.exceptions.ActorDiedError):
        shoal.get(Broken.remote().call.remote())
    (creation,), (call,) = named("Broken.__init__"), named("Broken.call")
    assert (creation.error_type, call.error_type) == ("TASK_EXECUTION_EXCEPTION", "ACTOR_DIED")
    assert "KeyError: 'setting'" in creation.error_message


def test_all_calls_of_a_concurrent_actor_that_have_begun_are_running(gate):
    @shoal.remote(max_concurrency=2)
    class Pair:
        def hold(self):
            gate.wait()

    actor = Pair.remote()
    refs = [actor.hold.remote() for _ in range(3)]
    queued = "PENDING_ACTOR_TASK_ORDERING_OR_CONCURRENCY"
    eventually(lambda: sorted(states("Pair.hold")) == [queued, "RUNNING", "RUNNING"])
    gate.open()
    shoal.get(refs)
    tracks = [event["tid"] for event in shoal.timeline() if event["name"] == "Pair.hold"]
    assert len(tracks) == 3 and len(set(tracks)) == 2  # Perfetto needs slices that do not overlap.


def test_a_worker_that_holds_the_gil_is_named_and_its_task_still_runs(tmp_path):
    def hold():
        (tmp_path / "began").touch()
        ctypes.PyDLL(None).sleep(1000)

    ref = remote(hold, "holds", max_retries=0).remote()
    eventually((tmp_path / "began").exists)
    with pytest.warns(UserWarning, match="did not answer in time"):
        assert states("holds") == ["RUNNING"]
    shoal.cancel(ref, force=True)
    shoal.wait([ref])


def _hold_the_gil(began):
    began.touch()
    ctypes.PyDLL(None).sleep(1000)


@pytest.mark.parametrize("kind", ["threaded", "grouped", "async"])
def test_the_running_calls_of_an_actor_that_holds_the_gil_are_known(kind, tmp_path):
    class Threaded:
        def nap(self, began):
            began.touch()
            time.sleep(1000)

        def hold(self, began):
            _hold_the_gil(began)

    class Async(Threaded):
        async def nap(self, began):
            began.touch()
            await asyncio.sleep(1000)

    is_grouped = kind == "grouped"  # `hold` then runs on the main thread.
    options = {"concurrency_groups": {"side": 1}} if is_grouped else {"max_concurrency": 2}
    actor = shoal.remote(**options)(Async if kind == "async" else Threaded).remote()
    shoal.get(actor.__ray_ready__.remote())
    nap = actor.nap.options(name=kind, **({"concurrency_group": "side"} if is_grouped else {}))
    refs = [nap.remote(tmp_path / "naps")]
    eventually((tmp_path / "naps").exists)
    refs.append(actor.hold.options(name=kind).remote(tmp_path / "holds"))
    eventually((tmp_path / "holds").exists)
    refs.append(nap.remote(tmp_path / "never"))
    with pytest.warns(UserWarning, match="did not answer in time"):
        tasks = sorted(named(kind), key=lambda task: task.task_id)
    assert [task.state == "RUNNING" for task in tasks] == [True, True, False]
    assert tasks[1].duration_s > 0
    assert shoal.explain(refs[1]).reason == shoal.explain(refs[0]).reason
    shoal.kill(actor)
    shoal.wait(refs, num_returns=3)


@pytest.mark.filterwarnings("ignore:What these processes own")
def test_a_silent_plain_actor_is_not_said_to_run_a_call_of_each_caller(tmp_path):
    @shoal.remote(num_cpus=0)
    class Plain:
        def hold(self):
            _hold_the_gil(tmp_path / "began")

    actor = Plain.remote()
    refs = [actor.hold.remote()]
    eventually((tmp_path / "began").exists)
    refs.append(shoal.remote(lambda: shoal.get(actor.hold.remote())).remote())
    with pytest.warns(UserWarning, match="2 may be running"):
        eventually(lambda: states("Plain.hold") == ["SUBMITTED_TO_WORKER"] * 2)
    reader = StateReader(connect(None))
    reader.query(StateQuery(StatePart.ACTIVITY))
    assert "pid" in reader.notices[0] and "unknown" not in reader.notices[0]
    shoal.kill(actor)
    shoal.wait(refs, num_returns=2)
    assert all(task.is_estimate for task in named("Plain.hold"))


def test_filters_limits_and_summaries():
    task = remote(lambda: 0, "many")
    shoal.get([task.remote() for _ in range(120)])
    assert len(state.list_tasks()) == 100
    assert len(named("many", limit=1000)) == 120 and named("many", limit=0) == []
    both = [("NAME", "=", "Many"), ("attempt_number", "=", "0"), ("state", "!=", "failed")]
    assert len(state.list_tasks(filters=both, limit=7)) == 7
    assert not state.list_tasks(filters=[*both, ("attempt_number", "!=", 0)])
    assert state.summarize_tasks()["cluster"]["summary"]["many"] == {
        "func_or_class_name": "many",
        "type": "NORMAL_TASK",
        "state_counts": {"FINISHED": 120},
    }


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"filters": [("stat", "=", "FAILED")]}, "Did you mean 'state'"),
        ({"filters": [("state", ">", "FAILED")]}, "'=' or '!='"),
        ({"filters": ("state", "=", "FAILED")}, "list of triples"),
        ({"filters": [("state", "=", None)]}, "text, a number or a bool"),
        ({"limit": -1}, "limit"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_a_bad_query_is_refused(arguments, complaint):
    with pytest.raises(RayStateApiException, match=complaint):
        state.list_tasks(**arguments)


def test_nodes_groups_and_jobs():
    context = shoal.get_runtime_context()
    (node,) = state.list_nodes(filters=[("is_head_node", "=", True)])
    assert (node.node_id, node.state, node.labels["zone"]) == (context.get_node_id(), "ALIVE", "a")
    assert node.resources_total["CPU"] == 4 and state.get_node(node.node_id).start_time_ms
    group = shoal.util.placement_group([{"CPU": 1}], name="team")
    shoal.get(group.ready())
    record = state.get_placement_group(group.id.hex())
    assert (record.name, record.state) == ("team", "CREATED")
    assert record.creator_job_id == context.get_job_id()
    assert [(b["unit_resources"], b["node_id"]) for b in record.bundles] == [
        ({"CPU": 1}, node.node_id)
    ]
    shoal.util.remove_placement_group(group)
    assert [each.state for each in state.list_placement_groups()] == ["REMOVED"]
    (job,) = state.list_jobs(filters=[("status", "=", "RUNNING"), ("type", "=", "DRIVER")])
    assert job == state.get_job(context.get_job_id()) and job.driver_info.pid == str(os.getpid())


def test_objects_show_how_they_are_held(gate):
    def holds(ref):
        return sorted((each.type, each.reference_type) for each in state.get_objects(ref))

    large, inner = shoal.put(np.zeros(2**17)), shoal.put(1)
    outer, large_id, inner_id = shoal.put([inner]), large.hex(), inner.hex()
    del inner
    assert holds(inner_id) == [("DRIVER", "CAPTURED_IN_OBJECT")]
    assert holds(large) == [("DRIVER", "LOCAL_REFERENCE")]
    assert state.get_objects(large)[0].object_size >= 2**20
    reader = remote(lambda array, refs: gate.wait(), "reader").remote(large, [outer])
    expected = [("DRIVER", "USED_BY_PENDING_TASK"), ("WORKER", "PINNED_IN_MEMORY")]
    eventually(lambda: holds(large_id) == expected)
    outer_id = outer.hex()
    eventually(lambda: ("WORKER", "LOCAL_REFERENCE") in holds(outer_id))
    assert 1 <= state.summarize_objects()["cluster"]["total_size_mb"] < 2
    gate.open()
    shoal.get(reader)
    del large, outer
    eventually(lambda: not holds(large_id) and not holds(inner_id))


def test_an_actors_handle_is_listed_as_a_reference():
    actor = shoal.remote(type("Idle", (), {"call": lambda self: None})).remote()
    shoal.get(actor.call.remote())
    assert state.list_objects(filters=[("reference_type", "=", "ACTOR_HANDLE")])


def test_a_ray_program_lists_without_connecting(runtime):
    shoal.get(remote(lambda: 0, "from afar").remote())
    done = run_python(
        """
        import json, sys, shoal.compat
        shoal.compat.install()
        import ray
        from ray.util.state import list_jobs, list_tasks
        running = list_jobs(filters=[("status", "=", "RUNNING")])
        tasks = list_tasks(address=sys.argv[1], filters=[("name", "=", "from afar")])
        print(json.dumps([len(tasks), len(running), ray.is_initialized()]))
        """,
        runtime["address"],
    )
    assert json.loads(done.stdout) == [1, 1, False]


def test_a_program_that_leaves_has_its_unfinished_tasks_listed_as_cancelled(runtime):
    run_python(
        """
        import sys, shoal
        shoal.init(sys.argv[1])
        shoal.remote(name="left behind", num_gpus=1)(lambda: 0).remote()
        """,
        runtime["address"],
    )
    (task,) = eventually(lambda: named("left behind"))
    assert (task.state, task.error_type) == ("FAILED", "TASK_CANCELLED")
    eventually(lambda: state.get_job(task.job_id).end_time)
