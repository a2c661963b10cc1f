import pytest

from tests.reference import ALL_FLOATS, LAYOUTS, Input, cases, check, uniform

PRODUCTS = {
    "odd": ((5, 19), (19, 3)),
    "aligned": ((16, 64), (64, 8)),
    "one-row": ((1, 130), (130, 5)),
    "one-column": ((7, 16), (16, 1)),
    "outer": ((9, 1), (1, 8)),
    "dot": ((130,), (130,)),
    "matrix-vector": ((5, 19), (19,)),
    "vector-batch": ((19,), (3, 19, 5)),
    "batch": ((3, 5, 8), (3, 8, 19)),
    "batch-matrix": ((2, 3, 5, 16), (16, 7)),
    "matrix-batch": ((5, 8), (3, 8, 7)),
    "broadcast-batches": ((2, 1, 5, 3), (4, 3, 8)),
    "no-rows": ((0, 5), (5, 3)),
    "no-terms": ((4, 0), (0, 3)),
    "no-batches": ((0, 4, 5), (0, 5, 3)),
    "large": ((257, 301), (301, 130)),
}


@cases(PRODUCTS)
def test_matmul(device, case):
    check(device, lambda m, a, b: a @ b, *case, dtypes=ALL_FLOATS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check(device, lambda m, a, b: m.matmul(a, b), Input((3, 8, 16), layout=layout), Input((3, 16, 5), layout=layout))


@cases(
    {
        "left-transposed": lambda m, a, b: a.T @ b,
        "right-transposed": lambda m, a, b: a @ b.T,
        "both-transposed": lambda m, a, b: a.T @ b.T,
        "corners": lambda m, a, b: a[1:6, 3:10] @ b[2:9, 1:4],
        "expanded": lambda m, a, b: a[:1].expand(5, 16) @ b[:, :1].expand(16, 3),
        "heads": lambda m, a, b: a.view(2, 8, 4, 4).transpose(1, 2) @ b.view(2, 8, 4, 4).permute(0, 2, 3, 1),
    }
)
def test_views(device, case):
    check(device, case, (16, 16), (16, 16))


def test_halves_are_summed_in_float32(device):
    a, b = Input((8, 8192), uniform(0.5, 1)), Input((8192, 8), uniform(0.5, 1))
    check(device, lambda m, a, b: a @ b, a, b, grad=False)


@pytest.mark.parametrize("shape", [(19,), (7, 19), (2, 3, 19), (0, 19)], ids=str)
def test_linear(device, shape):
    check(device, lambda m, x, w, b: m.F.linear(x, w, b), shape, (5, 19), (5,))


def test_linear_without_bias(device):
    check(device, lambda m, x, w: m.F.linear(x, w), (8, 64), (130, 64))
