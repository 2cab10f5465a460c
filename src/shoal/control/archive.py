"""What the control service keeps for others: uploaded packages."""

from collections import OrderedDict
from collections.abc import Callable

from shoal.control.records import Records
from shoal.wire.machine import Outbox
from shoal.wire.messages import Answer, GetPackage, PutPackage

_SPARE_PACKAGE_BYTES = 2**30


class Packages:
    """A package is kept while its uploader lives or a job needs it, then while there is room."""

    def __init__(self, outbox: Outbox, records: Records, needed: Callable[[], set[str]]) -> None:
        self._needed = needed
        self._outbox = outbox
        self._records = records
        self._data = OrderedDict(records.restore("package", bytes))  # Least recently used first.
        self._users: dict[str, set[str]] = {}

    def on_put_package(self, peer: str, message: PutPackage) -> None:
        if message.data is not None:
            self._data[message.digest] = message.data
            self._records.save("package", message.digest, message.data)
        self._users.setdefault(peer, set()).add(message.digest)
        self._outbox[peer].append(Answer(message.number, message.digest in self._data))

    def on_get_package(self, peer: str, message: GetPackage) -> None:
        if message.digest in self._data:
            self._data.move_to_end(message.digest)
        self._outbox[peer].append(Answer(message.number, self._data.get(message.digest)))

    def on_peer_lost(self, peer: str) -> None:
        if (
            self._users.pop(peer, None)
            and sum(map(len, self._data.values())) > _SPARE_PACKAGE_BYTES
        ):
            in_use = self._needed().union(*self._users.values())
            spare = [digest for digest in self._data if digest not in in_use]
            excess = sum(len(self._data[digest]) for digest in spare) - _SPARE_PACKAGE_BYTES
            for digest in spare:
                if excess > 0:
                    excess -= len(self._data.pop(digest))
                    self._records.erase("package", digest)
