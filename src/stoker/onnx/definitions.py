"""Finding what a node means: a registered operator, or a function of other operators."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir

import stoker.onnx.ops  # noqa: F401 (importing it fills the table)
from stoker.ir.graph import Value
from stoker.onnx.problems import Problem
from stoker.onnx.reading import domain_named
from stoker.onnx.registry import ANY_DOMAIN, OPERATORS, Operator, find_operator, find_schema
from stoker.onnx.structures import Item

REFUSED = {
    **dict.fromkeys(("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"), "works on text"),
    "ImageDecoder": "decodes images",
    **dict.fromkeys(("Adagrad", "Adam", "Gradient", "Momentum"), "is for training"),
}

_ADVICE = {
    ("com.microsoft.nchwc", ""): (
        "onnxruntime wrote it for one processor, with weights in an order that the file does not record. "
        "Use the original model, or save it at the level ORT_ENABLE_EXTENDED."
    ),
    ("ai.onnx.ml", "ZipMap"): "Convert the model with `options={'zipmap': False}`, so that its output is a tensor.",
    **{
        ("com.microsoft", name): "Build the decoder that it wraps, and choose the tokens outside the model."
        for name in ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
    },
}
"""What to do about an operator, or about any of a domain."""

USER_OPERATORS: dict[tuple[str, str], Operator | onnx_ir.Function] = {}
"""What `register_operator` was given. These come before everything else."""

Definition = Operator | onnx_ir.Function | onnx.defs.OpSchema


def opset_of(node: onnx_ir.Node, opsets: Mapping[str, int]) -> int:
    domain = domain_named(node.domain)
    return node.version or opsets.get(domain, 1 if domain else onnx.defs.onnx_opset_version())


def find_definition(node: onnx_ir.Node, opset: int, model: onnx_ir.Model) -> Definition | None:
    domain, name = domain_named(node.domain), node.op_type
    if (domain, name) in USER_OPERATORS:
        return USER_OPERATORS[domain, name]
    schema = find_schema(domain, name, opset)
    if schema is None and node.op_identifier() in model.functions:
        return model.functions[node.op_identifier()]
    operator = find_operator(domain, name, opset)
    return schema if operator is None and schema is not None and has_function_body(schema) else operator


def has_function_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def function_body(
    schema: onnx.defs.OpSchema, node: onnx_ir.Node, attributes: Sequence[onnx_ir.Attr], inputs: Sequence[Item | None]
) -> onnx_ir.Function:
    """The function that ONNX itself defines an operator by, for this node."""
    if schema.has_function:  # type: ignore[attr-defined]
        return onnx_ir.serde.deserialize_function(schema.function_body)
    proto = onnx.helper.make_node(
        node.op_type,
        ["" if item is None else f"input{position}" for position, item in enumerate(inputs)],
        [value.name or "" for value in node.outputs],
    )
    proto.attribute.extend(map(onnx_ir.serde.serialize_attribute, attributes))
    types = [_type_proto(item).SerializeToString() for item in inputs]
    version = min(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
    body = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)  # type: ignore[attr-defined]
    if not body:
        raise ValueError("ONNX defines no function for these attributes and types")
    return onnx_ir.serde.deserialize_function(onnx.FunctionProto.FromString(body))


def _type_proto(item: Item | None) -> onnx.TypeProto:
    if not isinstance(item, Value):
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in item.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(item.dtype), shape)


def node_name(node: onnx_ir.Node) -> str:
    """A node's name, or for one without, a name made from its operator and its first output."""
    return node.name or f"{node.op_type}_{next((value.name for value in node.outputs if value.name), '')}"


def unknown_operator(node: onnx_ir.Node, opset: int) -> Problem:
    domain, name = domain_named(node.domain), node.op_type
    where = f"of domain '{domain}' " if domain else ""
    step = "Define it with `stoker.register_operator`, or export the model without it."
    if name in REFUSED:
        fact = f"the operator '{name}' {REFUSED[name]}, which is not supported"
        step = "Do that step outside the model, and export only the part that computes on tensors."
    elif advice := _ADVICE.get((domain, name)) or _ADVICE.get((domain, "")):
        fact, step = f"the operator '{name}' {where}is not supported", advice
    elif (domain, name) in OPERATORS:
        fact = f"the operator '{name}' {where}is not supported in opset {opset}"
        step = "Export the model with another opset, or convert it with `onnx.version_converter`."
    else:
        fact = f"the operator '{name}' {where}is not supported"
        for close in difflib.get_close_matches(
            name, [known for within, known in OPERATORS if within in (domain, ANY_DOMAIN)], 1, 0.85
        ):
            step = f"Did you mean '{close}'? {step}"
    return Problem(fact, step, node_name(node), name, is_unsupported=True)
