"""Tensors arrive as from a plain pickle, but keep what they share and leave the rest behind."""

import copy
import ctypes
import io
import pickle
import random
import subprocess
import sys
import types
import warnings

import pytest
import torch

from shoal._runtime.serialization.layout import loads
from shoal._runtime.serialization.pickling import dumps
from shoal._runtime.serialization.tensors import storages

DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


class Tagged(torch.Tensor):
    pass


def send(value):
    pickled = dumps(value)
    return loads(pickled if isinstance(pickled, bytes) else pickled.to_bytes())


def stored_bytes(tensor):
    return tensor.untyped_storage().nbytes()


def random_view(rng, tensor):
    for _ in range(rng.randrange(4)):
        if not tensor.dim() or not tensor.numel():
            break
        dim = rng.randrange(tensor.dim())
        length = tensor.size(dim)
        start = rng.randrange(length)
        match rng.randrange(7):
            case 0:
                tensor = tensor.select(dim, start)
            case 1 | 2:
                part = slice(start, rng.randint(start, length), rng.randint(1, 3))
                tensor = tensor[(slice(None),) * dim + (part,)]
            case 3:
                tensor = tensor.transpose(0, dim)
            case 4:
                tensor = tensor.expand(2, *tensor.shape)
            case 5:
                tensor = tensor.unfold(dim, length - start, rng.randint(1, 3))
            case 6 if tensor.stride(-1) == 1 and tensor.element_size() > 1:
                tensor = tensor.view(torch.uint8)
    return tensor


def overwrite_storage_of(tensor, number):
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    once = [count if step else min(count, 1) for count, step in dims]
    tensor.as_strided(once, tensor.stride()).fill_(number)


@pytest.mark.parametrize("seed", range(4))
def test_random_views_keep_their_values_and_what_they_share(seed):
    rng = random.Random(seed)
    for _ in range(250):
        dtypes = rng.choices([torch.uint8, torch.int16, torch.int64], k=rng.randint(1, 2))
        bases = [torch.arange(210).to(dtype).view(5, 6, 7) for dtype in dtypes]
        views = [random_view(rng, rng.choice(bases)) for _ in range(rng.randint(1, 4))]
        received = send(views)
        for number in range(len(views) + 1):
            assert all(map(torch.equal, views, received))
            if number < len(views):
                overwrite_storage_of(views[number], number + 1)
                overwrite_storage_of(received[number], number + 1)
        if len(views) == 1:
            assert stored_bytes(received[0]) <= views[0].numel() * views[0].element_size()


@pytest.mark.parametrize(
    ("views", "elements"),
    [
        (lambda x: [x[7]], 100),
        (lambda x: [x[:, 7]], 200),
        (lambda x: [x[::2, 1:]], 100 * 99),
        (lambda x: [x[3].expand(50, 100)], 100),
        (lambda x: [x[:, 3].unfold(0, 10, 1)], 200),
        (lambda x: [x[0], x[199]], 200),
        (lambda x: [x[:2], x[1:3]], 300),
        (lambda x: [x[:, 0], x[::2, 9]], 300),
        (lambda x: [x[:, :2], x[:, 1:3], x[5:, 1]], 600),
        (lambda x: [x[:0]], 0),
    ],
)
def test_views_send_only_their_own_elements_in_one_storage(views, elements):
    sent = views(torch.rand(200, 100))
    received = send(sent)
    assert all(map(torch.equal, sent, received))
    assert len({each.untyped_storage().data_ptr() for each in received}) == 1
    assert stored_bytes(received[0]) == 4 * elements


@pytest.mark.filterwarnings("ignore")
def test_every_plain_dtype_keeps_its_bits():
    for dtype in DTYPES:
        if not str(dtype).startswith(("torch.q", "torch.bits")) and not is_under_a_byte(dtype):
            bits = torch.randint(2, (6, 4, dtype.itemsize), dtype=torch.uint8)
            whole, column = send(bits.view(dtype)), send(bits.view(dtype)[:, 1])
            assert whole.dtype == column.dtype == dtype
            assert torch.equal(whole.view(torch.uint8), bits)
            assert torch.equal(column.view(torch.uint8), bits[:, 1])


def is_under_a_byte(dtype):
    return "int" in str(dtype) and str(dtype).rpartition("int")[2] in list("1234567")


def unusual_tensors():
    plain = torch.rand(6, 8)
    noted = plain.clone()
    noted.note = {"other": plain[1]}
    trained = torch.nn.Parameter(plain.clone())
    trained.sum().backward()
    frozen = torch.nn.Parameter(plain.clone(), requires_grad=False)
    frozen.note = "frozen"
    scales, zeros = torch.rand(6) + 0.1, torch.zeros(6, dtype=torch.long)
    return {
        "scalar": torch.tensor(3.5),
        "attributes": noted,
        "subclass": noted.as_subclass(Tagged)[2:, ::2],
        "parameter": trained,
        "frozen": frozen,
        "computed": trained * 2,
        "lazy": torch.nn.UninitializedParameter(),
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.rand(4, 4, dtype=torch.complex128).conj()[:, 1],
        "negative": torch.rand(4, dtype=torch.complex64).conj().imag,
        "meta": torch.empty(3, 4, device="meta"),
        "coo": plain.to_sparse(),
        "csr": plain.to_sparse_csr(),
        "nested": torch.nested.nested_tensor([plain[:2], plain[3:]]),
        "quantized": torch.quantize_per_tensor(plain, 0.1, 3, torch.qint8)[1:, ::2],
        "by channel": torch.quantize_per_channel(plain, scales, zeros, 0, torch.quint8),
        "four bits": torch.quantize_per_tensor(plain, 0.1, 3, torch.quint4x2),
        "shared": plain.clone().share_memory_(),
    }


def describe(tensor):
    flags = tensor.requires_grad, tensor.is_leaf, tensor.is_conj(), tensor.is_neg()
    return type(tensor), repr(tensor), tensor.dtype, flags, repr(tensor.grad), repr(vars(tensor))


def test_unusual_tensors_arrive_as_from_a_plain_pickle():
    with warnings.catch_warnings(action="ignore"):
        tensors = unusual_tensors()
        lazy = tensors.pop("lazy")
        assert type(send(lazy)) is type(lazy)
        together = send(tensors)
        for name, tensor in tensors.items():
            wanted = describe(pickle.loads(pickle.dumps(tensor)))
            assert describe(send(tensor)) == describe(together[name]) == wanted, name
    assert together["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert not together["shared"].is_shared()


def test_a_model_with_tied_weights_trains_on_with_its_optimizer():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(64)).sum().backward()
        optimizer.step()
        return model(torch.ones(64))

    step(model, optimizer)
    assert torch.equal(step(*send((model, optimizer))), step(model, optimizer))
    state = send(model.state_dict())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()


def aligned_bytes(count):
    return storages.bytes_of(torch.arange(count // 8).untyped_storage())


def test_a_storage_over_foreign_memory_acts_like_any_other():
    def tensor():
        data = aligned_bytes(8192)
        made = torch.empty(0, dtype=torch.long).set_(storages.storage_over(data))
        made[0] = 5
        assert data[0] == 5, "it was copied"
        made[0] = 0
        return made

    wanted = torch.arange(1024)
    assert torch.equal(tensor().resize_(10**6)[:1024], wanted)
    assert torch.equal(tensor().share_memory_(), wanted)
    assert torch.equal(copy.deepcopy(tensor()), wanted)
    assert tensor().untyped_storage().resize_(0).nbytes() == 0
    file = io.BytesIO()
    torch.save(tensor(), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), wanted)


def test_an_unknown_version_of_torch_gets_a_copy(monkeypatch):
    monkeypatch.setattr(storages, "_find_fields", lambda: None)
    data = aligned_bytes(8192)
    storage = storages.storage_over(data)
    storage.fill_(1)
    assert storage.resizable() and data[0] == 0


@pytest.mark.parametrize(
    ("layout", "is_known"),
    [
        ("vtable count data size flags allocator", True),
        ("vtable count data data data size flags data allocator", True),
        ("vtable count data flags size allocator", False),
        ("vtable count data size allocator flags", False),
        ("vtable count data size data flags allocator", False),
        ("vtable count data size flags vtable data allocator", False),
        ("vtable count data flags allocator", False),
    ],
)
def test_nothing_is_written_to_a_storage_of_another_layout(monkeypatch, layout, is_known):
    def sample(is_own):
        values = {"vtable": 7, "count": 1, "size": storages._SAMPLE_BYTES}
        values |= {"flags": 256 * is_own, "allocator": 99 * is_own, "data": 1000 + len(made)}
        words = (ctypes.c_uint64 * 16)(*map(values.get, layout.split()))
        made.append((words, list(words)))
        return types.SimpleNamespace(_cdata=ctypes.addressof(words), resizable=lambda: True)

    made = []
    monkeypatch.setattr(storages, "_allocate", lambda size: sample(is_own=True))
    monkeypatch.setattr(storages, "_borrow", lambda data: sample(is_own=False))
    assert (storages._find_fields.__wrapped__() is not None) == is_known
    changed = {
        layout.split()[at]
        for words, before in made
        for at, word in enumerate(before)
        if words[at] != word
    }
    assert changed == ({"flags", "allocator"} if is_known else set())


def test_the_senders_tensor_can_still_be_resized():
    tensor = torch.zeros(10)
    send([tensor, tensor[::2]])
    assert tensor.resize_(1000).numel() == 1000


def test_other_values_do_not_import_torch():
    program = (
        "import enum, sys; from shoal._runtime.serialization.pickling import dumps;"
        "dumps(enum.Enum('E', 'a').a); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
