"""What the control service has not kept, in the sentences that go with lists and pages."""

from collections import Counter

from shoal._core.protocol.messages import HISTORY_LIMIT, HistoryGaps, TaskOutcome
from shoal._core.scheduling import phrases
from shoal._support.times import format_time


def about_totals(gaps: HistoryGaps) -> list[str]:
    if not gaps.counted_since:
        return []
    return [
        f"Tasks that ended before {format_time(gaps.counted_since)} are not known: the version "
        "of Shoal that ran the head until then did not save them."
    ]


def about_attempts(gaps: HistoryGaps) -> list[str]:
    notices = []
    if earlier := gaps.unlisted_at_restart:
        which = "Failures" if earlier.keys() == {TaskOutcome.FINISHED} else "The latest failures"
        when = (
            f"restarted at {format_time(gaps.restarted_at)}" if gaps.restarted_at else "has ended"
        )
        notices.append(
            f"The head {when}. {which} were kept. Other "
            "attempts from before then are counted, but no longer listed: "
            f"{_by_outcome(earlier)}."
        )
    if later := Counter(gaps.unlisted_attempts) - Counter(earlier):
        notices.append(
            f"The history keeps the latest {HISTORY_LIMIT:,} attempts, and each function's latest "
            f"failures. {later.total():,} older ones have been dropped, and are only counted: "
            f"{_by_outcome(later)}."
        )
    return notices + about_totals(gaps)


def about_actors(gaps: HistoryGaps) -> list[str]:
    if not gaps.forgotten_actors:
        return []
    return [f"The list lacks {phrases.counted(gaps.forgotten_actors, 'actor')} that died earlier."]


def about_programs(gaps: HistoryGaps) -> list[str]:
    if not gaps.forgotten_programs:
        return []
    programs = phrases.counted(gaps.forgotten_programs, "program")
    return [f"The list lacks {programs} that ended earlier."]


def _by_outcome(counts: dict[TaskOutcome, int]) -> str:
    return ", ".join(f"{counts[each]:,} {each.lower()}" for each in TaskOutcome if each in counts)
