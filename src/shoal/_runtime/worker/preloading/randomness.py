"""Gives each warm worker the random numbers that it would have had after its own imports."""

import contextlib
import gc
import random
import sys
from collections.abc import Iterator
from typing import Any

from shoal._runtime.worker.preloading.noting import replacing
from shoal._runtime.worker.preloading.safety import NotPreloadable

_LARGEST_CHOSEN_SEED = 2**40  # Without one, PyTorch draws 64 bits.


class UnseededGenerators:
    """Python seeds its own generator anew after a fork, but not those that packages make."""

    def __init__(self) -> None:
        self._pythons: list[random.Random] = []
        self._sequences: list[Any] = []  # NumPy's `SeedSequence`s.
        self._bit_generators: list[Any] = []  # Those that were seeded from one of the sequences.
        self._modules: dict[str, Any] = {}  # A worker does not find them in `sys.modules`.

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        seed, urandom = random.Random.seed, vars(random)["_urandom"]
        entropies: set[int] = set()

        def noting_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._pythons = [other for other in self._pythons if other is not generator]
            if a is None:
                self._pythons.append(generator)
            seed(generator, a, version)

        def noting_urandom(size: int) -> Any:  # NumPy gets here through `secrets`.
            data = urandom(size)
            entropies.add(int.from_bytes(data))
            return data

        with (
            replacing(random.Random, "seed", noting_seed),
            replacing(random, "_urandom", noting_urandom),
        ):
            yield
        for name in sys.modules.keys() & {"numpy.random", "torch", "sympy"}:
            self._modules[name] = sys.modules[name]
        if entropies and "numpy.random" in self._modules:
            self._find_numpys(entropies)

    def seed_anew(self) -> None:
        for generator in self._pythons:
            generator.seed()
        for sequence in self._sequences:
            sequence.__init__(**sequence.state | {"entropy": None})
        for bits in self._bit_generators:
            bits.state = type(bits)(bits._seed_seq).state
        if numpy_random := self._modules.get("numpy.random"):
            numpy_random.seed()
        if torch := self._modules.get("torch"):
            torch.default_generator.seed()
        if sympy := self._modules.get("sympy"):  # PyTorch imports it.
            # It numbers its `Dummy` symbols from a random start, so that two processes' differ.
            sympy.Dummy._base_dummy_index = random.randrange(10**6, 9 * 10**6)

    def _find_numpys(self, entropies: set[int]) -> None:
        """Their classes are compiled, so they cannot be noted as they are made."""
        module = self._modules["numpy.random"]

        def is_unseeded(sequence: Any) -> bool:
            entropy = sequence.entropy if type(sequence) is module.SeedSequence else None
            return type(entropy) is int and entropy in entropies

        kinds = {module.SeedSequence, *module.BitGenerator.__subclasses__()}
        kind_ids = set(map(id, kinds))  # Not every class can be hashed.
        for found in [each for each in gc.get_objects() if id(type(each)) in kind_ids]:
            if is_unseeded(found):
                self._sequences.append(found)
            elif is_unseeded(getattr(found, "_seed_seq", None)):
                self._bit_generators.append(found)


@contextlib.contextmanager
def refusing_seeds() -> Iterator[None]:
    """A global generator must be seeded at the point where the worker imports the package."""
    while "random" in _seeded_modules():
        random.gauss()  # It keeps a second number for the next call, which seeding drops.
    before = _seeded_modules()
    yield
    if seeded := _seeded_modules() - before:
        raise NotPreloadable(f"it seeds {min(seeded)}")


def _seeded_modules() -> set[str]:
    seeded = set()
    if random.getstate()[-1] is None:
        seeded.add("random")
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and numpy_random.mtrand._rand._bit_generator._seed_seq is None:
        seeded.add("numpy.random")
    torch = sys.modules.get("torch")
    if torch and torch.initial_seed() <= _LARGEST_CHOSEN_SEED:
        seeded.add("torch")
    return seeded
