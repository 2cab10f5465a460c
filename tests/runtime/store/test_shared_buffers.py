"""NumPy, pandas and Arrow values are read-only views of shared memory."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from stock import echo

import shoal as ray
from shoal._runtime.serialization.layout import loads
from shoal._runtime.serialization.pickling import dumps

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.mark.parametrize("order", "CF")
def test_arrays_are_shared_aligned_and_read_only(order):
    array = np.arange(1_000_000).reshape(1000, 1000).copy(order)
    ref = ray.put({"weights": array})
    first, second = ray.get(ref)["weights"], ray.get(ref)["weights"]
    assert (first == array).all() and np.shares_memory(first, second)
    assert first.ctypes.data % 64 == 0
    with pytest.raises(ValueError):
        first.flags.writeable = True
    with pytest.raises(ValueError, match="read-only"):
        ray.get(ray.remote(lambda d: d["weights"].fill(0)).remote(ref))


@pytest.mark.parametrize(
    "array",
    [
        np.arange(3),
        np.zeros((0, 4)),
        np.array(5.0),
        np.arange(200_000)[::2],
        np.array(["a", None], object),
        np.arange(50_000).astype("datetime64[s]"),
        np.zeros(50_000, [("a", "i4"), ("b", ">f8")]),
        np.ma.masked_less(np.arange(50_000), 5),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_unusual_arrays_make_the_round_trip(array):
    back = ray.get(echo.remote(array))
    assert (type(back), back.dtype, back.tolist()) == (type(array), array.dtype, array.tolist())


@pytest.mark.parametrize("size", [10, 100_000])
def test_put_takes_a_copy(size):
    array = np.zeros(size)
    ref = ray.put(array)
    array += 1
    assert ray.get(ref).sum() == 0 and not ray.get(ref).flags.writeable


def test_a_data_frames_columns_are_shared():
    frame = pd.DataFrame({"x": np.arange(100_000), "y": 0.5, "s": "text"})
    ref = ray.put(frame)
    first, second = ray.get([ref, ref])
    pd.testing.assert_frame_equal(first, frame)
    assert np.shares_memory(first["x"].to_numpy(), second["x"].to_numpy())


def test_an_arrow_tables_buffers_are_shared():
    table = pa.table({"x": np.arange(100_000)})
    ref = ray.put(table)
    first, second = (ray.get(ref)["x"].chunk(0).buffers()[1] for _ in range(2))
    assert ray.get(ref).equals(table)
    assert first.address == second.address and not first.is_mutable


@pytest.fixture(scope="module")
def table():
    numbers = list(range(50_000))
    columns = {
        "number": [None if n % 7 == 0 else n for n in numbers],
        "text": [str(n) for n in numbers],
        "flag": [n % 3 == 0 for n in numbers],
        "list": [[n, n] for n in numbers],
        "struct": [{"a": n, "b": [str(n)]} for n in numbers],
        "category": pa.array(["ab"[n % 2] for n in numbers]).dictionary_encode(),
    }
    return pa.table(columns, metadata={"origin": "test"})


@pytest.mark.parametrize("start", [0, 30_003])
@pytest.mark.parametrize(
    "part",
    [lambda t: t, lambda t: t.to_batches()[0], lambda t: t["text"], lambda t: t["struct"].chunk(0)],
    ids=["table", "batch", "column", "array"],
)
def test_a_small_slice_of_arrow_data_leaves_the_rest_behind(table, part, start):
    piece = part(table).slice(start, 10)
    data = dumps(piece).to_bytes()
    assert len(data) < 10_000
    assert loads(data).equals(piece) and ray.get(echo.remote(piece)).equals(piece)
