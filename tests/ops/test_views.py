"""Ops that only move values: views, indexing, assignment, joining and splitting."""

import pytest

import hangsafe as hs
from tests.reference import ALL_TYPES, Input, cases, check, given, integers

TYPES = ("float32", "bfloat16", "int64")

VIEWS = {
    "reshape": lambda m, x: x.reshape(6, -1),
    "flatten": lambda m, x: m.flatten(x, 1),
    "view": lambda m, x: x.contiguous().view(-1, 5, 2),
    "permute": lambda m, x: x.permute(3, 0, 2, 1).reshape(-1),
    "transpose": lambda m, x: x.transpose(1, -1).contiguous(),
    "squeeze": lambda m, x: x[:1, :, :1].squeeze().unsqueeze(-1).squeeze(0),
    "expand": lambda m, x: x[:, :1].expand(3, -1, 7, 4, 5),
    "channels_last": lambda m, x: x.transpose(1, 2).contiguous(memory_format=m.channels_last).clone(),
    "integers": lambda m, x: x[1, -1],
    "one-element": lambda m, x: x[1, 2, -3, 4],
    "slices": lambda m, x: x[:, 1:, ::3, -4:-1],
    "ellipsis-and-none": lambda m, x: x[None, ..., None, 2],
    "slice-of-slice": lambda m, x: x[1:, :, 1:][:, ::2, 1:, 1::2],
    "empty-slice": lambda m, x: x[:, 7:].reshape(0, 4),
    "list": lambda m, x: x[:, [2, 0, 0, -1]],
    "split": lambda m, x: x.split(2, dim=-1),
    "split-sizes": lambda m, x: m.split(x, [1, 0, 3], 2),
    "unbind": lambda m, x: x.unbind(0),
    "narrow": lambda m, x: x.narrow(-1, 1, 3)[0, 1].t(),
    "flip": lambda m, x: m.flip(x, (0, -1)),
    "repeat": lambda m, x: x.repeat(2, 1, 3, 1, 2),
    "like-another": lambda m, x: x[:1].expand_as(x).contiguous().view_as(x.flatten()),
    "chunk": lambda m, x: x.chunk(2, 1),
}


@cases(VIEWS)
def test_view(device, case):
    check(device, case, Input((2, 3, 4, 5), layout="channels_last"), dtypes=TYPES)


def index(shape, size, **options):
    return Input(shape, integers(-size, size), "int64", **options)


@cases(
    {
        "rows": (lambda m, x, i: x[i], (7, 19), index((11,), 7)),
        "table": (lambda m, x, i: x[i], (5, 8), index((3, 4), 5, layout="transposed")),
        "inner": (lambda m, x, i: x[:, i, 1:], Input((3, 5, 4), layout="strided"), index((6,), 5)),
        "pairs": (lambda m, x, i, j: x[i, j], (5, 7), index((9,), 5), index((9,), 7)),
        "broadcast-pairs": (lambda m, x, i, j: x[:, i, j], (2, 5, 7), index((3, 1), 5), index((4,), 7)),
        "pairs-apart": (lambda m, x, i, j: x[i, :, j], (5, 3, 7), index((4,), 5), index((4,), 7)),
        "index_select": (lambda m, x, i: m.index_select(x, 1, i), (3, 5, 4), given([4, 0, 0], dtype="int64")),
        "mask": (lambda m, x, mask: x[mask], (7, 5, 3), Input((7, 5), dtype="bool")),
        "0d": (lambda m, x, i: x[i], (5, 3), index((), 5)),
        "none": (lambda m, x, i: x[i], (5, 3), index((0,), 5)),
        "int32": (lambda m, x, i: x[i], (5, 3), given([4, 0], dtype="int32")),
        "many-repeats": (lambda m, x, i: x[i], (5, 16), index((9001,), 5)),
    }
)
def test_indexing_by_tensors(device, case):
    check(device, *case, dtypes=(*TYPES, "float16"))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gather(device, dim):
    positions = Input((4, 3, 5), integers(0, 5), "int64")
    check(device, lambda m, x, i: m.gather(x, dim, i), Input((5, 5, 5), layout="transposed"), positions)


def test_every_type_can_be_moved(device):
    check(device, lambda m, x, i: m.cat([x[i], x.T]), (5, 5), index((3,), 5), dtypes=ALL_TYPES)


@pytest.mark.parametrize("wrong", [3, -4])
def test_index_out_of_range(device, wrong):
    x = hs.tensor([1.0, 2.0, 3.0], device=device)
    with pytest.raises(IndexError):
        x[hs.tensor([0, wrong], device=device)].sum().item()
    assert x[hs.tensor([0, -1], device=device)].sum().item() == 4


@cases(
    {
        "row": (1, (5,)),
        "block": ((slice(1, 3), slice(None, None, 2)), (2, 3)),
        "broadcast": ((..., slice(2, None)), (4, 1)),
        "one-element": ((-1, 2), ()),
        "nothing": (slice(4, None), (5,)),
    }
)
def test_assignment(device, case):
    key, shape = case

    def assign(m, x, values):
        y = x.clone()
        y[key] = values
        return y

    check(device, assign, (4, 5), shape, dtypes=TYPES)


def test_writing_through_a_view_changes_its_base(device):
    def function(m, x):
        y = x * 2
        column = y.T[1]
        column *= 3
        y[0] = 7
        return y, column

    check(device, function, (4, 5), dtypes=TYPES, grad=False)


@cases(
    {
        "rows": (0, (3, 5), (1, 5), (0, 5)),
        "columns": (-1, (3, 5), Input((3, 19), layout="transposed")),
        "channels": (1, *(Input((2, channels, 3, 4), layout="channels_last") for channels in (8, 3, 16))),
        "one": (0, (3, 5)),
        "two-types": (0, (3, 5), Input((2, 5), dtype="float32")),
    }
)
def test_cat(device, case):
    dim, *inputs = case
    check(device, lambda m, *parts: m.cat(parts, dim), *inputs, dtypes=TYPES)


@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((3, 5), 1), ((3, 5), -1)], ids=str)
def test_stack(device, shape, dim):
    check(device, lambda m, x, y: m.stack([x, y, x], dim), shape, shape, dtypes=TYPES)


@cases(
    {
        "constant": lambda m, **on: (m.zeros(3, 5, **on), m.ones((2, 0), **on), m.full((7,), 3, **on)),
        "arange": lambda m, **on: (m.arange(5, **on), m.arange(2, 19, 3, **on), m.arange(9, 0, -2, **on)),
        "nested-lists": lambda m, **on: (m.tensor([[1, 2], [3, 4]], **on), m.tensor(5, **on), m.tensor([], **on)),
    }
)
def test_creation(device, case):
    check(device, lambda m, x: case(m, device=m.device), ())
    check(device, lambda m, x: case(m, device=m.device, dtype=x.dtype), (), dtypes=(*TYPES, "float16", "uint8"))


def test_creation_like_another(device):
    def like(m, x):
        return m.zeros_like(x), m.ones_like(x), m.full_like(x, 1), m.ones_like(x, dtype=m.int32)

    check(device, like, Input((2, 3, 4, 5), layout="strided"), dtypes=ALL_TYPES)


def test_assignment_by_tensors(device):
    def assign(m, x, rows, values, mask):
        y = x.clone()
        y[rows] = values
        y[mask] = 3
        return y

    check(device, assign, (6, 5), given([4, -1, 0], dtype="int64"), (3, 5), Input((6, 5), dtype="bool"), dtypes=TYPES)


def test_one_hot(device):
    check(device, lambda m, x: (m.F.one_hot(x, 19), m.F.one_hot(x)), Input((4, 3), integers(0, 7)), dtypes=["int64"])
