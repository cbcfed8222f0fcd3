"""Runs the tactics that the GPU's templates offer for a small graph, and compares them with NumPy's result.

Use this with the `cuda` fixture.
"""

import contextlib
import dataclasses
import re
from unittest import mock

import numpy as np

from stoker.ir import functions, sizes
from stoker.ir.evaluate import evaluate
from stoker.ir.graph import Model
from stoker.ir.trace import Trace, constant, placeholder
from stoker.loops.buffers import Storage
from stoker.loops.regions import Region
from stoker.optimize.precision import choose_widths
from stoker.optimize.schedule import schedule
from stoker.runtime.cuda import Gpu
from stoker.targets.cuda.bench import CudaBench
from stoker.targets.cuda.gemm import halo, search
from stoker.targets.cuda.gpus import gpu_named
from stoker.targets.cuda.target import CudaTarget
from stoker.tune.tasks import buffer_of
from tests.support.templates import random

TOLERANCES = {"fp32": 1e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 3e-2}


def weights(*shape, dtype=np.float32):
    """A constant that keeps the results near 1."""
    array = random(shape, dtype, seed=7)
    return constant(array if array.dtype.kind in "iu" else array / np.sqrt(max(shape[1:], default=1), dtype=dtype))


def conv(x, w, stride=1, pad=0, dilation=1, groups=1):
    each = x.rank - 2
    pads = [pad] * each
    return functions.conv(
        x, w, strides=[stride] * each, dilations=[dilation] * each, before=pads, after=pads, groups=groups
    )


class Problem:
    """`function` of inputs with these shapes, on a GPU of that architecture with few multiprocessors."""

    def __init__(
        self, function, *shapes, precision="fp16", dtype=np.float32, hints=None, sm=90, multiprocessors=4, shared=None
    ):
        with Trace() as trace:
            values = [placeholder(np.dtype(dtype), tuple(getattr(n, "size", n) for n in shape)) for shape in shapes]
            self.graph = trace.finish(values, [function(*values)])
        self.hints, self.precision = hints or {}, precision
        graph, widths = choose_widths(self.graph, precision, "cuda")
        names = tuple(f"x{number}" for number in range(len(values)))
        self.program = schedule(Model(graph, names, ("y",)), self.hints, widths)
        self.regions = [step for step in self.program.steps if isinstance(step, Region)]
        model = dataclasses.replace(gpu_named(f"sm_{sm}"), multiprocessors=multiprocessors)
        model = dataclasses.replace(model, shared_bytes_per_block=shared or model.shared_bytes_per_block)
        self.target = CudaTarget(model, tf32=precision == "tf32")

    def plain(self, regions):
        return [launch for region in regions for nest in region.nests for launch in self.target.nest(nest, self.hints)]

    def own(self, count=1):
        """Where the first `count` anchored regions are."""
        first = next(number for number, region in enumerate(self.regions) if region.anchor)
        return slice(first, first + count)

    def candidates(self, count=1):
        own, target = self.regions[self.own(count)], self.target
        with (
            mock.patch.multiple(search, _WORTH_TUNING=0, _MOST_OFFERED=1000),
            mock.patch.multiple(halo, _WORTH_OFFERING=0, _MOST_OFFERED=1000),
        ):
            found = target.joint_candidates(own, self.hints) if count > 1 else target.candidates(*own, self.hints)
            return sorted(found, key=lambda candidate: candidate.cost)

    def tactic(self, pattern, count=1):
        """The best candidate whose name matches."""
        found = self.candidates(count)
        matching = [candidate for candidate in found if re.search(pattern, candidate.name)]
        assert matching, f"{pattern} is not among {[candidate.name for candidate in found]}"
        return matching[0]

    def run(self, launches, arrays, values):
        with contextlib.closing(CudaBench(self.target.compile, Gpu(), values)) as bench:
            for buffer in {buffer_of(each) for launch in launches for each in launch.arguments} - {None}:
                if buffer.storage is Storage.WEIGHT:
                    bench.write(buffer, evaluate(buffer.recipe, [])[0])
                else:
                    bench.poison(buffer, sizes.evaluate(buffer.count, values))
            for buffer, array in zip(self.program.inputs, arrays, strict=True):
                bench.write(buffer, array)
            bench.run(launches)
            return bench.read(self.program.outputs[0])

    def check(self, *patterns, at=(), count=1, arrays=None):
        """The tactic that each pattern names gives NumPy's result, at the hinted sizes and at those in `at`."""
        own = self.own(count)
        before, after = self.plain(self.regions[: own.start]), self.plain(self.regions[own.stop :])
        for values in (self.hints, *at):
            inputs = arrays or [
                random([sizes.evaluate(extent, values) for extent in buffer.shape], buffer.dtype, seed)
                for seed, buffer in enumerate(self.program.inputs)
            ]
            expected = evaluate(self.graph, inputs, values)[0].reshape(-1)
            for pattern in patterns:
                candidate = self.tactic(pattern, count)
                result = self.run([*before, *candidate.launches(), *after], inputs, values)
                if expected.dtype.kind in "iu":
                    np.testing.assert_array_equal(result, expected, candidate.name)
                else:
                    bound = TOLERANCES[self.precision] * np.abs(expected[np.isfinite(expected)]).max(initial=0)
                    np.testing.assert_allclose(result, expected, 0, bound, err_msg=candidate.name)
