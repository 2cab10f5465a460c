"""The machines of one owner, wired together."""

from collections.abc import Callable

from shoal.exceptions import RayError
from shoal.owner.actors import Links
from shoal.owner.history import Journal
from shoal.owner.leases import Leases
from shoal.owner.members import Membership
from shoal.owner.records import Farewells, failure_of
from shoal.owner.references import References
from shoal.owner.tasks import Tasks
from shoal.wire.addresses import name_of
from shoal.wire.machine import Clock, Outbox, Router
from shoal.wire.messages import Job
from shoal.wire.questions import Questions


class Owner:
    def __init__(
        self,
        address: str,
        agent: str,
        job: Job,
        outbox: Outbox,
        clock: Clock,
        wake: Callable[[], None],
    ) -> None:
        self._outbox = outbox
        self.farewells = Farewells(wake)
        self.questions = Questions(outbox)
        self.members = Membership(agent)
        self.journal = Journal(outbox, clock)
        process_id = bytes.fromhex(name_of(address))
        self.references = References(address, process_id, outbox, self.farewells)
        self.tasks = Tasks(self.references, outbox, self.journal)
        self.leases = Leases(job, outbox, clock, self.references, self.tasks, self.members)
        self.links = Links(job, outbox, clock, self.references, self.tasks, self.members)

    def join(self, router: Router) -> None:
        router.add(
            self.questions, self.members, self.references, self.tasks, self.leases, self.links
        )

    @property
    def is_needed(self) -> bool:
        """Whether others would lose an object, a result or an actor if this process ended."""
        return self.references.has_loans or bool(self.tasks.pending) or self.links.has_dependants

    def post_farewells(self) -> None:
        queue, outbox = self.farewells.queue, self._outbox
        while queue:
            peer, message = queue.popleft()
            outbox[peer].append(message)

    def close(self, error: RayError) -> None:
        """Ends every wait with an error."""
        failure = failure_of(error)
        self.tasks.close(failure)
        self.references.close(failure)
        self.questions.close()

    def check(self) -> None:
        for machine in self.references, self.tasks, self.leases, self.links:
            machine.check()
