"""Does build time grow in step with the model?

    python benchmarks/build_time.py [--blocks 100] [--target sm_90] [NAME ...]

Builds each kind of model with some blocks and with ten times as many, and prints the CPU time of both and their ratio.
"""

from __future__ import annotations

import argparse
import time

import numpy as np
import onnx
import onnx.parser

import stoker

WIDTH = 16
# Each takes the tensor {x} to {y}. `x0` is the model's input, and {w} and {b} are the block's own weights.
BLOCKS = {
    "elementwise": "{y}a = Mul({x}, {b}) {y} = Tanh({y}a)",
    "dense": "{y}a = MatMul({x}, {w}) {y}b = Add({y}a, {b}) {y} = Relu({y}b)",
    "residual": "{y}a = MatMul({x}, {w}) {y}b = Add({y}a, x0) {y} = LayerNormalization({y}b, {b})",
    "attention": "{y}q = MatMul({x}, {w}) {y}k = Transpose({x}) {y}s = MatMul({y}q, {y}k) {y}p = Softmax({y}s)"
    " {y} = MatMul({y}p, {x})",
    "shapes": "{y}s = Shape({x}) {y}f = Flatten<axis = 0>({x}) {y}r = Reshape({y}f, {y}s) {y} = Add({y}r, {b})",
    "branches": "{y}m = ReduceSum<keepdims = 0>({x}) {y}c = Cast<to = 9>({y}m) {y} = If({y}c) <"
    "then_branch = t () => (float[] {y}t) {{ {y}t = Mul({x}, {b}) }},"
    "else_branch = e () => (float[] {y}e) {{ {y}e = Neg({x}) }}>",
}
# Each changes the length of the free axis, so that every size is built on the one before.
RESIZINGS = {
    "crops": "{y}a = Slice({x}, one, last, zero) {y} = Tanh({y}a)",
    "strided": "{y}a = Slice({x}, one, last, zero, two) {y}b = Pad({y}a, margins) {y} = Tanh({y}b)",
    "mirrors": '{y}a = Pad<mode = "reflect">({x}, margins) {y} = Slice({y}a, one, last, zero)',
    "pools": "{y}a = Unsqueeze({x}, leading)"
    " {y}b = MaxPool<kernel_shape = [3, 1], strides = [2, 1], ceil_mode = 1>({y}a)"
    " {y}c = Squeeze({y}b, leading) {y} = Tile({y}c, twice)",
    "scalings": "{y} = Resize({x}, , scales)",
}
# Each takes in a further input {z}, whose axes are free and have no names.
JOININGS = {
    "sums": "{y} = Add({x}, {z})",
    "appendings": "{y} = Concat<axis = 0>({x}, {z})",
    "paddings": "{y}s = Shape({z}) {y}p = Concat<axis = 0>({y}s, {y}s) {y} = Pad({x}, {y}p)",
}
# One node takes them all.
GATHERINGS = {"sum": "Sum", "concat": "Concat<axis = 0>", "columns": "Concat<axis = 1>"}
NAMES = [*BLOCKS, *RESIZINGS, *JOININGS, *GATHERINGS]
CONSTANTS = (
    "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] last = {-1}, int64[2] leading = {0, 1},"
    "int64[2] twice = {2, 1}, int64[4] margins = {2, 0, 1, 0}, float[2] scales = {1.001, 1}"
)


def model_of(name: str, count: int) -> onnx.ModelProto:
    further = [f"z{at}" for at in range(count)] if name in JOININGS or name in GATHERINGS else []
    if name in GATHERINGS:
        nodes = f"x{count} = {GATHERINGS[name]}(x0, {', '.join(further)})"
    else:
        block = (BLOCKS | RESIZINGS | JOININGS)[name]
        nodes = " ".join(block.format(x=f"x{n}", y=f"x{n + 1}", z=f"z{n}", w=f"w{n}", b=f"b{n}") for n in range(count))
    inputs = ", ".join([f"float[N, {WIDTH}] x0", *(f"float[?, ?] {each}" for each in further)])
    signature = f"({inputs}) => (float[?, ?] x{count}) <{CONSTANTS}>"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> chain {signature} {{ {nodes} }}')
    random = np.random.default_rng(0)
    for at in range(count):
        for label, shape in ((f"w{at}", (WIDTH, WIDTH)), (f"b{at}", (WIDTH,))):
            model.graph.initializer.append(onnx.numpy_helper.from_array(random.random(shape, np.float32), label))
    return model


def build_seconds(model: onnx.ModelProto, target: str | None) -> float:
    start = time.process_time()
    stoker.build(model, device="auto" if target else "cpu", target=target, threads=1, timing_cache=False)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--blocks", type=int, default=100)
    parser.add_argument("--target", help="a GPU to build for, such as sm_90; Triton's own time is not counted")
    arguments = parser.parse_args()
    for name in arguments.names or NAMES:
        build_seconds(model_of(name, 2), arguments.target)  # The first build also imports the compiler.
        small, large = (model_of(name, count) for count in (arguments.blocks, 10 * arguments.blocks))
        short, long = (build_seconds(model, arguments.target) for model in (small, large))
        counts = len(small.graph.node), len(large.graph.node)
        print(
            f"{name}: {counts[0]} nodes {short:.2f} s, {counts[1]} nodes {long:.2f} s, ratio {long / short:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
