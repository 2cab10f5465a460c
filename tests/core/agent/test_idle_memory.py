"""An idle worker that holds much memory is retired, unless others need what it owns."""

import mmap
import os

from agent_rig import AgentRig, request

from shoal._core.protocol.messages import IsNeeded, Retire
from shoal._runtime.linux.memory import private_memory_exceeds

MIB = 2**20


def idle_worker(is_large):
    rig = AgentRig({"CPU": 1})
    rig.agent.idle_memory._is_large = lambda name: is_large
    rig.ask(request({"CPU": 1}))
    rig.advance()
    (lease,) = rig.leases
    rig.begin_task(lease)
    rig.advance(60)
    assert not rig.take(IsNeeded, lease.worker.address), "it is busy"
    rig.finish(lease)
    return rig, lease.worker.address


def answer(rig, worker, is_needed):
    (question,) = rig.take(IsNeeded, worker)
    rig.agent.on_answer(worker, question.answer(is_needed))


def test_it_is_retired_after_a_while_and_only_once_nobody_needs_it():
    rig, worker = idle_worker(is_large=True)
    rig.advance(4)
    assert not rig.take(IsNeeded, worker)
    rig.advance(10)
    answer(rig, worker, is_needed=True)
    rig.advance(5)
    assert not rig.take(Retire, worker)
    answer(rig, worker, is_needed=False)
    assert rig.take(Retire, worker)
    rig.agent.check()


def test_a_small_one_stays():
    rig, worker = idle_worker(is_large=False)
    rig.advance(60)
    assert not rig.take(IsNeeded, worker) and not rig.take(Retire, worker)


def test_memory_that_is_inherited_or_mapped_from_the_store_does_not_count():
    inherited = b"x" * (96 * MIB)
    (ready, is_ready), (go, may_go) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        store = mmap.mmap(-1, len(inherited))
        store.write(inherited)
        os.write(is_ready, b"!")
        os.read(go, 1)
        own = b"y" * (192 * MIB)
        os.write(is_ready, own[:1])
        os.read(go, 1)
        os._exit(0)
    try:
        os.read(ready, 1)
        assert not private_memory_exceeds(child, 128 * MIB)
        os.write(may_go, b"!")
        os.read(ready, 1)
        assert private_memory_exceeds(child, 128 * MIB)
    finally:
        os.write(may_go, b"!!")
        os.waitpid(child, 0)
