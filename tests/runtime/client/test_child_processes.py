"""A child of a driver, a task or an actor uses references and handles as its parent does."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy
import pytest
from support import PATIENCE_S, eventually, run_python

import shoal as ray
from shoal._runtime.client import current

METHODS = ["fork", "spawn", "forkserver"]
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module", autouse=True)
def runtime():
    ray.init("local", num_cpus=1, resources={"seat": 1})
    yield
    ray.shutdown()


@ray.remote
class Counter:
    count = 0

    def add(self, amount=1):
        self.count += amount
        return self.count


@ray.remote
def total(values):
    return int(sum(ray.get(values[0]))) if isinstance(values, list) else int(values.sum())


def get(refs):
    return ray.get(refs, timeout=PATIENCE_S)


def freed_event(ref):
    event = threading.Event()
    current.client.when_out_of_scope(ref._record, event.set)
    return event


def settle():
    """Returns once whatever was to be freed by now has been."""
    freed = freed_event(ray.put(0))
    assert freed.wait(PATIENCE_S)


def use_everything(large, small, pending, counter, parent):
    parent.recv()
    ready, _ = ray.wait([pending, small], num_returns=2, timeout=PATIENCE_S)
    own = ray.put(numpy.ones(50_000))
    answers = [len(ready), get(large).sum(), get(small), get(pending), get(counter.add.remote(5))]
    answers += get([total.remote(large), total.remote([small]), total.remote(own)])
    parent.send((answers, ray.get_runtime_context().get_job_id()))
    parent.recv()


def wait_for_parent(_, parent):
    parent.recv()


def receive(connection):
    assert connection.poll(PATIENCE_S)
    return connection.recv()


@pytest.mark.parametrize("method", METHODS)
def test_a_child_uses_what_its_parent_has_dropped_and_its_death_frees_it(method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    given = [ray.put(numpy.ones(100_000)), ray.put([1, 2]), total.remote(numpy.ones(3))]
    freed = [freed_event(ref) for ref in given]
    counter = Counter.options(name=f"counter-{method}").remote()
    child = context.Process(target=use_everything, args=(*given, counter, theirs), daemon=True)
    child.start()
    del given, counter
    settle()
    ours.send("go")
    answers, job_id = receive(ours)
    assert answers == [2, 100_000, [1, 2], 3, 5, 100_000, 3, 50_000]
    assert job_id == ray.get_runtime_context().get_job_id()
    assert not any(event.is_set() for event in freed)
    child.kill()
    assert all(event.wait(PATIENCE_S) for event in freed)
    eventually(lambda: f"counter-{method}" not in ray.util.list_named_actors())
    child.join()


def test_a_child_that_never_uses_the_runtime_does_not_connect_and_keeps_nothing_once_gone():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    ref = ray.put(1)
    freed = freed_event(ref)
    gc.freeze()  # As programs do, to keep their pages shared.
    child = context.Process(target=wait_for_parent, args=(ref, theirs), daemon=True)
    child.start()
    gc.unfreeze()
    del ref
    settle()
    assert not freed.is_set()
    assert len(os.listdir(f"/proc/{child.pid}/task")) == 1
    ours.send("go")
    assert freed.wait(PATIENCE_S)
    child.join()


def test_a_handle_that_an_idle_child_only_inherited_does_not_keep_other_work_waiting():
    seated = Counter.options(resources={"seat": 1})
    first = seated.remote()
    get(first.add.remote())
    with multiprocessing.get_context("fork").Pool(1):
        del first
        assert get(seated.remote().add.remote()) == 1


def sum_and_return(ref):
    return get(ref).sum(), ref


def call_and_forget(counter):
    for _ in range(20):
        counter.add.remote()


def job_id():
    return ray.get_runtime_context().get_job_id()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_references_pass_through_a_pool_both_ways_and_are_freed_while_it_lives(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(job_id).result(PATIENCE_S) == job_id()  # Without any reference.
        ref = ray.put(numpy.ones(100_000))
        freed = freed_event(ref)
        future = pool.submit(sum_and_return, ref)
        del ref
        answer, returned = future.result(PATIENCE_S)
        assert answer == get(returned).sum() == 100_000
        assert get(pool.submit(ray.put, "the child's").result(PATIENCE_S)) == "the child's"
        del future, returned
        assert freed.wait(PATIENCE_S)


def test_a_reference_that_nobody_receives_is_freed_with_its_queue():
    queue = multiprocessing.get_context("fork").Queue()
    ref = ray.put(1)
    freed = freed_event(ref)
    queue.put(ref)
    del ref
    queue.close()
    assert freed.wait(PATIENCE_S)


def test_a_childs_last_calls_are_not_lost_and_it_leaves_no_socket():
    counter, folder = Counter.remote(), current.client.site.folder
    get(counter.add.remote(0))
    before = set(os.listdir(folder))
    child = multiprocessing.get_context("fork").Process(target=call_and_forget, args=(counter,))
    child.start()
    child.join()
    eventually(lambda: get(counter.add.remote(0)) == 20)
    eventually(lambda: set(os.listdir(folder)) <= before)


def run_task_on(ref):
    return get(total.remote(ref))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_task_lends_its_only_cpu_to_the_work_that_its_child_waits_for(method):
    @ray.remote
    def parent(refs):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.map(run_task_on, [refs[0], ray.put(numpy.ones(4))])

    assert get(parent.remote([ray.put(numpy.ones(100_000))])) == [100_000, 4]


def test_a_fork_searches_the_heap_only_if_the_process_has_references():
    @ray.remote(max_calls=1, runtime_env={"env_vars": {"UNUSED": "worker"}})
    def searches_at_forks(borrowed):
        from shoal._runtime.client.children import forks

        def fork():
            with mock.patch.object(forks, "living_holders", wraps=forks.living_holders) as search:
                os.waitpid(os.fork() or os._exit(0), 0)
            return search.called

        without_own = fork()
        own = ray.put(1)  # noqa: F841
        return without_own, fork()

    assert ray.get(searches_at_forks.remote([ray.put(1)])) == (True, True)
    assert ray.get(searches_at_forks.remote([])) == (False, True)


def test_a_fork_is_safe_while_other_threads_use_the_runtime():
    @ray.remote
    def fork_often(counter):
        stop = threading.Event()

        def keep_busy():
            while not stop.is_set():
                get(counter.add.remote(0))
                print(end="", flush=True)

        def child():
            print(end="", flush=True)
            assert gc.isenabled() and signal.getsignal(signal.SIGINT) is handler
            get(counter.add.remote())

        handler = signal.getsignal(signal.SIGINT)
        threads = [threading.Thread(target=keep_busy) for _ in range(2)]
        for thread in threads:
            thread.start()
        children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(12)]
        for each in children:
            each.start()
        stop.set()
        for each in children:
            each.join(PATIENCE_S)
        return [each.exitcode for each in children], get(counter.add.remote(0))

    assert get(fork_often.remote(Counter.remote())) == ([0] * 12, 12)


def test_a_reference_that_the_program_pickles_itself_still_works_in_a_child():
    data = pickle.dumps(ray.put("kept"))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(get_pickled, (data,)) == "kept"


def get_pickled(data):
    return get(pickle.loads(data))


def test_a_forkserver_that_began_before_init_has_children_that_join():
    program = """
        import multiprocessing, os, shoal as ray
        context = multiprocessing.get_context("forkserver")
        with context.Pool(1) as early:
            for _ in range(2):
                ray.init("local", num_cpus=0)
                with context.Pool(1) as late:
                    print(late.apply(ray.nodes)[0]["NodeID"] == ray.nodes()[0]["NodeID"])
                print(early.apply(ray.get, (ray.put(7),)))
                ray.shutdown()
    """
    assert run_python(program).stdout.split() == ["True", "7"] * 2


def connect_and_get(address, ref, parent):
    ray.init(address, namespace="own")
    parent.send((get(ref), ray.get_runtime_context().namespace))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_that_connects_as_a_job_of_its_own_keeps_its_references(method):
    ours, theirs = multiprocessing.Pipe()
    arguments = current.client.site.cluster_address, ray.put(b"x" * 200_000), theirs
    child = multiprocessing.get_context(method).Process(target=connect_and_get, args=arguments)
    child.start()
    del arguments
    assert receive(ours) == (b"x" * 200_000, "own")
    child.join()


def test_a_child_gets_a_clear_error_when_its_parent_dies():
    program = """
        import os, sys, time, shoal as ray
        ray.init(sys.argv[1])
        never = ray.remote(resources={"missing": 1})(lambda: 1).remote()
        joined, has_joined = os.pipe()
        if os.fork():
            os.read(joined, 1)
            os._exit(0)
        ray.put(1)
        os.write(has_joined, b"!")
        for attempt in lambda: ray.get(never), ray.nodes:
            try:
                attempt()
            except ray.exceptions.RayError as error:
                print(error)
    """
    done = run_python(program, current.client.site.cluster_address)
    waiting, later = done.stdout.splitlines()
    assert "owner has exited" in waiting or "parent of this process has ended" in waiting
    assert "parent of this process has ended" in later


class Rows:
    """A dataset, which reads each row from the store and counts that with an actor."""

    def __init__(self, refs, counter):
        self.refs, self.counter = refs, counter

    def __len__(self):
        return len(self.refs)

    def __getitem__(self, index):
        get(self.counter.add.remote())
        return int(get(self.refs[index]).sum())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_reads_references_and_calls_an_actor_in_each_epoch(method):
    data = pytest.importorskip("torch.utils.data")
    workers, epochs = (2, 3) if method == "fork" else (1, 1)  # A spawned one imports torch.
    rows = Rows([ray.put(numpy.full(20_000, row)) for row in range(4)], Counter.remote())
    freed = [freed_event(ref) for ref in rows.refs]
    loader = data.DataLoader(rows, 2, num_workers=workers, multiprocessing_context=method)
    for _ in range(epochs):
        assert [int(each) for batch in loader for each in batch] == [0, 20_000, 40_000, 60_000]
    assert get(rows.counter.add.remote(0)) == 4 * epochs
    del rows, loader
    assert all(event.wait(PATIENCE_S) for event in freed)
