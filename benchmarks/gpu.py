"""Stoker against PyTorch with CUDA graphs and against torch.compile, in FP16, in one run on one GPU.

    python -m benchmarks.gpu [--parts PART ...] [--rows MODEL:BATCH ...] [--no-peers] [--profile FILE]

table     ResNet-50, BERT-base, MobileNetV2 and ViT-B/16 at batch 1 and 32 (the default)
unseen    EfficientNet-B0 and Swin-T, which no kernel was tuned on
int8      ResNet-50 and BERT at batch 32, calibrated on one batch and judged on another
dynamic   one BERT engine for batch 1 to 32 and 16 to 512 tokens, against a static engine for each size
detector  the share of a YOLO-style detector's time that goes to decoding boxes and suppressing them
builds    each of the four models built alone, with empty caches and then with warm ones

Everything is prepared at once, each in a process of its own, and then timed alone. TensorRT itself is not measured.
"""

import argparse
import contextlib
import copy
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import stoker
from benchmarks import gpu_timing, gpu_workloads
from benchmarks.gpu_timing import Runner, kernel_count, layer_times, milliseconds

MODELS = ("resnet50", "bert", "mobilenet_v2", "vit_b_16")
ROWS = {
    "table": [(name, batch) for name in MODELS for batch in (1, 32)],
    "unseen": [(name, batch) for name in ("efficientnet_b0", "swin_t") for batch in (1, 32)],
}
LEAST, USUAL, MOST = (1, 16), (8, 128), (32, 512)
CORNERS = (LEAST, (1, 512), (32, 16), MOST)
MOST_ERROR = 0.01
CANDIDATE_BOXES = 1000
CORES_TO_PREPARE = 6


def exported(folder, name, batch, free_axes=()):
    model, x = gpu_workloads.workload(name, batch)
    gpu_workloads.export(model, x, folder / "model.onnx", free_axes)
    torch.backends.cudnn.allow_tf32 = False  # From here on, the model is the reference.
    return model, x, folder / "model.onnx"


def build(path, **options):
    return stoker.build(path, device="cuda", precision="fp16", **options)


def checked_error(runner, expected):
    error = runner.error(expected)
    if not error <= MOST_ERROR:
        raise ValueError(f"the engine's relative L2 error against FP32 is {error:.3g}")
    return error


# A job prepares all that it needs, and gives the function that measures.


def engine_job(folder, name, batch):
    model, x, path = exported(folder, name, batch)
    engine, expected = build(path), model(x)
    runner = Runner(engine, x)

    def measure():
        error, elapsed = checked_error(runner, expected), milliseconds(runner)
        ends = sum(tensor.nbytes for tensor in runner.tensors.values())
        weights = (layer["weight_bytes"] for layer in engine.layers if layer["kind"].startswith(("Conv", "MatMul")))
        return {
            "ms": elapsed,
            "error": error,
            "kernels": kernel_count(runner),
            "operations": sum(layer["operations"] for layer in engine.layers),
            "least_bytes": ends + sum(weights),
            "memory": runner.engine.device_memory_size,
            "layers": layer_times(engine, x),
        }

    return measure


def peer_job(folder, name, batch):
    import torch._inductor.config as inductor

    inductor.freezing, inductor.compile_threads = True, 2
    model, x = gpu_workloads.workload(name, batch)
    model = model.half()
    if x.is_floating_point():
        model, x = model.to(memory_format=torch.channels_last), x.half().contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(copy.deepcopy(model), dynamic=False)
    compiled(x)

    def measure():
        # cuDNN keeps its choice for a shape in each thread. In a new one it times its algorithms, now undisturbed.
        torch.backends.cudnn.benchmark = True
        with ThreadPoolExecutor(1) as fresh:
            figures, replay = fresh.submit(torch.no_grad()(measure_both)).result()
        return {**figures, "kernels": kernel_count(replay)}

    def measure_both():
        replays = gpu_timing.replayer(model, x), gpu_timing.replayer(compiled, x)
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        model(x)
        memory = torch.cuda.max_memory_allocated() - resident
        graph, fused = map(milliseconds, replays)
        return {"graph": graph, "compiled": fused, "memory": memory}, replays[1]

    return measure


def int8_job(folder, name):
    model, x, path = exported(folder, name, 32)
    sample = torch.randn_like(x) if x.is_floating_point() else torch.randint_like(x, gpu_workloads.VOCABULARY)
    engine = stoker.build(path, device="cuda", precision="int8", calibration=[{"x": sample.cpu().numpy()}], threads=2)
    runner, expected = Runner(engine, x), model(x)
    return lambda: f"{name} at batch 32 in INT8: error {runner.error(expected):.1%}, {milliseconds(runner):.3f} ms"


def dynamic_job(folder):
    model, _, path = exported(folder, "bert", 4, free_axes=(0, 1))
    inputs = {shape: torch.randint(0, gpu_workloads.VOCABULARY, shape, device="cuda") for shape in (USUAL, *CORNERS)}
    dynamic = Runner(build(path, shapes={"x": (LEAST, USUAL, MOST)}), inputs[USUAL])
    static = {shape: Runner(build(path, shapes={"x": shape}), x) for shape, x in inputs.items()}

    def measure():
        lines = []
        for shape, x in inputs.items():
            dynamic.feed(x)
            checked_error(dynamic, model(x))
            own, fixed = milliseconds(dynamic), milliseconds(static[shape])
            lines.append(
                f"BERT {shape[0]}x{shape[1]}: dynamic {own:.3f} ms, static {fixed:.3f} ms, {own / fixed - 1:+.0%}"
            )
        return "\n".join(lines)

    return measure


def detector_job(folder):
    model, x, path = exported(folder, "detector", 1)
    boxes, scores = model(x)
    floor = scores.flatten().topk(CANDIDATE_BOXES).values[-1].item()
    gpu_workloads.add_suppression(path, floor)
    engine = build(path)
    runner = Runner(engine, x)

    def measure():
        checked_error(runner, boxes)
        kept, expected = runner.output("selected"), gpu_workloads.suppressed(*list(runner.tensors.values())[1:3], floor)
        if not torch.equal(kept.cpu(), expected):
            raise ValueError("the engine keeps other boxes than onnxruntime does")
        total = 1000 * milliseconds(runner)
        runner.context.set_output_allocator("selected", gpu_timing.Allocator(runner.tensors["selected"]))
        allocated, layers = 1000 * milliseconds(runner), layer_times(engine, x)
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


def serve(number, job, arguments, connection):
    torch.set_num_threads(1)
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


def print_table(rows, results):
    most_operations, most_bytes = results[ceilings_job,]
    print(f"Ceilings: {most_operations / 1e12:.0f} TFLOP/s, {most_bytes / 1e12:.2f} TB/s. Times are in ms.\n")
    print("| Model | Batch | Stoker | Error | Kernels | Of roofline | Memory, MiB ", end="")
    print(
        "| PyTorch graph | Ratio | torch.compile | Ratio | Its kernels | PyTorch's memory, MiB |\n" + "|---" * 13 + "|"
    )
    ratios = []
    for row in rows:
        if own := results.get((engine_job, *row)):
            floor = max(own["operations"] / most_operations, own["least_bytes"] / most_bytes) * 1000
            cells = [*row, f"{own['ms']:.3f}", f"{own['error']:.2%}", own["kernels"], f"{floor / own['ms']:.0%}"]
            cells.append(f"{own['memory'] / 2**20:.1f}")
            if peer := results.get((peer_job, *row)):
                for other in (peer["graph"], peer["compiled"]):
                    cells += f"{other:.3f}", f"{other / own['ms']:.2f}"
                cells += peer["kernels"], f"{peer['memory'] / 2**20:.1f}"
                ratios += [peer["compiled"] / own["ms"]] * (row in ROWS["table"])
            print("| " + " | ".join(map(str, cells)) + " |")
    if ratios:
        print(f"\nGeometric mean over torch.compile, of {len(ratios)} rows: {statistics.geometric_mean(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=[*ROWS, *OTHER_JOBS], default=[])
    parser.add_argument("--rows", nargs="+", metavar="MODEL:BATCH", default=[], help="bert, or a model of torchvision")
    parser.add_argument("--no-peers", action="store_true", help="time only Stoker")
    parser.add_argument("--profile", type=Path, help="write each layer's tactic and time to this JSON file")
    options = parser.parse_args()
    parts = options.parts or ([] if options.rows else ["table"])
    rows = [row for part in parts for row in ROWS.get(part, ())]
    rows += [(name, int(batch)) for name, batch in (row.split(":") for row in options.rows)]

    kinds = [engine_job] if options.no_peers else [engine_job, peer_job]
    tabled = [(job, *row) for row in rows for job in kinds] + [(ceilings_job,)] * bool(rows)
    others = [job for part in parts for job in OTHER_JOBS.get(part, ())]
    ready = prepare(jobs := tabled + others)

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {len(os.sched_getaffinity(0))} cores")
    results = dict(measured(tabled, ready))
    if rows:
        print_table(rows, results)
    if options.profile:
        layers = {"{}:{}".format(*job[1:]): own["layers"] for job, own in results.items() if job[0] is engine_job}
        options.profile.write_text(json.dumps(layers))
    for job, text in measured(others, ready):
        results[job] = text
        print(text, flush=True)
    if failed := [" ".join(map(str, (job[0].__name__, *job[1:]))) for job in jobs if job not in results]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
