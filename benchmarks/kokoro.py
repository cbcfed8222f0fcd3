"""Is Kokoro's speech as good from Stoker as from onnxruntime?

    python benchmarks/kokoro.py [--voice af_heart.bin] [--device cpu|cuda] [--optimization-level N]

The model takes the phase of a spectrum that is partly rounding noise: in its two real bins, and wherever the speech has
no pitch. So no two runtimes give the same waveform, and spectrograms are compared instead. The references are
onnxruntime's, with the real bins' phase as in the PyTorch model that was trained, and with seeded noise in the last
bits of the transform's input. Stoker passes if it is no further from them than onnxruntime is, give or take the
distance between onnxruntime's own two settings. Without a voice file the style is seeded noise. Needs onnxruntime.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import stoker

TOKENS = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]
"""The phonemes of "Hello world"."""
LEVELS = onnxruntime.GraphOptimizationLevel


def as_reference(model: onnx.ModelProto, seed: float) -> onnx.ModelProto:
    at, node = next((at, node) for at, node in enumerate(model.graph.node) if node.op_type == "STFT")
    is_noise = np.zeros((11, 2), bool)
    is_noise[[0, -1], 1] = True
    constants = {"is_noise": is_noise, "above_zero": np.array(1e-30, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    make = onnx.helper.make_node
    model.graph.node.insert(at + 1, make("Where", [*constants, "spectrum"], [node.output[0]]))
    model.graph.node.insert(at, make("Mul", [node.input[0], "dither"], ["dithered"]))
    model.graph.node.insert(at, make("RandomNormalLike", node.input[:1], ["dither"], mean=1.0, scale=2e-7, seed=seed))
    node.input[0], node.output[0] = "dithered", "spectrum"
    return model


def spoken(model: onnx.ModelProto, feed: dict[str, np.ndarray], level: object) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, feed)[0][0]


def spectrogram(wave: np.ndarray) -> np.ndarray:
    return np.abs(np.fft.rfft(np.lib.stride_tricks.sliding_window_view(wave, 1024)[::256] * np.hanning(1024)))


def distances(wave: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """The spectral convergence, and the mean difference in decibels above a floor 80 dB under the peak."""
    actual, expected = spectrogram(wave), spectrogram(reference)
    floor = expected.max() * 1e-4
    decibels = np.abs(20 * np.log10((actual + floor) / (expected + floor))).mean()
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected)), float(decibels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--voice", type=Path, help="a file from the model's voices/ folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--optimization-level", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.voice:
        style = np.fromfile(arguments.voice, np.float32).reshape(-1, 1, 256)[len(TOKENS) - 2]
    else:
        style = np.random.default_rng(0).standard_normal((1, 256), np.float32) * np.float32(0.1)
    feed = {"input_ids": np.array([TOKENS]), "style": style, "speed": np.ones(1, np.float32)}
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    engine = stoker.build(path, device=arguments.device, optimization_level=arguments.optimization_level)
    waves = {
        "Stoker": engine.run(feed)["waveform"][0],
        "onnxruntime": spoken(onnx.load(path), feed, LEVELS.ORT_ENABLE_ALL),
        "onnxruntime, unoptimised": spoken(onnx.load(path), feed, LEVELS.ORT_DISABLE_ALL),
    }
    references = [spoken(as_reference(onnx.load(path), seed), feed, LEVELS.ORT_DISABLE_ALL) for seed in (1.0, 2.0)]
    print(f"{'':26}{'from the references':>22}{'from onnxruntime':>22}")
    found = {name: np.mean([distances(wave, other) for other in references], 0) for name, wave in waves.items()}
    for name, wave in waves.items():
        pairs = found[name], distances(wave, waves["onnxruntime"])
        print(f"{name:26}" + "".join(f"{share:>13.1%}{decibels:6.2f} dB" for share, decibels in pairs))
    print("The references differ by {:.1%} and {:.2f} dB.".format(*distances(*references)))
    ours, *theirs = (decibels for _, decibels in found.values())
    spread = distances(waves["onnxruntime, unoptimised"], waves["onnxruntime"])[1]
    sys.exit(bool(ours > max(theirs) + spread))


if __name__ == "__main__":
    main()
