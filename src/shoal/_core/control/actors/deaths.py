"""What is remembered of dead actors, so that a late caller still learns why one died."""

import enum
import pickle
from collections import deque
from collections.abc import Iterator

from shoal._core.control.records import Records, SavedDeath
from shoal._core.ids import ActorId
from shoal._core.protocol.error_summaries import summarize_error
from shoal._core.protocol.messages import ActorProfile, ActorRecord, ActorState, ActorUpdate
from shoal.exceptions import ActorDiedError

_DEAD_KEPT = 10_000


class DeathReason(enum.StrEnum):
    """Why an actor died, under the names that Ray's state API has."""

    UNSPECIFIED = "UNSPECIFIED"
    OUT_OF_SCOPE = "OUT_OF_SCOPE"
    RAY_KILL = "RAY_KILL"
    WORKER_DIED = "WORKER_DIED"
    NODE_DIED = "NODE_DIED"
    OWNER_DIED = "OWNER_DIED"


class DeadActors:
    """The actors that died most recently.

    When there are too many, the class with the most deaths of one sort (failures, or others) loses
    its oldest. So actors that end as they should never push out the only one that failed.
    """

    def __init__(self, records: Records) -> None:
        self.profiles: dict[ActorId, ActorProfile] = {}
        self._records = records
        self._deaths: dict[ActorId, SavedDeath] = {}
        self._by_class: dict[tuple[str, bool], deque[ActorId]] = {}  # And by `has_failed`.
        self._dropped = records.restore("dropped actors", int).get("", 0)
        for key, death in records.restore("death", SavedDeath).items():
            self._index(ActorId(bytes.fromhex(key)), death)

    def __contains__(self, actor_id: ActorId) -> bool:
        return actor_id in self._deaths

    @property
    def forgotten(self) -> int:
        """How many dead actors have no profile: those dropped, and those of an earlier version."""
        return self._dropped + len(self._deaths) - len(self.profiles)

    def add(self, profile: ActorProfile, reason: DeathReason, death: SavedDeath) -> None:
        actor_id = profile.info.actor_id
        profile.death = summarize_error(death.error)
        profile.death_reason = reason.value
        profile.has_failed = not death.is_intended and reason is not DeathReason.OWNER_DIED
        death.profile = profile
        if len(self._deaths) >= _DEAD_KEPT:
            self._drop_one()
        self._index(actor_id, death)
        self._records.save("death", actor_id.hex(), death)

    def _index(self, actor_id: ActorId, death: SavedDeath) -> None:
        self._deaths[actor_id] = death
        key = ("", False)
        if (profile := death.profile) is not None:
            self.profiles[actor_id] = profile
            key = (profile.info.class_name, profile.has_failed)
        self._by_class.setdefault(key, deque()).append(actor_id)

    def _drop_one(self) -> None:
        key, largest = max(self._by_class.items(), key=lambda item: len(item[1]))
        oldest = largest.popleft()
        if not largest:
            del self._by_class[key]
        del self._deaths[oldest]
        self.profiles.pop(oldest, None)
        self._dropped += 1
        self._records.erase("death", oldest.hex())
        self._records.save("dropped actors", "", self._dropped)

    def update_for(self, actor_id: ActorId) -> ActorUpdate:
        """What a caller is told of an actor that is dead, or not known at all."""
        death = self._deaths.get(actor_id)
        if death is None:
            error = ActorDiedError("The cluster has no record of it.", actor_id.hex())
            death = SavedDeath(restarts=0, error=pickle.dumps(error))
        return ActorUpdate(actor_id, ActorState.DEAD, death.restarts, error=death.error)

    def records_of(self, id_prefixes: tuple[str, ...]) -> Iterator[ActorRecord]:
        for actor_id, death in self._deaths.items():
            if actor_id.hex().startswith(id_prefixes):
                profile = self.profiles.get(actor_id)
                yield ActorRecord(
                    actor_id,
                    ActorState.DEAD,
                    request=profile.request if profile else None,
                    error=death.error,
                    is_death_intended=death.is_intended,
                )
