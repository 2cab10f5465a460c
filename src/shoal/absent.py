"""Says why a part of Ray is missing, whether it is imported as `ray.x` or as `shoal.x`."""

import sys
import types
from collections.abc import Iterator, Sequence

OUT_OF_SCOPE = {"data": "Ray Data", "train": "Ray Train", "serve": "Ray Serve", "rllib": "RLlib"}
_INSTEAD = {
    "data": "shoal.pandas has data frames",
    "train": "shoal.tune has report and Checkpoint",
    "rllib": "shoal.rl has Ape-X DQN",
}


def out_of_scope(part: str) -> str:
    instead = f" ({_INSTEAD[part]})" if part in _INSTEAD else ""
    return f"{OUT_OF_SCOPE[part]} is out of scope for Shoal{instead}."


class Absent:
    """The last finder. It raises a better error, yet lets `find_spec` answer None."""

    def __init__(self) -> None:
        self.packages: tuple[str, ...] = ()  # Those that stand in for Ray's.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> None:
        package, _, part = name.partition(".")
        stands_in = name.startswith(self.packages)
        if part in OUT_OF_SCOPE and (stands_in or package == "shoal"):
            reason = out_of_scope(part)
        elif stands_in:
            reason = "`ray` is Shoal here, and Shoal does not have this part of Ray"
        else:
            return
        importers = [frame.f_code.co_name for frame in _import_frames(sys._getframe(1))]
        if "find_spec" not in importers:
            # `from ray import x` replaces an error that bears the module's name with its own.
            known_as = None if "_handle_fromlist" in importers else name
            raise ModuleNotFoundError(f"No module named {name!r}: {reason}", name=known_as)


def _import_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """The frames of the import system through which a finder has been called."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("importlib"):
        yield frame
        frame = frame.f_back


FINDER = Absent()
