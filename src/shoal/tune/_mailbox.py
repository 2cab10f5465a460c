"""How the driver talks with the tasks that run trials.

Nobody can call a task, so it posts an event to the mailbox actor and waits for the driver's order.
"""

import enum
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal.tune._parcel import Parcel

if TYPE_CHECKING:
    from shoal.tune._resources import PlacementGroupFactory


class Event(enum.Enum):
    ARRIVED = enum.auto()  # With the node's id.
    IDLE = enum.auto()  # Ready for a trial. If it had one that was to go on, that has returned.
    RESULT = enum.auto()  # With the pickled result, and perhaps a checkpoint.
    SAVED = enum.auto()  # With a checkpoint.
    FILES = enum.auto()  # With the trial's folder.


class Order(enum.Enum):
    CONTINUE = enum.auto()
    BEGIN = enum.auto()  # With a reference to an assignment.
    SAVE = enum.auto()
    LEAVE = enum.auto()  # The trial stops or pauses.
    EXIT = enum.auto()


class Letter(NamedTuple):
    slot: int
    event: Event
    body: Any = None
    parcel: Parcel | None = None


class Assignment(NamedTuple):
    experiment_name: str
    trial_id: str
    trial_name: str
    resources: "PlacementGroupFactory"
    config: dict[str, Any]
    checkpoint: Parcel | None
    totals: dict[str, Any]  # The iterations and time up to that checkpoint.
    folder: str | None  # None on a node other than the driver's.
    sends_files: bool
    log_files: tuple[str, ...]
    changes_folder: bool


class Mailbox:
    def __init__(self) -> None:
        import asyncio  # It is slow to import, and only this process needs it.

        self._letters: list[Letter] = []
        self._has_letters = asyncio.Event()
        self._answers: dict[int, asyncio.Future[tuple[Order, Any]]] = {}

    async def post(self, letter: Letter) -> tuple[Order, Any]:
        import asyncio

        answer = self._answers[letter.slot] = asyncio.get_running_loop().create_future()
        self._letters.append(letter)
        self._has_letters.set()
        order: tuple[Order, Any] = await answer
        return order

    async def collect(self) -> list[Letter]:
        await self._has_letters.wait()
        self._has_letters.clear()
        letters, self._letters = self._letters, []
        return letters

    async def nap(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)

    async def answer(self, orders: list[tuple[int, Order, Any]]) -> None:
        for slot, order, body in orders:
            answer = self._answers.pop(slot, None)
            if answer is not None and not answer.done():
                answer.set_result((order, body))
