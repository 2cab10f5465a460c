"""How actors start, are named, restart and end."""

import contextlib
import os
import pickle

import pytest
from stock import Counter, Gate, echo, fail, hold, tally, visits
from support import eventually, is_running

import shoal as ray
from shoal.exceptions import ActorDiedError, RayActorError

pytestmark = pytest.mark.usefixtures("runtime")


def answer(method):
    """The result of a call, or None while the actor is away."""
    with contextlib.suppress(RayActorError):
        return ray.get(method.remote())


def test_a_default_actor_holds_no_cpu_and_a_stated_one_is_held():
    many = [Counter.remote() for _ in range(5)]
    ray.get([counter.add.remote() for counter in many])
    assert ray.get(echo.options(num_cpus=2).remote(1)) == 1
    greedy = Counter.options(num_cpus=2).remote()
    ray.get(greedy.add.remote())
    ref = echo.remote(1)
    assert ray.wait([ref], timeout=0.2)[0] == []
    del greedy
    assert ray.get(ref) == 1


def test_an_actor_lives_while_a_handle_or_a_call_does():
    gate, counter = Gate.remote(), Counter.remote("")
    pid = ray.get(counter.pid.remote())
    pending = counter.add.remote(gate.wait.remote())
    del counter
    gate.open.remote()
    assert ray.get(pending) == "through"
    eventually(lambda: not is_running(pid))


@pytest.mark.parametrize(
    "keep", [ray.put, Counter.remote, echo.remote], ids=["put", "actor", "task"]
)
def test_a_handle_held_elsewhere_keeps_the_actor(keep):
    counter = Counter.remote()
    pid = ray.get(counter.pid.remote())
    keeper = keep(counter)
    del counter
    ray.get(echo.remote(0))
    if isinstance(keeper, ray.ObjectRef):
        assert ray.get(ray.get(keeper).pid.remote()) == pid
    else:
        assert ray.get(keeper.__ray_call__.remote(lambda s: ray.get(s.value.pid.remote()))) == pid
    del keeper
    eventually(lambda: not is_running(pid))


def test_a_handle_survives_plain_pickle():
    data = pickle.dumps(Counter.remote(1))
    assert ray.get(ray.remote(lambda: ray.get(pickle.loads(data).add.remote())).remote()) == 2


def test_an_actor_that_goes_out_of_scope_cleans_up(tmp_path):
    @ray.remote
    class Tidy:
        def __init__(self):
            self.cycle = self

        def __ray_shutdown__(self):
            (tmp_path / "shut").touch()

        def __del__(self):
            (tmp_path / "deleted").touch()

    assert ray.get(Tidy.remote().__ray_ready__.remote())
    eventually(lambda: (tmp_path / "shut").exists() and (tmp_path / "deleted").exists())


def test_a_handle_from_get_actor_is_weak():
    counter = Counter.options(name="weak").remote()
    weak = ray.get_actor("weak")
    pid = ray.get(weak.pid.remote())
    del counter
    eventually(lambda: not is_running(pid))
    with pytest.raises(ActorDiedError):
        ray.get(weak.add.remote())


def test_names_live_in_namespaces():
    here = Counter.options(name="twin").remote(0)
    there = Counter.options(name="twin", namespace="elsewhere").remote(10)
    assert (ray.get_actor("twin"), ray.get_actor("twin", "elsewhere")) == (here, there)
    assert "twin" in ray.util.list_named_actors()
    with pytest.raises(ValueError, match="already taken"):
        Counter.options(name="twin").remote()
    with pytest.raises(ValueError, match="Did you mean 'twin'"):
        ray.get_actor("twine")
    ray.kill(here)
    assert ray.get(Counter.options(name="twin").remote(5).add.remote()) == 6


def test_get_if_exists_has_no_race():
    @ray.remote(num_cpus=0.25)
    def bump():
        shared = Counter.options(name="one", get_if_exists=True, lifetime="detached").remote()
        return ray.get(shared.add.remote())

    assert sorted(ray.get([bump.remote() for _ in range(16)])) == list(range(1, 17))
    ray.kill(ray.get_actor("one"))


def test_only_a_detached_child_outlives_its_creator():
    def spawn(self):
        self.children = Counter.remote(), Counter.options(lifetime="detached").remote()
        ray.get([child.add.remote() for child in self.children])
        return self.children, ray.put("object")

    parent = Counter.remote()
    (bound, detached), ref = ray.get(parent.__ray_call__.remote(spawn))
    ray.kill(parent)
    eventually(lambda: answer(bound.pid) is None)
    assert ray.get(detached.add.remote()) == 2
    with pytest.raises(ray.exceptions.OwnerDiedError):
        ray.get(ref)
    ray.kill(detached)


def test_a_constructors_error_arrives_with_every_call(tmp_path):
    @ray.remote(max_restarts=3)
    class Broken:
        def __init__(self):
            tally(tmp_path / "attempts")
            raise KeyError("no such model")

    broken = Broken.remote()
    for _ in range(2):
        with pytest.raises(ActorDiedError, match="no such model"):
            ray.get(broken.__ray_ready__.remote())
    assert visits(tmp_path / "attempts") == 1


def test_a_failed_constructor_argument():
    with pytest.raises(ActorDiedError, match="upstream"):
        ray.get(Counter.remote(fail.remote(KeyError("upstream"))).add.remote())


def test_kill_fails_pending_and_later_calls():
    gate = Gate.options(max_restarts=-1).remote()
    pending = gate.wait.remote()
    ray.get(gate.count.remote())
    ray.kill(gate)
    for ref in pending, gate.count.remote():
        with pytest.raises(ActorDiedError, match=r"ray\.kill"):
            ray.get(ref)


def test_kill_before_the_actor_could_start():
    counter = Counter.options(num_cpus=64).remote()
    pending = counter.add.remote()
    ray.kill(counter)
    with pytest.raises(ActorDiedError):
        ray.get(pending)


def test_restarts_are_counted_and_start_afresh():
    counter = Counter.options(max_restarts=2).remote(ray.put(10))
    first = ray.get(counter.pid.remote())
    with pytest.raises(RayActorError):
        ray.get(counter.crash.remote())
    assert eventually(lambda: answer(counter.add)) == 11
    second = ray.get(counter.pid.remote())
    ray.kill(counter, no_restart=False)
    eventually(lambda: answer(counter.pid) not in (None, first, second))
    again = lambda _: ray.get_runtime_context().was_current_actor_reconstructed  # noqa: E731
    assert ray.get(counter.__ray_call__.remote(again))
    with pytest.raises(ActorDiedError):
        ray.get(counter.crash.remote())


def test_calls_are_retried_across_a_restart_in_order(tmp_path):
    @ray.remote(max_restarts=1, max_task_retries=1)
    class Fragile:
        def __init__(self):
            self.seen = []

        def note(self, i):
            if i == 3 and tally(tmp_path / "attempts") == 1:
                os._exit(1)
            self.seen.append(i)
            return self.seen

    fragile = Fragile.remote()
    assert ray.get([fragile.note.remote(i) for i in range(6)])[-1] == [3, 4, 5]


def test_a_method_may_retry_on_exceptions():
    @ray.remote
    class Stubborn:
        attempts = 0

        @ray.method(max_task_retries=2, retry_exceptions=[KeyError])
        def third_time(self):
            self.attempts += 1
            return {3: "lucky"}[self.attempts]

    assert ray.get(Stubborn.remote().third_time.remote()) == "lucky"


@pytest.mark.parametrize("kind", ["plain", "threaded", "async"])
def test_exit_actor_is_final_and_cannot_be_caught_away(kind):
    def leave(_):
        with contextlib.suppress(BaseException):
            ray.actor.exit_actor()

    classes = {"plain": Counter, "threaded": Counter.options(max_concurrency=2), "async": Gate}
    actor = classes[kind].options(max_restarts=-1, max_task_retries=-1).remote()
    with pytest.raises(ActorDiedError, match="exit_actor"):
        ray.get(actor.__ray_call__.remote(leave))
    with pytest.raises(ActorDiedError, match="exit_actor"):
        ray.get(actor.__ray_ready__.remote())


def test_terminate_lets_earlier_calls_finish():
    counter = Counter.remote()
    pid = counter.pid.remote()
    earlier = [counter.add.remote() for _ in range(200)]
    counter.__ray_terminate__.remote()
    assert ray.get(earlier) == list(range(1, 201))
    eventually(lambda: not is_running(ray.get(pid)))


def test_calls_to_a_restarting_actor_fail_at_once_unless_they_may_retry(tmp_path):
    @ray.remote(max_restarts=1)
    class SlowToReturn:
        def __init__(self):
            if tally(tmp_path / "starts") > 1:
                hold._function(tmp_path)

    actor = SlowToReturn.remote()
    ray.wait([actor.__ray_call__.remote(lambda _: os._exit(1))])
    eventually((tmp_path / "began").exists)
    patient = actor.__ray_ready__.options(max_task_retries=-1)
    with pytest.raises(ray.exceptions.ActorUnavailableError):
        ray.get(actor.__ray_ready__.remote())
    ref = patient.remote()
    (tmp_path / "go").touch()
    assert ray.get(ref)


def test_one_call_fails_after_each_restart_of_a_runner_of_rllibs():
    base = type("EnvRunner", (), {"__module__": "ray.rllib.env.env_runner"})
    runner = type("Runner", (base,), {"pid": lambda _: os.getpid()})
    actor = ray.remote(max_restarts=2)(runner).remote()
    patient = actor.pid.options(max_task_retries=-1)
    for _ in range(2):
        pid = ray.get(actor.pid.remote())
        ray.kill(actor, no_restart=False)
        eventually(lambda pid=pid: ray.get(patient.remote()) != pid)
        with pytest.raises(ray.exceptions.ActorUnavailableError, match="lost its state"):
            ray.get(actor.pid.remote(), timeout=0)
    assert ray.get(actor.pid.remote()) != pid


def test_an_actors_handle_to_itself_is_weak():
    def remember(self):
        self.me = ray.get_runtime_context().current_actor
        return os.getpid()

    pid = ray.get(Counter.remote().__ray_call__.remote(remember))
    eventually(lambda: not is_running(pid))


def test_an_async_actors_constructor_error():
    with pytest.raises(ActorDiedError, match="ZeroDivisionError"):

        @ray.remote
        class Broken:
            def __init__(self):
                raise ZeroDivisionError

            async def ping(self):
                pass

        ray.get(Broken.remote().ping.remote())
