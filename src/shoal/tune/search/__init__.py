"""Search algorithms: they choose the configs. `OptunaSearch` is in `search.optuna`."""

from shoal.tune.search.basic_variant import BasicVariantGenerator
from shoal.tune.search.sample import grid_search
from shoal.tune.search.searcher import ConcurrencyLimiter, Searcher

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "Searcher", "grid_search"]
