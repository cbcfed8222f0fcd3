"""Attributes in the type that their operator wants.

Exporters write a number as a list of one or as a tensor, a list of one as a number, and 1.0 for 1. What a parameter
wants is read from its annotation.
"""

from __future__ import annotations

import functools
import inspect
import reprlib
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from stoker.errors import ModelError, UnsupportedError
from stoker.ir.dtypes import Array
from stoker.ir.graph import Value

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_WORDS = {
    bool: ("0 or 1", "flags"),
    int: ("a whole number", "whole numbers"),
    float: ("a number", "numbers"),
    str: ("text", "texts"),
}


def conformed(name: str, value: object, annotation: object) -> Any:
    """The attribute's value as the annotated type. Under a vague annotation it stays as it is."""
    if annotation in (Any, object, inspect.Parameter.empty):
        return value
    options = _options(annotation)
    for option in options:
        if (result := _as(option, value)) is not None:
            return result
    wanted = next(filter(None, map(_described, options)), "an input" if Value in options else "a graph")
    raise ModelError(f"its attribute {name}={shown(value)} must be {wanted}")


def shown(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype.name}{list(value.shape)}"
    if isinstance(value, int | float | str | tuple):
        return reprlib.repr(list(value) if isinstance(value, tuple) else value)
    return "..."


def elements(value: object) -> tuple[object, ...]:
    if isinstance(value, np.ndarray):
        return tuple(value.ravel().tolist())
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def forwarded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function to which an operator passes its `**attributes` unread."""
    parameters = inspect.signature(function, eval_str=True).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    @functools.wraps(function)
    def wrapped(*operands: Parameters.args, **attributes: Parameters.kwargs) -> Result:
        for name, value in attributes.items():
            if name in parameters and value is not None:
                attributes[name] = conformed(name, value, parameters[name].annotation)
            elif name not in parameters and not takes_any:
                raise UnsupportedError(f"its attribute {name}={shown(value)} is not supported")
        return function(*operands, **attributes)

    return wrapped


def _options(annotation: object) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _as(kind: Any, value: object) -> object:
    """None if the value makes no sense as that kind."""
    origin = typing.get_origin(kind) or kind
    if kind == Array:
        if isinstance(value, np.ndarray):
            return value
        if not all(isinstance(part, int | float) for part in elements(value)):
            return None
        return np.array(value, np.float32 if any(isinstance(part, float) for part in elements(value)) else np.int64)
    if origin is Sequence:
        parts = tuple(_as(_options(typing.get_args(kind)[0])[0], part) for part in elements(value))
        return None if None in parts else parts
    if kind not in _WORDS:
        return value if isinstance(origin, type) and isinstance(value, origin) else None
    parts = elements(value)
    if len(parts) != 1 or not isinstance(only := parts[0], str if kind is str else (int, float)):
        return None
    return None if kind in (int, bool) and isinstance(only, float) and not only.is_integer() else kind(only)


def _described(kind: Any) -> str | None:
    origin = typing.get_origin(kind) or kind
    if origin is Sequence:
        return f"a list of {_WORDS[_options(typing.get_args(kind)[0])[0]][1]}"
    return "a tensor" if kind == Array else _WORDS[kind][0] if kind in _WORDS else None
