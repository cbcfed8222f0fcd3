"""Checks that a graph is well formed. Tests run it after each pass, and loading runs it on a stored graph."""

from __future__ import annotations

from stoker.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64, DType
from stoker.ir.graph import Graph, Node, Value
from stoker.ir.operations import OPERATIONS, REDUCTIONS
from stoker.ir.primitives import AXES, Attention, Gather, Loop, Map, PrefixScan, Reduce
from stoker.ir.sizes import Symbol, symbols_of


class InvalidGraphError(Exception):
    """A graph breaks a rule of the primitives."""


def verify(graph: Graph) -> None:
    _verify(graph, set(), {*AXES, *symbols_of(size for value in graph.inputs for size in value.shape)})


def _verify(graph: Graph, values: set[Value], symbols: set[Symbol]) -> None:
    values.update(graph.inputs)
    for node in graph.nodes:
        primitive = node.primitive
        name = type(primitive).__name__
        if any(value.array is None and value not in values for value in node.inputs):
            raise InvalidGraphError(f"{name} uses a value that is not defined before it")
        for body in primitive.bodies:
            own = {primitive.iteration, *primitive.symbols} if isinstance(primitive, Loop) else set()
            _verify(body, set(values), symbols | own)
        symbols |= primitive.defines
        if not primitive.bodies and not node.symbols() <= symbols:
            raise InvalidGraphError(f"{name} uses sizes that are not defined before it: {node.symbols() - symbols}")
        try:
            types = primitive.infer(*(value.type for value in node.inputs))
        except (AssertionError, IndexError, ValueError) as error:
            raise InvalidGraphError(f"{name} does not fit its operands: {error}") from error
        if types != tuple(value.type for value in node.outputs) or not _is_typed(node):
            raise InvalidGraphError(f"{name} has the wrong types")
        values.update(node.outputs)
    if any(value.array is None and value not in values for value in graph.outputs):
        raise InvalidGraphError("an output is not defined")


def _type_of_score(op: str, *dtypes: DType) -> DType:
    """Float32 if the operation takes floats to a float."""
    if op == "where":
        return FLOAT32 if dtypes == (BOOL, FLOAT32, FLOAT32) else INT64
    operation = OPERATIONS[op]
    return FLOAT32 if set(dtypes) == {FLOAT32} <= operation.accepts and not operation.compares else INT64


def _is_typed(node: Node) -> bool:
    dtypes = [value.dtype for value in node.inputs]
    match node.primitive:
        case Map("where", dtype):
            return dtypes == [BOOL, dtype, dtype]
        case Map("cast"):
            return len(dtypes) == 1
        case Map("bitcast", dtype):
            return [operand.itemsize for operand in dtypes] == [dtype.itemsize]
        case Map(op, dtype):
            operation = OPERATIONS.get(op)
            return (
                operation is not None
                and dtypes == dtypes[:1] * operation.arity
                and dtypes[0] in operation.accepts
                and dtype == (BOOL if operation.compares else dtypes[0])
            )
        case Reduce(op) | PrefixScan(op):
            return op in REDUCTIONS
        case Attention(mods=mods) as attention:
            kinds = [FLOAT32 if dtype in FLOATS else dtype for dtype in dtypes[3:]]
            is_counted = len(kinds) == sum(mod.term_count for mod in mods)
            return is_counted and attention.modify(FLOAT32, kinds, _type_of_score) == FLOAT32
        case Gather():
            return all(dtype == INT64 for dtype in dtypes[1:])
    return True
