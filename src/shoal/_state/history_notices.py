"""What the control service has not kept, in the sentences that go with lists and pages."""

import time

from shoal._core.protocol.messages import HISTORY_LIMIT, HistoryGaps, TaskOutcome
from shoal._core.scheduling import phrases


def about_totals(gaps: HistoryGaps) -> list[str]:
    if not gaps.counted_since:
        return []
    return [
        f"Tasks that ended before {_date(gaps.counted_since)} are not known: the version of Shoal "
        "that ran the head until then did not save them."
    ]


def about_attempts(gaps: HistoryGaps) -> list[str]:
    unlisted = gaps.unlisted_attempts
    if not unlisted:
        return about_totals(gaps)
    parts = [f"{unlisted[each]:,} {each.lower()}" for each in TaskOutcome if each in unlisted]
    text = (
        f"The history keeps the latest {HISTORY_LIMIT:,} attempts and each function's latest "
        f"failures. {sum(unlisted.values()):,} older ones have been dropped ({', '.join(parts)}), "
        "and are still counted in the totals."
    )
    if gaps.restarted_at:
        text = (
            f"The head restarted at {_date(gaps.restarted_at)}, which only failures, their retries "
            f"and the totals outlast. {text}"
        )
    return [text, *about_totals(gaps)]


def about_actors(gaps: HistoryGaps) -> list[str]:
    if not gaps.forgotten_actors:
        return []
    return [f"The list lacks {phrases.counted(gaps.forgotten_actors, 'actor')} that died earlier."]


def about_programs(gaps: HistoryGaps) -> list[str]:
    if not gaps.forgotten_programs:
        return []
    programs = phrases.counted(gaps.forgotten_programs, "program")
    return [f"The list lacks {programs} that ended earlier."]


def _date(unix_time: float) -> str:
    return time.strftime("%F %T %Z", time.localtime(unix_time))
