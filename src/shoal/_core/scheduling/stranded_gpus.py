"""Moves a group's bundles off the CPUs that free GPUs need. A GPU without a CPU is *stranded*."""

from collections import Counter
from collections.abc import Sequence

from shoal._core.scheduling.bundle_search import BundleChoice
from shoal._core.scheduling.fit import Fit, best_fit
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.placement import strands_gpus
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import GPU, amount_in


def leave_cpus_for_gpus(
    bundles: Sequence[Request], nodes: list[NodeView], choices: list[BundleChoice], *, packs: bool
) -> list[BundleChoice]:
    """The choices, with bundles that strand GPUs moved to where they strand none.

    A group that packs, and is split already, takes further nodes only if it then strands nothing.
    """
    used = sorted({choice.node for choice in choices})
    anywhere = _Moves(bundles, nodes, choices, packs, targets=range(len(nodes)))
    if anywhere.move_all() or not packs or len(used) == 1:
        return anywhere.choices
    within = _Moves(bundles, nodes, choices, packs, targets=used)
    within.move_all()
    return within.choices


class _Moves:
    """A working copy of a placement, whose bundles may move to the target nodes."""

    def __init__(
        self,
        bundles: Sequence[Request],
        nodes: list[NodeView],
        choices: list[BundleChoice],
        packs: bool,
        targets: Sequence[int],
    ) -> None:
        self.choices = choices.copy()
        self._bundles = bundles
        self._nodes = nodes
        self._packs = packs
        self._targets = targets
        self._counts = Counter(choice.node for choice in choices)
        self._left = {node: nodes[node].resource_pool.free.copy() for node in targets}
        for bundle, choice in zip(bundles, choices, strict=True):
            self._left[choice.node].take(bundle.shape, choice.devices)

    def move_all(self) -> bool:
        """Returns whether every bundle that stranded GPUs could move."""
        immovable: set[tuple[Request, int]] = set()
        for index in reversed(range(len(self._bundles))):  # The first ones tend to belong together.
            bundle, origin = self._bundles[index], self.choices[index].node
            if amount_in(bundle.shape, GPU) or (bundle, origin) in immovable:
                continue
            self._left[origin].give(bundle.shape, ())
            target = origin
            if strands_gpus(bundle.shape, self._left[origin]):
                target = self._best_target(bundle, origin)
                if target == origin:
                    immovable.add((bundle, origin))
            self._left[target].take(bundle.shape, ())
            self._counts[origin] -= 1
            self._counts[target] += 1
            self.choices[index] = BundleChoice(target, ())
        return not immovable

    def _best_target(self, bundle: Request, origin: int) -> int:
        suitable = [node for node in self._targets if self._suits(bundle, node, origin)]
        most_or_least = max if self._packs else min
        return most_or_least(suitable, key=self._counts.__getitem__, default=origin)

    def _suits(self, bundle: Request, node: int, origin: int) -> bool:
        if not self._packs and self._counts[node] >= self._counts[origin]:  # It would spread less.
            return False
        left = self._left[node]
        if left.lacks(bundle.shape) or strands_gpus(bundle.shape, left):
            return False
        return best_fit(bundle, self._nodes[node]).fit is Fit.NOW
