"""Measures the accuracy and speed of low precisions on real inputs.

    python benchmarks/export_models.py MODELS
    python -m benchmarks.precision MODELS [--only NAME ...] [--parts PART ...]

Engines are calibrated on 40 samples and judged on others, against onnxruntime in FP32.

  int8    on the CPU: against onnxruntime in FP32, and OpenVINO on the model that onnxruntime's quantiser makes
  auto    on the CPU: what it chooses for MiniLM, against Stoker in FP32
  faults  whether `verify` names the layer of ResNet-50 in which a fault was planted
  fp8     its accuracy alone, on the CPU, which rounds where a GPU does
  gpu     at batch 32: INT8 and FP8 against Stoker in FP16
"""

import argparse
import contextlib
import logging
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import stoker
from benchmarks.cpu import MODELS, feed_for, heading, row
from benchmarks.cpu_contenders import Contender
from benchmarks.precision_samples import crops, sentences

PARTS = ("int8", "auto", "faults", "gpu", "fp8")
CALIBRATION_SAMPLES, GPU_BATCH, FAULT_TRIALS = 40, 32, 20


def samples_for(name, count, seed):
    names = list(feed_for(name, 1))
    return crops(names[0], count, seed) if names == ["pixel_values"] else sentences(names, count, seed)


def float32_outputs(path, samples):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [session.run(None, sample)[0] for sample in samples]


def outputs_of(engine, samples):
    return [next(iter(engine.run(sample).values())) for sample in samples]


def accuracy(outputs, expected):
    """The relative L2 error over all samples, and top-1 agreement or the least cosine of mean-pooled tokens."""
    ours, theirs = (np.concatenate([x.ravel() for x in side]) for side in (outputs, expected))
    error, pairs = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs), list(zip(outputs, expected, strict=True))
    if expected[0].ndim == 2:
        return f"{error:.3f}, top-1 {np.mean([a.argmax(1) == b.argmax(1) for a, b in pairs]):.0%}"
    pooled = [(a[0].mean(0), b[0].mean(0)) for a, b in pairs]
    return f"{error:.3f}, cosine {min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pooled):.4f}"


def race(options, feed, *entrants):
    """The median milliseconds of each `(library, file)`, taking turns."""
    with contextlib.ExitStack() as stack:
        everyone = [stack.enter_context(contextlib.closing(Contender(*x, feed, options.threads))) for x in entrants]
        return np.median([[each.turn() for each in everyone] for _ in range(options.rounds)], axis=0) * 1e3


def saved(options, name, precision, folder):
    engine = stoker.build(
        options.models / f"{name}.onnx",
        device="cpu",
        precision=precision,
        calibration=samples_for(name, CALIBRATION_SAMPLES, 0),
        threads=options.threads,
    )
    engine.save(path := folder / f"{name}-{precision}.engine")
    return engine, path


def quantized_by_onnxruntime(source, name, folder):
    """Static Q/DQ with weights by channel. In a transformer, only the products with weights, as is usual."""
    samples, path = iter(samples_for(name, CALIBRATION_SAMPLES, 0)), folder / f"{name}-qdq.onnx"
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(samples, None)})()
    model = onnx.load(source)
    weights = {tensor.name for tensor in model.graph.initializer}
    products = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    only = {"nodes_to_quantize": products, "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]}}
    logging.disable(logging.WARNING)
    quantization.quantize_static(
        model,
        path,
        reader,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        **(only if products else {}),
    )
    logging.disable(logging.NOTSET)
    return path


def int8(options, folder):
    titles = "Stoker, ms", "onnxruntime FP32", "OpenVINO INT8", "Our error", "OpenVINO's error"
    print(heading(*titles))
    for name in options.only:
        source, unseen = options.models / f"{name}.onnx", samples_for(name, options.samples, 1)
        (engine, path), theirs = saved(options, name, "int8", folder), quantized_by_onnxruntime(source, name, folder)
        times = race(options, feed_for(name, 1), ("stoker", path), ("onnxruntime", source), ("openvino", theirs))
        expected = float32_outputs(source, unseen)
        errors = (accuracy(x, expected) for x in (outputs_of(engine, unseen), openvino_outputs(theirs, unseen)))
        print(row(name, *(f"{ms:.3g}" for ms in times), *errors), flush=True)


def fp8(options, _):
    for name in options.only:
        source, unseen = options.models / f"{name}.onnx", samples_for(name, options.samples, 1)
        samples = samples_for(name, CALIBRATION_SAMPLES, 0)
        engine = stoker.build(source, device="cpu", precision="fp8", calibration=samples, optimization_level=0)
        print(row(name, accuracy(outputs_of(engine, unseen), float32_outputs(source, unseen))), flush=True)


def openvino_outputs(path, samples):
    sys.modules["openvino_telemetry"] = None  # OpenVINO then reports to nobody.
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [compiled(sample)[0] for sample in samples]


def auto(options, folder):
    (engine, path), (_, plain) = (saved(options, "minilm", precision, folder) for precision in ("auto", "fp32"))
    ours, float32 = race(options, feed_for("minilm", 1), ("stoker", path), ("stoker", plain))
    unseen, chosen = samples_for("minilm", options.samples, 1), engine.header["auto"]["chosen"]
    error = accuracy(outputs_of(engine, unseen), float32_outputs(options.models / "minilm.onnx", unseen))
    print(f"auto on MiniLM: {chosen['precision']} with {chosen['int8_layers']} layers in INT8; error {error};")
    print(f"  {ours:.3g} ms, {float32 / ours:.2f} times as fast as FP32")


def with_scaled_weights(model, node, factor):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    tensor = next(tensor for tensor in copy.graph.initializer if tensor.name == node.input[1])
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), tensor.name))
    return copy


def faults(options, _):
    model, random = onnx.load(options.models / "resnet50.onnx"), np.random.default_rng(0)
    samples = samples_for("resnet50", 4, 0)
    readers = {name: node for node in reversed(model.graph.node) for name in node.input}
    convs = [node for node in model.graph.node[1:] if node.op_type == "Conv"]
    rectified = [node for node in convs if readers[node.output[0]].op_type == "Relu"]
    settings, found = {"device": "cpu", "optimization_level": 0}, 0
    for trial in range(FAULT_TRIALS):
        node, judged = rectified[random.integers(len(rectified))], model
        if trial % 3 == 0:
            kind, judged = "overflow", with_scaled_weights(model, node, 3e4)
            engine = stoker.build(judged, precision="fp16", **settings)
        elif trial % 3 == 1:
            kind, ranges = "bad scale", {readers[node.output[0]].output[0]: 0.01}
            engine = stoker.build(model, precision="int8", calibration=samples, dynamic_ranges=ranges, **settings)
        else:
            kind, engine = "wrong kernel", stoker.build(with_scaled_weights(model, node, 1.3), **settings)
        fault = stoker.verify(judged, engine, inputs=samples[0], tolerance=0.02 if trial % 3 == 1 else None).fault
        found += fault is not None and fault.node == node.name
        print(f"  {kind} in {node.name}: {fault and (fault.node, fault.cause)}", flush=True)
    print(f"verify named the layer in {found} of {FAULT_TRIALS} trials")


def gpu(options, _):
    print(heading("Precision", "ms", "Over FP16", "Error"))
    for name in options.only:
        source, feed, times = options.models / f"{name}.onnx", feed_for(name, GPU_BATCH), {}
        shapes = {key: ((1,) * 2 if x.ndim == 2 else (1, *x.shape[1:]), x.shape, x.shape) for key, x in feed.items()}
        unseen = samples_for(name, GPU_BATCH, 1)
        expected = float32_outputs(source, unseen)
        for precision in ("fp16", "int8", "fp8"):
            calibration = None if precision == "fp16" else samples_for(name, CALIBRATION_SAMPLES, 0)
            engine = stoker.build(source, device="cuda", precision=precision, shapes=shapes, calibration=calibration)
            times[precision] = seconds_on_gpu(engine, feed)
            figures = f"{times[precision] * 1e3:.3f}", f"{times['fp16'] / times[precision]:.2f}"
            print(row(name, precision, *figures, accuracy(outputs_of(engine, unseen), expected)), flush=True)


def seconds_on_gpu(engine, feed, runs=50):
    """With the inputs and outputs resident there."""
    import torch

    context, tensors = engine.create_context(), {name: torch.from_numpy(x).cuda() for name, x in feed.items()}
    tensors |= {name: torch.from_numpy(x).cuda() for name, x in engine.run(feed).items()}
    for name, tensor in tensors.items():
        if name in feed:
            context.set_shape(name, tuple(tensor.shape))
        context.set_address(name, tensor.data_ptr())
    stream, times = torch.cuda.Stream(), []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        for _ in range(runs):
            context.enqueue(stream.cuda_stream)
        end.record(stream)
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / runs)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, help="the folder that export_models.py wrote")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument("--samples", type=int, default=100, help="how many to judge on")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    with tempfile.TemporaryDirectory() as folder:
        for part in (int8, auto, faults, gpu, fp8):
            if part.__name__ in options.parts:
                part(options, Path(folder))


if __name__ == "__main__":
    main()
