"""The node in which an engine for a Jetson holds a subgraph of its DLA's. `stoker.dla.offloading` writes it."""

from __future__ import annotations

import json
from collections.abc import Sequence

from stoker.ir import control, functions, shaping
from stoker.ir.dtypes import INT32, INT64, Array
from stoker.ir.graph import TensorType, Value
from stoker.ir.primitives import HostCall
from stoker.ir.trace import constant, emit_all
from stoker.onnx.registry import INTERNAL_DOMAIN, onnx_op
from stoker.onnx.structures import Body, tensors_of
from stoker.runtime.abi import DLA_RUN, DLA_VERDICT

SUBGRAPH = "DlaSubgraph"


@onnx_op(SUBGRAPH, domain=INTERNAL_DOMAIN)
def dla_subgraph(*inputs: Value, number: int, body: Body, exported: Array) -> Sequence[Value]:
    """The DLA's results if the runtime vouches for them, and else the `body`'s. See `runtime.dla`."""
    own = control.trace_branch(lambda: [x for item in body.trace(inputs) for x in tensors_of(item)])
    attributes, types = json.dumps({"subgraph": number}), tuple(x.type for x in own.outputs)
    results = emit_all(HostCall(DLA_RUN, attributes, types), constant(exported), *inputs)
    poisoned = (functions.cast(functions.is_nan(x), INT32) for x in results)
    counts = [shaping.reshape(functions.reduce("max", x, range(x.rank)), (1,)) for x in poisoned]
    (is_good,) = emit_all(HostCall(DLA_VERDICT, attributes, (TensorType(INT64, (1,)),)), shaping.concat(counts, 0))
    return control.choose(control.read_size(is_good, low=0, high=1), control.trace_branch(lambda: results), own)
