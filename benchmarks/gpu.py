"""Stoker against the faster of torch.compile and eager PyTorch, each replayed from a CUDA graph, in one run on one GPU.

    python -m benchmarks.gpu [--parts PART ...] [--rows ROW ...] [--no-peers] [--profile FILE]

zoo       every model of benchmarks/zoo in FP16, with the geometric mean and the worst row (the default)
floats    ResNet-50 and BERT in FP32 and TF32, where the peer multiplies in TF32 as TensorRT does by default
bytes     ResNet-50 and BERT at a large batch in INT8 and FP8, calibrated on the timed input; these have no peer
steps     a decoder's step with its cache as inputs and outputs: at batch 4, with heads of 256, and after 4,096 tokens
table     ResNet-50, BERT-base, MobileNetV2 and ViT-B/16 at batch 1 and 32
unseen    EfficientNet-B0 and Swin-T at those batches
int8      ResNet-50 and BERT at batch 32, calibrated on one batch and judged on another
dynamic   one BERT engine for batch 1 to 32 and 16 to 512 tokens, against a static engine for each size
detector  the share of a YOLO-style detector's time that goes to decoding boxes and suppressing them
builds    each of the four models built alone, with empty caches and then with warm ones

A row is NAME[:BATCH][:PRECISION][@TARGET]. With no batch the name is the zoo's, and with one it is bert or a
classifier of torchvision. A target such as sm_75 runs that GPU's code here, which says little of its speed there.

Rows are prepared a few at a time, each in a process of its own, and then timed alone. TensorRT itself is not measured.
"""

import argparse
import contextlib
import copy
import fcntl
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import onnx
import torch

import stoker
from benchmarks import gpu_timing, gpu_workloads, zoo
from benchmarks.gpu_timing import Runner, kernel_count, layer_times, milliseconds
from stoker.targets.cuda.bench import CudaBench

MODELS = ("resnet50", "bert", "mobilenet_v2", "vit_b_16")
ROWS = {
    "zoo": list(zoo.MODELS),
    "floats": [f"{name}:{precision}" for name in MODELS[:2] for precision in ("fp32", "tf32")],
    "bytes": [f"{name}_many:{precision}" for name in MODELS[:2] for precision in ("int8", "fp8")],
    "steps": ["llama_step", *zoo.language.STEPS],
    "table": [f"{name}:{batch}" for name in MODELS for batch in (1, 32)],
    "unseen": [f"{name}:{batch}" for name in ("efficientnet_b0", "swin_t") for batch in (1, 32)],
}
LEAST, USUAL, MOST = (1, 16), (8, 128), (32, 512)
CORNERS = (LEAST, (1, 512), (32, 16), MOST)
MOST_ERRORS = {"fp32": 1e-5, "tf32": 0.01, "fp16": 0.01, "bf16": 0.05, "int8": 0.2, "fp8": 0.2}
PEER_TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
CANDIDATE_BOXES = 1000
CORES_TO_PREPARE = 6


class Row(NamedTuple):
    text: str
    name: str
    batch: int | None
    precision: str
    target: str | None


def parse_row(text):
    found = re.fullmatch(rf"(\w+)(?::(\d+))?(?::({'|'.join(MOST_ERRORS)}))?(?:@(\w+))?", text)
    if not found or not (found[2] or found[1] in zoo.WITH_VARIANTS):
        raise argparse.ArgumentTypeError(f"'{text}' is no row. The zoo has {', '.join(zoo.MODELS)}.")
    return Row(text, found[1], found[2] and int(found[2]), found[3] or "fp16", found[4])


def exported(folder, name, batch, free_axes=()):
    """The first input is named "x"."""
    model, inputs = gpu_workloads.workload(name, batch)
    shapes = {"dynamic_shapes": (dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC),)} if free_axes else {}
    zoo.export(model, inputs, folder / "model.onnx", input_names=["x"], **shapes)
    torch.backends.cudnn.allow_tf32 = False  # From here on, the model is the reference.
    return model, inputs, folder / "model.onnx"


def build(path, precision="fp16", **options):
    return stoker.build(path, device="cuda", precision=precision, **options)


def checked_error(runner, expected, precision="fp16"):
    error = runner.error(expected)
    if not error <= MOST_ERRORS[precision]:
        raise ValueError(f"the engine's relative L2 error against FP32 is {error:.3g}")
    return error


# A job prepares all that it needs, and gives the function that measures.


def engine_job(folder, row, profiles):
    model, inputs, path = exported(folder, row.name, row.batch)
    options = {"target": row.target}
    if row.precision not in PEER_TYPES:
        names = (each.name for each in onnx.load(path, load_external_data=False).graph.input)
        options["calibration"] = [{name: x.cpu().numpy() for name, x in zip(names, inputs, strict=True)}]
    engine, expected = build(path, row.precision, **options), zoo.first(model(*inputs))
    runner = Runner(engine, inputs)

    def measure():
        error, elapsed = checked_error(runner, expected, row.precision), milliseconds(runner)
        ends = sum(tensor.nbytes for tensor in runner.tensors.values())
        products = (layer for layer in engine.layers if re.search("Conv|MatMul|Loop", layer["kind"]))
        return {
            "ms": elapsed,
            "error": error,
            "kernels": sum(layer["kernels"] for layer in engine.layers),
            "operations": sum(layer["operations"] for layer in engine.layers),
            "least_bytes": ends + sum(layer["weight_bytes"] for layer in products),
            "memory": runner.engine.device_memory_size,
            "layers": layer_times(engine, inputs) if profiles else None,
        }

    return measure


def peer_job(folder, row):
    import torch._inductor.config as inductor

    inductor.freezing, inductor.compile_threads = True, 2
    model, inputs = gpu_workloads.workload(row.name, row.batch)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    dtype, rank = PEER_TYPES[row.precision], inputs[0].ndim
    model, inputs = model.to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    for tensor in (*model.parameters(), *inputs):
        if tensor.ndim == rank in CHANNELS_LAST:
            tensor.data = tensor.data.contiguous(memory_format=CHANNELS_LAST[rank])
    compiled = torch.compile(copy.deepcopy(model), dynamic=False)
    compiled(*inputs)

    def measure():
        # cuDNN keeps its choice for a shape in each thread. In a new one it times its algorithms, now undisturbed.
        torch.backends.cudnn.benchmark = True
        with ThreadPoolExecutor(1) as fresh:
            figures, replay = fresh.submit(torch.no_grad()(measure_both)).result()
        return {**figures, "kernels": kernel_count(replay)}

    def measure_both():
        replays = gpu_timing.replayer(model, inputs), gpu_timing.replayer(compiled, inputs)
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        model(*inputs)
        memory = torch.cuda.max_memory_allocated() - resident
        graph, fused = map(milliseconds, replays)
        return {"graph": graph, "compiled": fused, "memory": memory}, replays[1]

    return measure


def int8_job(folder, name):
    model, (x,), path = exported(folder, name, 32)
    sample = torch.randn_like(x) if x.is_floating_point() else torch.randint_like(x, gpu_workloads.VOCABULARY)
    engine = stoker.build(path, device="cuda", precision="int8", calibration=[{"x": sample.cpu().numpy()}], threads=2)
    runner, expected = Runner(engine, [x]), model(x)
    return lambda: f"{name} at batch 32 in INT8: error {runner.error(expected):.1%}, {milliseconds(runner):.3f} ms"


def dynamic_job(folder):
    model, _, path = exported(folder, "bert", 4, free_axes=(0, 1))
    inputs = {shape: torch.randint(0, gpu_workloads.VOCABULARY, shape, device="cuda") for shape in (USUAL, *CORNERS)}
    dynamic = Runner(build(path, shapes={"x": (LEAST, USUAL, MOST)}), [inputs[USUAL]])
    static = {shape: Runner(build(path, shapes={"x": shape}), [x]) for shape, x in inputs.items()}

    def measure():
        lines = []
        for shape, x in inputs.items():
            dynamic.feed([x])
            checked_error(dynamic, model(x))
            own, fixed = milliseconds(dynamic), milliseconds(static[shape])
            lines.append(
                f"BERT {shape[0]}x{shape[1]}: dynamic {own:.3f} ms, static {fixed:.3f} ms, {own / fixed - 1:+.0%}"
            )
        return "\n".join(lines)

    return measure


def detector_job(folder):
    model, (x,), path = exported(folder, "detector", 1)
    boxes, scores = model(x)
    floor = scores.flatten().topk(CANDIDATE_BOXES).values[-1].item()
    gpu_workloads.add_suppression(path, floor)
    engine = build(path)
    runner = Runner(engine, [x])

    def measure():
        checked_error(runner, boxes)
        kept, expected = runner.output("selected"), gpu_workloads.suppressed(*list(runner.tensors.values())[1:3], floor)
        if not torch.equal(kept.cpu(), expected):
            raise ValueError("the engine keeps other boxes than onnxruntime does")
        total = 1000 * milliseconds(runner)
        runner.context.set_output_allocator("selected", gpu_timing.Allocator(runner.tensors["selected"]))
        allocated, layers = 1000 * milliseconds(runner), layer_times(engine, [x])
        body = max(layer["ends"] for layer in layers if "Conv" in layer["kind"])
        tail = [layer for layer in layers if layer["ends"] > body]
        after = max(layer["ends"] for layer in tail) - body
        return (
            f"detector at 640x640, {len(kept)} boxes kept: {total:.0f} µs. {after:.0f} µs, or {after / total:.1%}, "
            f"follow the last convolution; with the launch too, {1 - body / total:.1%}. With an output allocator, "
            f"{allocated:.0f} µs.\nThe layers that follow end after, in µs: "
            + ", ".join(f"{layer['kind']} {layer['ends'] - body:.1f}" for layer in tail)
        )

    return measure


def build_job(folder, name):
    path = exported(folder, name, 32)[2]

    def seconds():
        start = time.perf_counter()
        build(path)
        return time.perf_counter() - start

    return lambda: f"{name} at batch 32 builds in {seconds():.0f} s with empty caches, {seconds():.1f} s with warm ones"


def ceilings_job(folder):
    return gpu_timing.ceilings


OTHER_JOBS = {
    "int8": [(int8_job, name) for name in ("resnet50", "bert")],
    "dynamic": [(dynamic_job,)],
    "detector": [(detector_job,)],
    "builds": [(build_job, name) for name in MODELS],
}


def in_turn(function):
    """Builds that time their tactics at the same moment would choose worse than one that has the GPU to itself."""

    def locked(*arguments):
        with Path(tempfile.gettempdir(), "stoker-benchmark.lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return function(*arguments)

    return locked


def serve(number, job, arguments, connection):
    torch.set_num_threads(1)
    CudaBench.time = in_turn(CudaBench.time)
    # Every build starts a compiler for each core that it may use.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[(3 * number + step) % len(cores)] for step in range(CORES_TO_PREPARE)})
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["XDG_CACHE_HOME"] = folder
        measure = job(Path(folder), *arguments)
        os.sched_setaffinity(0, cores)
        connection.send("ready")
        connection.recv()
        connection.send(measure())


def prepare(jobs):
    """A connection to each job that has got ready. One that fails prints its traceback, and is left out."""
    spawn, started, ready = multiprocessing.get_context("spawn"), {}, {}
    for number, job in enumerate(jobs):
        started[job], theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(number, job[0], job[1:], theirs)).start()
        theirs.close()
    for job, connection in started.items():
        with contextlib.suppress(EOFError):
            connection.recv()
            ready[job] = connection
    return ready


def measured(jobs, ready):
    for job in filter(ready.__contains__, jobs):
        ready[job].send("go")
        with contextlib.suppress(EOFError):
            yield job, ready[job].recv()


def print_heading(most_operations, most_bytes):
    print(f"Ceilings: {most_operations / 1e12:.0f} TFLOP/s, {most_bytes / 1e12:.2f} TB/s. Times are in ms.\n")
    ours = "Row", "Stoker", "Error", "Kernels", "Of FP16's roofline", "Memory, MiB"
    titles = *ours, "PyTorch graph", "torch.compile", "Speed-up", "Its kernels", "PyTorch's memory, MiB"
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def speedup(own, peer):
    return min(peer["graph"], peer["compiled"]) / own["ms"]


def print_row(row, own, peer, most_operations, most_bytes):
    floor = max(own["operations"] / most_operations, own["least_bytes"] / most_bytes) * 1000
    cells = [row.text, f"{own['ms']:.3f}", f"{own['error']:.1e}", own["kernels"], f"{floor / own['ms']:.0%}"]
    cells.append(f"{own['memory'] / 2**20:.1f}")
    if peer:
        cells += f"{peer['graph']:.3f}", f"{peer['compiled']:.3f}", f"{speedup(own, peer):.2f}"
        cells += peer["kernels"], f"{peer['memory'] / 2**20:.1f}"
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def race(rows, options):
    """Prints each row as it is done. Gives the speed-ups, and the rows in which a job failed."""
    speedups, layers, failed, ceilings = {}, {}, [], None
    for start in range(0, len(rows), options.at_once):
        pairs = {row: [(engine_job, row, bool(options.profile))] for row in rows[start : start + options.at_once]}
        for row, pair in pairs.items():
            pair += [(peer_job, row)] * (row.precision in PEER_TYPES and not row.target and not options.no_peers)
        ready = prepare([job for pair in pairs.values() for job in pair] + [(ceilings_job,)] * (ceilings is None))
        if ceilings is None:
            print_heading(*(ceilings := dict(measured([(ceilings_job,)], ready))[ceilings_job,]))
        for row, pair in pairs.items():
            results = dict(measured(pair, ready))
            own, peer = results.get(pair[0]), results.get((peer_job, row))
            failed += [row.text] * (len(results) < len(pair))
            if own:
                print_row(row, own, peer, *ceilings)
                layers[row.text] = own["layers"]
            if own and peer:
                speedups[row.text] = speedup(own, peer)
    if options.profile:
        options.profile.write_text(json.dumps(layers))
    return speedups, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=[*ROWS, *OTHER_JOBS], default=[])
    parser.add_argument(
        "--rows", nargs="+", type=parse_row, metavar="ROW", default=[], help="such as lstm or bert:8:fp32"
    )
    parser.add_argument("--no-peers", action="store_true", help="time only Stoker")
    parser.add_argument("--at-once", type=int, default=10, metavar="ROWS", help="how many to prepare side by side")
    parser.add_argument("--profile", type=Path, help="write each layer's tactic and time to this JSON file")
    options = parser.parse_args()
    parts = options.parts or ([] if options.rows else ["zoo"])
    groups = {part: list(map(parse_row, ROWS[part])) for part in parts if part in ROWS} | {"rows": options.rows}

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {len(os.sched_getaffinity(0))} cores")
    speedups, failed = race(list({row: None for rows in groups.values() for row in rows}), options)
    for part, rows in groups.items():
        if own := {row.text: speedups[row.text] for row in rows if row.text in speedups}:
            mean, worst = statistics.geometric_mean(own.values()), min(own, key=own.get)
            print(
                f"\n{part}: geometric mean {mean:.2f} over {len(own)} of {len(rows)}; worst {own[worst]:.2f}, {worst}"
            )
    others = [job for part in parts for job in OTHER_JOBS.get(part, ())]
    for job, text in measured(list(others), prepare(others)):
        others.remove(job)
        print(text, flush=True)
    if failed := failed + [" ".join((job[0].__name__, *job[1:])) for job in others]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
