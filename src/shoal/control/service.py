"""The machines of the control service, wired together."""

from shoal.control.actors import Actors
from shoal.control.archive import Chronicle, Packages
from shoal.control.groups import Groups
from shoal.control.nodes import Nodes
from shoal.wire.machine import Clock, Outbox, Router
from shoal.wire.messages import Answer, Identify
from shoal.wire.questions import Questions


class Control:
    def __init__(self, cluster_id: str, outbox: Outbox, clock: Clock) -> None:
        self._cluster_id = cluster_id
        self._outbox = outbox
        self.questions = Questions(outbox)
        self.nodes = Nodes(outbox, clock, self.questions)
        self.actors = Actors(outbox, self.nodes, self.questions)
        self.groups = Groups(outbox, clock, self.nodes)
        self.packages = Packages(outbox)
        self.chronicle = Chronicle(outbox)

    def join(self, router: Router) -> None:
        router.add(self, self.questions, self.nodes, self.actors, self.groups)
        router.add(self.packages, self.chronicle)

    def on_identify(self, peer: str, message: Identify) -> None:
        self._outbox[peer].append(Answer(message.number, self._cluster_id))

    def check(self) -> None:
        self.actors.check()
        self.groups.check()
