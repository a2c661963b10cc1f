"""What the CPU back end promises beyond its values. Nothing here needs PyTorch."""

import warnings

import numpy as np
import pytest

from hangsafe._base import capturing
from hangsafe._device import dtypes, layout
from hangsafe._device.cpu import backend, convolution
from hangsafe._device.cpu.formulas import FORMULAS
from hangsafe._device.elementwise import ARITY
from hangsafe._device.interface import Backend, Convolution


def array(values, dtype=dtypes.float32):
    return backend.from_host(np.asarray(values, dtype.host), dtype)


def host(x):
    return backend.to_host(x, "test")


class Waits(list):
    """Stands in for a storage's var."""

    def _wait_to_read(self):
        self.append("read")

    def _wait_to_write(self, overwrite=False):
        self.append("write")


def test_the_interface_is_complete():
    assert [name for name in vars(Backend) if not name.startswith("_") and not hasattr(backend, name)] == []
    assert {*FORMULAS, "copy"} == set(ARITY)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float16, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("values", [0.0, np.inf, [np.nan, np.inf, -np.inf, 0, -1, 6e4]], ids=["0d", "0d-inf", "vector"])
def test_inf_and_nan_are_quiet_and_results_own_their_memory(dtype, values):
    x = array(values, dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with np.errstate(all="raise"):
            for op, arity in ARITY.items():
                for other in () if op.startswith("bitwise") else (x, 0, 1e300):
                    result = backend.map(op, [x, other, other][:arity], x.shape, dtype)
                    assert result.data.dtype == result.dtype.host, op
                    assert result.shape == x.shape, op
                    assert not np.shares_memory(result.data, x.data), op
            assert np.geterr()["divide"] == "raise"


@pytest.mark.parametrize("op", ["add", "maximum", "copy"])
def test_map_waits_for_what_it_touches(op):
    x, out = array([1, 2]), array([0, 0])
    x.storage.var, out.storage.var = Waits(), Waits()
    backend.map(op, [x, 1.0][: ARITY[op]], (2,), x.dtype)
    backend.map(op, [x, 1.0][: ARITY[op]], (2,), x.dtype, out)
    assert (x.storage.var, out.storage.var, out.storage.version) == (["read", "read"], ["write"], 1)


@pytest.mark.parametrize("op", ["add", "maximum"])
def test_a_result_has_the_layout_of_the_first_full_operand(op):
    shape = (2, 3, 4, 5)
    plain = array(np.ones(shape))
    image = backend.map("copy", [1], shape, plain.dtype, backend.empty(shape, plain.dtype, layout.channels_last(shape)))
    assert backend.map(op, [image, plain], shape, plain.dtype).strides == image.strides
    assert backend.map(op, [plain, image], shape, plain.dtype).strides == plain.strides
    assert backend.map(op, [array(np.ones(5)), image], shape, plain.dtype).strides == image.strides


def test_views_of_views_share_memory():
    x = backend.from_host(np.arange(12, dtype=np.float32).reshape(3, 4).T, dtypes.float32)
    corner = x.view((2, 2), (1, 4), 5).view((2,), (4,), 1)
    backend.map("neg", [corner], (2,), x.dtype, corner)
    assert host(x).T.ravel().tolist() == [0, 1, 2, 3, 4, 5, -6, 7, 8, 9, -10, 11]


def test_every_nan_survives_rounding_to_bfloat16():
    values = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(host(array(values, dtypes.bfloat16))).all()


def test_integer_division_by_zero_raises():
    with pytest.raises(ZeroDivisionError, match="remainder"):
        backend.map("remainder", [array([1], dtypes.int64), 0], (1,), dtypes.int64)


def test_dlpack_shares_memory():
    class Foreign:
        def __init__(self, values):
            self.values = values

        def __dlpack__(self, **options):
            return self.values.__dlpack__(**options)

    values = np.arange(12.0).reshape(3, 4)
    x = backend.from_dlpack(Foreign(values[1:, 1::2]))
    backend.map("copy", [-1], (2,), x.dtype, x.view((2,), (4,), 2))
    assert values[:, 3].tolist() == [3, -1, -1]
    with pytest.raises(BufferError, match="copy the array first"):
        backend.from_dlpack(values[::-1])
    with pytest.raises(BufferError, match="bfloat16"):
        backend.to_dlpack(array([1], dtypes.bfloat16), None)


def test_mirror_is_repeated_by_a_replay(monkeypatch):
    step, options, target = capturing.CapturedStep(), [1.0], array([0], dtypes.float64)
    monkeypatch.setattr(capturing.thread, "step", step)
    backend.mirror(lambda: options, target)
    assert host(target).tolist() == [1]
    options[0] = 2.0
    step.actions[0]()
    assert host(target).tolist() == [2]


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("chunk", [1, 600, 4000])
def test_convolution_does_not_depend_on_the_chunks(monkeypatch, groups, stride, chunk):
    rng = np.random.default_rng(0)
    conv, size = Convolution((stride, stride), (1, 1), (1, 1), groups), 6 // stride + 1
    shapes = (5, 4, 7, 7), (4, 4 // groups, 3, 3), (5, 4, size, size)
    x, weight, grad = (array(rng.integers(-5, 5, shape)) for shape in shapes)

    def results():
        yield host(backend.conv2d(x, weight, conv, grad.shape))
        yield host(backend.conv2d_input_gradient(grad, weight, conv, x.shape))
        yield host(backend.conv2d_weight_gradient(grad, x, conv, weight.shape, x.dtype))

    whole = list(results())
    monkeypatch.setattr(convolution, "CHUNK_ELEMENTS", chunk)
    for chunked, expected in zip(results(), whole, strict=True):
        np.testing.assert_array_equal(chunked, expected)
