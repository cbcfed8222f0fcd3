"""Decoders, and the weights that they are bound by.

python -m benchmarks.decoding packed [--device cuda]   Block INT4 against FP32: one row, and the engines' sizes.
python -m benchmarks.decoding genai INT4_FOLDER        On a CPU against onnxruntime-genai, on its own export.
python -m benchmarks.decoding perplexity FP32_FOLDER INT4_FOLDER   `weights=` against both of genai's exports.
python -m benchmarks.decoding llama [--weights int4]   On a GPU, the shape of Llama-3.2-1B after 1,023 tokens.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

ROUNDS, PROMPT, SHORT_PROMPT, NEW_TOKENS, WINDOW = 7, 1000, 32, 64, 512


def seconds(call, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def queued_seconds(engine, calls=20):
    """A GPU's own time for a run on zeros, without the copies to and from the host."""
    context = engine.create_context()
    with context.program.gpu as gpu:
        stream, start, end = gpu.create_stream(), gpu.create_event(), gpu.create_event()
        for tensor in (*engine.inputs, *engine.outputs):
            size = int(np.prod(tensor.shape)) * tensor.dtype.itemsize
            context.set_address(tensor.name, address := gpu.allocate(size))
            gpu.driver.call("cuMemsetD8Async", address, 0, size, stream)
        times = []
        for _ in range(ROUNDS):
            gpu.record(start, stream)
            for _ in range(calls):
                context.enqueue(stream)
            gpu.record(end, stream)
            times.append(gpu.seconds_between(start, end) / calls)
    return statistics.median(times)


def packed(device, layers=8):
    import stoker
    from benchmarks.decoder_models import matmuls

    engines, feed = {}, {"x": np.ones((1, 2048), np.float32)}
    for name, blocked, precision in (("fp32", False, "fp32"), ("fp16", False, "fp16"), ("int4", True, "fp32")):
        engine = stoker.build(model := matmuls(1, blocked), device=device, precision=precision)
        print(f"{name}: the engine is {len(engine.serialize()) / model.ByteSize():.2f} times its model")
        engines[name, 1] = engine
        engines[name, layers] = stoker.build(matmuls(layers, blocked), device=device, precision=precision)

    def timed(engine):
        return queued_seconds(engine) if device == "cuda" else seconds(lambda: engine.run(feed), 10)

    times = dict(zip(engines, np.median([list(map(timed, engines.values())) for _ in range(ROUNDS)], 0), strict=True))
    for (name, count), took in times.items():
        print(
            f"{name}, {count} in a row: {took / count * 1e6:.1f} µs each, {times['fp32', count] / took:.2f} times FP32"
        )


class Ours:
    def __init__(self, path):
        import stoker

        self._sequence = stoker.load(path).create_sequence()

    def feed(self, ids, is_first=False):
        if is_first:
            self._sequence.reset()
        mask = np.ones((1, self._sequence.length + len(ids)), np.int64)
        feed = {"input_ids": np.array([ids]), "attention_mask": mask}
        self._next = int(self._sequence.run(feed, wanted=["next_token"])["next_token"][0])

    def step(self):
        self.feed([self._next])


class Genai:
    def __init__(self, folder):
        import onnxruntime_genai

        self._genai, self._model = onnxruntime_genai, onnxruntime_genai.Model(str(folder))

    def feed(self, ids, is_first):
        options, self._generator = self._genai.GeneratorParams(self._model), None
        options.set_search_options(min_length=len(ids) + 2 * NEW_TOKENS, max_length=len(ids) + 2 * NEW_TOKENS)
        self._generator = self._genai.Generator(self._model, options)
        self._generator.append_tokens(ids)
        self.step()

    def step(self):
        self._generator.generate_next_token()


_contender = None


def _start(kind, source):
    global _contender
    _contender = kind(source)


def _turn(length):
    """Seconds for a prompt, tokens a second after it, and the process's peak of memory in MiB."""
    ids = np.random.default_rng(0).integers(100, 30000, length).tolist()
    prefill, step = seconds(lambda: _contender.feed(ids, True)), seconds(_contender.step, NEW_TOKENS)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    time.sleep(0.2)  # Until its threads have stopped spinning.
    return prefill, 1 / step, int(peak.split()[1]) / 1024


def genai(folder, rounds, engine=None):
    import stoker

    with tempfile.TemporaryDirectory() as scratch:
        if engine is None:
            engine = Path(scratch, "model.engine")
            stoker.build(folder / "model.onnx", device="cpu", state="auto", logits="last").save(engine)
        spawn = multiprocessing.get_context("spawn")
        pools = [ProcessPoolExecutor(1, spawn, _start, each) for each in ((Ours, engine), (Genai, folder))]
        for length in (SHORT_PROMPT, PROMPT):
            turns = np.array([[pool.submit(_turn, length).result() for pool in pools] for _ in range(rounds)])
            for name, (ours, theirs) in zip(("prefill s", "tokens/s", "MiB"), np.median(turns, 0).T, strict=True):
                print(f"{length} tokens, {name}: Stoker {ours:.4g}, genai {theirs:.4g}, ratio {ours / theirs:.2f}")


def perplexity(exact, blocked, windows=4):
    """On Python's manual. The samples come from its other end."""
    from pydoc_data.topics import topics

    import onnxruntime
    from tokenizers import Tokenizer

    import stoker

    ids = Tokenizer.from_file(str(exact / "tokenizer.json")).encode(" ".join(" ".join(topics.values()).split())).ids
    rows = np.reshape(ids[: len(ids) // WINDOW * WINDOW], (-1, 1, WINDOW))
    feeds = [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]
    judged, samples = feeds[: len(feeds) // 2 : len(feeds) // 2 // windows][:windows], feeds[-2 * windows :]

    def report(name, run):
        losses = []
        for feed in judged:
            logits = run(feed)[0, :-1]
            logits -= logits.max(1, keepdims=True)
            losses += [np.log(np.exp(logits).sum(1)) - logits[np.arange(WINDOW - 1), feed["input_ids"][0, 1:]]]
        print(f"{name}: {np.exp(np.mean(losses)):.2f}", flush=True)

    for name, folder in (("FP32", exact), ("onnxruntime-genai's INT4", blocked)):
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        size = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
        past = {x.name: np.zeros((1, x.shape[1], 0, size), np.float32) for x in session.get_inputs()[2:]}
        report(name, lambda feed, session=session, past=past: session.run(["logits"], feed | past)[0])
    for weights, calibration in (("int4", None), ("int4", samples), ("int8", None)):
        options = {"weights": weights, "calibration": calibration, "optimization_level": 0}
        engine = stoker.build(exact / "model.onnx", state="auto", **options)
        name = f"{weights}{' with samples' * bool(calibration)}, {len(engine.serialize()) / 1e6:.0f} MB"
        report(name, lambda feed, engine=engine: engine.create_sequence().run(feed)["logits"])


def llama_engine(model, **options):
    import stoker

    state = {x.name: x.name.replace("present", "past") for x in model.graph.outputs[1:]}
    return stoker.build(model, device="cuda", precision="fp16", state=state, logits="last", **options)


def llama_speed(engine, shape):
    """Through a sequence. Each step waits for its token, and feeds it to the next."""
    from benchmarks.decoder_models import step_inputs

    inputs = step_inputs(shape)
    feed = {name: inputs.pop(name) for name in ("ids", "cos", "sin")}
    sequence, times = engine.create_sequence(), []

    def step():
        feed["ids"] = sequence.run(feed, wanted=["next_token"])["next_token"][:, None]

    for _ in range(3):
        sequence.reset(inputs)
        seconds(step, 4)
        times.append(seconds(step, 2 * NEW_TOKENS))
    print(f"{1 / statistics.median(times):.0f} tokens a second")


def main():
    from benchmarks.decoder_models import Llama, llama

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["packed", "genai", "perplexity", "llama"])
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights")
    parser.add_argument("--engine", help="for genai: one that is built already")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    given = parser.parse_args()
    parts = {
        "packed": lambda: packed(given.device),
        "genai": lambda: genai(*given.folders, given.rounds, given.engine),
        "perplexity": lambda: perplexity(*given.folders),
        "llama": lambda: llama_speed(llama_engine(llama(Llama()), weights=given.weights), Llama()),
    }
    parts[given.part]()


if __name__ == "__main__":
    main()
