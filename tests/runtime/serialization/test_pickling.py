"""A value arrives as it would from one `cloudpickle.dumps` and `loads` of the whole.

Random scripts send random values to two receivers, one by each way, and change their classes in
between. Each receiver describes what it got, what shares with what, and what the methods return.
"""

import collections
import functools
import multiprocessing
import pickle
import random
import sys
import types

import cloudpickle
import pytest

from shoal._runtime.serialization import classes
from shoal._runtime.serialization.layout import loads
from shoal._runtime.serialization.pickling import dumps

SCRIPT = """
import abc, collections, dataclasses, enum, functools, typing

UNSET, ITEMS, WORD, PAIR, NUMBER, TOTAL = object(), [1], "two words", (1, "b c"), 1, 0

def helper(default=0, *, keyword=0):
    return default, keyword, NUMBER, getattr(helper, "tag", None)

def add():
    global TOTAL
    TOTAL += 1
    return TOTAL

def total():
    return TOTAL

def closure(value):
    return lambda self: (value, self.held is value)

class Base:
    inherited = 0
    def __init__(self, held=None):
        self.held = held

class Constant(Base):
    number = 0
    def probe(self):
        return self.number, self.inherited, helper(), self.held is WORD, self.held is PAIR

class Sentinel(Base):
    def probe(self):
        return self.held is UNSET

class Appending(Base):
    table = {"items": ITEMS}
    def probe(self):
        self.table["items"].append(0)
        return len(self.table["items"]), self.held is self.table["items"]

class Adding(Base):
    def probe(self):
        return add()

class Reading(Base):
    def probe(self):
        return total()

class Counting(Base):
    count = 0
    def probe(self):
        type(self).count += 1
        return self.count

class Closing(Base):
    probe = closure(WORD)

class Defaulted(Base):
    def probe(self):
        return self.held is self.DEFAULT
Defaulted.DEFAULT = Base()

class Configured(Base):
    def probe(self):
        settings.rate += 1
        return settings.rate, self.held is settings

class Registry(Base):
    made = 0
    def __init_subclass__(cls):
        Registry.made += 1

class Registered(Registry):
    def probe(self):
        return self.made

@dataclasses.dataclass
class Data:
    held: typing.Optional[int] = None
    mode: str = WORD
    more: list[int] = dataclasses.field(default_factory=list)
    def probe(self):
        return self.mode is Data.mode, [field.name for field in dataclasses.fields(self)]

@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    held: object = None
    def probe(self):
        return NUMBER

class Colour(enum.Enum):
    RED = "red"
    def probe(self):
        return self is Colour.RED, NUMBER

class Shape(abc.ABC, Base):
    @property
    def area(self):
        return NUMBER
    @classmethod
    def make(cls):
        return cls.inherited
    def probe(self):
        return self.area, self.make()

class Bag(list):
    def __init__(self, held=None):
        super().__init__([held])
    def probe(self):
        return self[0] is PAIR, NUMBER

class Table(dict):
    def __init__(self, held=None):
        super().__init__(key=held)

class Text(str):
    def __new__(cls, held=None):
        return super().__new__(cls, "text")

Named = collections.namedtuple("Named", "held")
"""
# Some are repeated, to be chosen more often.
CLASSES = [
    "Constant",
    "Constant",
    "Constant",
    "Sentinel",
    "Appending",
    "Adding",
    "Reading",
    "Counting",
    "Closing",
    "Defaulted",
    "Configured",
    "Registered",
    "Data",
    "Data",
    "Frozen",
    "Shape",
    "Bag",
    "Table",
    "Text",
    "Named",
]
LEAVES = [
    "None",
    "7",
    "2.5",
    "b'bytes'",
    "bytearray(3)",
    "{1, 2}",
    "'held'",
    "Colour.RED",
    "Constant",
    "UNSET",
    "ITEMS",
    "WORD",
    "PAIR",
    "Defaulted.DEFAULT",
    "settings",
    "helper",
    "add",
    "total",
    "(lambda: NUMBER)",
    "functools.partial(helper, 1)",
    "Constant().probe",
    "bytes(200_000)",
]
CHANGES = [
    "NUMBER += 1",
    "TOTAL += 1",
    "ITEMS.append(2)",
    "WORD = WORD + '!'",
    "UNSET = object()",
    "Constant.number += 1",
    "Base.inherited += 1",
    "settings.rate += 1",
    "helper.tag = NUMBER",
    "helper.__defaults__ = (NUMBER,)",
    "helper.__kwdefaults__['keyword'] += 1",
    "Closing.probe.__closure__[0].cell_contents = PAIR",
    "Closing.probe = closure(UNSET)",
    "Reading.probe.__code__ = (lambda self: -total()).__code__",
    "Constant.inherited = -1",
    "Data.__dataclass_fields__['held'].name += '_'",
]


def as_bytes(value):
    pickled = dumps(value)
    return pickled if isinstance(pickled, bytes) else pickled.to_bytes()


def describe(value, seen):
    """Plain data that is equal for values of the same shape, sharing and behaviour."""
    if value is None or type(value) in (int, float, bool):
        return value
    if id(value) in seen:
        return "seen", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, type | types.ModuleType):
        return value.__name__
    parts = [type(value).__name__]
    if isinstance(value, str | bytes | bytearray | set):
        parts.append(sorted(value) if len(value) < 100 else len(value))
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        parts += [describe(item, seen) for item in items]
    if hasattr(value, "held"):
        parts.append(describe(value.held, seen))
    if hasattr(value, "probe"):
        parts.append(repr(value.probe()).split(" at 0x")[0])
    elif callable(value):
        parts.append(value())
    return parts


def receive(pipe, load):
    kept = collections.deque(maxlen=3)  # What came earlier is looked at again.
    while (pickled := pipe.recv()) is not None:
        kept.append(load(pickled))
        pipe.send([describe(value, {}) for value in kept])


@pytest.fixture(scope="module")
def receivers():
    context = multiprocessing.get_context("spawn")
    pipes = []
    processes = []
    for load in loads, cloudpickle.loads:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=receive, args=(theirs, load), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    yield pipes
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def script(monkeypatch):
    settings = types.ModuleType("settings_of_a_script")
    settings.rate = 0
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    cloudpickle.register_pickle_by_value(settings)
    variables = {"__name__": "__main__", "settings": settings}
    exec(SCRIPT, variables)
    yield variables
    cloudpickle.unregister_pickle_by_value(settings)


def random_expression(rng, names, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(LEAVES[:2] if rng.random() < 0.5 else LEAVES)
    first, second = (random_expression(rng, names, depth - 1) for _ in range(2))
    if rng.random() < 0.7:
        return f"{rng.choice(names)}({first})"
    return rng.choice([f"[{first}, {second}]", f"[{first}] * 2", f"dict(a={first}, b={second})"])


@pytest.mark.parametrize("seed", range(20))
def test_a_value_arrives_as_it_would_from_cloudpickle(receivers, script, seed):
    rng, history = random.Random(seed), []
    names = rng.sample(CLASSES, 4)
    expressions = [random_expression(rng, names, rng.randint(1, 3)) for _ in range(6)]
    for _ in range(25):
        if rng.random() < 0.3:
            history.append(rng.choice(CHANGES))
            exec(history[-1], script)
        history.append(rng.choice(expressions))
        value = eval(history[-1], script)
        for pipe, dump in zip(receivers, (as_bytes, cloudpickle.dumps), strict=True):
            pipe.send(dump(value))
        ours, oracle = (pipe.recv() for pipe in receivers)
        assert ours == oracle, history


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_to_a_class_is_missed(receivers, script, change):
    for statement in "pass", change:
        exec(statement, script)
        for name in "Constant", "Closing", "Reading", "Data", "Shape":
            value = script[name](script["PAIR"] if name == "Closing" else None)
            for pipe, dump in zip(receivers, (as_bytes, cloudpickle.dumps), strict=True):
                pipe.send(dump(value))
            ours, oracle = (pipe.recv() for pipe in receivers)
            assert ours == oracle, name


@pytest.mark.parametrize("source", ["Constant()", "Frozen()", "Colour.RED", "Shape()", "Named(1)"])
def test_a_constant_class_is_pickled_once(script, source, monkeypatch):
    value = eval(source, script)
    monkeypatch.setattr(classes, "forget", lambda: None)
    first = dumps(value)
    monkeypatch.setattr(classes, "PickledClasses", None)
    assert dumps(value) == first


def test_a_cached_function_travels_by_name_if_it_can():
    @functools.lru_cache(maxsize=7)
    def triangle(n):
        return n and n + triangle(n - 1)

    copy = loads(dumps(triangle))
    assert copy(4) == 10 and copy.cache_info() == (0, 5, 7, 5)
    assert triangle.cache_info().currsize == 0
    assert pickle.loads(dumps(importable)) is importable


@functools.cache
def importable():
    return 1
