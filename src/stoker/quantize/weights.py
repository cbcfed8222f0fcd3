"""Weight-only quantisation of the portable graph. What it writes is spelt as a blocked DequantizeLinear is."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from stoker.ir import functions, shaping, sizes
from stoker.ir import primitives as p
from stoker.ir.dtypes import FLOAT32, HALVES, Array
from stoker.ir.graph import Graph, Model, Node, Value
from stoker.ir.storage import LEAST_COMPRESSED
from stoker.ir.trace import constant, emit, retrace
from stoker.onnx.ops.quantization import dequantize, dequantize_linear
from stoker.optimize.precision_sensitivity import spectra
from stoker.quantize.blocks import FORMATS, SPAN, BlockFormat, round_in_blocks
from stoker.quantize.samples import Samples, read_samples
from stoker.runtime import Engine, InputError, RunError, TensorInfo

Moments = Mapping[Value, Sequence[Array]]
"""For a MatMul's weights, `x.T @ x` of each `SPAN` of its inputs, summed over the samples."""

_FEWEST_TERMS = 32
_log = logging.getLogger("stoker")


def _is_weight(x: Value) -> bool:
    is_large = x.array is not None and x.dtype in (FLOAT32, *HALVES) and x.array.size >= LEAST_COMPRESSED
    return is_large and x.array is not None and bool(np.isfinite(x.array).all())


def _layers(graph: Graph) -> list[Node]:
    """Not those that are pinned, nor a Fourier transform, whose constants were never learnt."""
    exact = spectra(graph)

    def terms(node: Node) -> sizes.Size:
        shape = node.inputs[1].shape
        return sizes.product(shape[1:]) if isinstance(node.primitive, p.Conv) else shape[-2]

    anchors = (node for node in graph.walk() if isinstance(node.primitive, p.MatMul | p.Conv))
    free = (node for node in anchors if not node.origin.pins.precision and node.output not in exact)
    return [node for node in free if sizes.at_most(_FEWEST_TERMS, terms(node)) and _is_weight(node.inputs[1])]


def measure_moments(
    model: Model, samples: Samples, state: Collection[str], build: Callable[[Model], Engine]
) -> Moments:
    """For the products outside any If or Loop. Inputs that are `state` start empty, unless a sample has them."""
    graph, outermost = model.graph, set(model.graph.nodes)
    products = (node for node in _layers(graph) if isinstance(node.primitive, p.MatMul) and node in outermost)
    inputs = {node.inputs[1]: node.inputs[0] for node in products if sizes.product(node.inputs[1].shape[:-2]) == 1}
    if not inputs:
        return {}
    names = {x: f"input of product {number}" for number, x in enumerate(inputs.values())}
    tapped = retrace(Graph(graph.inputs, graph.nodes, tuple(names)), lambda *_: None)
    engine, moments = build(Model(tapped, model.input_names, tuple(names.values()))), dict[Value, list[Array]]()
    for label, sample in read_samples(samples, engine.inputs):
        batch = next((len(x) for x in sample.values() if x.ndim > 1), 1)
        try:
            outputs = engine.run({x.name: _empty(x, batch) for x in engine.inputs if x.name in state} | sample)
        except (InputError, RunError) as error:
            raise type(error)(f"{label} does not fit the model: {error}") from None
        for value, name in names.items():
            x = outputs[name].astype(FLOAT32, copy=False).reshape(-1, outputs[name].shape[-1])
            new = [part.T @ part for part in np.split(x, range(SPAN, x.shape[1], SPAN), 1)]
            moments[value] = list(map(np.add, new, moments[value])) if value in moments else new
    return {weights: moments[x] for weights, x in inputs.items()}


def _empty(state: TensorInfo, batch: int) -> Array:
    return np.zeros(
        [n if isinstance(n, int) else batch * (not axis) for axis, n in enumerate(state.shape)], state.dtype
    )


def _rows(weights: Value, anchor: Node) -> Array:
    """`[N, K]`"""
    assert weights.array is not None
    if isinstance(anchor.primitive, p.Conv):
        return weights.array.reshape(len(weights.array), -1)
    return weights.array.swapaxes(-1, -2).reshape(-1, weights.array.shape[-2])


def _encoded(anchor: Node, form: BlockFormat, moments: Moments) -> Callable[[], Value]:
    weights = anchor.inputs[1]
    rows, shape = _rows(weights, anchor), sizes.static(weights.shape) or ()
    if isinstance(anchor.primitive, p.Conv):
        codes, scales = round_in_blocks(rows, dataclasses.replace(FORMATS["int8"], block=rows.shape[1]))
        by_channel = constant(codes.reshape(shape)), constant(scales.reshape(-1))
        return lambda: functions.cast(dequantize_linear(*by_channel, axis=0), weights.dtype)
    rounded = round_in_blocks(rows, form, moments.get(weights, ()))
    parts = [constant(each.reshape(*shape[:-2], shape[-1], -1)) for each in rounded]
    return lambda: shaping.swap_last_axes(
        functions.cast(dequantize_linear(*parts, axis=-1, block_size=form.block), weights.dtype)
    )


def _tied_tables(graph: Graph, layers: Sequence[Node]) -> dict[Value, tuple[Value, Value]]:
    """The codes and scales of each embedding that a product multiplies by too. Other tables may be no weights."""
    tables = {node.inputs[0] for node in graph.walk() if isinstance(node.primitive, p.Gather)}
    tied = {}
    for table in (x for x in tables if x.array is not None and x.rank == 2):
        twins = (_rows(node.inputs[1], node) for node in layers if node.inputs[1].shape[-2:] == table.shape[::-1])
        for rows in twins:
            if table not in tied and np.array_equal(rows, np.asarray(table.array)):
                codes, scales = round_in_blocks(rows, FORMATS["int8"])
                tied[table] = constant(codes), constant(scales)
    return tied


def quantize_weights(graph: Graph, kind: str, moments: Moments) -> Graph:
    """A convolution's and an embedding's weights take INT8 whatever the `kind`, since fewer bits would save no time."""
    layers = dict.fromkeys(_layers(graph))
    if not layers:
        _log.warning("No layer of this model has float weights that gain from %s, so it is built as it is.", kind)
    tables, made = _tied_tables(graph, list(layers)), dict[Value, Callable[[], Value]]()

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if isinstance(node.primitive, p.Gather) and node.inputs[0] in tables:
            (codes, scales), (table, row, column) = tables[node.inputs[0]], inputs
            block = functions.where(column < 0, column + table.shape[1], column) / FORMATS["int8"].block
            picked = shaping.gather(codes, row, column), shaping.gather(scales, row, block)
            return [functions.cast(dequantize(*picked, None), table.dtype)]
        if node not in layers:
            return None
        if node.inputs[1] not in made:
            made[node.inputs[1]] = _encoded(node, FORMATS[kind], moments)
        return [emit(node.primitive, inputs[0], made[node.inputs[1]]())]

    return retrace(graph, visit)
