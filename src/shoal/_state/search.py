"""Finds tasks, actors and objects by whatever a page or a command shows of them."""

import functools
import re
from collections.abc import Callable

from shoal._core.ids import TASK_ID_SIZE, ObjectId, ProcessId, owner_of, task_number_of
from shoal._core.protocol.messages import ErrorSummary
from shoal._state.attempts import Attempt
from shoal._state.reader import Row, StateReader
from shoal._state.tasks import TaskRow, error_type_of

_ID_DIGITS = re.compile("[0-9a-f]{6,}")  # Fewer would match many ids by chance.
# The pages show a task's id as the start of its owner's id and its number: "3fa9c1·17".
SHORT_TASK_ID = re.compile(r"(?P<owner>[0-9a-f]{6})\s*[·.:-]\s*(?P<number>[0-9]{1,20}|init)?")


def task_search(cluster: StateReader, text: str) -> Callable[[Attempt], bool]:
    """A test of whether the text is in an attempt's name, its error, its id or a result's id."""
    text = text.strip().lower()
    has_id = _id_test(text)

    @functools.cache
    def is_in_error(error: ErrorSummary) -> bool:
        return text in error.text.lower() or text in error.headline.lower()

    def matches(attempt: Attempt) -> bool:
        if text in attempt.kind.name.lower() or (has_id is not None and has_id(attempt)):
            return True
        if attempt.error is None:
            return False
        if text in (error_type_of(attempt) or "").lower():
            return True
        if not is_in_error(attempt.error):
            return False
        row = TaskRow(attempt, cluster)  # A secret that is hidden in the error must not match.
        return text in f"{row.error_summary}\n{row.error_message}".lower()

    return matches


def actor_search(text: str) -> Callable[[Row], bool]:
    """A test of whether the text is in an actor's class, name, id or cause of death."""
    text = text.strip().lower()

    def matches(row: Row) -> bool:
        death = row.get("death_cause", {}).get("actor_died_error_context", {})
        words = [row["class_name"], row["name"], row["actor_id"], row.get("death_summary", "")]
        return any(text in word.lower() for word in (*words, death.get("error_message", "")))

    return matches


def object_search(text: str) -> Callable[[Row], bool]:
    """A test of whether the text is in an object's id, its maker, its owner or its holders."""
    text = text.strip().lower()
    short = SHORT_TASK_ID.fullmatch(text)

    def matches(row: Row) -> bool:
        if short is not None:
            object_id = ObjectId(bytes.fromhex(row["object_id"]))
            is_of_owner = owner_of(object_id).hex().startswith(short["owner"])
            if is_of_owner and short["number"] in (None, str(task_number_of(object_id))):
                return True
        words = [row["object_id"], row["made_by"], row["owner"]]
        for holder in row["holders"]:
            words += [holder["process"], holder["reason"], holder["actor_id"], holder["task_id"]]
        return any(text in word.lower() for word in words if word)

    return matches


def _id_test(text: str) -> Callable[[Attempt], bool] | None:
    if _ID_DIGITS.fullmatch(text):
        digits = text[: 2 * TASK_ID_SIZE]
        return lambda attempt: digits in attempt.task_id.hex() or digits in attempt.actor_id.hex()
    short = SHORT_TASK_ID.fullmatch(text)
    if short is None:
        return None
    owner, number = ProcessId(bytes.fromhex(short["owner"])), short["number"]

    def has_short_id(attempt: Attempt) -> bool:
        if not attempt.owner.startswith(owner):
            return False
        return number in (None, "init" if attempt.is_creation else str(attempt.number))

    return has_short_id
