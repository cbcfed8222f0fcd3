"""The table of operators, and how a node's inputs and attributes become the arguments of one.

An operator is a function. A node's inputs fill its positional parameters, and an omitted input takes the parameter's
default. Attributes fill the parameters of their names, positional ones too, so one function serves the opsets in which
`axes` is an attribute and those in which it is an input. An absent attribute takes the schema's default, or else the
parameter's, and one that may be None needs no default. An attribute arrives in the type of its parameter's annotation:
lists as tuples, tensors as arrays and graphs as `Body`. One without a parameter is refused unless it has its default
value or the function takes `**ignored`. The parameters `opset`, `output_count` and `node_name` receive those facts.
The function returns its output, or a tuple or list of them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import onnx
import onnx_ir

from stoker.errors import ModelError, UnsupportedError
from stoker.onnx.attributes import conformed, elements, shown
from stoker.onnx.tensors import attribute_value

Function = TypeVar("Function", bound=Callable[..., Any])

_ANNOTATIONS = {"INT": int, "FLOAT": float, "STRING": str, "INTS": Sequence[int], "FLOATS": Sequence[float]}


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int = 1
    before: int | None = None
    structures: bool = False
    """Whether it also takes sequences and optionals."""

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def call(
        self,
        inputs: Sequence[object],
        attributes: Mapping[str, object],
        defaults: Mapping[str, object],
        **facts: object,
    ) -> list[Any]:
        waiting, unused = list(inputs), dict(attributes)
        positional: list[object] = []
        keywords: dict[str, object] = {}
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional, waiting = positional + waiting, []
            elif parameter.kind is parameter.VAR_KEYWORD:
                keywords, unused = unused | keywords, {}
            else:
                is_keyword = parameter.kind is parameter.KEYWORD_ONLY
                value = None if is_keyword or not waiting else waiting.pop(0)
                if value is None and name in unused:
                    value = conformed(name, unused.pop(name), parameter.annotation)
                elif value is None:
                    value = facts.get(name, defaults.get(name, parameter.default))
                if value is parameter.empty and type(None) in get_args(parameter.annotation):
                    value = None
                if value is parameter.empty:
                    raise ModelError(f"its {'attribute' if is_keyword else 'input'} '{name}' is missing")
                if is_keyword:
                    keywords[name] = value
                else:
                    positional.append(value)
        if any(value is not None for value in waiting):
            raise ModelError(f"it has {len(inputs)} inputs, and takes at most {len(inputs) - len(waiting)}")
        for name, value in unused.items():
            if not name.startswith("_") and elements(value) != elements(defaults.get(name)):
                raise UnsupportedError(f"its attribute {name}={shown(value)} is not supported")
        results = self.function(*positional, **keywords)
        return list(results) if isinstance(results, tuple | list) else [results]


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""The versions of each `(domain, name)`."""
INTERNAL_DOMAIN = "stoker.internal"
"""Of nodes that Stoker writes for itself."""
ANY_DOMAIN = "*"
"""TensorRT ignores a plugin node's domain, so exporters write what they like."""


def onnx_op(
    name: str, *, since: int = 1, before: int | None = None, domain: str = "", structures: bool = False
) -> Callable[[Function], Function]:
    """Register a function as an operator's meaning in the opsets from `since` up to, but not including, `before`."""

    def register(function: Function) -> Function:
        OPERATORS.setdefault((domain, name), []).append(Operator(function, since, before, structures))
        return function

    return register


contrib_op = functools.partial(onnx_op, domain="com.microsoft")


def plugin(*names: str) -> Callable[[Function], Function]:
    """Register a function as the meaning of one of TensorRT's plugins, in whichever domain its node is."""

    def register(function: Function) -> Function:
        for name in names:
            onnx_op(name, domain=ANY_DOMAIN)(function)
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    versions = OPERATORS.get((domain, name)) or OPERATORS.get((ANY_DOMAIN, name), [])
    return next((one for one in versions if one.since <= opset and (one.before is None or opset < one.before)), None)


@functools.cache
def find_schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, min(opset, 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


def as_in_schema(attribute: onnx_ir.Attr, schema: onnx.defs.OpSchema) -> onnx_ir.Attr:
    """The attribute in the type that the schema gives it, for ONNX's own functions, which read no other."""
    declared = schema.attributes.get(attribute.name)
    kind = attribute.type if declared is None else onnx_ir.AttributeType[declared.type.name]  # type: ignore[attr-defined]
    if kind == attribute.type or kind.name not in _ANNOTATIONS:
        return attribute
    return onnx_ir.Attr(
        attribute.name, kind, conformed(attribute.name, attribute_value(attribute), _ANNOTATIONS[kind.name])
    )


@functools.cache
def default_attributes(domain: str, name: str, opset: int) -> Mapping[str, onnx_ir.Attr]:
    schema = find_schema(domain, name, opset)
    protos = [attribute.default_value for attribute in schema.attributes.values()] if schema else []
    return {proto.name: onnx_ir.serde.deserialize_attribute(proto) for proto in protos if proto.type}


@functools.cache
def default_values(domain: str, name: str, opset: int) -> Mapping[str, object]:
    return {key: attribute_value(value) for key, value in default_attributes(domain, name, opset).items()}
