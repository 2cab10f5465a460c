"""Which packages are imported in fork servers, and which server each worker is forked from."""

import random

import pytest

from shoal._core.agent.workers import preloading
from shoal._core.agent.workers.preloading import PLAIN_SERVER, Preloader, PreloadKey
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import ExpectedImports
from shoal._support.heavy_packages import package_of

KEY = PreloadKey("driver", "setting")


class Host:
    """Fork servers whose imports end when the test says so."""

    def __init__(self):
        self.now = 0.0
        self.clock = Clock(lambda: self.now)
        self.preloader = Preloader(self.clock, self)
        self.servers = {}  # The modules of each.
        self.keys = {}
        self.importing = []
        self.forked = {}  # The modules that each worker was born with.

    def begin_import(self, server, parent, key, modules):
        inherited = self.modules_of(parent, key)
        self.servers[server], self.keys[server] = inherited | set(modules), key
        self.importing.append(server)

    def release_server(self, server):
        del self.servers[server]
        self.importing = [other for other in self.importing if other != server]

    def fork_worker(self, name, server):
        assert name not in self.forked
        self.forked[name] = self.modules_of(server, self.keys[name])

    def modules_of(self, server, key):
        if server == PLAIN_SERVER:
            return set()
        assert server not in self.importing and self.keys[server] == key
        return self.servers[server]

    def place(self, worker, *modules, key=KEY, name="f", likely=(), may_wait=True):
        self.keys[worker] = key
        self.preloader.place_worker(
            worker, key, ExpectedImports(name, modules, likely, may_wait=may_wait)
        )
        self.preloader.check()

    def succeed(self):
        server = self.importing.pop(0)
        packages = list(map(package_of, self.servers[server]))
        self.preloader.import_succeeded(server, packages, is_new=True)

    def fail(self):
        self.preloader.server_failed(self.importing[0])

    def wait(self, seconds):
        self.now += seconds
        self.clock.run_due()


@pytest.fixture
def host():
    return Host()


def test_workers_wait_for_one_import_and_an_empty_task_waits_for_none(host):
    host.place("a", "torch.nn")
    host.place("b", "torch.nn")
    host.place("empty")
    assert host.forked == {"empty": set()} and len(host.importing) == 1
    host.succeed()
    host.place("later empty")
    assert host.forked["a"] == host.forked["b"] == {"torch.nn"}
    assert host.forked["later empty"] == set() and not host.importing


def test_workers_stop_waiting_when_a_light_task_joins_their_queue(host):
    host.place("actor", "torch", name="Model")
    host.place("a", "torch")
    host.place("b", "torch", may_wait=False)
    assert host.forked == {"a": set(), "b": set()} and host.importing


@pytest.mark.parametrize("name", ["", "<lambda>"])
def test_nothing_is_learned_under_a_name_that_functions_share(host, name):
    host.preloader.learn("driver", name, "torch")
    host.place("a", name=name)
    assert host.forked == {"a": set()} and not host.importing


def test_a_worker_starts_cold_if_that_is_sooner(host):
    host.preloader.import_ahead(KEY, "torch")
    host.place("quick", "numpy")
    host.place("slow", "sklearn")
    assert host.forked == {"quick": set()}
    host.succeed()
    host.succeed()  # What a worker waits for comes first.
    assert host.forked["slow"] == {"torch", "sklearn"}


def test_a_worker_does_not_wait_for_what_is_only_likely(host):
    host.place("a", "ray.tune", likely=("torch",))
    host.succeed()
    host.place("b", "ray.tune")
    assert host.forked == {"a": {"ray.tune"}, "b": {"ray.tune"}} and host.importing


def test_one_more_module_of_a_package_is_preloaded_when_a_second_worker_needs_it(host):
    host.place("a", "sklearn")
    host.succeed()
    host.place("b", "sklearn.svm")
    assert host.forked["b"] == {"sklearn"} and not host.importing
    host.place("c", "sklearn.svm")
    host.succeed()
    assert host.forked["c"] == {"sklearn", "sklearn.svm"} and len(host.servers) == 1


def test_what_a_function_imported_is_preloaded_for_its_next_worker_only(host):
    host.preloader.learn("driver", "f", "torch")
    host.place("other", name="g")
    assert not host.importing
    host.place("same", name="f")
    host.succeed()
    assert host.forked == {"other": set(), "same": {"torch"}}


@pytest.mark.parametrize("ending", [Host.fail, lambda host: host.wait(preloading.IMPORT_TIMEOUT_S)])
def test_an_import_that_fails_or_hangs_is_not_tried_again_and_spoils_nothing(host, ending):
    host.place("a", "pandas")
    host.succeed()
    host.place("b", "torch")
    ending(host)
    host.place("c", "torch.nn", "pandas")
    assert host.forked == {"a": {"pandas"}, "b": set(), "c": {"pandas"}} and not host.importing


def test_the_least_recently_used_preload_makes_room(host):
    for number in [*range(preloading.MOST_PRELOADS), 0, 99]:
        host.place(f"at {host.now}", "torch", key=PreloadKey("driver", number))
        while host.importing:
            host.succeed()
        host.wait(1)
    assert {host.keys[server].setting for server in host.servers} == {0, 2, 3, 99}


@pytest.mark.parametrize(
    "cause",
    [
        lambda host: host.wait(preloading.IDLE_S),
        lambda host: host.preloader.driver_ended("driver"),
        lambda host: host.preloader.free_memory(),
    ],
)
def test_servers_go_when_idle_with_their_job_and_for_memory(host, cause):
    host.place("a", "torch")
    host.succeed()
    cause(host)
    assert not host.servers


def test_nothing_is_preloaded_for_a_while_after_memory_was_short(host):
    host.place("waiting", "torch")
    assert host.preloader.free_memory() and not host.preloader.free_memory()
    host.place("soon", "torch")
    assert host.forked == {"waiting": set(), "soon": set()} and not host.servers
    host.wait(preloading.PAUSE_S)
    host.place("later", "torch")
    assert host.importing


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_each_worker_is_forked_once_and_no_server_is_left(host, seed):
    chance = random.Random(seed)
    modules = ["numpy", "torch", "torch.nn", "ray.train.torch", "ray.data", "sklearn.svm", "mine"]
    workers = []
    for step in range(150):
        key = PreloadKey(chance.choice("ab"), chance.randrange(3))
        roll = chance.random()
        if roll < 0.4:
            workers.append(f"worker {step}")
            needed, likely = chance.sample(modules, chance.randrange(3)), chance.sample(modules, 1)
            host.place(workers[-1], *needed, key=key, likely=likely)
        elif roll < 0.5:
            host.preloader.import_ahead(key, chance.choice(modules))
        elif roll < 0.55:
            host.preloader.learn(key.driver, "f", chance.choice(modules))
        elif roll < 0.85 and host.importing:
            host.succeed()
        elif roll < 0.9 and host.servers:
            host.preloader.server_failed(chance.choice(list(host.servers)))
        elif roll < 0.92:
            chance.choice([host.preloader.driver_ended, host.preloader.stop_for])(key.driver)
        else:
            host.wait(chance.choice([1, 100]))
        host.preloader.check()
        assert len(host.servers) <= 2 * preloading.MOST_PRELOADS
    while host.clock.timers:
        host.wait(10)
    assert sorted(host.forked) == sorted(workers) and not host.servers
