"""The operator table of the docs. `python -m stoker.onnx.table` prints it."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import onnx

from stoker.onnx.definitions import REFUSED, has_function_body
from stoker.onnx.registry import ANY_DOMAIN, INTERNAL_DOMAIN, OPERATORS, find_operator, find_schema
from stoker.onnx.upgrading import FIRST_OPSET


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names, key=str.lower))


def _way(name: str, opset: int) -> str | None:
    """How an operator of the default domain is imported, or None in an opset that lacks it."""
    schema, operator = find_schema("", name, opset), find_operator("", name, opset)
    if schema is None or (schema.deprecated and operator is None):
        return None
    if operator is not None:
        return "yes"
    if has_function_body(schema):
        return "yes, through ONNX's function"
    return f"refused: it {REFUSED[name]}" if name in REFUSED else "missing"


def operator_table() -> str:
    """Markdown: each standard operator with its opsets, then the operators of other domains."""
    newest = onnx.defs.onnx_opset_version()
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == ""}
    lines = [f"With onnx {onnx.__version__}:", "", "| Operator | Opsets | Support |", "|---|---|---|"]
    for name in sorted(standard, key=str.lower):
        opsets = collections.defaultdict(list)
        for opset in range(FIRST_OPSET, newest + 1):
            if way := _way(name, opset):
                opsets[way].append(opset)
        for way, (first, *later) in opsets.items():
            lines.append(f"| {name} | {f'{first}-{later[-1]}' if later else first} | {way} |")
    others = collections.defaultdict(list)
    for domain, name in OPERATORS:
        if domain != INTERNAL_DOMAIN and (domain or name not in standard):
            others[{"": "The default", ANY_DOMAIN: "Any (plugins)"}.get(domain, f"`{domain}`")].append(name)
    lines += ["", "| Domain | Operators outside the standard |", "|---|---|"]
    return "\n".join(lines + [f"| {domain} | {_listed(others[domain])} |" for domain in sorted(others)])


if __name__ == "__main__":
    print(operator_table())
