"""From 1080p frames to boxes: python -m benchmarks.frames cpu|gpu|nms [--engines DIR] [--width 16].

cpu: the engine against OpenCV, onnxruntime and NumPy together.
gpu: frames in pinned memory to boxes on the host, against the copy of a frame and the bare model, in FP16.
nms: ONNX's NonMaxSuppression on the CPU, against onnxruntime's.
"""

import argparse
import ctypes
import statistics
import time
from pathlib import Path

import numpy as np

import stoker
from benchmarks import yolo_like


def race(calls, rounds, turn, pause=0.0):
    """The median milliseconds of each. They take turns of so many calls; in a pause, idle threads stop spinning."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(pause)
            for number in range(turn + 1):
                start = time.perf_counter()
                call()
                times[name] += [(time.perf_counter() - start) * 1e3] * (number > 0)
    return {name: statistics.median(each) for name, each in times.items()}


def session_of(model):
    import onnxruntime

    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def engines(options, names):
    """Those that are already in the folder are loaded, so that timing can be apart from building."""
    stem = f"{options.part}-{options.width}-{options.candidates}"
    paths = {name: Path(options.engines, f"{stem}-{name}.engine") for name in names}
    if not all(path.exists() for path in paths.values()):
        from stoker.vision.ends import Ends, model_inputs
        from stoker.vision.frames import Fitting, Frames, PictureInput

        model, picture = yolo_like.detector(options.width), PictureInput("images", "float32", "NCHW", 3, 640, 640)
        feed = model_inputs(Ends(picture, Frames("bgr", Fitting(letterbox=True))), {"frame": yolo_like.frame()[None]})
        threshold = float(np.sort(session_of(model).run(None, feed)[0][0, 4:].max(0))[-options.candidates :][:2].mean())
        common = {"device": "cpu"} if options.part == "cpu" else {"device": "cuda", "precision": "fp16"}
        for name, path in paths.items():
            ends = {"frames": name, "letterbox": True, "detect": True, "score_threshold": threshold}
            if not path.exists():
                stoker.build(model, **common, **({} if name == "bare" else ends)).save(path)
    return {name: stoker.load(path) for name, path in paths.items()}


def cpu(options):
    (engine,), frame = engines(options, ["bgr"]).values(), yolo_like.frame()
    session, threshold = session_of(yolo_like.detector(options.width)), engine.header["detect"]["score_threshold"]

    def peer():
        images, ratio, corner = yolo_like.letterboxed(frame)
        return yolo_like.decoded(session.run(None, {"images": images})[0], ratio, corner, frame.shape[:2], threshold)

    (boxes, _), found = peer(), engine.run({"frame": frame[None]})
    same = sum(np.abs(found["boxes"][0] - box).max(1).min() < 0.5 for box in boxes)
    print(f"{found['count'][0]} boxes; {same} of the peer's {len(boxes)} are among them, to half a pixel")
    times = race({"Stoker": lambda: engine.run({"frame": frame[None]}), "peer": peer}, options.rounds, 2, 0.1)
    ours, theirs = times.values()
    print(f"Stoker {ours:.1f} ms; OpenCV, onnxruntime and NumPy {theirs:.1f} ms: {theirs / ours:.2f} times as fast")
    layers = engine.profile({"frame": frame[None]}, 3)
    for end in ("frames)", "boxes)"):
        print(f"  of which ({end} {sum(x.seconds for x in layers if end in x.name) * 1e3:.2f} ms")


def gpu(options):
    from stoker.runtime.cuda import find_gpu

    built, device, frame = engines(options, ["bare", *options.formats]), find_gpu(), yolo_like.frame()

    def pinned(array):
        memory = (ctypes.c_byte * array.nbytes).from_address(device.allocate_pinned(array.nbytes))
        copy = np.frombuffer(memory, array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def runner(engine, source, results):
        """Uploads the frame, runs, downloads the results, and waits."""
        context, (given,), place = engine.create_context(), engine.inputs, device.allocate(source.nbytes)
        shape = source.shape if given.name == "frame" else given.shape
        context.set_shape(given.name, shape)
        context.set_address(given.name, place if given.name == "frame" else device.allocate(4 * int(np.prod(shape))))
        for output in engine.outputs:
            context.set_address(output.name, device.allocate(4 * int(np.prod(output.shape))))
        copies = [(array.ctypes.data, context.address(name), array.nbytes) for name, array in results.items()]

        def call():
            device.upload(place, source.ctypes.data, source.nbytes, stream)
            context.enqueue(stream)
            for copy in copies:
                device.download(*copy, stream)
            device.synchronize(stream)

        return call

    with device:
        stream = device.create_stream()
        for name in options.formats:
            source, engine = pinned((yolo_like.as_nv12(frame) if name == "nv12" else frame)[None]), built[name]
            results = {key: pinned(array) for key, array in engine.run({"frame": source}).items()}
            calls = {
                "the copy and the bare model": runner(built["bare"], source, {}),
                "frames to boxes": runner(engine, source, results),
                "the same through Engine.run": lambda engine=engine, source=source: engine.run({"frame": source}),
            }
            times = race(calls, options.rounds, 40)
            print(f"{name}: {results['count'][0]} boxes")
            for what, ms in times.items():
                print(f"  {what}: {ms:.3f} ms, {ms / times['the copy and the bare model']:.2f}")
            ends = [
                layer
                for layer in engine.profile({"frame": source})
                if "frames)" in layer.name or "boxes)" in layer.name
            ]
            print("  alone, in microseconds:", ", ".join(f"{x.name[-16:]} {x.seconds * 1e6:.0f}" for x in ends))


def nms(options):
    import onnx.parser

    random = np.random.default_rng(0)
    for side, most, floor in ((0.1, 100, 0.05), (0.1, 1000, 0.05), (0.5, 200, 0.5), (0.1, 100, 0.99)):
        model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
            g (float[1,1000,4] boxes, float[1,80,1000] scores) => (int64[n,3] kept)
            <int64[1] most = {{{most}}}, float[1] overlap = {{0.5}}, float[1] floor = {{{floor}}}>
            {{ kept = NonMaxSuppression(boxes, scores, most, overlap, floor) }}""")
        low = random.random((1, 1000, 2), np.float32)
        boxes = np.concatenate([low, low + side * (0.5 + random.random(low.shape, np.float32))], 2)
        feed = {"boxes": boxes, "scores": random.random((1, 80, 1000), np.float32)}
        engine, session = stoker.build(model, device="cpu", threads=options.threads), session_of(model)
        assert np.array_equal(engine.run(feed)["kept"], session.run(None, feed)[0])
        calls = {"Stoker": lambda e=engine, x=feed: e.run(x), "onnxruntime": lambda s=session, x=feed: s.run(None, x)}
        ours, theirs = race(calls, options.rounds, 1).values()
        print(f"sides {side}, at most {most}, above {floor}: {ours:.2f} ms, {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cpu", "gpu", "nms"])
    parser.add_argument("--engines", default=".", help="where to keep the engines")
    parser.add_argument("--width", type=int, default=32, help="32 for the size of YOLOv8s, 16 for YOLOv8n")
    parser.add_argument("--candidates", type=int, default=300, help="how many of the 8,400 pass the score threshold")
    parser.add_argument("--formats", nargs="+", default=["bgr", "nv12"], help="for gpu")
    parser.add_argument("--threads", type=int, default=1, help="for nms; onnxruntime's uses one")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    globals()[options.part](options)
