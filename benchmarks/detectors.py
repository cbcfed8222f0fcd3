"""A trained detector's boxes, beside those of its own project's pipeline.

    python -m benchmarks.detectors detr|ultralytics|ultraface MODEL PHOTOS [--calibration OTHER_PHOTOS] [--builds ...]

detr: the model of examples/detect/export_detr.py, against transformers. ultralytics: any of its ONNX exports, against
its `predict`. ultraface: version-RFB-320.onnx of Linzaer/Ultra-Light-Fast-Generic-Face-Detector-1MB, an SSD, against
the steps of that project's ONNX demo.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
import onnx

import stoker
from stoker.vision.agreement import Agreement, agreement

MOST = 300
BUILDS = {
    "fp32": {},
    "fp16": {"precision": "fp16"},
    "int8": {"precision": "int8"},
    "dla-int8": {"precision": "int8", "dla": "jetson-orin"},
}


def detr(_):
    import torch
    import transformers

    name, size = "facebook/detr-resnet-50", {"height": 640, "width": 640}
    processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)
    model = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()

    @torch.no_grad()
    def pipeline(bgr):
        outputs = model(**processor(images=bgr[..., ::-1].copy(), return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.7, [bgr.shape[:2]])
        return found["boxes"].numpy(), found["scores"].numpy(), found["labels"].numpy()

    return pipeline, {"mean": processor.image_mean, "std": processor.image_std, "score_threshold": 0.7}


def ultralytics(path):
    from ultralytics import YOLO

    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    model, size = YOLO(path, task="detect"), json.loads(metadata["imgsz"])

    def pipeline(bgr):
        boxes = model.predict(bgr, imgsz=size, iou=0.45, rect=False, verbose=False)[0].boxes
        return boxes.xyxy.numpy(), boxes.conf.numpy(), boxes.cls.numpy()

    return pipeline, {"letterbox": True, "score_threshold": 0.25}


def ultraface(path):
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(path)

    def pipeline(bgr):
        picture = (cv2.resize(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), (320, 240)) - np.float32(127)) / 128
        (scores,), (boxes,) = session.run(None, {"input": picture.transpose(2, 0, 1)[None]})
        boxes = boxes * (bgr.shape[1::-1] * 2)
        kept = np.asarray(
            cv2.dnn.NMSBoxes(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), scores[:, 1], 0.7, 0.3), int
        )
        return boxes[kept], scores[kept, 1], np.ones(len(kept))

    return pipeline, {"mean": 127, "std": 128, "score_threshold": 0.7, "iou_threshold": 0.3}


def as_outputs(bgr, boxes, scores, classes):
    lists = {"boxes": np.clip(boxes, 0, bgr.shape[1::-1] * 2), "scores": scores, "classes": classes}
    order = np.argsort(-scores)
    padded = {
        name: np.concatenate([x[order], np.zeros((MOST, *x.shape[1:]))])[None, :MOST] for name, x in lists.items()
    }
    return {"count": [len(scores)], **padded}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", choices=["detr", "ultralytics", "ultraface"])
    parser.add_argument("model")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--calibration", help="other photographs, for INT8")
    parser.add_argument("--builds", nargs="+", choices=BUILDS, default=list(BUILDS))
    parser.add_argument("--optimization-level", type=int, default=3)
    given = parser.parse_args()
    pipeline, options = globals()[given.project](given.model)
    options |= {"frames": "bgr", "detect": True, "optimization_level": given.optimization_level}
    photos = [cv2.imread(str(path)) for path in sorted(given.photos.iterdir())]
    expected = [as_outputs(bgr, *pipeline(bgr)) for bgr in photos]
    print(f"{len(photos)} photographs:", *sorted({f"{bgr.shape[1]}x{bgr.shape[0]}" for bgr in photos}))
    for name in given.builds:
        samples = given.calibration if "int8" in name else None
        engine = stoker.build(given.model, calibration=samples, **options, **BUILDS[name])
        pairs = zip((engine.run({"frame": bgr[None]}) for bgr in photos), expected, strict=True)
        total = Agreement.total(agreement(*pair, options["score_threshold"], 0) for pair in pairs)
        overlap, gap = total.overlaps / total.found, total.score_gaps / total.found
        means = f"mean IoU {overlap:.4f}, mean difference in score {gap:.1e}"
        print(f"{name} on {engine.device}: {total}; {means}", flush=True)


if __name__ == "__main__":
    main()
