"""What a back end does for the ops.

Callers have checked shapes, types and devices. Inputs may have any strides and may be empty. Results are new arrays
unless a method says that it writes in place. Arithmetic on 16-bit floats is done in float32. Images are NCHW by shape;
image results are channels-last in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from hangsafe._device.array import Array
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape

Scalar = bool | int | float
Pair = tuple[int, int]


class Convolution(NamedTuple):
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int


class Window(NamedTuple):
    """Where a pool looks for each output position. With no `kernel`, windows adapt to the output's size."""

    kernel: Pair | None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    count_include_pad: bool = True


class Resize(NamedTuple):
    filter: str  # "nearest", "nearest-exact", "linear" or "cubic"
    aligned: bool = False  # the centres of the corner pixels stay in place, not their outer edges
    antialias: bool = False


class Attention(NamedTuple):
    scale: float
    causal: bool
    dropout: float


class Running(NamedTuple):
    """A batch norm's running statistics. With no `momentum` they are plain averages over `batches`."""

    mean: Array
    var: Array
    batches: Array | None  # an int64 scalar
    momentum: float | None


class Skip(NamedTuple):
    """What is added to a batch norm's result: `values`, or with `statistics`, their own batch norm."""

    values: Array
    statistics: Array | None = None


class NormGradients(NamedTuple):
    """What the first pass of a batch norm's backward leaves for the second."""

    output: Array  # the output's gradient; summed, and through the ReLU, unless `mask` is still to be applied
    mask: Array | None
    weight: Array  # (C,), in the statistics' type: the sum of gradient * normalised input
    bias: Array  # (C,): the sum of the gradient


class Update(NamedTuple):
    """One parameter of an optimizer step. `state` has the parameter's shape and `dtypes.working` of its type."""

    parameter: Array
    gradient: Array
    state: Sequence[Array]  # sgd: () or (momentum,); adam: (exp_avg, exp_avg_sq)
    step: Array  # a float32 scalar: the number of updates made so far
    group: int


Reduction = Literal["sum", "max", "min", "argmax", "argmin"]
LossReduction = Literal["none", "sum", "mean"]


class Backend(Protocol):
    """One device."""

    type: str  # "cpu" or "cuda"
    index: int | None

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
        """`strides` must be dense, and are row-major by default."""

    def from_host(self, values: NDArray[Any], dtype: DType) -> Array:
        """A copy that keeps the order of axes in memory. `values` has the type `dtype.host`."""

    def to_host(self, x: Array, what: str) -> NDArray[Any]:
        """A copy of type `x.dtype.host`. `what` names the user's call, such as ".item()", for errors."""

    def mirror(self, read: Callable[[], Sequence[float]], target: Array) -> None:
        """Writes `read()` into the dense float64 `target`, now and afresh for each replay of a captured step."""

    def to_dlpack(self, x: Array, stream: int | None) -> Any:
        """A DLPack capsule that shares memory with `x`."""

    def from_dlpack(self, source: Any) -> Array:
        """Shares memory with an object that has `__dlpack__`."""

    def map(
        self, op: str, operands: Sequence[Array | Scalar], shape: Shape, dtype: DType, out: Array | None = None
    ) -> Array:
        """An elementwise op, as named in `elementwise.py`, on operands that broadcast to `shape`.

        Operands are converted to `dtypes.working(dtype)`. The result has the type `dtype`, or bool for a comparison,
        and the layout of the first operand that has the full shape. With `out`, it is converted and written there in
        place; `out` may overlap the operands. So "copy" also fills and casts.
        """

    def reduce(self, op: Reduction, x: Array, axes: Shape, dtype: DType, scale: float = 1.0) -> Array:
        """Reduces the sorted `axes` to size 1. A sum is multiplied by `scale`. NaN wins a max or a min.

        An arg op gives the first best position, counted row-major over `axes`.
        """

    def matmul(self, a: Array, b: Array, bias: Array | None = None, wanted: DType | None = None) -> Array:
        """(..., m, k) times (..., k, n), plus a `bias` of n: floats of one type, with equal leading shapes.

        The result has their type, or `wanted` if the back end can give that at no cost. The bias may be wider.
        """

    def gather(self, x: Array, axis: int, index: Array) -> Array:
        """The elements of `x` at the int64 `index` along `axis`. Both have the same size on every other axis.

        A negative index counts from the end. One out of range is an IndexError, on a GPU at the next sync.
        """

    def scatter_add(self, values: Array, axis: int, index: Array, size: int) -> Array:
        """The gradient of `gather`: zeros with `size` along `axis`, plus each of `values` at its index."""

    def last_mentions(self, places: Array, size: int) -> Array:
        """For each number below `size`, its last position in the int64 vector `places`, or -1. All are in range."""

    def count_up(self, length: int) -> Array:
        """0, 1, 2 and so on, as int64."""

    def argsort(self, x: Array, descending: bool, count: int) -> Array:
        """Along the last axis, the positions of the first `count` elements in a stable sort. NaN is the largest."""

    def attention(
        self, inputs: Sequence[Array], bias: Array | None, how: Attention, need_gradient: bool
    ) -> tuple[Array, Callable[[Array], Sequence[Array]]] | None:
        """The result, and a function from its gradient to the inputs'. None if no fused way exists, or would pay.

        `inputs` are the queries, keys and values. `bias` is added to the scores, and leaves each query some key.
        """

    def manual_seed(self, seed: int) -> None: ...

    def get_random_state(self) -> list[int]:
        """Signed 64-bit integers."""

    def set_random_state(self, state: Sequence[int]) -> None: ...

    def random(self, kind: Literal["uniform", "normal"], shape: Shape, dtype: DType) -> Array: ...

    def dropout(self, x: Array, p: float) -> tuple[Array, Any]:
        """The result for 0 < p < 1, and what `dropout_backward` needs to drop the same elements."""

    def dropout_backward(self, grad: Array, p: float, saved: Any) -> Array: ...

    def conv2d(self, x: Array, weight: Array, conv: Convolution, shape: Shape) -> Array:
        """In the type of `x`, without bias. A float32 master `weight` is rounded to that type here."""

    def conv2d_input_gradient(self, grad: Array, weight: Array, conv: Convolution, shape: Shape) -> Array: ...

    def conv2d_weight_gradient(self, grad: Array, x: Array, conv: Convolution, shape: Shape, dtype: DType) -> Array:
        """`shape` and `dtype` are the weight's."""

    def batch_norm_statistics(
        self, x: Array, weight: Array | None, bias: Array | None, running: Running | None, training: bool, eps: float
    ) -> Array:
        """Dense rows of mean, 1 / std, weight / std and bias: (4, C), of type `dtypes.working(x.dtype)`.

        `x` is 4-D, and the per-channel arrays may be of any float type. In training the statistics are the batch's,
        and `running` is updated in place, `batches` too. Otherwise they are `running`'s.
        """

    def batch_norm_apply(
        self, x: Array, statistics: Array, skip: Skip | None, relu: bool, need_mask: bool
    ) -> tuple[Array, Array | None]:
        """relu((x - mean) * (weight / std) + bias + skip), where `skip` has the shape and type of `x`.

        With `relu` and `need_mask`, also where the result was positive, in a form of the back end's own.
        """

    def batch_norm_sums(
        self, grads: Sequence[Array], x: Array, statistics: Array, mask: Array | None, need_output: bool
    ) -> NormGradients:
        """The first backward pass. `grads` are one or two terms of the output's gradient, in the type of `x`.

        With `need_output`, the result's `mask` is None, so its `output` is the gradient of `skip`.
        """

    def batch_norm_input_gradient(self, sums: NormGradients, x: Array, statistics: Array, count: int | None) -> Array:
        """The second pass. `count` is how many values per channel the statistics came from; None for running ones."""

    def max_pool2d(
        self, x: Array, window: Window, shape: Shape, statistics: Array | None = None
    ) -> tuple[Array, Array]:
        """The result, and where each maximum was, in a form of the back end's own.

        With a batch norm's `statistics`, the result has the value of `x` that they would make largest.
        """

    def max_pool2d_backward(self, grad: Array, where: Array, window: Window, shape: Shape) -> Array: ...

    def pooled_norm_input_gradient(
        self, sums: NormGradients, where: Array, window: Window, x: Array, statistics: Array, count: int | None
    ) -> Array:
        """`max_pool2d_backward` of `sums.output`, and then `batch_norm_input_gradient`. `sums` has no mask."""

    def avg_pool2d(self, x: Array, window: Window, shape: Shape) -> Array: ...

    def avg_pool2d_backward(self, grad: Array, window: Window, shape: Shape) -> Array: ...

    def resize(self, x: Array, mode: Resize, scales: tuple[float, float], shape: Shape) -> Array:
        """`scales` are input pixels per output pixel, down and across."""

    def resize_backward(self, grad: Array, mode: Resize, scales: tuple[float, float], shape: Shape) -> Array: ...

    def cross_entropy(
        self,
        logits: Array,
        target: Array,
        weight: Array | None,
        ignore_index: int,
        smoothing: float,
        how: LossReduction,
        need_gradient: bool,
    ) -> tuple[Array, Any]:
        """The loss in `dtypes.working(logits.dtype)`, and what the backward needs.

        `logits` are (N, C, ...), `target` is int64 (N, ...), and `weight` is (C,) in the loss's type. A class out of
        range is an IndexError, on a GPU at the next sync.
        """

    def cross_entropy_backward(self, grad: Array, saved: Any) -> Array:
        """The gradient of the logits, in their type."""

    def optimize(
        self, rule: Literal["sgd", "adam"], updates: Sequence[Update], options: Array, skip: Array | None
    ) -> None:
        """Updates parameters, state and steps in place, unless the float32 scalar `skip` is non-zero.

        `options` is dense float64, with a row of 8 for each group, padded with zeros.
        sgd: lr, weight_decay, maximize, momentum, dampening, nesterov.
        adam: lr, weight_decay, maximize, beta1, beta2, eps, whether the decay is decoupled.
        """

    def total_norm(self, arrays: Sequence[Array], order: float) -> Array:
        """The norm of all the arrays' elements together, as a float32 scalar. `order` is positive and may be inf."""

    def scale_all(self, arrays: Sequence[Array], factor: Array, overflow: Array | None) -> None:
        """Multiplies in place by a float32 scalar. If any element is not finite, sets the float32 `overflow` to 1."""
