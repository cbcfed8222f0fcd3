"""Writes detr.onnx, with its classes' names, and some photographs in photos/. It needs:

    pip install torch transformers timm onnxscript scikit-image

DETR is by Carion and others (2020), under the Apache License 2.0. The photographs are in the public domain, and
scikit-image's documentation credits each.
"""

import json
from pathlib import Path

import skimage.data
import torch
import transformers
from PIL import Image


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, pixel_values):
        found = self.model(pixel_values)
        return found.logits, found.pred_boxes


detector = Detector().eval()
program = torch.onnx.export(detector, (torch.rand(1, 3, 640, 640),), output_names=["logits", "pred_boxes"])
program.model.metadata_props["id2label"] = json.dumps(detector.model.config.id2label)
program.save("detr.onnx")

Path("photos").mkdir(exist_ok=True)
for name in ("astronaut", "camera", "chelsea", "coffee"):
    Image.fromarray(getattr(skimage.data, name)()).save(f"photos/{name}.jpg", quality=95)
