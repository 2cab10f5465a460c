"""Uploaded packages: the zipped `working_dir` and `py_modules` of runtime environments."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from shoal._core.control.records import Records
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import GetPackage, PutPackage

_SPARE_PACKAGE_BYTES = 2**30


class PackageStore:
    """A package is kept while its uploader lives or a job needs it, then while there is room.

    One that only submitted jobs have used goes when the last of those is deleted.
    """

    def __init__(self, outbox: Outbox, records: Records) -> None:
        self._outbox = outbox
        self._records = records
        self._data = OrderedDict(records.restore("package", bytes))  # Least recently used first.
        self._users: dict[str, set[str]] = {}  # The digests that each live process has put.
        # Uploads that no job has taken over: a driver's, or one whose job is about to be submitted.
        self._other_uses = Counter(self._data.keys())
        self._early_uses = Counter[str]()  # The job API's, whose jobs have yet to be submitted.

    def __contains__(self, digest: str) -> bool:
        return digest in self._data

    def hand_over(self, digests: Iterable[str]) -> None:
        """These uploads were made for a job that has now been submitted."""
        uses = Counter(digests)
        self._other_uses -= uses
        self._early_uses -= uses

    def discard(self, digests: Iterable[str]) -> None:
        """No submitted job names these any more. They go, unless they have had other uses."""
        for digest in digests:
            if digest in self._data and not self._other_uses[digest] + self._early_uses[digest]:
                self._remove(digest)

    def on_put_package(self, peer: str, message: PutPackage) -> None:
        if message.data is not None:
            self._data[message.digest] = message.data
            self._records.save("package", message.digest, message.data)
        if message.digest in self._data:
            uses = self._early_uses if message.is_early else self._other_uses
            uses[message.digest] += 1
        self._users.setdefault(peer, set()).add(message.digest)
        self._outbox[peer].append(message.answer(message.digest in self._data))

    def on_get_package(self, peer: str, message: GetPackage) -> None:
        if message.digest in self._data:
            self._data.move_to_end(message.digest)
        self._outbox[peer].append(message.answer(self._data.get(message.digest)))

    def peer_lost(self, peer: str, needed: Callable[[], set[str]]) -> None:
        """Drops unused packages if there are too many. `needed` gives those of submitted jobs."""
        had_packages = self._users.pop(peer, None)
        if had_packages and sum(map(len, self._data.values())) > _SPARE_PACKAGE_BYTES:
            in_use = needed().union(*self._users.values())
            spare = [digest for digest in self._data if digest not in in_use]
            excess = sum(len(self._data[digest]) for digest in spare) - _SPARE_PACKAGE_BYTES
            for digest in spare:
                if excess > 0:
                    excess -= len(self._data[digest])
                    self._remove(digest)

    def _remove(self, digest: str) -> None:
        del self._data[digest], self._other_uses[digest], self._early_uses[digest]
        self._records.erase("package", digest)
