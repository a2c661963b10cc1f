"""What is said of a name that a public module does not have."""

from __future__ import annotations

import difflib
import importlib
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from hangsafe._base.moved import STAND_INS

# PyTorch's names for what is left out, and what to use.
_LEFT_OUT = {
    r"(RNN|LSTM|GRU)(Cell|Base)?|pack_\w+|pad_packed_sequence|PackedSequence": (
        "there are no recurrent layers. Use nn.TransformerEncoder, or write the cell with nn.Linear and a loop"
    ),
    r"complex\d*|c(float|double|half)|polar|view_as_(complex|real)|imag|angle|fft|i?stft": (
        "there are no complex numbers. Keep real and imaginary parts in two tensors, as with cos and sin for a rotation"
    ),
    r"sparse\w*|to_sparse\w*|SparseAdam": "there are no sparse tensors. Use a dense one, index_add or scatter_add",
    r"Lazy\w+|Uninitialized\w+": "a layer needs its sizes when it is made. Use the layer without 'Lazy'",
    r"ao|quantiz\w+|q(u?int\w+|at)|float8\w+": "there is no quantisation. Use bfloat16 or float16, under hs.autocast",
    r"uint(16|32|64)": "use int32 or int64",
    r"nested\w*": "there are no nested tensors. Pad to one length, and use a mask",
    r"flex_attention": "use scaled_dot_product_attention with a mask",
    r"svd\w*|qr|eig\w*|cholesky\w*|p?inv(erse)?|(s?log)?det|solve\w*|lstsq": (
        "matrices are not factorised. Where no gradient is needed, use numpy.linalg on tensor.numpy()"
    ),
    r"cpp_extension|library": "write a kernel with CuPy under hs.cuda.op, and its gradient in an autograd.Function",
    r"tensorboard": "use the tensorboardX package, and give it numbers or NumPy arrays",
    r"max_memory_allocated": "use max_memory_reserved",
    r"new_group|i?send|i?recv|reduce(_scatter\w*)?|all_to_all\w*|\w+_object(_list)?": (
        "the collectives are all_reduce, all_gather, broadcast and barrier, on tensors and among all ranks"
    ),
    r"func|vmap": "there are no function transforms. Use a batch dimension, and autograd.grad",
    r"distributions": "there are no distribution classes. Use hs.randn, hs.multinomial and the formula",
    r"export|graph_module|symbolic_helper|symbolic_trace|trace(_module)?|Tracer": (
        "models are not traced or exported. Save the weights with hs.save, and export from PyTorch"
    ),
    r"multiprocessing": "use Python's own, and start ranks with mpirun or torchrun",
    r"profiler": "use py-spy for the host, and Nsight Systems for the GPU",
    r"Stream|Event|stream|current_stream|CUDAGraph|graph": (
        "each thread has a stream of its own, and hs.capture makes CUDA graphs. Time with hs.cuda.synchronize()"
    ),
    r"Adamax|NAdam|RAdam|ASGD|Rprop|LBFGS|Adafactor|Muon": "use AdamW, or subclass optim.Optimizer and define step",
    r"set_default_(device|tensor_type)": "pass device= and dtype=, or call model.to(...)",
}
_MISSPELT = 0.8  # how alike two names must be. `sort` and `sqrt` are 0.75


def why_not(name: str) -> str | None:
    return next((advice for pattern, advice in _LEFT_OUT.items() if re.fullmatch(pattern, name)), None)


def error(owner: str, name: str, known: Iterable[str]) -> AttributeError:
    if (advice := why_not(name)) is not None:
        return AttributeError(f"{owner}.{name} is not supported: {advice}.")
    message = f"module {owner!r} has no attribute {name!r}"
    if close := difflib.get_close_matches(name, list(known), 1, _MISSPELT):
        return AttributeError(f"{message}. Did you mean {close[0]!r}?")
    return AttributeError(f"{message}. If it is PyTorch's, it is not supported.")


def getattr_for(module: str, shown: str | None = None) -> Callable[[str], Any]:
    """A `__getattr__` for a public module, which also finds the stand-ins below it."""

    def look_up(name: str) -> Any:
        owner = shown or module
        if f"{owner}.{name}".removeprefix("hangsafe.") in STAND_INS:
            return importlib.import_module(f"{owner}.{name}")
        if name.startswith("__"):
            raise AttributeError(name)
        raise error(owner, name, (each for each in vars(sys.modules[module]) if not each.startswith("_")))

    return look_up


def refusing(name: str, advice: str | None = None) -> Any:
    """A class that can be imported and used in `isinstance`, but raises when it is called."""

    def refuse(self: object, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{name} is not supported: {advice or why_not(name.rpartition('.')[2])}.")

    return type(name.rpartition(".")[2], (), {"__init__": refuse})


class AbsentType:
    """An element type that no tensor has. Libraries list these in tables as they are imported."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"hangsafe.{self._name} (not supported: {why_not(self._name)})"


def refusing_all(part: str) -> Callable[[str], Any]:
    """A `__getattr__` for a part of PyTorch that is left out."""

    def look_up(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return refusing(f"{part}.{name}", why_not(part.rpartition(".")[2]))

    return look_up
