"""Times Stoker against onnxruntime and OpenVINO on the CPU.

    python benchmarks/export_models.py MODELS
    python -m benchmarks.cpu MODELS [--only NAME ...] [--parts PART ...] [--cases FOLDER ...] [--decoder FILE]
    python -m benchmarks.cpu --zoo NAME ...

Outputs are checked against onnxruntime's before anything is timed. Contenders take turns, and a speed-up is the median
of the ratios within each round. The share of peak counts direct arithmetic, so Winograd's methods can pass 100%.
An error is the largest, as a share of the output's range; in BF16 it is relative L2.

  latency   batch 1, with engines built for batch 1 to 8; also build times, peak memory and time to the first answer
  batch     batch 8, with the same engines
  confined  MobileNetV2 on one CPU, with all the threads still asked for
  cases     each --cases folder (model.onnx and test_data_set_0), and one step of DistilGPT-2 as large_models.py
            exports it; no shapes are given
  overhead  a call to a model of one node

--zoo races models of benchmarks/zoo instead, at their own fixed sizes. Many are a GPU's size, and take minutes here.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.cpu_contenders import Contender

MODELS = ("resnet50", "mobilenetv2", "bert", "vit", "minilm")
PARTS = ("latency", "batch", "confined", "cases", "overhead")
TOKENS, LARGE_BATCH, PAST_TOKENS = 128, 8, 63
FP32_TOLERANCE, CASE_TOLERANCE, BF16_TOLERANCE = 1e-4, 5e-3, 5e-2
SETTINGS = {
    "fp32": (("onnxruntime", "openvino"), FP32_TOLERANCE, "fp32"),
    "bf16": (("openvino",), BF16_TOLERANCE, "bf16"),
}


def feed_for(name, batch):
    random = np.random.default_rng(0)
    if name not in ("bert", "minilm"):
        return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}
    tokens = random.integers(1000, 20000, (batch, TOKENS))
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    return feed | {"token_type_ids": np.zeros_like(tokens)} if name == "minilm" else feed


def case_feed(folder):
    import onnx

    graph = onnx.load(folder / "model.onnx").graph
    names = [value.name for value in graph.input if all(value.name != each.name for each in graph.initializer)]
    tensors = (onnx.load_tensor(folder / "test_data_set_0" / f"input_{number}.pb") for number in range(len(names)))
    return dict(zip(names, map(onnx.numpy_helper.to_array, tensors), strict=True))


def export_from_zoo(name, path):
    """Gives the feed."""
    import onnx

    from benchmarks import zoo

    if name not in zoo.MODELS:
        sys.exit(f"the zoo has no '{name}'. It has {', '.join(zoo.MODELS)}.")
    model, inputs = zoo.make(name, "cpu")
    zoo.export(model, inputs, path)
    names = (value.name for value in onnx.load(path, load_external_data=False).graph.input)
    return {key: x.numpy() for key, x in zip(names, inputs, strict=True)}


def measure_peak(threads, precision):
    """Operations a second from a loop of nothing but independent multiply-adds."""
    from stoker.ir.dtypes import BFLOAT16, FLOAT32
    from stoker.loops.buffers import Buffer
    from stoker.native import host_machine
    from stoker.targets.cpu.gemm.arithmetic import fastest
    from stoker.targets.cpu.kernel import KernelWriter
    from stoker.targets.cpu.target import CpuTarget

    machine, dtype, chains, steps = host_machine(), BFLOAT16 if precision == "bf16" else FLOAT32, 12, 20_000
    kind, writer = fastest(dtype, dtype, machine, may_shift=False), KernelWriter(machine, "peak")
    f, vector = writer.f, kind.word.vector(machine.lanes)
    zeros = writer.argument(Buffer(FLOAT32, (chains, machine.lanes)))
    totals = [f.variable(f.load(vector, zeros.at(chain, vector))) for chain in range(chains)]
    factor = totals[0].value
    with f.loop(writer.begin * steps, writer.end * steps):
        for total in totals:
            total.value = kind.step(f, total.value, factor, factor)
    for chain, total in enumerate(totals):
        f.store(total.value, zeros.at(chain, vector))
    tasks, bench = 32 * threads, CpuTarget(machine, threads).bench({})
    seconds = min(bench.time([[writer.launch(tasks)]] * 20))
    return 2 * tasks * steps * chains * machine.lanes * kind.group / seconds


def largest_error(outputs, expected):
    pairs = zip(outputs, expected, strict=True)
    return np.max([np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1e-30) for ours, theirs in pairs])


def l2_error(outputs, expected):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(outputs, expected, strict=True))


def row(*cells):
    return f"| {' | '.join(cells)} |"


def heading(*titles):
    return row("Model", *titles) + "\n" + row(*["---"] * (len(titles) + 1))


class Benchmark:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        self.peak = measure_peak(options.threads, options.precision)
        self.speedups, self.footprints = {}, []

    def build(self, name, path, shapes, precision):
        """Saves an engine, and returns its operations and the seconds taken. The timing cache starts empty."""
        import stoker

        start = time.perf_counter()
        settings = {"threads": self.options.threads, "timing_cache": self.folder / f"{name}.timings"}
        engine = stoker.build(
            path, device="cpu", precision=precision, shapes=shapes, target=self.options.target, **settings
        )
        seconds = time.perf_counter() - start
        engine.save(self.folder / f"{name}.engine")
        products = (layer for layer in engine.layers if re.search("Conv|MatMul|Attention|Loop", layer["kind"]))
        return sum(layer["operations"] for layer in products), seconds

    def race(self, part, name, path, feed, peers, tolerance, precision="fp32", operations=0, cpus=None):
        """Prints a row, and returns the contenders. Only `peers` are timed against Stoker."""
        with contextlib.ExitStack() as stack:
            everyone = {}
            for each in dict.fromkeys(["stoker", "onnxruntime", *peers]):
                file = self.folder / f"{name}.engine" if each == "stoker" else path
                contender = Contender(each, file, feed, self.options.threads, precision, cpus)
                everyone[each] = stack.enter_context(contextlib.closing(contender))
            errors = {each: largest_error(it.outputs, everyone["onnxruntime"].outputs) for each, it in everyone.items()}
            if not errors["stoker"] <= tolerance:
                sys.exit(f"{name}: Stoker's outputs differ from onnxruntime's by {errors['stoker']:.1e} of their range")
            timed = [everyone[each] for each in ("stoker", *peers)]
            rounds = np.array([[each.turn() for each in timed] for _ in range(self.options.rounds)])
        ours, *theirs = np.median(rounds, axis=0)
        speedup = np.median(rounds[:, 1:] / rounds[:, :1], axis=0).min()
        self.speedups.setdefault(part, []).append(speedup)
        times = dict(zip(peers, theirs, strict=True))
        cells = [f"{times[each] * 1e3:.4g}" if each in times else "" for each in ("onnxruntime", "openvino")]
        share = f"{operations / ours / self.peak:.0%}" if operations else ""
        if precision == "bf16":
            errors = {each: l2_error(it.outputs, everyone["onnxruntime"].outputs) for each, it in everyone.items()}
        error = ", ".join(f"{errors[each]:.1e}" for each in ("stoker", "openvino") if each in errors)
        print(row(name, part, f"{ours * 1e3:.4g}", *cells, f"{speedup:.2f}", share, error), flush=True)
        return everyone

    def model(self, name):
        parts, precision, path = self.options.parts, self.options.precision, self.options.models / f"{name}.onnx"
        one, many = feed_for(name, 1), feed_for(name, LARGE_BATCH)
        shapes = {key: (one[key].shape, one[key].shape, many[key].shape) for key in one}
        operations, cold = in_new_process(self.build, name, path, shapes, precision)
        settings = SETTINGS[precision]
        if "latency" in parts:
            _, warm = in_new_process(self.build, name, path, shapes, precision)
            everyone = self.race("latency", name, path, one, *settings, operations)
            pair = everyone["stoker"], everyone["onnxruntime"]
            memory = " / ".join(f"{each.peak_mebibytes:.0f}" for each in pair)
            first = " / ".join(f"{each.first_seconds:.2f}" for each in pair)
            self.footprints.append(row(name, f"{cold:.1f} / {warm:.1f}", memory, first))
        if "batch" in parts:
            self.race("batch", name, path, many, *settings, operations * LARGE_BATCH)
        if "confined" in parts and name == "mobilenetv2":
            cpus = {min(os.sched_getaffinity(0))}
            self.race("confined", name, path, one, ("onnxruntime",), *settings[1:], cpus=cpus)

    def zoo(self, name):
        path, precision = self.folder / f"{name}.onnx", self.options.precision
        feed = in_new_process(export_from_zoo, name, path)
        operations, _ = in_new_process(self.build, name, path, None, precision)
        self.race("zoo", name, path, feed, *SETTINGS[precision], operations)

    def case(self, name, path, feed):
        self.build(name, path, None, "fp32")
        self.race("cases", name, path, feed, ("onnxruntime",), CASE_TOLERANCE)

    def overhead(self):
        import onnx

        from benchmarks.overhead import chain

        onnx.save(chain(0), path := self.folder / "relu.onnx")
        self.build("relu", path, None, "fp32")
        self.race("overhead", "relu", path, {"x": np.ones((1, 16), np.float32)}, ("onnxruntime",), 0)

    def run(self):
        options = self.options
        print(f"{options.threads} threads, {options.precision}; measured peak {self.peak / 1e9:.0f} GFLOP/s\n")
        print(heading("Part", "Stoker, ms", "onnxruntime", "OpenVINO", "Speed-up", "Of peak", "Error: ours, OpenVINO"))
        for name in options.zoo:
            self.zoo(name)
        for name in options.only:
            if {"latency", "batch"} & set(options.parts) or ("confined" in options.parts and name == "mobilenetv2"):
                self.model(name)
        if "cases" in options.parts:
            for folder in options.cases:
                self.case(folder.name, folder / "model.onnx", case_feed(folder))
            if options.decoder:
                from benchmarks.large_models import distilgpt2_feed

                self.case("distilgpt2", options.decoder, distilgpt2_feed(np.random.default_rng(0), 1, 1, PAST_TOKENS))
        if "overhead" in options.parts:
            self.overhead()
        print("\nSpeed-ups are over the faster peer.")
        for part, speedups in self.speedups.items():
            print(f"{part}: geometric mean {statistics.geometric_mean(speedups):.2f}, least {min(speedups):.2f}")
        if self.footprints:
            titles = heading("Build, s: cold / warm", "Peak MiB: Stoker / onnxruntime", "First answer, s: the same")
            print("", titles, *self.footprints, sep="\n")


def in_new_process(function, *arguments):
    """So that a build finds no kernel compiled by an earlier one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="?", help="the folder that export_models.py wrote")
    parser.add_argument("--zoo", nargs="+", default=(), metavar="NAME")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    parser.add_argument("--cases", nargs="+", type=Path, default=(), metavar="FOLDER")
    parser.add_argument("--decoder", type=Path, metavar="FILE")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--target", help="such as x86-64-v3, to hold Stoker to AVX2; the peers use all that there is")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.models is None and not options.zoo:
        parser.error("give the folder of models, or --zoo")
    options.parts = options.parts if options.models else ()
    with tempfile.TemporaryDirectory() as folder:
        Benchmark(options, Path(folder)).run()


if __name__ == "__main__":
    main()
