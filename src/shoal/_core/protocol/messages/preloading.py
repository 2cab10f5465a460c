"""What tells an agent which heavy packages a job's workers are going to import."""

from shoal._core.protocol.messages.base import Message
from shoal._core.protocol.messages.leases import Job


class DriverImporting(Message, tag=200):
    """The driver has begun to import this module, so its workers will probably need it too."""

    job: Job
    module: str


class WorkerImporting(Message, tag=201):
    """A function or an actor class has begun to import a module that was not preloaded."""

    driver: str
    name: str  # As in `ExpectedImports`.
    module: str


class StopPreloading(Message, tag=202):
    """A worker has changed something that the import of a preloaded package could have seen."""

    driver: str
