"""The Tensor class: an array, and its place in the autograd graph. Its ops are listed in `ops/methods.py`."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from hangsafe._base import capturing
from hangsafe._base.hooks import Table
from hangsafe._device import backends, dtypes
from hangsafe._device.array import Array
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from collections.abc import Callable

    from hangsafe._device.interface import Backend
    from hangsafe._tensor.aliasing import Family
    from hangsafe._tensor.graph import Node
    from hangsafe._tensor.ops.methods import Methods
    from hangsafe.engine import Var
else:
    Methods = object  # the ops need this class, so they are attached once it exists

_thread = capturing.thread


class Size(tuple[int, ...]):
    """A tensor's shape. A part of one is a Size too, since `Tensor(sizes)` takes a plain tuple for data."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        found = tuple.__getitem__(self, key)
        return Size(found) if type(key) is slice else found

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def numel(self) -> int:
        return math.prod(self)


_size = functools.lru_cache(maxsize=4096)(Size)


class Pending(Protocol):
    """A value that has not been computed yet."""

    shape: Shape
    dtype: DType
    backend: Backend

    def launch(self) -> tuple[Array, Node | None]: ...


class _Launch:
    """Found only while a tensor has no `_array` of its own, so computed tensors pay nothing for deferral."""

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        pending = tensor._pending
        if pending is not None:
            array, tensor._node = pending.launch()
            tensor._array = array
            tensor._pending = None
        return vars(tensor)["_array"]


class Tensor(Methods):
    """An n-dimensional array on one device. Make one with `hs.tensor`, `hs.zeros` and the like."""

    # The defaults live on the class because a tiny op pays for each assignment.
    _array: Array
    if not TYPE_CHECKING:
        _array = _Launch()
    _pending: Pending | None = None
    _requires_grad = False
    _node: Node | None = None  # valid once `_array` has been read
    _grad: Tensor | None = None
    _family: Family | None = None  # shared by views of one tensor, once there is one
    _born: weakref.ref[capturing.CapturedStep] | None = None  # the captured step that made this tensor
    _on_gradient: Callable[[Tensor], None] | None = None  # called on a leaf when a backward has finished its `.grad`
    _backward_hooks: Table | None = None  # a leaf's; those of other tensors are on their nodes
    _post_accumulate_grad_hooks: Table | None = None
    _is_bypassed = False  # a later op was fused with the one that made it, so no gradient passes through it
    retains_grad = False

    # What model files ask before they take a path for these.
    is_meta = is_sparse = is_nested = is_quantized = is_mps = is_xpu = False

    __array_priority__ = 1000  # so that `numpy_scalar * tensor` comes to us

    def __init__(self, array: Any = (), requires_grad: Any = False, *sizes: int) -> None:
        """Ops pass an Array. As in PyTorch, `Tensor(2, 3)` is uninitialised float32, and `Tensor([2, 3])` is data."""
        if type(array) not in _array_types:
            if type(requires_grad) is not bool and not isinstance(array, Array):
                sizes, requires_grad = (requires_grad, *sizes), False
            array = array_from(dtypes.float32, array, *sizes)
        self._array = array
        if _thread.step is not None:
            self._born = weakref.ref(_thread.step)
        if requires_grad:
            self.requires_grad = True

    @property
    def shape(self) -> Size:
        return _size((self._pending or self._array).shape)

    @property
    def dtype(self) -> DType:
        return (self._pending or self._array).dtype

    @property
    def device(self) -> backends.device:
        return backends.device_of((self._pending or self._array).backend)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def ndim(self) -> int:
        return len((self._pending or self._array).shape)

    def dim(self) -> int:
        return len((self._pending or self._array).shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: got a 0-d tensor, expected at least one dimension")
        return self.shape[0]

    def __hash__(self) -> int:
        return id(self)

    @property
    def requires_grad(self) -> bool:
        self._guard()
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        dtype = self._array.dtype
        if value and not dtype.is_floating_point:
            raise TypeError(f"requires_grad: got a tensor of {dtype}, expected a floating-point type")
        if self._node is None:
            if value and not self._requires_grad:
                self._family = None  # its views lead to it, whatever it is a view of
            self._assign("_requires_grad", bool(value))
        elif not value:
            raise RuntimeError("requires_grad: got a tensor with history, expected a leaf. Use .detach() instead.")

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        _ = self._array
        return self._node

    @property
    def is_leaf(self) -> bool:
        return self._node is None and not (self._pending is not None and self._requires_grad)

    @property
    def grad(self) -> Tensor | None:
        if _thread.step is not None and self._outlives_step():
            capturing.depends_on(self, "_grad")
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f"grad: got {type(value).__name__}, expected a Tensor or None")
            if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
                raise ValueError(f"grad: got {value._describe()}, expected {self._describe()}")
        self._assign("_grad", value)

    def _describe(self) -> str:
        return f"{self.dtype.name} of shape {self.shape} on {self.device}"

    def _set_array(self, array: Array) -> None:
        """Rebinds this tensor to other memory. Its views keep the old."""
        _ = self._array
        self._family = None
        self._assign("_array", array)

    def _become(self, other: Tensor) -> None:
        """Takes over the value and history of a tensor that nobody else holds."""
        pending = other._pending
        self._family = None
        self._requires_grad = other._requires_grad
        self._node = other._node
        if self._is_bypassed:
            self._is_bypassed = False
        if pending is None:
            self._array = other._array
            self._pending = None
        else:
            had_array = self._pending is None
            self._pending = pending
            if had_array:
                del self._array
        if self.retains_grad and self._requires_grad:
            self.retain_grad()

    def _set_history(self, node: Node | None) -> None:
        self._node, self._requires_grad = node, node is not None
        if self.retains_grad and node is not None:
            self.retain_grad()

    def _engine_var(self, write: bool) -> Var:
        return self._array.storage.engine_var(write)

    def _outlives_step(self) -> bool:
        """False for the temporaries of the step being captured, which its guards must not keep alive."""
        return self._born is None or self._born() is not _thread.step

    def _guard(self) -> None:
        """Makes the step being captured depend on this tensor staying what it is."""
        if _thread.step is not None and self._outlives_step():
            capturing.depends_on(self, "_array", "_requires_grad")

    def _assign(self, name: str, value: object) -> None:
        if _thread.step is not None and (name == "_grad" or self._outlives_step()):
            capturing.assign(self, name, value)
        else:
            setattr(self, name, value)


def deferred(pending: Pending, requires_grad: bool) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    tensor._pending = pending
    tensor._requires_grad = requires_grad
    if _thread.step is not None:
        tensor._born = weakref.ref(_thread.step)
    return tensor


_array_types: set[type] = set()  # isinstance on an abstract class is too slow to run for every op


def array_from(dtype: DType, first: Any, *rest: Any) -> Array:
    """What PyTorch's old constructors make, on the CPU, of sizes or of data."""
    if isinstance(first, Array):
        _array_types.add(type(first))
        return first
    cpu = backends.get("cpu")
    try:
        if isinstance(first, Size | int | np.integer):
            return cpu.empty(tuple(map(operator.index, first if isinstance(first, Size) else (first, *rest))), dtype)
        if isinstance(first, Tensor) and first._requires_grad:
            raise TypeError  # its history would be lost
        if not rest and (values := np.asarray(first)).dtype.kind in "biuf" and values.ndim:
            return cpu.from_host(values.astype(dtype.host), dtype)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"Tensor: got {type(first).__name__}, expected sizes or a list of numbers. Use hs.tensor(data).")
