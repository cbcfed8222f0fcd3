"""The words that options take, and the nearest one to a word that is misspelt."""

import difflib
from collections.abc import Collection

CALIBRATION_METHODS = ("minmax", "entropy", "percentile")
HUB_SCHEME = "hf://"
DEVICES = ("auto", "cpu", "cuda")
FRAME_FORMATS = ("rgb", "bgr", "gray", "nv12")
CHANNEL_ORDERS, PAD_PLACES = ("rgb", "bgr"), ("sides", "end")
HEADS = ("yolov5", "yolov8", "end-to-end", "detr", "rt-detr", "ssd")
BOX_FORMATS = tuple(order + unit for unit in ("", "-normalized") for order in ("xyxy", "cxcywh", "yxyx"))
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8", "auto")
WEIGHT_TYPES = ("int8", "int4")


def suggestion(word: object, choices: Collection[str]) -> str:
    near = difflib.get_close_matches(str(word), choices, n=1)
    return f" Did you mean '{near[0]}'?" if near else ""
