"""JSON into dataclasses, with every type checked, since a stored file is one that anyone may have edited."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any


class ReportError(ValueError):
    """The data is not a report that this release can read."""


_field_types = functools.cache(typing.get_type_hints)


def _is_a(value: object, kind: type) -> bool:
    return type(value) is kind  # a bool is no int here


def decode(expected: Any, value: Any, where: str) -> Any:
    """Unknown fields are ignored."""
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if expected is Any or (origin is types.UnionType and value is None):
        return value
    if origin is types.UnionType:
        return decode(arguments[0], value, where)
    if expected is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    shape = dict if dataclasses.is_dataclass(expected) else list if origin is tuple else origin or expected
    if not _is_a(value, shape):
        raise ReportError(f"{where} should be a {shape.__name__}, but is a {type(value).__name__}")
    if origin in (list, tuple):
        kinds = arguments[:1] * len(value) if origin is list or arguments[-1] is ... else arguments
        if len(kinds) != len(value):
            raise ReportError(f"{where} should have {len(kinds)} items, but has {len(value)}")
        return origin(decode(kinds[number], item, f"{where}[{number}]") for number, item in enumerate(value))
    if origin is dict and arguments[1] is not Any:
        return {key: decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if not (isinstance(expected, type) and dataclasses.is_dataclass(expected)):
        return value
    values = {}
    for member in dataclasses.fields(expected):
        if member.name in value:
            member_type = _field_types(expected)[member.name]
            values[member.name] = decode(member_type, value[member.name], f"{where}.{member.name}")
        elif member.default is member.default_factory:  # both are MISSING
            raise ReportError(f'{where} has no "{member.name}"')
    return expected(**values)
