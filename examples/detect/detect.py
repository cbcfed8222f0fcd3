"""python detect.py detr.onnx PICTURE...: builds frames-to-boxes into one engine, and prints what it sees."""

import sys

import numpy as np
from PIL import Image

import stoker

imagenet = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
engine = stoker.build(sys.argv[1], frames="rgb", **imagenet, detect=True, score_threshold=0.7)

for path in sys.argv[2:]:
    frame = np.asarray(Image.open(path).convert("RGB"))  # Or a camera's, of any size.
    found = engine.run({"frame": frame[np.newaxis]})
    for at in range(found["count"][0]):
        number, score, box = (found[name][0, at] for name in ("classes", "scores", "boxes"))
        print(path, engine.labels[number] if engine.labels else number, f"{score:.2f}", box.round())
