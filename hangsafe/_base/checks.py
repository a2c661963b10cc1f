"""Errors for misspelt keywords and options, and for arguments that are not tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

from hangsafe._base.settings import nearest

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Reading one of these is the first thing that an op does with a tensor argument.
_TENSOR_FIELDS = frozenset({"_array", "_pending", "_requires_grad", "shape", "dtype", "ndim"})
_BOUND = ("self", "cls")
_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_OLD_REDUCTION = {"reduce": "none", "size_average": "sum"}  # what False means; the first has precedence


def type_name(value: object) -> str:
    """Tells another library's Tensor from ours."""
    kind = type(value)
    return f"{kind.__module__}.{kind.__name__}" if kind.__name__ in ("Tensor", "Parameter") else kind.__name__


def option(op: str, name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        choices = ", ".join(map(repr, valid))
        raise ValueError(
            f"{op}: got {name}={value!r}, expected one of {choices}. Did you mean {nearest(str(value), valid)!r}?"
        )


def unknown_keyword(op: str, name: str, valid: Collection[str]) -> TypeError:
    advice = f"Did you mean {nearest(name, valid)!r}?" if valid else "It takes no keywords."
    return TypeError(f"{op}: got an unknown keyword {name!r}. {advice}")


def keywords(function: _Function) -> _Function:
    """Explains a call that failed on an unknown keyword, or on something else in place of a tensor.

    Nothing is checked until a call has failed.
    """

    def op(args: tuple[Any, ...]) -> str:
        """An inherited `__init__`, or a private class's method, is named after the class that the caller used."""
        name, method = function.__qualname__, function.__name__
        if args and (method == "__init__" or name.startswith("_")):
            heirs = (kind for kind in type(args[0]).__mro__ if getattr(kind, method, None) is checked)
            name = next((f"{kind.__name__}.{method}" for kind in heirs), name)
        return name.removesuffix(".__init__")

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            if (name := _unknown_name(op(args), function, kwargs)) is None:
                raise
        except AttributeError as error:
            if error.name in _TENSOR_FIELDS and _is_argument(error.obj, [*args, *kwargs.values()]):
                raise TypeError(f"{op(args)}: got {type_name(error.obj)}, expected a hangsafe Tensor") from None
            raise
        return _common_keyword(checked, name, kwargs.pop(name), args, kwargs)

    return cast(_Function, checked)


def _unknown_name(op: str, function: Callable[..., Any], given: Mapping[str, Any]) -> str | None:
    """A keyword that the function lacks and `_common_keyword` can see to. Raises for any other that it lacks."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    valid = [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL and each.name not in _BOUND]
    for name, value in given.items():
        if name in valid:
            continue
        if name in _OLD_REDUCTION and "reduction" in valid:
            return name
        is_common = function.__name__ != "__init__" and (
            (name in _NUMPY_SPELLINGS and _NUMPY_SPELLINGS[name] in valid and _NUMPY_SPELLINGS[name] not in given)
            or (name == "generator" and (value is None or hasattr(value, "_in_use")))
            or (name == "out" and (value is None or isinstance(value, tuple) or hasattr(value, "_array")))
            or (name in ("layout", "pin_memory") and "device" in valid)
        )
        if not is_common:
            raise unknown_keyword(op, name, valid) from None
        return name
    return None


def _common_keyword(function: Any, name: str, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The keywords that PyTorch has on whole families of ops, so that no op has to spell them out."""
    if name in _NUMPY_SPELLINGS:
        return function(*args, **kwargs, **{_NUMPY_SPELLINGS[name]: value})
    if name in _OLD_REDUCTION:
        old = {each: kwargs.pop(each, None) for each in _OLD_REDUCTION} | {name: value}
        if given := {each: is_on for each, is_on in old.items() if is_on is not None}:
            kwargs["reduction"] = next((_OLD_REDUCTION[each] for each, is_on in given.items() if not is_on), "mean")
    if name == "generator" and value is not None:
        with value._in_use():
            return function(*args, **kwargs)
    result = function(*args, **kwargs)
    if name != "out" or value is None:
        return result
    targets, parts = (each if isinstance(each, tuple) else (each,) for each in (value, result))
    if len(targets) != len(parts):
        raise ValueError(f"{function.__name__}: got {len(targets)} tensors as out, expected {len(parts)}")
    for target, part in zip(targets, parts, strict=True):
        if target.shape != part.shape:
            raise ValueError(f"{function.__name__}: got out of shape {target.shape}, expected {part.shape}")
        if part.is_floating_point() and not target.is_floating_point():
            raise TypeError(f"{function.__name__}: got out of {target.dtype}, which cannot hold {part.dtype}")
        target.copy_(part)
    return value


def _is_argument(value: object, arguments: Collection[object]) -> bool:
    return any(
        value is argument or (isinstance(argument, list | tuple) and any(value is item for item in argument))
        for argument in arguments
    )
