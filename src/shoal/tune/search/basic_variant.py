"""Grid and random search: the default."""

from typing import Any

from shoal.tune._checks import check_count, check_kind

__all__ = ["BasicVariantGenerator"]


class BasicVariantGenerator:
    """Goes through the grid `num_samples` times, drawing the other values afresh for each trial.

    Each of `points_to_evaluate` fixes some values for one of the first passes. With
    `constant_grid_search`, values are drawn once for each pass.
    """

    def __init__(
        self,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        check_kind("points_to_evaluate", points_to_evaluate, (list, tuple), "a list of dicts")
        for point in points_to_evaluate or ():
            check_kind("Each of points_to_evaluate", point, dict, "a dict")
        check_count("max_concurrent", max_concurrent, 0)
        self.points_to_evaluate = list(points_to_evaluate or ())
        self.max_concurrent = max_concurrent
        self.constant_grid_search = constant_grid_search
        self.random_state = random_state
