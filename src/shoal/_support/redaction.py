"""Keeps the secrets of a runtime environment out of listings and errors."""

import functools
import json
import re
from collections.abc import Mapping

HIDDEN = "<hidden>"

_SHORTEST_SECRET = 6  # Shorter values, such as "1" or "true", occur in any text by chance.
_CREDENTIALS = r'(?<=://)[^/\s"]+(?=@)'


@functools.lru_cache(64)  # A listing has the same one in many rows.
def redact_environment(description: str) -> str:
    """The description without variables' values, pickled code, or credentials in URLs."""
    if not description:
        return description
    spec = json.loads(description)
    if "env_vars" in spec:
        spec["env_vars"] = dict.fromkeys(spec["env_vars"], HIDDEN)
    if spec.get("worker_process_setup_hook", "").startswith("pickled:"):
        spec["worker_process_setup_hook"] = HIDDEN
    return re.sub(_CREDENTIALS, HIDDEN, json.dumps(spec, sort_keys=True))


def find_quoted_values(text: str, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables' values that occur in the text, each with its variable's name."""
    names = {value: name for name, value in variables.items() if len(value) >= _SHORTEST_SECRET}
    names.pop(HIDDEN, None)  # The variables have been redacted already.
    # Errors often show a value as `repr` does, with its special characters escaped.
    names |= {repr(value)[1:-1]: name for value, name in names.items()}
    return {value: name for value, name in names.items() if value in text}


def hide_quoted_values(text: str, names: Mapping[str, str]) -> str:
    """Puts ${NAME} in place of each value that `find_quoted_values` has found."""
    if not names:
        return text
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda found: f"${{{names[found[0]]}}}", text)


def redact_values(text: str, variables: Mapping[str, str]) -> str:
    """Puts ${NAME} in place of each variable's value, and hides credentials in URLs."""
    text = hide_quoted_values(text, find_quoted_values(text, variables))
    return re.sub(_CREDENTIALS, HIDDEN, text)


def redact_error(text: str, description: str) -> str:
    """For the error of a task or an actor that has this runtime environment."""
    return redact_values(text, json.loads(description or "{}").get("env_vars", {}))
