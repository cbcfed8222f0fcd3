"""Unmodified onnxruntime applications, with the real package and under `python -m stoker.onnxruntime`.

    pip install rapidocr-onnxruntime magika fastembed silero-vad "optimum[onnxruntime]"
    python benchmarks/applications.py [NAME ...]

Each runs in two processes, which take turns. Answers are compared before anything is timed. A start lasts from the
process's beginning to its first answer, and Stoker's is its second, with the engines in the cache.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [f"The {n} engines of this harbour were built to last, " * (1 + n % 3) for n in range(8)]
ROUNDS, LEAST_SECONDS = 7, 0.3


def rapidocr():
    from PIL import Image, ImageDraw
    from rapidocr_onnxruntime import RapidOCR

    page, read = Image.new("RGB", (640, 320), "white"), RapidOCR()
    for line, text in enumerate(["Invoice 20931", "Twelve brass valves", "Total 1,480.50 EUR"]):
        ImageDraw.Draw(page).text((30, 30 + 90 * line), text, "black", font_size=44)
    return lambda: [[*np.ravel(box).tolist(), *text.encode(), float(score)] for box, text, score in read(page)[0]]


def magika():
    from magika import Magika

    judge, files = Magika(), [Path(x).read_bytes() for x in (argparse.__file__, sys.executable, json.__file__)]
    return lambda: [[*found.output.label.encode(), found.score] for found in map(judge.identify_bytes, files)]


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
    model = TextEmbedding(MINILM)
    return lambda: [vector.tolist() for vector in model.embed(SENTENCES)]


def silero():
    import torch
    from silero_vad import load_silero_vad

    model, times = load_silero_vad(onnx=True), torch.arange(48000) / 16000
    voice = sum(torch.sin(2 * torch.pi * 140 * n * times) / n for n in range(1, 12)) * torch.sin(9 * times).relu() / 4
    return lambda: model.audio_forward(voice[None], 16000).tolist()


def optimum():
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(MINILM, subfolder="onnx", file_name="model.onnx")
    tokens = AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    return lambda: model(**tokens).last_hidden_state[:, 0].tolist()


APPLICATIONS = {each.__name__: each for each in (rapidocr, magika, fastembed, silero, optimum)}


def serve(name):
    """Prints the answer, and then the seconds of a call for each line that it reads."""
    replies, sys.stdout = sys.stdout, sys.stderr
    call = APPLICATIONS[name]()
    print(json.dumps(call()), file=replies, flush=True)
    for _ in sys.stdin:
        times = []
        while sum(times) < LEAST_SECONDS:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(statistics.median(times), file=replies, flush=True)


def started(name, *launcher):
    command, start = [sys.executable, *launcher, __file__, "--serve", name], time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    answer = np.concatenate(json.loads(process.stdout.readline()))
    return process, answer, time.perf_counter() - start


def seconds(process):
    time.sleep(0.1)  # The other's threads stop spinning.
    process.stdin.write("\n")
    return float(process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(APPLICATIONS))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    for name in options.names or APPLICATIONS:
        started(name, "-m", "stoker.onnxruntime")[0].communicate()
        (peer, wanted, peers_start), (ours, got, start) = started(name), started(name, "-m", "stoker.onnxruntime")
        np.testing.assert_allclose(got, wanted, atol=1e-3)
        rounds = [(seconds(ours), seconds(peer)) for _ in range(ROUNDS)]
        own, other = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        speed_up = statistics.median(b / a for a, b in rounds)
        print(
            f"{name}: {own:.1f} ms, onnxruntime {other:.1f}, speed-up {speed_up:.2f}; "
            f"start {start:.1f} s, onnxruntime {peers_start:.1f}; differs by {np.abs(got - wanted).max():.0e}",
            flush=True,
        )
        for process in (peer, ours):
            process.communicate()


if __name__ == "__main__":
    main()
