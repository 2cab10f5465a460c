"""An agent on a virtual clock, with the test as the holder of its leases and its workers' host."""

import itertools
from collections import defaultdict
from unittest.mock import Mock

from shoal._core.agent.agent import Agent
from shoal._core.agent.scheduler.worker_limit import NO_WORKER_CAP
from shoal._core.protocol.addresses import AGENT, make_address
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import (
    ExitReason,
    Job,
    LeaseRequest,
    NodeInfo,
    NodeViews,
    ParkLease,
    WorkerExit,
    WorkerReady,
)
from shoal._core.protocol.questions import Questions
from shoal._core.protocol.tickets import AgentGate, WorkerGate
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import UNIT, ResourceSet, make_shape

DRIVER = make_address("driver", "here")
JOB = Job("job", DRIVER, namespace="", sys_path=(), cwd="", log_to_driver=True, as_ray=False)


def units(amounts):
    return {name: round(amount * UNIT) for name, amount in amounts.items()}


def request(amounts, **fields):
    return Request(make_shape(units(amounts)), **fields)


def view(name, amounts, **labels):
    pool = ResourcePool.of(ResourceSet.of(units(amounts)))
    return NodeView(name, make_address(AGENT, name), labels, pool)


class AgentRig:
    """The agent of a node with these amounts and labels, which knows of the other nodes given."""

    def __init__(self, amounts, *others, worker_cap=NO_WORKER_CAP, **labels):
        self.now = 0.0
        self.spawned = 0
        self.killed = []
        self.most_processes = float("inf")
        self.outbox = defaultdict(list)
        self.clock = Clock(lambda: self.now)
        self.agent = Agent(
            view("here", amounts, **labels),
            NodeInfo("127.0.0.1", "here", "here", is_head=True),
            self.outbox,
            self.clock,
            Questions(self.outbox),
            host=self,
            storage=Mock(),
            fence=Mock(),
            probe=Mock(),
            end_node=Mock(),
            worker_cap=worker_cap,
        )
        self.cluster = self.agent.cluster
        self.cluster.on_node_views("", NodeViews(list(others), []))
        self._queues = itertools.count(1)
        self._worker_gates = {}

    def spawn(self, job, environment, imports, threads):
        self.spawned += 1
        name = f"worker{self.spawned}"
        workers = self.agent.workers
        if len(workers.by_name) < self.most_processes:
            self.clock.after(0, workers.on_worker_ready, make_address(name, "here"), WorkerReady())
        else:
            exit = WorkerExit(ExitReason.SPAWN_FAILED)
            self.clock.after(0, self.agent.process_ended, name, exit, "the limit on processes")
        shared_word = 0

        def add(amount):
            nonlocal shared_word
            shared_word += amount
            return shared_word

        self._worker_gates[name] = WorkerGate(add)
        return name, AgentGate(add)

    def kill(self, name):
        self.killed.append(name)
        self.clock.after(0, self.agent.process_ended, name, WorkerExit())

    def ask(self, request, count=1, queue=0, job=JOB):
        """Asks for leases. Returns the number of the holder's queue."""
        queue = queue or next(self._queues)
        message = LeaseRequest(DRIVER, queue, job, request, count, prefer_local=False)
        self.agent.requests.on_lease_request(DRIVER, message)
        return queue

    def begin_task(self, lease):
        assert self._worker_gates[lease.worker.name].claim(lease.first_ticket)

    def finish(self, lease, is_final=True):
        """Parks a lease after its first task, for good unless told otherwise."""
        message = ParkLease(lease.number, lease.first_ticket, is_final)
        self.agent.task_leases.on_park_lease(DRIVER, message)

    def advance(self, seconds=0.0):
        until = self.now + seconds
        while self.clock.timers and self.clock.timers[0][0] <= until:
            self.now = max(self.now, self.clock.timers[0][0])
            self.clock.run_due()
        self.now = until

    def take(self, kind, peer=DRIVER):
        """Removes and returns the messages of one kind that were sent to a peer."""
        messages = self.outbox[peer]
        self.outbox[peer] = [message for message in messages if not isinstance(message, kind)]
        return [message for message in messages if isinstance(message, kind)]

    @property
    def leases(self):
        return list(self.agent.leases)
