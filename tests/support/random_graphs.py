"""Seeded random graphs of mixed operators and free axes, with onnxruntime's outputs for several sizes.

    python -m tests.support.random_graphs FIRST_SEED COUNT [DEVICE]

A graph grows by trying random nodes on onnxruntime, and keeping those that run at all sizes. Inputs are small multiples
of 1/4, and operators that jump (comparisons, ArgMax, Floor) take only values that no rounding has touched.
"""

import random
import sys
import traceback
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.onnx_models import build, reference

OPSET, FEEDS, MOST_ELEMENTS, END = 20, 3, 20_000, 2**63 - 1
FLOAT, INT64, BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(bool)
ROUNDING = {
    *("Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Exp", "Softplus", "Softsign", "Elu", "Gelu", "HardSwish", "HardSigmoid"),
    *("Softmax", "LogSoftmax", "LayerNormalization", "InstanceNormalization", "ReduceMean", "ReduceL2", "Mean"),
    *("ReduceLogSumExp", "AveragePool", "GlobalAveragePool", "Resize", "LeakyRelu", "Loop"),
}
SMOOTH = (
    "Tanh",
    "Sigmoid",
    "Erf",
    "Sin",
    "Cos",
    "Exp",
    "Softplus",
    "Softsign",
    "Elu",
    "Gelu",
    "HardSwish",
    "LeakyRelu",
)


class Rejected(Exception):
    """The node that was tried does not suit its operands."""


@dataclass
class Tensor:
    name: str
    arrays: list
    is_exact: bool = True

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dtype(self):
        return self.arrays[0].dtype

    def fixed(self, axis):
        if len({array.shape[axis] for array in self.arrays}) > 1:
            raise Rejected
        return self.arrays[0].shape[axis]

    def info(self, shape=None):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


def make_model(nodes, inputs, outputs, initializers=()):
    graph = helper.make_graph(nodes, "random", inputs, outputs, initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


class Growing:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.declared, self.tensors = [], [], [], [], []
        axes = {name: self.random.sample([1, 2, 3, 4, 5, 7, 9, 17], FEEDS) for name in "NHW"}
        for number in range(self.random.randint(1, 3)):
            shape = [self.choose("N", "H", "W", "H", 1, 2, 3, 4, 8, 19) for _ in range(self.choose(1, 2, 3, 3, 4, 4))]
            arrays = [self.quarters(*(axes[n][feed] if n in axes else n for n in shape)) for feed in range(FEEDS)]
            self.inputs.append(Tensor(f"x{number}", arrays))
            self.declared.append(self.inputs[-1].info(shape))
        self.tensors += self.inputs

    def choose(self, *options):
        return self.random.choice(options)

    def quarters(self, *shape):
        return np.asarray(self.numbers.integers(-8, 9, shape) / 4, FLOAT)

    def pick(self, *dtypes, ranks=range(1, 6), exact=False):
        fitting = [x for x in self.tensors if x.dtype in dtypes and x.rank in ranks and (x.is_exact or not exact)]
        if not fitting:
            raise Rejected
        return self.random.choice(fitting[-self.choose(1, 1, 3, 99) :])

    def any(self, **conditions):
        return self.pick(FLOAT, INT64, BOOL, **conditions)

    def axis(self, x):
        return self.random.randrange(-x.rank, x.rank)

    def constant(self, value):
        tensor = Tensor(f"c{len(self.initializers)}", [np.asarray(value)] * FEEDS)
        self.initializers.append(numpy_helper.from_array(tensor.arrays[0], tensor.name))
        return tensor

    def partner(self, x):
        """Another tensor, or a constant that broadcasts against x."""
        if self.choose(True, False):
            return self.pick(x.dtype, ranks=range(6))
        along = self.choose(None, self.axis(x))
        shape = () if along is None else (x.fixed(along), *[1] * (x.rank - 1 - along % x.rank))
        return self.constant((self.quarters(*shape) * (1 if x.dtype == FLOAT else 4)).astype(x.dtype))

    def add(self, operator, *operands, outputs=1, captured=(), **attributes):
        operands = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in operands]
        names = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
        node = helper.make_node(operator, [x.name if x else "" for x in operands], names, **attributes)
        used = {x.name: x for x in (*operands, *captured) if x}
        model = make_model([node], [x.info() for x in used.values()], [onnx.ValueInfoProto(name=n) for n in names])
        try:
            run = reference(model)
            results = [run({name: x.arrays[feed] for name, x in used.items()}) for feed in range(FEEDS)]
        except Exception as error:
            raise Rejected from error
        made = [Tensor(name, [result[name] for result in results]) for name in names]
        for tensor in made:
            if any(not 0 < a.size <= MOST_ELEMENTS or not np.abs(a * 1.0).max() < 500 for a in tensor.arrays):
                raise Rejected
            is_coarse = all(np.all(a * 64.0 % 1 == 0) for a in tensor.arrays)
            tensor.is_exact = is_coarse and operator not in ROUNDING and all(x.is_exact for x in used.values())
        self.nodes.append(node)
        self.tensors += made
        return made[0]

    def length(self, x, axis):
        return self.add("Gather", self.add("Shape", x), [axis])


def smooth(g):
    g.add(g.choose(*SMOOTH, "Relu", "Relu", "Abs", "Neg"), g.pick(FLOAT))


def arithmetic(g):
    x = g.pick(FLOAT, INT64)
    g.add(g.choose("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max"), *g.random.sample([x, g.partner(x)], 2))


def division(g):
    x = g.pick(FLOAT, INT64)
    g.add("Div" if x.dtype == FLOAT else g.choose("Div", "Mod"), x, np.array(g.choose(2, -4, 8), x.dtype))


def comparison(g):
    x = g.pick(FLOAT, INT64, exact=True)
    if (other := g.partner(x)).is_exact:
        mask = g.add(g.choose("Less", "Equal", "GreaterOrEqual"), x, other)
        g.add("Where", mask, y := g.pick(FLOAT), g.partner(y))


def logic(g):
    g.add(g.choose("And", "Or", "Xor"), g.pick(BOOL), g.add("Not", g.pick(BOOL)))


def conversion(g):
    x = g.any(exact=True)
    x = g.add(g.choose("Floor", "Ceil", "Round", "Sign"), x) if x.dtype == FLOAT and g.choose(True, False) else x
    g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(g.choose(FLOAT, FLOAT, INT64, BOOL)))


def reduction(g):
    x = g.pick(FLOAT)
    operator = g.choose("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceLogSumExp")
    g.add(operator, x, g.random.sample(range(x.rank), g.random.randint(1, x.rank)), keepdims=g.choose(0, 1, 1))


def ranking(g):
    x = g.pick(FLOAT, exact=True)
    axis = g.axis(x)
    if g.choose(True, False):
        g.add(g.choose("ArgMax", "ArgMin"), x, axis=axis, keepdims=g.choose(0, 1), select_last_index=g.choose(0, 1))
    else:
        g.add("TopK", x, g.add("Min", g.length(x, axis), [3]), outputs=2, axis=axis, largest=g.choose(0, 1))


def normalization(g):
    x = g.pick(FLOAT)
    operator = g.choose("Softmax", "Softmax", "LogSoftmax", "LayerNormalization", "BatchNormalization", "CumSum")
    if operator == "LayerNormalization":
        g.add(operator, x, g.quarters(x.fixed(-1)), g.quarters(x.fixed(-1)), epsilon=0.1)
    elif operator == "BatchNormalization":
        channels = x.fixed(min(1, x.rank - 1))
        g.add(operator, x, *g.quarters(3, channels), abs(g.quarters(channels)) + 1).is_exact = False
    elif operator == "CumSum":
        g.add(operator, x, g.axis(x), exclusive=g.choose(0, 1), reverse=g.choose(0, 1))
    else:
        g.add(operator, x, axis=g.axis(x))


def product(g):
    x = g.pick(FLOAT)
    if g.choose(True, False):
        g.add("MatMul", x, g.quarters(x.fixed(-1), g.choose(1, 3, 8, 21)))
    elif x.rank > 1:
        scores = g.add("MatMul", x, g.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
        g.add("MatMul", g.add("Softmax", scores), x)


def window(g):
    x = g.pick(FLOAT, ranks=(3, 4))
    kernel = [g.choose(1, 2, 3, 3) for _ in range(x.rank - 2)]
    movement = {"strides": [g.choose(1, 1, 2) for _ in kernel], "pads": [g.choose(k // 2, k - 1) for k in kernel * 2]}
    operator = g.choose("Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool")
    if operator.endswith("Pool"):
        g.add(operator, x, kernel_shape=kernel, **movement)
        return
    channels = x.fixed(1)
    groups = g.choose(1, 1, channels)
    filters = groups * g.choose(1, 2, 5)
    shape = (filters, channels // groups) if operator == "Conv" else (channels, filters // groups)
    # Winograd's transforms round.
    g.add(operator, x, g.quarters(*shape, *kernel), g.quarters(filters), group=groups, **movement).is_exact = False


def resizing(g):
    scales = np.float32([1, 1, g.choose(1, 2, 1.5), g.choose(2, 3)])
    coordinates = g.choose("asymmetric", "half_pixel", "align_corners")
    mode = "linear" if coordinates != "asymmetric" else g.choose("nearest", "linear")
    x = g.pick(FLOAT, ranks=[4])
    g.add("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode="floor")


def reordering(g):
    x = g.any()
    g.add("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


def reshaping(g):
    x = g.any(ranks=range(1, 5))
    way = g.choose("Flatten", "Unsqueeze", "Squeeze", "Reshape", "Reshape")
    if way == "Flatten":
        g.add(way, x, axis=g.axis(x))
    elif way == "Reshape":
        parts = [g.length(x, axis) for axis in g.random.sample(range(x.rank), g.random.randrange(x.rank))]
        parts += [[-1], *g.choose([], [], [[2]])]
        g.add(way, x, g.add("Concat", *g.random.sample(parts, len(parts)), axis=0))
    else:
        g.add(way, x, [g.axis(x)])


def slicing(g):
    x = g.any()
    axis, step = g.axis(x), g.choose(1, 1, 1, 2, -1, -2)
    start, end = g.choose(0, 0, 1, -2, -9), g.choose(END, -1, 3, None)
    end = g.length(y := g.any(), g.axis(y)) if end is None else [end]
    g.add("Slice", x, *(([start], end) if step > 0 else ([-1], [g.choose(-END, 0)])), [axis], [step])


def joining(g):
    x = g.any()
    if g.choose(True, True, False):
        g.add("Concat", *g.random.sample([x, g.pick(x.dtype, ranks=[x.rank]), x], g.choose(2, 3)), axis=g.axis(x))
    else:
        g.add("Split", x, outputs=2, num_outputs=2, axis=g.axis(x))


def growing(g):
    x = g.pick(FLOAT, INT64)
    way = g.choose("Pad", "Pad", "Tile", "Expand", "Trilu")
    if way == "Pad":
        amounts, mode = [g.choose(0, 0, 1, 2) for _ in range(2 * x.rank)], g.choose("constant", "edge", "wrap")
        # onnxruntime 1.23 reads stray memory where it wraps further than an axis is long.
        most = min(min(array.shape) for array in x.arrays) if mode == "wrap" else 2
        g.add(way, x, np.minimum(amounts, most), mode=mode)
    elif way == "Tile":
        g.add(way, x, [g.choose(1, 1, 2, 3) for _ in range(x.rank)])
    elif way == "Expand":
        g.add(way, x, g.add("Shape", g.any()))
    else:
        g.add(way, x, g.choose(-1, 0, 2), upper=g.choose(0, 1))


def indexing(g):
    x = g.pick(FLOAT, INT64)
    axis = g.axis(x)
    way = g.choose("constant", "Gather", "GatherElements", "ScatterElements")
    if way == "constant":
        g.add("Gather", x, g.choose(0, -1, [0, -1, 0], [[-1], [0]]), axis=axis)
        return
    source = g.any(exact=True) if way == "Gather" else x
    if source.is_exact:
        index = g.add("Mod", g.add("Cast", source, to=onnx.TensorProto.INT64), g.length(x, axis))
        if way == "ScatterElements":
            g.add(way, x, index, x, axis=axis, reduction=g.choose("add", "max"))
        else:
            g.add(way, x, index, axis=axis)


def counting(g):
    x = g.pick(FLOAT)
    positions = g.add("Range", 0, g.add("Squeeze", g.length(x, -1), [0]), 1)
    g.add("Add", x, g.add("Cast", positions, to=onnx.TensorProto.FLOAT))


def selecting(g):
    x = g.pick(FLOAT, exact=True)
    g.add("GatherND", x, g.add("Transpose", g.add("NonZero", g.add("Greater", x, np.float32(-1)))))


def branching(g):
    x = g.pick(FLOAT)
    condition = g.add("Less", g.length(y := g.any(), g.axis(y)), [4])
    label = f"branch{len(g.nodes)}"

    def side(name, operator, *inputs, **attributes):
        node = helper.make_node(operator, inputs, [label + name], **attributes)
        return helper.make_graph([node], name, [], [Tensor(label + name, x.arrays).info()])

    then = g.choose(side("then", "Neg", x.name), side("then", "Concat", x.name, x.name, axis=g.axis(x)))
    g.add("If", condition, captured=[x], then_branch=then, else_branch=side("else", "Abs", x.name))


def looping(g):
    x = g.pick(FLOAT)
    count, go, state, scaled, after, row = (f"loop{len(g.nodes)}_{number}" for number in range(6))
    nodes = [
        helper.make_node("Sin", [state], [scaled]),
        helper.make_node("Add", [scaled, x.name], [after]),
        helper.make_node("Relu", [scaled], [row]),
    ]
    flag = Tensor(go, [np.array(True)]).info([])
    inputs = [Tensor(count, [np.array(0)]).info([]), flag, Tensor(state, x.arrays).info()]
    body = helper.make_graph(nodes, "body", inputs, [flag, *(Tensor(name, x.arrays).info() for name in (after, row))])
    trips = g.add("Squeeze", g.add("Min", g.length(y := g.any(), g.axis(y)), [3]), [0])
    g.add("Loop", trips, True, x, outputs=2, body=body)


MAKERS = [
    *(smooth, arithmetic, reordering, reshaping, slicing, window, product, normalization) * 2,
    *(arithmetic, division, comparison, logic, conversion, reduction, ranking, resizing, joining, growing, indexing),
    *(counting, selecting, branching, looping),
]


def random_case(seed):
    """A model, and for each of several sizes its inputs and expected outputs."""
    g = Growing(seed)
    wanted = g.random.randint(4, 16)
    while len(g.nodes) < wanted:
        nodes, tensors = len(g.nodes), len(g.tensors)
        try:
            g.choose(*MAKERS)(g)
        except Rejected:
            del g.nodes[nodes:], g.tensors[tensors:]
    used = {name for node in g.nodes for name in node.input}
    outputs = [x for x in g.tensors[len(g.inputs) :] if x.name not in used or g.random.random() < 0.05]
    model = make_model(g.nodes, g.declared, [x.info() for x in outputs], [x for x in g.initializers if x.name in used])
    return model, [
        tuple({x.name: x.arrays[feed] for x in side} for side in (g.inputs, outputs)) for feed in range(FEEDS)
    ]


def check_seed(seed, device="cpu"):
    model, runs = random_case(seed)
    # Every fourth engine is built for its first sizes alone, which takes the paths for static shapes.
    shapes = {name: array.shape for name, array in runs[0][0].items()} if seed % 4 == 0 else None
    engine = build(model, device=device, shapes=shapes)
    for feed, expected in runs[: 1 if shapes else None]:
        actual = engine.run(feed)
        for name, want in expected.items():
            # The floor is for results that are small only because large terms cancelled.
            tolerance = 1e-3 * max(np.abs(want).max(), 0.1) if want.dtype == FLOAT else 0
            assert (actual[name].dtype, actual[name].shape) == (want.dtype, want.shape), name
            np.testing.assert_allclose(actual[name], want, rtol=0, atol=tolerance, err_msg=name)


def main(first, count, device="cpu"):
    failed = 0
    for seed in range(first, first + count):
        try:
            check_seed(seed, device)
        except Exception:
            failed += 1
            print(f"seed {seed} failed\n{traceback.format_exc(limit=-2)}", flush=True)
    print(f"{count - failed} of {count} graphs match onnxruntime")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
