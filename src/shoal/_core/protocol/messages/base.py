"""The kinds of message, and the few messages that every connection carries."""

import enum
from typing import Any, Generic, TypeVar

from msgspec import Struct

PROTOCOL_VERSION = 2

ReplyT = TypeVar("ReplyT")


class Part(Struct, array_like=True, gc=False):
    """A structure that travels inside a message."""


class Message(Struct, array_like=True, gc=False):
    """What one process sends to another. Each subclass gives its own number as `tag`."""


class RefusalReason(enum.IntEnum):
    """Why a question was refused."""

    NO_SUCH_NODE = 0
    NODE_IS_HEAD = 1
    NO_SUCH_JOB = 2
    JOB_ID_TAKEN = 3
    QUEUE_FULL = 4
    KEPT_SIZE_TOO_LARGE = 5
    JOB_NOT_ENDED = 6
    FILES_DELETED = 7
    FILES_UNREADABLE = 8
    KEY_VALUE_STORE_FULL = 9
    JOB_OF_ANOTHER_USER = 30
    NOTHING_TO_RUN_AGAIN = 31
    ARRAY_TOO_LARGE = 32
    RUN_OF_AN_ARRAY = 33
    OVER_QUOTA = 34
    NO_SUCH_ACCOUNT = 35
    DEPENDENCY_FAILED = 36


class Refusal(Part):
    """The reply to a question that cannot be carried out."""

    reason: RefusalReason  # For code to act on.
    message: str  # For the user to read.


class Answer(Message, tag=0):
    """Carries the reply to a `Question`. It is made by `Question.answer`."""

    number: int
    body: Any = None  # The asker decodes it as the type that its question declares.
    refusal: Refusal | None = None


class Question(Message, Generic[ReplyT], kw_only=True):
    """A message that gets one reply, whose type it declares, as in `Question[list[str]]`.

    One that may be refused says so: `Question[JobReport | Refusal]`.
    """

    number: int = 0  # Set by `Questions.ask`. It stays 0 if the sender wants no answer.

    @property
    def wants_answer(self) -> bool:
        return self.number != 0

    def answer(self, reply: ReplyT) -> Answer:
        """The message to send back to the asker."""
        if isinstance(reply, Refusal):
            return Answer(self.number, refusal=reply)
        return Answer(self.number, reply)


class Hello(Message, tag=1):
    """The first message on a connection. If its messages are numbered, it gets a `Hello` back."""

    sender: str
    receiver: str
    incarnation: int = 0  # The sender's, or 0 if it does not number its messages.
    expects: int = 0  # The receiver's incarnation, if the sender has heard it before.


class Rejected(Message, tag=2):
    """In place of a `Hello`: the wanted process is not here, or considers the caller dead."""


class Numbered(Message, tag=3):
    """Gives the number of the next message, and how many the sender has received."""

    first: int
    acknowledged: int
    wants_acknowledgement: bool


class BytesArrived(Message, tag=340):
    """Confirms so many more bytes of this connection, to a sender that paces itself."""

    count: int


class Ping(Question[None], tag=4):
    """Answered after everything that the receiver had already sent to the asker."""
